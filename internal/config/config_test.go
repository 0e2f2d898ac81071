package config

import (
	"fmt"
	"net/netip"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf16"
)

const head = "region = \"ams\"\nadvertise = \"192.0.2.1\"\n"

const sample = head + `
[edge]
https = ":8443"
http = ""
wake_timeout = "45s"

[forwarder]
networks = ["10.8.0.0/16", "127.0.0.1"]
port = 7444
`

func parse(t *testing.T, file string, environ ...string) *Config {
	t.Helper()
	c, err := Parse("sandmesh.toml", []byte(file), environ)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestEnvironmentBeatsFileBeatsDefault(t *testing.T) {
	c := parse(t, sample, "SANDMESH_FORWARDER_PORT=7445", "SANDMESH_ADMIN_LISTEN=", "SANDMESH_DIR=/x", "SANDMESH_API_KEY=k", "HOME=/")
	got := []any{c.Forwarder.Port, c.Admin.Listen, c.Edge.HTTPS, c.Edge.HTTP, c.Edge.WakeTimeout, c.Forwarder.Networks, c.Gossip.Port, c.Edge.PublicIPs}
	want := []any{
		uint16(7445), "", ":8443", "", 45 * time.Second,
		[]netip.Prefix{netip.MustParsePrefix("10.8.0.0/16"), netip.MustParsePrefix("127.0.0.1/32")},
		uint16(7946), []netip.Addr{netip.MustParseAddr("192.0.2.1")},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	var wide []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + sample)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	want := parse(t, sample)
	for name, file := range map[string]string{
		"CRLF":             strings.ReplaceAll(sample, "\n", "\r\n"),
		"CR":               strings.ReplaceAll(sample, "\n", "\r"),
		"byte order mark":  "\ufeff" + sample,
		"UTF-16":           string(wide),
		"upper case":       strings.ToUpper(sample),
		"hyphens":          strings.ReplaceAll(sample, "_", "-"),
		"stray spaces":     strings.NewReplacer("\n", " \t\n  ", `= "`, `=  " `, "[e", "[ e").Replace(sample),
		"no-break spaces":  strings.ReplaceAll(sample, " = ", "\u00a0=\u00a0"),
		"no final newline": strings.TrimSpace(sample),
		"other spellings": head + `edge = { https = ":8443", http = "off", wake_timeout = "45 s" }
forwarder.networks = "10.8.0.0/16, 127.0.0.1"
forwarder.port = "7444"`,
	} {
		if got, err := Parse(name, []byte(file), nil); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestASwitchIsTrueOrFalse(t *testing.T) {
	for tail, want := range map[string]bool{"": true, "edge.http2 = false": false, `edge.http2 = "False"`: false, "edge.http2 = true": true} {
		if got, err := Parse("f", []byte(head+tail), nil); err != nil || got.Edge.HTTP2 != want {
			t.Errorf("%q: got %+v, %v", tail, got, err)
		}
	}
	if _, err := Parse("f", []byte(head+"edge.http2 = 2"), nil); err == nil || !strings.Contains(err.Error(), "true, false") {
		t.Errorf("a number gave %v", err)
	}
}

func TestFaultsNameTheirLineAndTheFix(t *testing.T) {
	for tail, want := range map[string]string{
		"[edge]\nhtps = \":1\"":                  `:4: unknown key "edge.htps"; did you mean "edge.https"?`,
		"[egde]\n\nhttps = \":1\"":               `:5: unknown key "egde.https"; did you mean "edge.https"?`,
		"[edge]\nktls = \"off\"":                 `:4: unknown key "edge.ktls"; did you mean "forwarder.ktls"?`,
		"[log]\nbind = \"::\"":                   `did you mean "bind"? It belongs above the first [section]`,
		"backhaul.mode = \"kernal\"":             `:3: backhaul.mode: "kernal" is not one of auto, kernel, tun, netstack, direct; did you mean "kernel"?`,
		"gossip.port = 70000":                    `:3: gossip.port: "70000" is not a port`,
		"gossip.port = [1]":                      `:3: gossip.port: expected one number`,
		"edge.https = 443":                       `:3: edge.https: "443" is not a listen address`,
		"edge.wake_timeout = 30":                 `:3: edge.wake_timeout: "30" is not a length of time`,
		"forwarder.ktls = false":                 `:3: forwarder.ktls: true and false mean nothing here`,
		"forwarder.networks = [\"10.8.0.1/16\"]": `:3: forwarder.networks: "10.8.0.1/16" is ambiguous`,
		"backhaul.mtu = 576":                     `:3: backhaul.mtu: "576" is not an MTU`,
		"\nREGION = \"sjc\"":                     `:4: region is already set on line 1`,
		"\n\nlog.level = debug\n#":               `:5: `,
		"log.level = “debug”\n\n":                `:3: `,
		"log.level = \"debug\n\n":                `:3: `,
		"version = 2":                            `:3: the file has version "2" and this build reads 1`,
		"gossip.port = 7947":                     `gossip.port and gossip.peer_port are the same`,
		"a = 1\nb = 2":                           `:4: unknown key "b"`,
	} {
		if _, err := Parse("sandmesh.toml", []byte(head+tail), nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", tail, err, want)
		}
	}
}

func TestEnvironmentFaultsNameTheVariable(t *testing.T) {
	for entry, want := range map[string]string{
		"SANDMESH_EDGE_HTPS=:1":    "did you mean SANDMESH_EDGE_HTTPS?",
		"SANDMESH_GOSSIP_PORT=abc": `SANDMESH_GOSSIP_PORT: "abc" is not a port`,
	} {
		if _, err := Parse("f", []byte(head), []string{entry}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", entry, err, want)
		}
	}
}

var required = []string{"region=ams", "advertise=192.0.2.1"}

func TestUncommentingTheDefaultsChangesNothing(t *testing.T) {
	file, err := Render(required)
	if err != nil {
		t.Fatal(err)
	}
	uncommented := regexp.MustCompile(`(?m)^# (\w+ = )`).ReplaceAllString(string(file), "$1")
	if uncommented == string(file) || !reflect.DeepEqual(parse(t, uncommented), parse(t, head)) {
		t.Errorf("these are not the defaults:\n%s", uncommented)
	}
}

// What --set accepts must mean the same once it has been through the file.
func FuzzSet(f *testing.F) {
	for i, s := range defaults().settings() {
		f.Add(i, s.initial)
		f.Add(i, `C:\hooks\"é" x`)
		f.Add(i, "007")
		f.Add(i, " 10.0.0.1,\n::1 ")
	}
	f.Fuzz(func(t *testing.T, i int, text string) {
		settings := defaults().settings()
		key := settings[uint(i)%uint(len(settings))].key
		file, err := Render(append(slices.Clone(required), key+"="+text))
		if err != nil || strings.TrimSpace(text) == `""` {
			return
		}
		if got, want := parse(t, string(file)), parse(t, head, EnvName(key)+"="+text); !reflect.DeepEqual(got, want) {
			t.Errorf("%s=%q: the file gives %+v, and the environment %+v", key, text, got, want)
		}
	})
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(sample))
	f.Add([]byte("[[edge]]\na = {b = [[1], 2.5]}\n\"\" = 1979-05-27\n["))
	f.Fuzz(func(t *testing.T, file []byte) {
		if c, err := Parse("name", file, nil); err != nil && !strings.HasPrefix(err.Error(), "name:") {
			t.Errorf("the error does not name the file: %v", err)
		} else if err == nil && (c.Region == "" || !c.Advertise.IsValid()) {
			t.Errorf("accepted without what is required: %+v", c)
		}
	})
}

func TestManualListsEveryKeyWithItsDefault(t *testing.T) {
	page, err := os.ReadFile("../../docs/reference/config.md")
	if err != nil {
		t.Fatal(err)
	}
	var got, want []string
	for _, row := range regexp.MustCompile("(?m)^\\| `([a-z0-9_.]+)` \\| (?:`([^`]*)`)?").FindAllStringSubmatch(string(page), -1) {
		got = append(got, fmt.Sprintf("%s=%s\n", row[1], row[2]))
	}
	for _, s := range defaults().settings() {
		want = append(want, fmt.Sprintf("%s=%s\n", s.key, s.initial))
	}
	if !slices.Equal(got, want) {
		t.Errorf("docs/reference/config.md has\n%s\nand the code\n%s", got, want)
	}
}

package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func parse(t testing.TB, text string) *Policy {
	t.Helper()
	p, err := Parse(text)
	if err != nil {
		t.Fatalf("%s: %v", text, err)
	}
	return p
}

const closed = `{"default": "deny", "allow": ["PyPI.org.", "*.github.com", "github.com:22", "198.51.100.0/24:5432", "[2001:db8::1]:25", "2001:db8:1::/48", "any.example:*"],
	"deny": ["gist.github.com", "198.51.100.66"], "secrets": ["openai"], "mode": "enforce"}`

func TestABadPolicyIsRefusedWithItsField(t *testing.T) {
	allowing := func(rule string) string { return fmt.Sprintf(`{"default":"deny","allow":["a.example",%q]}`, rule) }
	for text, want := range map[string]string{
		`[]`:                                   "must be a JSON object",
		`null`:                                 "must be a JSON object",
		`{}`:                                   "default: is required",
		`{"default":null}`:                     "default: must be",
		`{"default":"deny","default":"allow"}`: `has the key "default" twice`,
		`{"default":"deny","allowOut":[]}`:     `"allowOut" is no field`,
		`{"default":"deny","mode":"audit"}`:    "mode: must be",
		`{"default":"deny","deny":"x"}`:        "deny: must be an array",
		`{"default":"deny","secrets":["a/b"]}`: `secrets: entry 1, "a/b", must be`,
		`{"default":"deny","allow":[` + strings.Repeat(`"a",`, MaxRules) + `"a"]}`: "allow: may have 512",
		`{"default":"` + strings.Repeat("x", MaxSize) + `"}`:                       "at most 16 KiB",
		allowing("https://pypi.org/"):                                              `allow: entry 2, "https://pypi.org/", is a URL`,
		allowing("*"):                                                              "every host",
		allowing("a*.example"):                                                     "first label",
		allowing("bücher.example"):                                                 "xn--",
		allowing("a.example:0"):                                                    "one port",
		allowing("a.example:80-90"):                                                "one port",
		allowing("a.example/path"):                                                 "must be a name",
		allowing("198.51.100.256"):                                                 "must be a name",
		allowing(""):                                                               "must be a name",
		allowing("198.51.100.1/24"):                                                "write 198.51.100.0/24",
		allowing("::ffff:198.51.100.1"):                                            "as IPv4",
	} {
		if _, err := Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80s: got %v, want %q", text, err, want)
		}
	}
}

func TestConnect(t *testing.T) {
	private := Worker{Networks: prefixes("10.8.0.0/24", "192.0.2.0/28"), Private: prefixes("10.1.0.0/16")}
	members := Members{netip.MustParseAddr("203.0.113.200"): {443}}
	database := parse(t, `{"default":"deny","allow":["10.1.0.5:5432","10.2.0.5"]}`)
	report := parse(t, `{"default":"deny","mode":"report","allow":["pypi.org"]}`)
	judges := map[string]Judge{
		"closed":   {Row: parse(t, closed)},
		"open":     {Worker: private, Members: members},
		"none":     {Worker: Worker{DenyByDefault: true}},
		"blocks":   {Row: parse(t, `{"default":"allow","deny":["bad.example"]}`)},
		"report":   {Row: report, Worker: private},
		"capped":   {Row: report, Ceiling: parse(t, `{"default":"deny","allow":["*.org"]}`), Tenant: true},
		"database": {Row: database, Worker: private},
		"wide":     {Row: parse(t, `{"default":"deny","allow":["0.0.0.0/0","db.example:*"]}`), Worker: private},
		"tenant":   {Row: database, Ceiling: parse(t, `{"default":"allow"}`), Tenant: true, Worker: private},
		"granted":  {Row: database, Ceiling: parse(t, `{"default":"allow","allow":["10.1.0.0/24"]}`), Tenant: true, Worker: private},
	}
	for _, c := range []struct{ judge, to, names, hello, want string }{
		{"closed", "203.0.113.1:443", "pypi.org", "", `allowed by the rule "PyPI.org."`},
		{"closed", "203.0.113.1:22", "pypi.org", "", `refused by the default of the sandbox's policy; to allow it, add "pypi.org:22"`},
		{"closed", "203.0.113.1:443", "", "", `refused by the default of the sandbox's policy; to allow it, add "203.0.113.1:443"`},
		{"closed", "203.0.113.1:443", "", "pypi.org", "refused"},
		{"closed", "203.0.113.1:443", "pypi.org", "other.example", `refused by the default of the sandbox's policy; to allow it, add "other.example"`},
		{"closed", "203.0.113.1:443", "pypi.org", "203.0.113.1", "refused"},
		{"closed", "203.0.113.1:443", "pypi.org", "evil.example\x00.github.com", "refused: the name is malformed"},
		{"closed", "203.0.113.1:443", "a.b.github.com", "A.B.GitHub.com.", `allowed by the rule "*.github.com"`},
		{"closed", "203.0.113.1:443", "github.com", "", "refused"},
		{"closed", "203.0.113.1:443", "notgithub.com", "", "refused"},
		{"closed", "203.0.113.1:22", "github.com", "", "allowed"},
		{"closed", "203.0.113.1:443", "gist.github.com api.github.com", "api.github.com", "allowed"},
		{"closed", "203.0.113.1:443", "gist.github.com api.github.com", "gist.github.com", `refused by the rule "gist.github.com"`},
		{"closed", "203.0.113.1:9", "any.example", "", "allowed"},
		{"closed", "198.51.100.7:5432", "", "", "allowed"},
		{"closed", "198.51.100.66:443", "pypi.org", "", `refused by the rule "198.51.100.66"`},
		{"closed", "[64:ff9b::198.51.100.66]:443", "pypi.org", "", `refused by the rule "198.51.100.66"`},
		{"closed", "[2001:db8::1]:25", "", "", "allowed"},
		{"closed", "[2001:db8::1]:26", "", "", "refused"},
		{"closed", "[2001:db8:1::9]:26", "", "[2001:db8:1::9]", "allowed"},
		{"closed", "10.0.0.1:443", "pypi.org", "", "refused: the address is internal"},
		{"open", "203.0.113.1:25", "", "odd name", "allowed by the worker's egress.default"},
		{"open", "10.1.0.5:5432", "", "", `refused: the address is internal, and the sandbox's policy does not name it`},
		{"open", "192.0.2.3:80", "", "", "refused: the address is internal"},
		{"open", "[::ffff:127.0.0.1]:80", "", "", "refused: the address is internal"},
		{"open", "[2002:a00:1::]:80", "", "", "refused: the address is internal"},
		{"open", "[fe80::1%eth0]:80", "", "", "refused: the address is internal"},
		{"open", "203.0.113.200:443", "", "", "allowed"},
		{"open", "203.0.113.200:7947", "", "", "refused: the address is internal"},
		{"none", "203.0.113.1:443", "", "", "refused by the worker's egress.default"},
		{"blocks", "203.0.113.1:22", "bad.example", "", "refused"},
		{"blocks", "203.0.113.1:443", "", "bad.example", "refused"},
		{"blocks", "203.0.113.1:443", "", "bad.example\x00", "refused: the name is malformed"},
		{"report", "203.0.113.1:443", "other.example", "", "let through in report mode"},
		{"report", "10.1.0.5:443", "", "", "refused: the address is internal"},
		{"capped", "203.0.113.1:443", "other.org", "", "let through in report mode"},
		{"capped", "203.0.113.1:443", "other.example", "", `refused by the default of the project's policy; to allow it, add "other.example" to the project's`},
		{"database", "10.1.0.5:5432", "", "", "allowed"},
		{"database", "10.1.0.5:22", "", "", "refused"},
		{"database", "10.2.0.5:5432", "", "", "refused: the address is internal, and the worker's egress.private"},
		{"wide", "10.1.0.5:5432", "db.example", "", "refused: the address is internal"},
		{"tenant", "10.1.0.5:5432", "", "", "refused: the address is internal, and the project's policy"},
		{"granted", "10.1.0.5:5432", "", "", "allowed"},
	} {
		v := judges[c.judge].Connect(Conn{To: netip.MustParseAddrPort(c.to), Names: strings.Fields(c.names), Hello: c.hello})
		if !strings.HasPrefix(v.String(), c.want) || v.Allowed == strings.HasPrefix(c.want, "refused") {
			t.Errorf("%+q: got %+v, %s", c, v, v)
		}
	}
	for judge, want := range map[string]bool{"open": false, "wide": false, "database": true, "tenant": false, "granted": true} {
		if got := judges[judge].Answer(netip.MustParseAddr("10.1.0.5")); got != want || !judges[judge].Answer(netip.MustParseAddr("203.0.113.1")) {
			t.Errorf("%s keeps an internal answer: %v, or drops a public one", judge, got)
		}
	}
}

func TestQueriesAndDatagrams(t *testing.T) {
	j := Judge{Row: parse(t, closed)}
	for name, want := range map[string]bool{
		"pypi.org.": true, "github.com": true, "api.github.com": true,
		"gist.github.com": false, "data.pypi.org": false, `a\046.github.com`: false, ".github.com": false, "": false,
	} {
		if v := j.Query(name); v.Allowed != want {
			t.Errorf("a query for %q is %s", name, v)
		}
	}
	if got := j.Candidates(22); !slices.Equal(got, []string{"github.com", "any.example"}) {
		t.Errorf("the candidates for port 22 are %q", got)
	}
	if open, _ := j.UDP(); open || j.AllTypes() || j.Datagram(netip.MustParseAddrPort("198.51.100.7:5432")).Allowed {
		t.Error("a closed sandbox may send UDP, or ask for any type")
	}
	j = Judge{Row: parse(t, `{"default":"allow","deny":["bad.example","198.51.100.0/24:443"]}`)}
	if open, except := j.UDP(); !open || len(except) != 1 || !j.AllTypes() {
		t.Errorf("an open sandbox's UDP: %v, except %v", open, except)
	}
	for to, want := range map[string]bool{"198.51.100.7:443": false, "198.51.100.7:123": true, "10.0.0.1:123": false} {
		if v := j.Datagram(netip.MustParseAddrPort(to)); v.Allowed != want {
			t.Errorf("a datagram to %s is %s", to, v)
		}
	}
}

func TestTheListedRangesAreInternalAndDisjoint(t *testing.T) {
	ranges := InternalRanges()
	for i, r := range ranges {
		if !Internal(r.Addr()) || slices.ContainsFunc(ranges[:i], r.Overlaps) {
			t.Errorf("%s is public, or overlaps another", r)
		}
	}
}

func TestPrivateName(t *testing.T) {
	for name, want := range map[string]string{"DB.internal.": "db", "a.b.internal": "", "internal": "", "db\x00.internal": "", "db.example": ""} {
		if got, ok := PrivateName(name); got != want || ok != (want != "") {
			t.Errorf("%q gives %q, %v", name, got, ok)
		}
	}
}

// Whatever the policy, no internal address opens without egress.private, and the rule that a refusal proposes does allow it.
func FuzzJudge(f *testing.F) {
	f.Add(closed, "other.example", uint16(22))
	f.Add(closed, "a\x00.github.com", uint16(443))
	f.Add(`{"default":"deny","mode":"report","allow":["10.0.0.0/8","[::/0]:*"]}`, "", uint16(80))
	f.Fuzz(func(t *testing.T, text, name string, port uint16) {
		p, err := Parse(text)
		if err != nil || port == 0 {
			return
		}
		conn := Conn{To: netip.AddrPortFrom(netip.MustParseAddr("10.0.0.1"), port), Names: []string{name}, Hello: name}
		if v := (Judge{Row: p}).Connect(conn); v.Allowed {
			t.Fatalf("an internal address is %s", v)
		}
		conn.To = netip.AddrPortFrom(netip.MustParseAddr("203.0.113.1"), port)
		v := Judge{Row: p}.Connect(conn)
		if v.Add == "" {
			return
		}
		rule, err := parseRule(v.Add, false)
		p.Allow = append(p.Allow, rule)
		if after := (Judge{Row: p}).Connect(conn); err != nil || after.rank() != 2 {
			t.Fatalf("%s; but then: %v, %s", v, err, after)
		}
	})
}

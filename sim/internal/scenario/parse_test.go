package scenario

import (
	"fmt"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

// mesh takes lines 1 to 9, so the first line after it is line 10.
const mesh = `seed = 1
[[regions]]
name = "ams"
edges = 1
workers = 2
[[regions]]
name = "sjc"
edges = 1
workers = 1
`

// steps gives each action three lines: the first is on line 12, the second on line 15.
func steps(actions ...string) string {
	file := mesh
	for i, action := range actions {
		file += fmt.Sprintf("[[steps]]\nat = \"%ds\"\n%s\n", i, action)
	}
	return file
}

const web = `publish = { id = "web", worker = "ams-worker-1" }`

func TestRefusalsNameTheLineAndTheCause(t *testing.T) {
	for _, tt := range []struct{ file, want string }{
		{"", "f:1: a scenario needs 1 to 50 [[regions]]"},
		{"version = 2\nnovelty = 1", "f:1: the file has version 2 and this build reads 1"},
		{mesh + "[network]\ndelay = 40ms", "f:11: "},
		{mesh + "[network]\ndelay = “40ms”", "straight quotes"},
		{"seed =\u00a01", "has a non-breaking space"},
		{mesh + "workers = 2", "f:10: "},
		{mesh + "[netork]", `f:10: unknown key "netork": did you mean network?`},
		{mesh + "[network]\ndelay = 40", `f:11: a time needs its unit`},
		{mesh + "[network]\ndelay = \"-1s\"", `f:11: this time must be zero or more`},
		{mesh + "[network]\nloss = 5", "f:11: loss is a fraction below 1"},
		{mesh + "[network]\nloss = nan", "f:11: loss must be a number"},
		{mesh + "[[network.links]]\nbetween = [\"ams\", \"sjx\"]", `f:11: unknown region "sjx": did you mean sjc?`},
		{mesh + "[[regions]]\nname = \"ams\"\nedges = 1", "f:11: there is already a region named ams"},
		{mesh + "[[regions]]\nname = \"syd\"\nworkers = 9223372036854775807", "f:10: region syd takes the mesh beyond the limit of 1000 nodes"},
		{mesh + "[[regions]]\nname = \"\"", `f:11: a region's name is 1 to 20`},
		{mesh + "[[regions]]\nname = 7", `f:11: this key takes no integer`},
		{mesh + "[steps]\nat = \"1s\"", "f:10: steps must be a list of tables, each under [[steps]]"},
		{mesh + "[[steps]]\nheal = true", "f:10: this entry of steps lacks at"},
		{mesh + "[[steps]]\nat = \"8d\"\nheal = true", "f:11: at is 192h0m0s, beyond the limit"},
		{"steps = [\n{ at = \"0s\", heal = true },\n{ at = \"1s\", kill = \"mars\" },\n]\n" + mesh, `f:3: unknown node or region "mars"`},
		{steps(""), "f:10: this entry of steps needs one of publish"},
		{steps("heal = true\nkill = \"ams\""), "f:10: this entry of steps has both heal and kill"},
		{steps("heal = false"), "f:12: heal = false does nothing"},
		{steps(`publsh = { id = "web" }`), `f:12: unknown key "publsh": did you mean publish?`},
		{steps(`publish = { id = "web" }`), "f:12: publish lacks worker"},
		{steps(`publish = { id = "Web", worker = "ams-worker-1" }`), "f:12: an id is 1 to 57"},
		{steps(`publish = { id = "web", worker = "ams-worker-3" }`), `f:12: unknown node or region "ams-worker-3": did you mean ams-worker-1?`},
		{steps(`publish = { id = "web", worker = "ams-edge-1" }`), "f:12: ams-edge-1 has no worker role"},
		{steps(`publish = { id = "web", worker = "ams", target = "192.0.2.1" }`), "f:12: target must be an address in 10.0.0.0/8"},
		{steps(`publish = { id = "web", worker = "ams", count = 9000000000 }`), "f:12: this makes 9000000000 writes in all"},
		{steps(web, `pause = { id = "wbe" }`), `f:15: no earlier step publishes "wbe": did you mean web?`},
		{steps(`kill = "ams"`, web), "f:15: ams-worker-1 is dead at that time"},
		{steps(`kill = "ams"`, `kill = "ams-edge-1"`), "f:15: ams-edge-1 is already dead"},
		{steps(`partition = [["ams"]]`), "f:12: a partition needs two sides"},
		{steps(`partition = [["ams"], ["ams-edge-1"]]`), "f:12: ams-edge-1 is on both sides"},
		{steps(`restore = "ams-edge-1"`), "f:12: ams-edge-1 has no backup"},
		{steps(`load = { writes_per_second = 1e9, for = "1s" }`), "f:12: writes_per_second is 1e+09, beyond the limit"},
		{steps(`load = { writes_per_second = 1000, for = "7d" }`), "f:12: this makes 604800000 writes"},
		{steps(web, `traffic = { sandbox = "web", requests_per_second = 1, for = "1s", edge = "ams-worker-1" }`), "f:15: traffic needs an edge"},
		{steps(web, `expect = { edge = "ams-edge-1", sandbox = "web" }`), "f:15: expect needs one of status"},
		{steps(web, `expect = { edge = "ams-worker-1", sandbox = "web", status = 200 }`), "f:15: ams-worker-1 has no edge role"},
		{steps(web, `expect = { converged = true, edge = "ams-edge-1" }`), "f:15: edge does not go with converged"},
		{steps(web, `expect = { client = "ams", sandbox = "web", status = 200 }`), "f:15: a client asks the anycast address"},
		{steps(web, `expect = { edge = "ams-edge-1", sandbox = "web", status = 503, error = "pasued" }`), `f:15: the edge has no error "pasued": did you mean paused?`},
		{steps(web, `expect = { failed_requests = 0 }`), "f:15: failed_requests counts the requests of traffic steps"},
		{steps(web, `expect = { sandbox = "web", cannot_reach = "wep.internal" }`), `f:15: no earlier step publishes "wep"`},
		{steps(web, `expect = { sandbox = "web", reaches = "https://pypi.org" }`), "f:15: reaches must be a host name"},
		{steps(`publish = { id = "web", worker = "ams", egress = '{}' }`), "f:12: egress must be a policy in JSON"},
		{steps(`expect = { query = "SELECT 1" }`), "f:12: expect lacks rows"},
		{steps(`freeze = { node = "ams-edge-1", service = "forwarder", for = "1s" }`), `f:12: ams-edge-1 has no service "forwarder"`},
		{mesh + "outbound_only = 2", "f:10: outbound_only says how many of the region's 1 workers"},
		{`regions = [{ name = "ams", workers = 1, outbound_only = 1 }]`, "f:1: the first node founds the mesh, and cannot be outbound-only"},
		{mesh + "confined = 2", "f:10: confined says how many of the region's 1 workers"},
		{`regions = [{ name = "ams", workers = 1, confined = 1 }]`, "f:1: the first node founds the mesh"},
		{steps(`overwrite = "ams-edge-1"`), "f:12: ams-edge-1 has no backup"},
		{steps(`kill = []`), "f:12: kill must be a node or a region"},
		{steps(`publish = "web"`), "f:12: publish lacks id and worker"},
		{mesh + "[[regions]]\nname = \"syd\"\nedges = -1", "f:12: edges must be a number, zero or more"},
		{"seed" + strings.Repeat(".a", 40_000) + " = 1", `f:1: unknown key "a"`},
		{strings.Repeat("#\n", maxFileSize), "at most 1 MiB"},
	} {
		if _, err := Parse("f", []byte(tt.file)); err == nil || !strings.Contains(err.Error(), tt.want) {
			t.Errorf("%.300s\ngave %v\nwant %s", strings.TrimPrefix(tt.file, mesh), err, tt.want)
		}
	}
}

func TestErrorCodesAreThoseOfTheManual(t *testing.T) {
	page, err := os.ReadFile("../../../docs/reference/errors.md")
	if err != nil {
		t.Fatal(err)
	}
	want := []string{"moved"} // described below the table
	for _, row := range regexp.MustCompile("(?m)^\\| `(\\w+)` \\| \\d{3} ").FindAllSubmatch(page, -1) {
		want = append(want, string(row[1]))
	}
	slices.Sort(want)
	want = slices.Compact(want)
	if !slices.Equal(errorCodes, want) {
		t.Errorf("errorCodes must be %q", want)
	}
}

func TestStepsAreOrderedByTimeAndGetTheirDefaults(t *testing.T) {
	s, err := Parse("f", []byte(`description = ""
	steps = [
		{ at = "1d 1h", unpublish = { id = "web" } },
		{ at = 0, `+web+` },
		{ at = "40 ms", move = { id = "web", worker = "sjc-worker-1" } },
	]`+"\n"+mesh))
	if err != nil {
		t.Fatal(err)
	}
	want := []Step{
		{Line: 4, Kind: "publish", Publish: &Publish{ID: "web", Worker: Names{"ams-worker-1"}}},
		{Line: 5, Kind: "move", At: Duration{40 * time.Millisecond}, Move: &Move{ID: "web", Worker: "sjc-worker-1", On: "sjc-worker-1"}},
		{Line: 3, Kind: "unpublish", At: Duration{25 * time.Hour}, Unpublish: &Change{ID: "web", On: "sjc-worker-1"}},
	}
	if !reflect.DeepEqual(s.Steps, want) {
		t.Errorf("got %+v", s.Steps)
	}
}

func TestALinkOverridesTheNetworkForItsPair(t *testing.T) {
	s, err := Parse("f", []byte(mesh+`
		[[regions]]
		name = "syd"
		edges = 1
		[network]
		delay = "40ms"
		loss = 0.1
		links = [{ between = ["syd", "ams"], delay = "140ms" }]`))
	if err != nil {
		t.Fatal(err)
	}
	for pair, want := range map[[2]string]Network{
		{"ams", "syd"}: {Delay: Duration{140 * time.Millisecond}, Loss: 0.1},
		{"sjc", "syd"}: {Delay: Duration{40 * time.Millisecond}, Loss: 0.1},
		{"ams", "ams"}: {Delay: Duration{250 * time.Microsecond}},
	} {
		if got := s.Network.Between(pair[0], pair[1]); got.Delay != want.Delay || got.Loss != want.Loss {
			t.Errorf("%v: got %+v", pair, got)
		}
	}
}

func TestEveryBuiltinReadsTheSameAsWindowsSavesIt(t *testing.T) {
	for _, name := range Builtins() {
		text, _ := Builtin(name)
		want, err := Parse(name, text)
		if err != nil {
			t.Fatal(err)
		}
		got, err := Parse(name, []byte("\ufeff"+strings.ReplaceAll(string(text), "\n", "\r\n")))
		if err != nil || !reflect.DeepEqual(got, want) || got.Description == "" {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, name := range Builtins() {
		text, _ := Builtin(name)
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		s, err := Parse("f", file)
		if err != nil {
			if !strings.HasPrefix(err.Error(), "f:") {
				t.Fatalf("the error names no place: %v", err)
			}
			return
		}
		if len(s.Nodes) == 0 || len(s.Nodes) > maxNodes || s.Duration() > 2*maxDuration {
			t.Fatalf("accepted %d nodes for %v", len(s.Nodes), s.Duration())
		}
	})
}

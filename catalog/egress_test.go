package catalog

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/activity"
	"github.com/sandmesh/sandmesh/internal/policy"
)

const closedPolicy = `{"default":"deny","allow":["pypi.org"]}`

// governing returns a mesh whose worker w1 governs 10.0.0.0/24.
func governing(t *testing.T) (*testMesh, *testNode) {
	m := newMesh(t)
	w1 := m.writer("w1")
	governed := policy.Worker{Networks: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/24")}, Private: []netip.Prefix{netip.MustParsePrefix("fd00::/8")}, DenyByDefault: true}
	w1.ok(w1.SetNodeInfo(t.Context(), NodeInfo{Level: TopLevel, Egress: governed}))
	w1.ok(w1.RaiseLevel(t.Context()))
	if got := must(w1.Reader().Node("w1")).Egress; !reflect.DeepEqual(got, governed) {
		t.Fatalf("the worker announces %v", got)
	}
	return m, w1
}

func TestEgressNeedsTheLevel(t *testing.T) {
	ams := newMesh(t).writer("ams")
	for column, value := range map[string]string{"egress": closedPolicy, "network": "n", "device": "tap0", "ports": `[{"port":1,"access":"internal"}]`} {
		if _, err := ams.trySQL(`INSERT INTO sandboxes (id, state, `+column+`) VALUES ('web', 'paused', ?)`, value); !errors.As(err, new(*LevelError)) {
			t.Errorf("%s: %v", column, err)
		}
	}
}

func TestAPolicyThatNothingWouldEnforceIsRefused(t *testing.T) {
	_, w1 := governing(t)
	w1.publish("web")
	w1.sql(`UPDATE sandboxes SET egress = ?`, closedPolicy)
	for change, field := range map[string]string{
		`target = '10.0.1.1'`: "egress",
		`worker = 'w2'`:       "egress",
		`egress = NULL, network = 'n', target = '10.0.1.1'`: "network",
		`egress = '{}'`: "egress",
		`egress = '{"default":"deny","allow":["*"]}'`: "egress",
		`device = 'a b'`:                     "device",
		`device = 'veth0/02:42'`:             "device",
		`device = '/02:42:ac:11:00:02'`:      "device",
		`device = 'veth0/02:42:AC:11:00:02'`: "device",
	} {
		_, err := w1.trySQL(`UPDATE sandboxes SET ` + change)
		wantField(t, err, field)
	}
	w1.ok(w1.SetNodeInfo(t.Context(), NodeInfo{Level: TopLevel}))
	w1.sql(`UPDATE sandboxes SET access = 'public'`)
	w1.sql(`UPDATE sandboxes SET state = 'paused'`)
	_, err := w1.trySQL(`UPDATE sandboxes SET state = 'running'`)
	wantField(t, err, "egress")
	_, err = w1.trySQL(`INSERT INTO projects (name, egress) VALUES ('p', '{"default":"deny","secrets":["x"]}')`)
	wantField(t, err, "egress")
}

func TestACeilingMayNotDenyAPrivateName(t *testing.T) {
	_, w1 := governing(t)
	w1.sql(`INSERT INTO projects (name, egress) VALUES ('p', '{"default":"allow","deny":["db.example"]}')`)
	for _, rule := range []string{"db.internal", "db.internal:5432", "*.internal"} {
		_, err := w1.trySQL(`UPDATE projects SET egress = ? WHERE name = 'p'`, `{"default":"allow","deny":["`+rule+`"]}`)
		wantField(t, err, "egress")
	}
}

func TestAReplaceThatKnowsNoEgressKeepsIt(t *testing.T) {
	_, w1 := governing(t)
	w1.sql(`INSERT INTO sandboxes (id, worker, target, egress, network, device, ports) VALUES ('web', 'w1', '10.0.0.1', ?, 'n', 'tap0', '[{"port":5432,"access":"internal"}]')`, closedPolicy)
	if port, _ := w1.sandbox("web").Port(5432); !port.Internal || w1.sql(`SELECT url FROM routes`)[0][0] != nil || must(w1.Reader().Routes(w1.row("web"))) != nil {
		t.Errorf("the port %+v is not internal, or has a URL", port)
	}
	if len(must(w1.Reader().Network(DefaultProject, "n"))) != 1 || len(must(w1.Reader().Network("acme", "n"))) != 0 {
		t.Error("the network has the wrong members")
	}
	for _, step := range [][2]string{
		{`REPLACE INTO sandboxes (id, worker, target) VALUES ('web', 'w1', '10.0.0.1')`, closedPolicy + " n tap0"},
		{`REPLACE INTO sandboxes (id, worker, target) VALUES ('web', 'w1', '10.0.0.2')`, closedPolicy + " n <nil>"},
		{`UPDATE sandboxes SET egress = NULL, network = NULL`, "<nil> <nil> <nil>"},
		{`UPDATE sandboxes SET device = 'tap0'`, "<nil> <nil> tap0"},
		{`UPDATE sandboxes SET target = '10.0.0.3'`, "<nil> <nil> tap0"},
		{`UPDATE sandboxes SET worker = 'w2'`, "<nil> <nil> <nil>"},
	} {
		w1.sql(step[0])
		if got := fmt.Sprint(w1.sql(`SELECT egress, network, device FROM sandboxes`)); got != "[["+step[1]+"]]" {
			t.Errorf("after %s: %s", step[0], got)
		}
	}
}

func TestAPolicyOutlivesAConcurrentMoveAndADisplacement(t *testing.T) {
	m, w1 := governing(t)
	w1.publish("web")
	if parts := w1.sandbox("web").Egress; parts != (Egress{}) {
		t.Errorf("a row with no policy has %+v", parts)
	}
	sjc := m.writer("sjc")
	w1.edit("web", func(c *SandboxRow) { c.Egress = closedPolicy })
	sjc.skew = time.Minute
	sjc.edit("web", func(c *SandboxRow) { c.Target, c.Access, c.Labels = "10.0.0.2", "public", `{"a":1}` })
	sjc.ok(sjc.tryPut(SandboxRow{ID: "next", Worker: "w1", Target: "10.0.0.2", Ports: "[3000]"}))
	converge(w1, sjc)
	w1.edit("web", func(c *SandboxRow) { c.Network = "n" })
	converge(w1, sjc)
	if s := sjc.sandbox("web"); s.Egress.Policy == nil || s.Egress.Network != "n" || !s.Access.Public || !s.Displaced(3000) {
		t.Errorf("the row is %+v", s)
	}
}

func TestOutboundBytesAreCountedApart(t *testing.T) {
	billing := withUsage(newMesh(t).writer("billing"))
	billing.publish("web")
	life := billing.sandbox("web").Life
	billing.ok(billing.RecordUsage(t.Context(), UsageReport{Counter: 1, Usage: []Usage{{Sandbox: "web", Life: life, BytesIn: 1, BytesOut: 2}}}))
	for _, total := range []uint64{10, 30} {
		billing.ok(billing.RecordUsage(t.Context(), UsageReport{Counter: 3, Usage: []Usage{{Sandbox: "web", Life: life, EgressIn: total, EgressOut: 40}}}))
	}
	if a := must(billing.Reader().Activity("web")); a != (Activity{BytesIn: 1, BytesOut: 2, EgressIn: 30, EgressOut: 40}) {
		t.Errorf("the activity is %+v", a)
	}
	want := func(when, totals string) {
		t.Helper()
		if got := fmt.Sprint(billing.sql(`SELECT bytes_in, bytes_out, egress_in, egress_out FROM usage`)); got != totals {
			t.Errorf("%s the usage is %s", when, got)
		}
	}
	want("while it lives", "[[1 2 30 40]]")
	billing.unpublish("web")
	want("at its end", "[[1 2 30 40]]")
	billing.ok(billing.RecordUsage(t.Context(), UsageReport{Counter: 3, Usage: []Usage{{Sandbox: "web", Life: life, EgressIn: 35, EgressOut: 40}}}))
	billing.skew = time.Minute
	billing.ok(billing.tables.activity.Update(t.Context(), (*activity.Tx).Review))
	want("after a late count", "[[1 2 35 40]]")
}

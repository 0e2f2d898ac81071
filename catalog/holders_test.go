package catalog

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/activity"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// countBytes has a worker report bytes for a life, whether or not it has ever held it.
func (n *testNode) countBytes(s *Sandbox, bytes uint64) {
	n.t.Helper()
	report := UsageReport{Counter: uint64(n.cfg.Self.Name[1]) << 1, Usage: []Usage{{Sandbox: s.ID, Life: s.Life, BytesOut: bytes, LastActive: time.Now()}}}
	n.ok(n.RecordUsage(n.t.Context(), report))
}

// hear stores all the pages that another node has written itself.
func (n *testNode) hear(from *testNode) {
	n.t.Helper()
	pages := from.tables.activity
	must(pages.Outgoing(n.t.Context(), 1<<20))
	for bucket := range activity.Buckets {
		for _, head := range must(pages.Heads(bucket)) {
			signed, _, err := pages.Page(head.ID)
			n.ok(err)
			if page := must(activity.Parse(signed)); page.Verify(from.cfg.Self.Member) == nil {
				n.ok(n.tables.activity.Merge(n.t.Context(), []*activity.Signed{page}))
			}
		}
	}
}

func (n *testNode) wantBytes(id string, want uint64) {
	n.t.Helper()
	if got := must(n.Reader().Activity(id)).BytesOut; got != want {
		n.t.Errorf("%s counts %d bytes for %s, want %d", n.cfg.Self.Name, got, id, want)
	}
}

func (n *testNode) usageEvents() (payloads []string) {
	for _, c := range must(n.Changes(0, 0)) {
		if c.Event == UsageEvent {
			payloads = append(payloads, c.Payload)
		}
	}
	return payloads
}

// withConfinedWorkers tells a story of two writers and the confined workers w1, w2 and w3.
func withConfinedWorkers(t *testing.T, story func(home, far *testNode, workers []*testNode)) {
	synctest.Test(t, func(t *testing.T) {
		m := newMesh(t)
		home := m.writer("home")
		home.ok(home.RaiseLevel(t.Context()))
		var workers []*testNode
		for i := range 3 {
			workers = append(workers, m.member(identity.Grant{Name: fmt.Sprint("w", i+1), Roles: identity.Worker, Confined: true}))
		}
		story(home, m.writer("far"), workers)
	})
}

func TestBytesCountOnlyFromWorkersThatHeldTheRow(t *testing.T) {
	withConfinedWorkers(t, func(home, far *testNode, w []*testNode) {
		home.publish("web") // on w1
		web := home.sandbox("web")
		for i, bytes := range []uint64{1, 20, 300} {
			w[i].countBytes(web, bytes)
			home.hear(w[i])
		}
		home.wantBytes("web", 1)

		// A count may overtake the move that makes it good, and the old worker's last one may follow the move.
		home.edit("web", func(c *SandboxRow) { c.Worker = "w2" })
		home.wantBytes("web", 21)
		w[0].countBytes(web, 2)
		home.hear(w[0])
		home.wantBytes("web", 22)

		// This node never saw the row on w1.
		far.pull(home)
		for _, worker := range w {
			far.hear(worker)
		}
		far.wantBytes("web", 20)
		far.hear(home)
		far.wantBytes("web", 22)
	})
}

func TestAConfinedWorkerCannotKeepAnothersSandboxAwake(t *testing.T) {
	withConfinedWorkers(t, func(home, _ *testNode, w []*testNode) {
		home.publish("web")
		w[1].pull(home)
		w[1].ok(w[1].Touch(home.t.Context(), "web"))
		home.hear(w[1])
		if at := must(home.Reader().Activity("web")).LastActive; !at.IsZero() {
			t.Errorf("it was active at %v", at)
		}
	})
}

func TestADeletedSandboxIsBilledOnlyForItsHolders(t *testing.T) {
	withConfinedWorkers(t, func(home, far *testNode, w []*testNode) {
		home.run()
		far.run()
		home.publish("web")
		web := home.sandbox("web")
		home.unpublish("web")
		far.pull(home) // it sees the tombstone alone
		w[0].countBytes(web, 7)
		w[1].countBytes(web, 9000)
		for _, n := range []*testNode{home, far} {
			n.hear(w[0])
			n.hear(w[1])
		}
		far.hear(home)
		time.Sleep(time.Minute)
		want := fmt.Sprintf(`[{"life":"%x-%d","bytes_in":0,"bytes_out":7}]`, web.Life.Origin[:], web.Life.Number)
		check := func() {
			for _, n := range []*testNode{home, far} {
				if got := fmt.Sprint(n.usageEvents()); got != want {
					t.Errorf("%s has the events %s, want %s", n.cfg.Self.Name, got, want)
				}
			}
		}
		check()

		// Once the life is forgotten, a false count does not even raise it again.
		time.Sleep(61 * time.Minute)
		w[1].countBytes(web, 9001)
		home.hear(w[1])
		time.Sleep(time.Minute)
		check()
	})
}

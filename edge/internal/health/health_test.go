package health

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// members makes nodes whose names give their roles: "e1" is an edge, "w1" a worker, "ew1" both.
func members(names string) (nodes []catalog.Node) {
	for name := range strings.FieldsSeq(names) {
		var n catalog.Node
		n.Name, n.Serving = name, true
		if strings.Contains(name, "e") {
			n.Roles |= identity.Edge
		}
		if strings.Contains(name, "w") {
			n.Roles |= identity.Worker
		}
		nodes = append(nodes, n)
	}
	return nodes
}

func TestCutOff(t *testing.T) {
	for _, c := range []struct {
		story, all, live string
		want             bool
	}{
		{"isolated", "e1 e2 e3 w1", "e1", true},
		{"alone with a worker", "e1 e2 e3 w1 w2", "e1 w1", false},
		{"all workers are down", "e1 e2 e3 w1", "e1 e2 e3", false},
		{"a majority of edges", "e1 e2 e3 w1", "e1 e2", false},
		{"exactly half", "e1 e2 e3 e4 w1", "e1 e2", true},
		{"the only edge", "e1 w1", "e1", false},
		{"its own worker", "ew1 e2 e3", "ew1", false},
	} {
		live := func(name string) bool { return slices.Contains(strings.Fields(c.live), name) }
		if got := cutOff(members(c.all), live); got != c.want {
			t.Errorf("%s: cut off = %v, want %v", c.story, got, c.want)
		}
	}
}

// A world is what a Monitor on e1 sees.
type world struct {
	mu            sync.Mutex
	synced        bool
	nodes         []catalog.Node
	live, answers bool // for all the others: in gossip, and to a probe
}

func (w *world) see() world {
	w.mu.Lock()
	defer w.mu.Unlock()
	return world{synced: w.synced, nodes: slices.Clone(w.nodes), live: w.live, answers: w.answers}
}

func (w *world) Ready() (bool, error)           { return w.see().synced, nil }
func (w *world) Nodes() ([]catalog.Node, error) { return w.see().nodes, nil }

func TestAnEdgesLife(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{nodes: members("e1 e2 e3 w1"), live: true}
		m := New(Config{
			Self: "e1", Catalog: w, Serving: func() error { return nil }, Changed: func(*State) {},
			Live: func(string) bool { return w.see().live },
			Reaches: func(ctx context.Context, _ catalog.Node) bool {
				if w.see().answers {
					return true
				}
				<-ctx.Done()
				return false
			},
		})
		go m.Run(t.Context())
		after := func(story string, change func(), trouble error, healthy string) {
			t.Helper()
			w.mu.Lock()
			change()
			w.mu.Unlock()
			time.Sleep(2*probeTimeout + retryEvery)
			if s := m.State(); !errors.Is(s.Trouble, trouble) || strings.Join(s.Healthy(), " ") != healthy {
				t.Errorf("%s: %v with %q healthy, want %v with %q", story, s.Trouble, s.Healthy(), trouble, healthy)
			}
		}
		after("new", func() {}, ErrNotSynced, "")
		after("synced", func() { w.synced = true; m.Look() }, nil, "e1 e2 e3")
		after("another stops serving", func() { w.nodes[2].Serving = false; m.Reread() }, nil, "e1 e2")
		after("isolated", func() { w.live = false; m.Look() }, ErrCutOff, "")
		after("a forwarder answers without its node", func() { w.answers = true }, nil, "e1")
		after("and stops again", func() { w.answers = false }, ErrCutOff, "")
		after("healed", func() { w.live = true; m.Look() }, nil, "e1 e2")
		after("liveness alone reads no row", func() { w.nodes[0].Draining = true; m.Look() }, nil, "e1 e2")
		after("drained", m.Reread, ErrDraining, "e2")
		after("removed", func() { w.nodes = w.nodes[1:]; m.Reread() }, ErrRemoved, "e2")
		after("stopping", m.Withdraw, ErrStopping, "e2")
	})
}

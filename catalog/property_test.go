package catalog

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

var seeds = flag.Int("seeds", 7, "how many random histories to check")

// TestMergeOutcomes runs random writes on real stores, while pushes are lost,
// repeated and reordered, syncs are cut or overtaken, clocks jump, tombstones
// are collected and nodes restored. A model that shares no code with the merge
// says what every node must hold in the end.
func TestMergeOutcomes(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h := newHistory(t, uint64(seed))
				for range 200 {
					h.step()
					h.checkNoLifeReturns()
					h.checkAgreement()
				}
				converge(h.nodes...)
				h.checkOutcome()
				collect(h.nodes...)
				h.checkOutcome()
				for _, n := range h.nodes {
					if left := n.count(`SELECT count(*) FROM _rows WHERE state = 1`); left != 0 {
						t.Errorf("%s keeps %d tombstones", n.cfg.Self.Name, left)
					}
				}
			})
		})
	}
}

var historyIDs = []string{"a", "a", "a", "b", "b", "c", "d", "e"} // some are fought over, others rarely written

type history struct {
	t      *testing.T
	random *rand.Rand
	nodes  []*testNode

	inFlight []func(to *testNode) // pushes, each deliverable any number of times
	syncs    []func()             // answers that are still on their way
	floors   [][2]vector.Vector
	reported map[*testNode]vector.Vector
	backups  map[*testNode]string

	lives   map[string]*modelLife          // the latest life of each id
	showing map[*testNode]map[string]Stamp // what each node served after the last step
	ended   map[*testNode]map[Stamp]bool
}

// A modelLife holds, for each part, the sandbox as that part's winning write left it.
type modelLife struct {
	life                        Stamp
	deleted                     bool
	placement, access, settings *Sandbox
}

func newHistory(t *testing.T, seed uint64) *history {
	m := newMesh(t)
	h := &history{
		t: t, random: rand.New(rand.NewPCG(seed, 0)),
		nodes:    []*testNode{m.writer("ams"), m.writer("sjc"), m.writer("sin")},
		reported: map[*testNode]vector.Vector{}, backups: map[*testNode]string{},
		lives: map[string]*modelLife{}, showing: map[*testNode]map[string]Stamp{}, ended: map[*testNode]map[Stamp]bool{},
	}
	for _, n := range h.nodes {
		h.showing[n], h.ended[n] = map[string]Stamp{}, map[Stamp]bool{}
	}
	return h
}

func pick[T any](h *history, from []T) T { return from[h.random.IntN(len(from))] }

func (h *history) step() {
	time.Sleep(time.Duration(h.random.IntN(2)) * time.Millisecond) // half of the clocks tie
	i := h.random.IntN(len(h.nodes))
	n, peer := h.nodes[i], h.nodes[(i+1+h.random.IntN(len(h.nodes)-1))%len(h.nodes)]
	switch roll := h.random.IntN(100); {
	case roll < 35 && n.Ready():
		h.write(n, pick(h, historyIDs))
	case roll < 55 && len(h.inFlight) > 0:
		pick(h, h.inFlight[h.random.IntN(len(h.inFlight)):])(n)
	case roll < 68:
		n.pull(peer)
	case roll < 72:
		store, frames := n.Store, peer.answer(n.Replica().Request())
		frames = frames[:len(frames)-h.random.IntN(2)]
		h.syncs = append(h.syncs, func() {
			if n.Store == store {
				_, _ = n.receive(peer, frames) // a cut one fails
			}
		})
	case roll < 76 && len(h.syncs) > 0:
		h.syncs[0]()
		h.syncs = h.syncs[1:]
	case roll < 83 && n.Ready():
		h.report(n)
	case roll < 87 && len(h.floors) > 0:
		floor := pick(h, h.floors[len(h.floors)/2:])
		must(n.Replica().Collect(h.t.Context(), floor[0], floor[1]))
	case roll < 90 && n.Ready(): // a quiet moment, in which all tombstones go
		converge(append([]*testNode{n}, slices.Delete(slices.Clone(h.nodes), i, i+1)...)...)
		collect(h.nodes...)
	case roll < 93:
		n.skew = time.Duration(h.random.IntN(3)-1) * year
	case roll < 95:
		h.backups[n] = filepath.Join(h.t.TempDir(), "backup")
		n.ok(Backup(n.cfg.Path, h.backups[n]))
	case h.backups[n] != "" && peer.Ready():
		peer.pull(n) // a write that only the lost disk held is lost, which the model does not follow
		n.Close()
		must(Restore(n.cfg.Path, h.backups[n], n.cfg.Self, false))
		n.start()
		delete(h.reported, n)
		clear(h.showing[n])
		clear(h.ended[n])
	}
}

func (h *history) report(n *testNode) {
	h.reported[n] = n.Replica().Vector()
	if len(h.reported) < len(h.nodes) {
		return
	}
	least, most := h.reported[n], h.reported[n]
	for _, v := range h.reported {
		least, most = vector.Intersect(least, v), vector.Union(most, v)
	}
	h.floors = append(h.floors, [2]vector.Vector{least, most})
}

func (h *history) write(n *testNode, id string) {
	mark := h.random.IntN(250) + 1
	switch c, err := n.Reader().Row(id); {
	case errors.Is(err, ErrNotFound):
		n.publish(id)
	case mark%3 == 0:
		life := n.sandbox(id).Life
		n.unpublish(id)
		if model := h.lives[id]; model.life == life {
			model.deleted = true
		}
	default:
		if h.random.IntN(2) == 0 {
			c.Worker, c.Target = pick(h, []string{"w1", "w2"}), fmt.Sprint("10.0.0.", mark)
			c.State = pick(h, []string{"running", "paused"})
		}
		if h.random.IntN(3) == 0 {
			c.Access, c.Ports = pick(h, []string{"public", "private"}), fmt.Sprintf("[%d]", mark)
		}
		if h.random.IntN(3) == 0 {
			c.Labels, c.IdleTimeout = fmt.Sprintf(`{"n":%d}`, mark), int64(mark)
		}
		n.ok(n.tryPut(c))
	}
	for _, w := range n.Replica().Take() {
		h.inFlight = append(h.inFlight, func(to *testNode) { to.apply(n, w.Data) })
		if s, err := n.Reader().Sandbox(id); err == nil {
			h.record(s, w.Stamp)
		}
	}
}

func (h *history) record(s *Sandbox, write Stamp) {
	model := h.lives[s.ID]
	if model == nil || s.Life.After(model.life) {
		h.lives[s.ID] = &modelLife{life: s.Life, placement: s, access: s, settings: s}
		return
	}
	if s.Life != model.life {
		return
	}
	if s.Placement.Version.Stamp == write && s.Placement.Version.After(model.placement.Placement.Version) {
		model.placement = s
	}
	if s.Access.Stamp == write && write.After(model.access.Access.Stamp) {
		model.access = s
	}
	if s.Settings.Stamp == write && write.After(model.settings.Settings.Stamp) {
		model.settings = s
	}
}

func (h *history) checkNoLifeReturns() {
	for _, n := range h.nodes {
		now := map[string]Stamp{}
		for _, s := range append(must(n.Reader().OnWorker("w1")), must(n.Reader().OnWorker("w2"))...) {
			now[s.ID] = s.Life
			if h.ended[n][s.Life] {
				h.t.Fatalf("a life of %s came back on %s", s.ID, n.cfg.Self.Name)
			}
		}
		for id, life := range h.showing[n] {
			h.ended[n][life] = now[id] != life
		}
		h.showing[n] = now
	}
}

// checkAgreement checks that the nodes which have seen every write so far serve the same lives.
func (h *history) checkAgreement() {
	for _, a := range h.nodes {
		for _, b := range h.nodes {
			if !a.Ready() || a.Replica().Digest() != b.Replica().Digest() || !h.sawAll(a) {
				continue
			}
			if !maps.Equal(h.showing[a], h.showing[b]) {
				h.t.Fatalf("%s serves %v and %s serves %v", a.cfg.Self.Name, h.showing[a], b.cfg.Self.Name, h.showing[b])
			}
		}
	}
}

func (h *history) sawAll(n *testNode) bool {
	return !slices.ContainsFunc(h.nodes, func(m *testNode) bool { return !n.Replica().Vector().Covers(m.Replica().Vector()) })
}

func (h *history) checkOutcome() {
	var ids []string
	for _, id := range slices.Compact(slices.Clone(historyIDs)) {
		model := h.lives[id]
		if model == nil || model.deleted {
			continue
		}
		ids = append(ids, id)
		want := Sandbox{ID: id, Life: model.life, Project: DefaultProject, Placement: model.placement.Placement, Access: model.access.Access, Settings: model.settings.Settings}
		want.Losses = h.nodes[0].sandbox(id).Losses
		for _, n := range h.nodes {
			if got := n.sandbox(id); fmt.Sprint(*got) != fmt.Sprint(want) {
				h.t.Fatalf("%s holds\n%+v, want\n%+v", n.cfg.Self.Name, *got, want)
			}
		}
	}
	first := h.nodes[0]
	for _, n := range h.nodes {
		n.wantIDs(ids...)
		if got, want := fmt.Sprint(n.sql(`SELECT * FROM sandboxes`)), fmt.Sprint(first.sql(`SELECT * FROM sandboxes`)); got != want {
			h.t.Fatalf("the public tables differ:\n%s\n%s", got, want)
		}
		if n.Replica().Digest() != first.Replica().Digest() {
			h.t.Fatalf("the digests of %s and %s differ", n.cfg.Self.Name, first.cfg.Self.Name)
		}
	}
}

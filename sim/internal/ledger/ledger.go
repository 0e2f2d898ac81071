// Package ledger notes what every node holds and when it came to hold it, and
// judges that against the promised outcomes of merging. It knows nothing of how
// writes travel: whatever one node has shown is a committed write, and in the
// end every node must hold it or something that wins over it.
package ledger

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"
)

// A Check is one of the promises that every run tests.
type Check string

// The checks.
const (
	Agreement    Check = "all nodes agree after healing"
	Durability   Check = "no acknowledged write is lost"
	Deletion     Check = "no deleted row returns"
	Privacy      Check = "no row turns public unless a write said so"
	Routing      Check = "no request reaches the wrong sandbox, or one twice"
	Currency     Check = "a node that calls itself current is so"
	Availability Check = "no node stops by itself"
)

// Checks lists them all.
func Checks() []Check {
	return []Check{Agreement, Durability, Deletion, Privacy, Routing, Currency, Availability}
}

// A Violation is a broken promise.
type Violation struct {
	Check Check
	Text  string
}

func violation(check Check, format string, args ...any) *Violation {
	return &Violation{check, fmt.Sprintf(format, args...)}
}

// A Ledger is safe for concurrent use. Nodes are known by their index.
type Ledger struct {
	// ReadOnly has the nodes from which no other takes a route. Set it before the first call.
	ReadOnly map[int]bool

	names []string

	mu      sync.Mutex
	rows    map[string]*history
	writes  []*write       // in order of commit
	allowed map[string]int // see AllowPublic
	lostAt  map[int]int    // how many writes there were when a node's disk was last replaced
}

// A history is all that is known of one id.
type history struct {
	merged State    // of all that any node has shown
	views  []*State // by node; each points into states
	states map[State]*State
	writes map[writeName]bool
	open   []*write // those that some node has yet to show
}

type write struct {
	row       *history
	state     State
	origin    int
	committed time.Duration
	arrived   []time.Duration // by node
	missing   int
}

// never is the arrival time of a write that has not arrived.
const never = time.Duration(1<<63 - 1)

// New returns an empty ledger for the named nodes.
func New(names []string) *Ledger {
	return &Ledger{names: names, rows: map[string]*history{}, allowed: map[string]int{}, lostAt: map[int]int{}}
}

// See notes that a node holds s for an id at a time. It returns what is wrong with that, if anything.
func (l *Ledger) See(at time.Duration, node int, id string, s State) *Violation {
	l.mu.Lock()
	defer l.mu.Unlock()
	h := l.rows[id]
	if h == nil {
		if s == (State{}) {
			return nil
		}
		h = &history{views: make([]*State, len(l.names)), states: map[State]*State{}, writes: map[writeName]bool{}}
		l.rows[id] = h
	}
	before := h.view(node)
	if s == (State{}) {
		// A collected tombstone leaves nothing, and so does a row that a full copy drops.
		s = h.tombstoneOver(before)
	}
	if !s.covers(before) && l.stranded(h, node) {
		h.forget(node)
		before = State{}
	}
	wrong := cmp.Or(l.judge(node, id, before, s, h.merged), l.exposure(node, id, h, s))
	if _, known := h.states[s]; !known {
		h.states[s] = &s
		l.noteWrites(at, node, h, s)
	}
	h.views[node], h.merged = h.states[s], merge(h.merged, s)
	h.arrive(at, node, s)
	return wrong
}

// arrive notes that the writes which s covers show on a node.
func (h *history) arrive(at time.Duration, node int, s State) {
	h.open = slices.DeleteFunc(h.open, func(w *write) bool {
		if w.arrived[node] == never && s.covers(w.state) {
			w.arrived[node] = at
			w.missing--
		}
		return w.missing == 0
	})
}

func (h *history) view(node int) State {
	if h == nil || h.views[node] == nil {
		return State{}
	}
	return *h.views[node]
}

// tombstoneOver returns the delete that explains why a node that held before now
// holds nothing, or the zero State if there was none.
func (h *history) tombstoneOver(before State) (earliest State) {
	if !before.Live() {
		return before
	}
	for s := range h.states {
		if s.Ended && s.covers(before) && (!earliest.Ended || earliest.covers(s)) {
			earliest = s
		}
	}
	return earliest
}

// judge requires that a node only ever moves forward.
func (l *Ledger) judge(node int, id string, before, now, merged State) *Violation {
	name := l.names[node]
	switch {
	case now.contradicts(merged):
		return violation(Agreement, "one write of %s is %s on %s and %s elsewhere", id, now.contrast(merged), name, merged.contrast(now))
	case now.covers(before):
		return nil
	case before.Ended && now.Live():
		return violation(Deletion, "%s was deleted on %s and is back, %s", id, name, now)
	}
	return violation(Durability, "%s on %s went back from %s to %s", id, name, before.contrast(now), now.contrast(before))
}

func (l *Ledger) noteWrites(at time.Duration, origin int, h *history, s State) {
	for name, state := range s.writes() {
		if h.writes[name] {
			continue
		}
		w := &write{row: h, state: state, origin: origin, committed: at, arrived: make([]time.Duration, len(l.names))}
		for node := range w.arrived {
			w.arrived[node] = at
			if !h.view(node).covers(state) {
				w.arrived[node] = never
				w.missing++
			}
		}
		h.writes[name] = true
		h.open, l.writes = append(h.open, w), append(l.writes, w)
	}
	for node := range h.views {
		if s.Ended && h.view(node) == (State{}) {
			h.arrive(at, node, s) // a node that never had the row already looks as it should
		}
	}
}

// Forget notes that a node's disk was replaced. What it alone held may now be lost.
func (l *Ledger) Forget(node int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lostAt[node] = len(l.writes)
	for _, h := range l.rows {
		h.forget(node)
	}
}

func (h *history) forget(node int) {
	h.views[node], h.merged = nil, State{}
	for other := range h.views {
		h.merged = merge(h.merged, h.view(other))
	}
}

// stranded reports whether a read-only node holds what every writer has lost, and so may give it up.
func (l *Ledger) stranded(h *history, node int) bool {
	for other := range h.views {
		if !l.ReadOnly[other] && h.view(other).covers(h.view(node)) {
			return false
		}
	}
	return l.ReadOnly[node]
}

// View returns what a node was last seen to hold for an id.
func (l *Ledger) View(node int, id string) State {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.rows[id].view(node)
}

// Buried reports whether the latest life of an id has ended, and the node knows it.
func (l *Ledger) Buried(node int, id string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	h := l.rows[id]
	return h != nil && h.merged.Ended && h.view(node) == h.merged
}

// Behind reports whether a node lacks a write that another has held since some time. A write from
// before the other lost its disk does not count, since it is not known when that came to hold it again.
//
// A node that shows no row lacks only the writes of the life that the other shows. Of an earlier
// life it may hold the tombstone, which no feed announces where the row was never served, or have collected that.
func (l *Ledger) Behind(node, other int, since time.Duration) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.ContainsFunc(l.writes[l.lostAt[other]:], func(w *write) bool {
		held, theirs := w.row.view(node), w.row.view(other)
		lacks := !held.covers(w.state) && (held.Live() || theirs.Live() && theirs.Life == w.state.Life)
		return lacks && w.arrived[other] <= since && theirs.covers(w.state)
	})
}

// IDs lists every id that any node has shown.
func (l *Ledger) IDs() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.rows))
}

// Disagreement returns a row that two of the nodes hold differently, or nil.
func (l *Ledger) Disagreement(nodes []int) *Violation {
	return l.first(nodes, func(id string, h *history, node int) *Violation {
		a, b := h.view(nodes[0]), h.view(node)
		if a == b || !a.Live() && !b.Live() {
			return nil
		}
		return violation(Agreement, "%s is %s on %s but %s on %s", id, a.contrast(b), l.names[nodes[0]], b.contrast(a), l.names[node])
	})
}

// Undeleted returns a deleted row that one of the nodes still holds, or nil.
func (l *Ledger) Undeleted(nodes []int) *Violation {
	return l.first(nodes, func(id string, h *history, node int) *Violation {
		if !h.merged.Ended || !h.view(node).Live() {
			return nil
		}
		return violation(Deletion, "%s was deleted, but is %s on %s", id, h.view(node), l.names[node])
	})
}

// Lost returns a write that one of the nodes lacks though nothing wins over it, or nil.
func (l *Ledger) Lost(nodes []int) *Violation {
	return l.first(nodes, func(id string, h *history, node int) *Violation {
		held := h.view(node)
		if !h.merged.Live() || held.covers(h.merged) {
			return nil
		}
		return violation(Durability, "%s should be %s, but %s holds %s", id, h.merged.contrast(held), l.names[node], held.contrast(h.merged))
	})
}

// first returns the violation with the lowest id, so that a report is stable.
func (l *Ledger) first(nodes []int, judge func(id string, h *history, node int) *Violation) *Violation {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(l.rows)) {
		for _, node := range nodes {
			if wrong := judge(id, l.rows[id], node); wrong != nil {
				return wrong
			}
		}
	}
	return nil
}

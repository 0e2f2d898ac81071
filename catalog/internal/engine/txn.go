package engine

import (
	"maps"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// A Txn is one write transaction. Its state replaces the engine's when it commits.
type Txn struct {
	View
	engine *Engine
	state  State

	seen   vector.Vector // the origins whose entry in the vector has changed
	floor  vector.Vector
	raised bool // the floor has changed
	writes []Write
	hooks  []hook

	batching  bool // see [Txn.Batch]
	unindexed []shownWrite

	receipt *Receipt // of the running job; nil before the first
	shared  bool     // other jobs are in the transaction too
	marked  bool     // the running job has opened its savepoint
}

// A hook keeps memory outside the engine in step with the file.
type hook struct{ committed, undone func() }

// Ready reports whether the first sync is done, as of this transaction.
func (t *Txn) Ready() bool { return t.state.Ready }

// BecomeReady notes that the first sync is done, and tells readers to forget what they have cached.
func (t *Txn) BecomeReady() {
	if !t.state.Ready {
		t.state.Ready = true
		t.engine.Tables.Synced(t)
		t.Feed(Change{Table: Everything})
	}
}

// BecomeUnready notes that the rows must not be served, and tells readers to forget what they have cached.
func (t *Txn) BecomeUnready() {
	if t.state.Ready {
		t.state.Ready = false
		t.Feed(Change{Table: Everything})
	}
}

// Finally arranges for one of two functions to run: committed once what has been
// written so far is on disk, or undone if it is rolled back. Either may be nil.
func (t *Txn) Finally(committed, undone func()) {
	t.hooks = append(t.hooks, hook{committed, undone})
}

func (t *Txn) committed() {
	for _, h := range t.hooks {
		if h.committed != nil {
			h.committed()
		}
	}
	t.hooks = nil
}

// undoTo undoes all hooks but the first n, latest first.
func (t *Txn) undoTo(n int) {
	for _, h := range slices.Backward(t.hooks[n:]) {
		if h.undone != nil {
			h.undone()
		}
	}
	t.hooks = t.hooks[:n]
}

// run runs a job, and in a shared transaction undoes its local writes if it fails.
func (t *Txn) run(j *job) {
	before, writes, hooks := t.state, len(t.writes), len(t.hooks)
	t.receipt, t.marked = &j.receipt, false
	j.err = j.run(t)
	j.receipt.Cursor = t.state.Cursor
	if t.marked && j.err != nil {
		t.Exec(`ROLLBACK TO job`)
		t.state, t.writes = before, t.writes[:writes]
		t.undoTo(hooks)
	}
	if t.marked {
		t.Exec(`RELEASE job`)
	}
}

// savepoint precedes each local write. It opens the job's savepoint, if the job needs one.
func (t *Txn) savepoint() {
	if t.shared && !t.marked {
		t.marked = true
		t.Exec(`SAVEPOINT job`)
	}
}

// Spans returns an origin's entry in the vector, as of this transaction.
func (t *Txn) Spans(o vector.Origin) vector.Spans {
	if head := t.state.Head; o == head.Origin && head.Number > 0 {
		return vector.Spans{{First: 1, Last: head.Number}}
	}
	if spans, ok := t.seen[o]; ok {
		return spans
	}
	return t.engine.seen[o]
}

// Has reports whether this node has seen one write, as of this transaction.
func (t *Txn) Has(o vector.Origin, number uint64) bool { return t.Spans(o).Has(number) }

// See adds another origin's writes to the vector. This boot's own are numbered here alone.
func (t *Txn) See(o vector.Origin, spans vector.Spans) {
	if seen := t.Spans(o); o != t.state.Head.Origin && seen.Lacks(spans) > 0 {
		t.seen[o] = seen.Union(spans)
	}
}

// Forget takes other nodes' writes out of the vector and the floor.
func (t *Txn) Forget(writes vector.Vector) {
	for o, spans := range writes {
		if o != t.state.Head.Origin {
			t.seen[o] = t.Spans(o).Without(spans)
		}
	}
	t.floor = vector.Without(t.floor, writes) // persist writes the floor of each origin in seen
}

// UnderFloor reports whether a write lies under the floor.
func (t *Txn) UnderFloor(write row.Stamp) bool { return t.floor.Has(write.Origin, write.Number) }

// RaiseFloor adds writes to the floor.
func (t *Txn) RaiseFloor(to vector.Vector) {
	if !t.floor.Covers(to) {
		t.floor, t.raised = vector.Union(t.floor, to), true
	}
}

// persist writes what the transaction has kept in memory.
func (t *Txn) persist() {
	e, was, now := t.engine, t.engine.state, t.state
	if now.Head != was.Head {
		t.seen[now.Head.Origin] = t.Spans(now.Head.Origin)
	}
	changed := t.seen
	if t.raised {
		changed = maps.Clone(t.seen)
		for o, spans := range t.floor {
			if !slices.Equal(spans, e.floor[o]) {
				changed[o] = t.Spans(o)
			}
		}
	}
	for o, spans := range changed {
		t.Exec(`REPLACE INTO _origins VALUES (?, ?, ?)`, o[:], spans.Append(nil), t.floor[o].Append(nil))
	}
	if now.Clock != was.Clock || now.Ready != was.Ready {
		t.Exec(`UPDATE _meta SET clock = ?, ready = ?`, int64(now.Clock), now.Ready)
	}
	if now.Cursor > maxFeed && now.Cursor/feedSlack != was.Cursor/feedSlack {
		t.Exec(`DELETE FROM _feed WHERE cursor <= ?`, now.Cursor-maxFeed)
	}
}

package engine

import (
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// A Txn is one write transaction. Its state replaces the engine's when it commits.
type Txn struct {
	View
	Vector TxnVector

	engine  *Engine
	began   time.Time
	changed int64 // the connection's count of written rows, as it began
	state   State
	writes  []Write
	hooks   hooks
	index   writeIndex
	changes feedBuffer

	receipt  *Receipt // of the running job; nil before the first
	shared   bool     // other jobs are in the transaction too
	marked   bool     // the running job has opened its savepoint
	finished bool     // the running job can no longer fail
}

func newTxn(e *Engine) *Txn {
	t := &Txn{View: View{Conn: e.conn}, engine: e, began: time.Now(), changed: e.conn.ChangedInAll(), state: e.state}
	t.Vector = TxnVector{engine: e, head: &t.state.Head, seen: vector.Vector{}, floor: e.floor}
	return t
}

// A hook keeps memory outside the engine in step with the file.
type hook struct{ committed, undone func() }

// hooks are those of one transaction, in order.
type hooks []hook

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

func (hs *hooks) commit() {
	for _, h := range *hs {
		if h.committed != nil {
			h.committed()
		}
	}
	*hs = nil
}

// undoTo undoes all but the first n, latest first.
func (hs *hooks) undoTo(n int) {
	for _, h := range slices.Backward((*hs)[n:]) {
		if h.undone != nil {
			h.undone()
		}
	}
	*hs = (*hs)[:n]
}

// run runs a job, and in a shared transaction undoes its local writes if it fails.
func (t *Txn) run(j *job) {
	before, writes, hooked := t.state, len(t.writes), len(t.hooks)
	t.receipt, t.marked, t.finished = &j.receipt, false, false
	j.err = j.run(t)
	j.receipt.Cursor = t.state.Cursor
	if t.finished && t.shared && j.err != nil {
		t.Fail(j.err)
	}
	if t.marked && j.err != nil {
		t.Exec(`ROLLBACK TO job`)
		t.state, t.writes, t.index, t.changes = before, t.writes[:writes], nil, nil
		t.hooks.undoTo(hooked)
	}
	if t.marked {
		t.Exec(`RELEASE job`)
	}
}

// savepoint precedes each local write. It opens the job's savepoint, if the job needs one.
func (t *Txn) savepoint() {
	if t.shared && !t.marked && !t.finished {
		t.marked = true
		t.flush() // so that all which is buffered from here on is this job's
		t.Exec(`SAVEPOINT job`)
	}
}

// Finish says that the running job will not fail. Its further writes then need no savepoint, for
// which SQLite copies each page that they touch. If it fails all the same, the whole commit does.
func (t *Txn) Finish() { t.finished = true }

// Delay is how long the transaction has kept another write waiting, leaving aside those of [Engine.WriteInBackground].
func (t *Txn) Delay() time.Duration {
	queued, ok := t.engine.queue.oldestForeground()
	if !ok {
		return 0
	}
	return min(time.Since(queued), time.Since(t.began))
}

// flush inserts what the transaction has buffered for _writes and _feed.
func (t *Txn) flush() {
	t.index.flush(&t.View)
	t.changes.flush(&t.View)
}

// persist writes what the transaction has kept in memory.
func (t *Txn) persist() {
	t.flush()
	t.Vector.persist(&t.View)
	// Each commit that writes must move the file's position, or a copy from before it would pass
	// for the file. One that counts bytes or collects tombstones neither feeds nor stamps anything.
	was := t.engine.state
	if t.state.Clock == was.Clock && t.state.Cursor == was.Cursor && t.Conn.ChangedInAll() != t.changed {
		t.Observe(was.Clock + 1)
	}
	now := t.state
	if now.Clock != was.Clock || now.Ready != was.Ready {
		t.Exec(`UPDATE _meta SET clock = ?, ready = ?`, int64(now.Clock), now.Ready)
	}
	if now.Cursor > maxFeed && now.Cursor/feedSlack != was.Cursor/feedSlack {
		t.Exec(`DELETE FROM _feed WHERE cursor <= ?`, now.Cursor-maxFeed)
	}
}

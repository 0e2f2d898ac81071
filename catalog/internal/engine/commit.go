package engine

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// MaxOutbox bounds the local writes that wait to be pushed. Peers pull the rest.
	MaxOutbox = 8192

	lockWait     = 5 * time.Second // of each write, for another program's write lock
	maxLockPause = 100 * time.Millisecond
)

// A Write is one local write, ready to be pushed.
type Write struct {
	Stamp   row.Stamp
	Table   row.Table
	Data    []byte   // the whole row as the write left it
	Workers []string // that must hear of it at once
}

// A Receipt says what one call of [Engine.Write] did.
type Receipt struct {
	Stamps  []row.Stamp // a node that has seen these shows the rows that were written, changed or not
	Workers []string    // that those rows concern, sorted
	Cursor  int64       // the feed holds the changes up to here
}

// Write calls run once in a transaction, and returns when that is on disk. Many
// calls share one commit, so run must not block.
//
// If run fails, its local writes are undone, and the other calls go on. What it
// merged from other nodes is not undone, so a run that merges must fail only
// before it does so, or through [View.Fail], which fails the whole commit.
func (e *Engine) Write(ctx context.Context, run func(*Txn) error) (Receipt, error) {
	return e.submit(ctx, &job{run: run})
}

// WriteAlone is like [Engine.Write], but shares its transaction with no other call.
func (e *Engine) WriteAlone(ctx context.Context, run func(*Txn) error) (Receipt, error) {
	return e.submit(ctx, &job{run: run, alone: true})
}

// WriteInBackground is like [Engine.Write], for a call that may wait long: see [Txn.Delay].
func (e *Engine) WriteInBackground(ctx context.Context, run func(*Txn) error) (Receipt, error) {
	return e.submit(ctx, &job{run: run, background: true})
}

// submit queues a job and returns once it is on disk. There is no writer
// goroutine: whichever caller gets the turn commits for all who wait.
func (e *Engine) submit(ctx context.Context, j *job) (Receipt, error) {
	if err := ctx.Err(); err != nil {
		return Receipt{}, err
	}
	j.done = make(chan struct{})
	if !e.queue.push(j) {
		e.Metrics.Refused("queue_full")
		return Receipt{}, ErrBusy
	}
	for cancelled := ctx.Done(); ; {
		select {
		case <-j.done:
			return j.receipt, j.err
		case e.turn <- struct{}{}:
			e.lead(ctx, j)
		case <-cancelled:
			if e.queue.remove(j) {
				return Receipt{}, ctx.Err()
			}
			cancelled = nil // it is being committed, and the caller must learn the outcome
		}
	}
}

// lead commits one group, unless the caller's own job is done, and gives the turn back.
func (e *Engine) lead(ctx context.Context, own *job) {
	defer func() { <-e.turn }()
	select {
	case <-own.done:
		return
	default:
	}
	// The callers of a shared commit have only just been woken. Those that write again at once
	// would miss this commit by microseconds, and every other commit would serve a few.
	if e.lastShared {
		runtime.Gosched()
	}
	group, err := e.begin(ctx)
	e.lastShared = len(group) > 1
	if len(group) == 0 && err != nil {
		return // ctx has ended, and the next leader tries for the others
	}
	defer func() {
		for _, j := range group {
			j.err = cmp.Or(err, j.err)
			if j.err != nil {
				j.receipt = Receipt{}
			}
			close(j.done)
		}
	}()
	if err == nil {
		err = errAbandoned // stands if a job panics
		err = e.commit(group)
	}
	e.noteOutcome(err)
}

var errAbandoned = errors.New("the write was rolled back, because one that shared its commit panicked; try again")

// begin takes the write lock, and returns the jobs to commit; with an error, the jobs that fail by it.
//
// It waits in Go, as SQLite's own wait would stop virtual time. Each job waits
// lockWait for another program's lock, counted from when the job was queued or the
// lock was first met, whichever is later. So the waits of queued jobs overlap, and do not add up.
func (e *Engine) begin(ctx context.Context) ([]*job, error) {
	if e.conn == nil {
		return e.queue.takeGroup(), ErrClosed
	}
	for pause := time.Millisecond; ; pause = min(2*pause, maxLockPause) {
		err := StorageError(e.conn.Exec(`BEGIN IMMEDIATE`))
		if !errors.Is(err, ErrLocked) {
			e.lockedSince = time.Time{}
			return e.queue.takeGroup(), err
		}
		if e.lockedSince.IsZero() {
			e.lockedSince = time.Now()
		}
		if cutoff := time.Now().Add(-lockWait); !e.lockedSince.After(cutoff) {
			if expired := e.queue.takeQueuedBy(cutoff); len(expired) > 0 {
				return expired, err
			}
		}
		if !wait.Sleep(ctx, pause) {
			return nil, ctx.Err()
		}
	}
}

// commit runs a group in the open transaction. Its error is one of storage, and fails them all.
func (e *Engine) commit(group []*job) error {
	e.idleTicks = 0
	t := newTxn(e)
	defer func() {
		if e.conn.InTransaction() {
			_ = e.conn.Exec(`ROLLBACK`) // the error that led here is the one to report
		}
		t.hooks.undoTo(0)
	}()
	e.checkNotRestored(&t.View)
	if t.Err != nil {
		return t.Err
	}
	if err := e.Tables.Begin(t); err != nil {
		return err
	}
	t.shared = len(group) > 1
	for _, j := range group {
		t.run(j)
		if t.Err != nil || j.err != nil && !t.shared {
			return t.Err
		}
	}
	t.persist()
	t.Exec(`COMMIT`)
	if t.Err != nil {
		return t.Err
	}
	t.hooks.commit()
	e.publish(t)
	e.acceptMain(false)
	e.Readers.reached.raise(e.position())
	e.Metrics.committed(len(group))
	return nil
}

// publish makes a committed transaction known to the rest of the process.
func (e *Engine) publish(t *Txn) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for o, spans := range t.Vector.seen {
		e.digest.Toggle(o, e.seen[o])
		e.digest.Toggle(o, spans)
		e.count += e.seen[o].Lacks(spans) - spans.Lacks(e.seen[o])
		e.seen[o] = spans
		if len(spans) == 0 {
			delete(e.seen, o)
		}
	}
	if t.state.Cursor != e.state.Cursor {
		close(e.advanced)
		e.advanced = make(chan struct{})
	}
	if written := int(t.state.Head.Number - e.state.Head.Number); written > 0 {
		queued := min(len(t.writes), MaxOutbox-len(e.outbox))
		e.outbox = append(e.outbox, t.writes[:queued]...)
		e.Metrics.wrote(written, written-queued)
		select {
		case e.written <- struct{}{}:
		default:
		}
	}
	e.state, e.floor = t.state, t.Vector.floor
}

// noteOutcome keeps the latest fault of storage, and logs when it changes.
func (e *Engine) noteOutcome(err error) {
	if errors.Is(err, ErrClosed) {
		return
	}
	e.mu.Lock()
	was := e.fault
	e.fault = err
	e.mu.Unlock()
	switch {
	case err != nil:
		e.Metrics.failed(err)
		e.file.noteDamage(err)
		if was == nil || was.Error() != err.Error() {
			e.Log.Error("the catalog cannot be written", "err", err)
		}
	case was != nil:
		e.Log.Info("the catalog can be written again")
	}
}

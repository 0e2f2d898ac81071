package catalog

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

const (
	maxQueue  = 4096    // jobs that wait for a commit
	maxGroup  = 512     // jobs in one commit
	maxOutbox = 8192    // local writes that wait to be pushed; peers pull the rest
	maxFeed   = 1 << 17 // entries that the feed keeps
	feedSlack = 1024    // the feed is trimmed once in this many entries

	lockWait     = 5 * time.Second // for another program's write lock
	maxLockPause = 100 * time.Millisecond
)

// state is what the store keeps in memory of the file's content, the vectors aside.
type state struct {
	ready    bool
	clock    uint64
	head     Stamp // this origin's latest write
	cursor   int64
	naming   *naming
	hasLinks bool // false spares every new sandbox a search for its links
	deletes  int  // tombstones stored since the start
}

// A job is one caller's share of a transaction.
type job struct {
	run   func(*txn) error
	alone bool // it may end the transaction, so it shares none

	done   chan struct{}
	result Result
	err    error
}

// A txn is one write transaction. Its state replaces the store's when it commits.
type txn struct {
	view
	state
	store *Store

	seen   vector.Vector // the origins whose entry in the vector has changed
	floor  vector.Vector
	raised bool // the floor has changed
	writes []Write

	result *Result // of the running job
	shared bool    // other jobs are in the transaction too
	marked bool    // the running job has opened its savepoint

	draining   bool // rows come from the public tables
	lenient    bool // and another program has committed them
	keepPublic bool // deletes leave the public tables alone
}

// submit queues a job and returns once it is on disk. There is no writer
// goroutine: whichever caller gets the turn commits for all who wait.
func (s *Store) submit(ctx context.Context, j *job) (Result, error) {
	if err := ctx.Err(); err != nil {
		return Result{}, err
	}
	j.done = make(chan struct{})
	s.mu.Lock()
	full := len(s.queue) >= maxQueue
	if !full {
		s.queue = append(s.queue, j)
	}
	s.mu.Unlock()
	if full {
		s.metrics.refused("queue_full")
		return Result{}, ErrBusy
	}
	for cancelled := ctx.Done(); ; {
		select {
		case <-j.done:
			return j.result, j.err
		case s.turn <- struct{}{}:
			s.lead(ctx, j)
		case <-cancelled:
			if s.withdraw(j) {
				return Result{}, ctx.Err()
			}
			cancelled = nil // it is being committed, and the caller must learn the outcome
		}
	}
}

func (s *Store) withdraw(j *job) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.Index(s.queue, j)
	if i >= 0 {
		s.queue = slices.Delete(s.queue, i, i+1)
	}
	return i >= 0
}

// nextGroup takes the jobs of one commit off the queue.
func (s *Store) nextGroup() []*job {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := min(len(s.queue), 1)
	for n < min(len(s.queue), maxGroup) && !s.queue[0].alone && !s.queue[n].alone {
		n++
	}
	group := slices.Clone(s.queue[:n])
	s.queue = slices.Delete(s.queue, 0, n)
	return group
}

// lead commits one group, unless the caller's own job is done, and gives the turn back.
func (s *Store) lead(ctx context.Context, own *job) {
	defer func() { <-s.turn }()
	select {
	case <-own.done:
		return
	default:
	}
	err := s.begin(ctx)
	if err != nil && ctx.Err() != nil {
		return // the next leader tries for the others
	}
	group := s.nextGroup()
	defer func() {
		for _, j := range group {
			if j.err = cmp.Or(err, j.err); j.err != nil {
				j.result = Result{}
			}
			close(j.done)
		}
	}()
	if err == nil {
		err = errAbandoned // stands if a job panics
		err = s.commit(group)
	}
	s.noteOutcome(err)
}

var errAbandoned = errors.New("the write was rolled back, because one that shared its commit panicked; try again")

// begin takes the write lock. It waits in Go, as SQLite's own wait would stop virtual time.
func (s *Store) begin(ctx context.Context) error {
	if s.conn == nil {
		return ErrClosed
	}
	var waited time.Duration
	for pause := time.Millisecond; ; pause = min(2*pause, maxLockPause) {
		err := storageError(s.conn.Exec(`BEGIN IMMEDIATE`))
		if !errors.Is(err, ErrLocked) || waited >= lockWait {
			return err
		}
		if !sleep(ctx, pause) {
			return ctx.Err()
		}
		waited += pause
	}
}

// commit runs a group in the open transaction. Its error is one of storage, and fails them all.
func (s *Store) commit(group []*job) error {
	defer func() {
		if s.conn.InTransaction() {
			_ = s.conn.Exec(`ROLLBACK`) // the error that led here is the one to report
		}
	}()
	s.idleTicks = 0
	t := &txn{view: view{conn: s.conn}, state: s.state, store: s, seen: vector.Vector{}, floor: s.floor}
	// What another program wrote is drained first, or a remote row could overwrite it unseen.
	if err := t.drain(true); err != nil {
		return err
	}
	t.shared = len(group) > 1
	for _, j := range group {
		if t.runJob(j); t.err != nil || j.err != nil && !t.shared {
			return t.err
		}
	}
	t.persist()
	if t.exec(`COMMIT`); t.err != nil {
		return t.err
	}
	s.publish(t)
	s.metrics.committed(len(group))
	return nil
}

// runJob runs a job, and in a shared transaction undoes it if it fails. Only
// local writes are undone: a job that changes a vector fails by storage alone.
func (t *txn) runJob(j *job) {
	before, writes := t.state, len(t.writes)
	t.result, t.marked = &j.result, false
	j.err = j.run(t)
	j.result.Cursor = t.cursor
	if t.marked && j.err != nil {
		t.exec(`ROLLBACK TO job`)
		t.state, t.writes = before, t.writes[:writes]
	}
	if t.marked {
		t.exec(`RELEASE job`)
	}
}

// mark precedes each local write. It opens the job's savepoint, if the job needs one.
func (t *txn) mark() {
	if t.shared && !t.marked {
		t.marked = true
		t.exec(`SAVEPOINT job`)
	}
}

// spansOf returns an origin's entry in the vector, as of this transaction.
func (t *txn) spansOf(o Origin) vector.Spans {
	if o == t.head.Origin && t.head.Number > 0 {
		return vector.Spans{{First: 1, Last: t.head.Number}}
	}
	if spans, ok := t.seen[o]; ok {
		return spans
	}
	return t.store.seen[o]
}

// persist writes what the transaction has kept in memory.
func (t *txn) persist() {
	s := t.store
	if t.head != s.head {
		t.seen[s.origin] = t.spansOf(s.origin)
	}
	changed := t.seen
	if t.raised {
		changed = maps.Clone(t.seen)
		for o, spans := range t.floor {
			if !slices.Equal(spans, s.floor[o]) {
				changed[o] = t.spansOf(o)
			}
		}
	}
	for o, spans := range changed {
		t.exec(`REPLACE INTO _origins VALUES (?, ?, ?)`, o[:], spans.Append(nil), t.floor[o].Append(nil))
	}
	if t.clock != s.clock || t.ready != s.ready {
		t.exec(`UPDATE _meta SET clock = ?, ready = ?`, int64(t.clock), t.ready)
	}
	if t.cursor > maxFeed && t.cursor/feedSlack != s.cursor/feedSlack {
		t.exec(`DELETE FROM _feed WHERE cursor <= ?`, t.cursor-maxFeed)
	}
}

// publish makes a committed transaction known to the rest of the process.
func (s *Store) publish(t *txn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for o, spans := range t.seen {
		s.digest.Toggle(o, s.seen[o])
		s.digest.Toggle(o, spans)
		s.count += s.seen[o].Lacks(spans)
		s.seen[o] = spans
	}
	if t.cursor != s.cursor {
		close(s.advanced)
		s.advanced = make(chan struct{})
	}
	if written := int(t.head.Number - s.head.Number); written > 0 {
		queued := min(len(t.writes), maxOutbox-len(s.outbox))
		s.outbox = append(s.outbox, t.writes[:queued]...)
		s.metrics.wrote(written, written-queued)
		select {
		case s.written <- struct{}{}:
		default:
		}
	}
	s.state, s.floor = t.state, t.floor
}

// noteOutcome keeps the latest fault of storage for Status, and logs when it changes.
func (s *Store) noteOutcome(err error) {
	if errors.Is(err, ErrClosed) {
		return
	}
	s.mu.Lock()
	was := s.fault
	s.fault = err
	s.mu.Unlock()
	switch {
	case err != nil:
		s.metrics.failed(err)
		s.noteDamage(err)
		if was == nil || was.Error() != err.Error() {
			s.log.Error("the catalog cannot be written", "err", err)
		}
	case was != nil:
		s.log.Info("the catalog can be written again")
	}
}

// sleep reports whether the time passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}

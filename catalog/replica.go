package catalog

import (
	"context"
	"maps"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// maxSpans bounds the gaps that pushes can leave in one origin's numbers.
	// Beyond it a write is merged but not noted, until a sync fills the gaps.
	maxSpans = 256
	// maxCollect bounds one transaction of a collection, in rows.
	maxCollect = 8192
)

// A Replica is the side of a [Store] that faces other nodes. It is for catalog/gossip.
type Replica Store

// Replica returns the store's side that faces other nodes.
func (s *Store) Replica() *Replica { return (*Replica)(s) }

// A Write is one local write, ready to be pushed.
type Write struct {
	Stamp   Stamp
	Table   Table
	Data    []byte   // the whole row as the write left it
	Workers []string // a sandbox's worker before and after
}

// Applied says what became of another node's rows.
type Applied struct {
	Fresh   int // held a write that was new here
	Refused int // were malformed, or not their sender's to write
}

// Written signals that [Replica.Take] has writes. It is for one consumer.
func (r *Replica) Written() <-chan struct{} { return r.written }

// Take returns the committed local writes since the last call, in order. Under
// load some are left out; peers learn of them from [Replica.Head], and pull them.
func (r *Replica) Take() []Write {
	r.mu.Lock()
	defer r.mu.Unlock()
	writes := r.outbox
	r.outbox = nil
	return writes
}

// Head is this boot's latest write. Before the first, only its Origin is set.
func (r *Replica) Head() Stamp { return (*Store)(r).snapshot().head }

// Cursor is the position of the feed's latest change.
func (r *Replica) Cursor() int64 { return (*Store)(r).Cursor() }

func (r *Replica) spans(o Origin) vector.Spans {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.seen[o]
}

// Has reports whether this node has seen one write.
func (r *Replica) Has(o Origin, number uint64) bool { return r.spans(o).Has(number) }

// Covers reports whether this node has seen all of an origin's writes up to a number.
func (r *Replica) Covers(o Origin, number uint64) bool { return r.spans(o).Head() >= number }

// Digest is a hash of the vector: nodes that have seen the same writes have the same.
func (r *Replica) Digest() [16]byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.digest
}

// Count is how many writes this node has seen.
func (r *Replica) Count() uint64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.count
}

// Tombstones reports whether any tombstone awaits collection.
func (r *Replica) Tombstones(context.Context) (bool, error) {
	r.mu.Lock()
	deletes, none := r.deletes, r.deletes == r.noneAt
	r.mu.Unlock()
	if none { // finding none means reading all of _writes, so that is done once
		return false, nil
	}
	some, err := read(r.reader, func(v *view) (bool, error) {
		return v.number(`SELECT 1 FROM _writes WHERE tombstone LIMIT 1`) != 0, nil
	})
	if err == nil && !some {
		r.mu.Lock()
		r.noneAt = deletes
		r.mu.Unlock()
	}
	return some, err
}

// Vector returns the writes that this node has seen.
func (r *Replica) Vector() vector.Vector {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.seen)
}

// Floor returns the writes whose tombstones this node may have dropped.
func (r *Replica) Floor() vector.Vector {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.floor)
}

// Member is [identity.Mesh.Member] with a cache.
func (r *Replica) Member(cert []byte) (identity.Member, error) {
	return r.proofs.member(r.self.Mesh, string(cert))
}

// An arrival is a row from another node that has been let in.
type arrival struct {
	*row.Row
	data string
}

// admit judges a row by itself and its sender alone. Routes are taken from
// writers only; a read-only member speaks for its own signed rows.
func (r *Replica) admit(sender identity.Member, a arrival) bool {
	table := Table(a.Table)
	var reason string
	switch {
	case sender.ReadOnly && (!signed(table) || !originOf(a.Life.Origin, sender.Key)):
		reason = "read_only_sender"
	case signed(table) && r.proofs.verify(r.self.Mesh, a.Row, a.data) != nil:
		reason = "bad_signature"
	case table == Everything || table == Events || !signed(table) && table <= removals && a.Cert+a.Signature != "":
		reason = "malformed_row"
	default:
		return true
	}
	r.metrics.refused(reason)
	return false
}

// Apply merges pushed writes, and returns once they are on disk. The caller has
// checked that signer signed them. A removed signer gets [ErrRemoved].
func (r *Replica) Apply(ctx context.Context, signer identity.Member, writes [][]byte) (Applied, error) {
	var applied Applied
	arrivals := make([]arrival, 0, len(writes))
	for _, write := range writes {
		a := arrival{data: string(write)}
		var err error
		if a.Row, err = row.Parse(a.data); err != nil {
			r.metrics.refused("malformed_row")
		}
		if err != nil || !r.admit(signer, a) {
			applied.Refused++
		} else if !shownBy(a.Row, r.Has) {
			arrivals = append(arrivals, a)
		}
	}
	if len(arrivals) == 0 {
		return applied, nil
	}
	err := r.receive(ctx, signer, func(t *txn) {
		for _, a := range arrivals {
			if t.merge(a) {
				applied.Fresh++
				t.note(a.Newest())
				if !a.Live() { // the insert may never come, and this node must know the life once the tombstone is gone
					t.note(a.Life)
				}
			}
		}
	})
	if err != nil {
		return Applied{}, err
	}
	return applied, nil
}

// receive runs a job on what another node sent.
func (r *Replica) receive(ctx context.Context, sender identity.Member, run func(*txn)) error {
	_, err := (*Store)(r).submit(ctx, &job{run: func(t *txn) error {
		if t.removed(sender.Key.String()) {
			r.metrics.refused("removed_sender")
			return ErrRemoved
		}
		run(t)
		return nil
	}})
	return err
}

// shownBy reports whether has holds every write that a row shows.
func shownBy(r *row.Row, has func(Origin, uint64) bool) bool {
	return !slices.ContainsFunc(r.Stamps(), func(s row.Stamp) bool { return !has(s.Origin, s.Number) })
}

func (t *txn) has(o Origin, number uint64) bool { return t.spansOf(o).Has(number) }

// note adds a pushed write to the vector.
func (t *txn) note(s row.Stamp) {
	if spans := t.spansOf(s.Origin).Union(vector.One(s.Number)); len(spans) <= maxSpans && s.Origin != t.store.origin {
		t.seen[s.Origin] = spans
	}
}

// merge joins another node's row with the one held, and reports whether it showed a new write.
func (t *txn) merge(a arrival) (fresh bool) {
	if shownBy(a.Row, t.has) {
		return false
	}
	table := Table(a.Table)
	if table != Nodes { // only its author outbids a node's row, so a read-only worker needs no say in our clock
		t.observe(max(a.Newest().Clock, a.Life.Clock))
	}
	was := t.load(table, a.Key)
	now := row.Merge(was.Row, a.Row)
	switch {
	case now == was.Row:
		return true
	case now.Live() && (was.Row == nil || was.Life != now.Life) && t.has(now.Life.Origin, now.Life.Number):
		return true // this node saw the life begin and no longer holds it: it was deleted
	case table == Nodes && t.removed(a.Key):
		return true
	case now != a.Row:
		// Valid parts always fit together, but those of two invalid rows may not.
		if a.data = string(now.Append(nil)); len(a.data) > row.MaxSize {
			t.store.metrics.refused("oversize_merge")
			return true
		}
	}
	t.save(was, now, a.data)
	t.store.metrics.remote.Inc()
	if table == Nodes && t.store.info != nil && a.Key == t.store.self.Key.String() {
		if err := t.assertOwnRow(); err != nil {
			t.store.log.Error("this node's own row is out of date", "err", err)
		}
	}
	return true
}

// Collect raises the floor to least, which every member has seen, and drops the
// tombstones under it. It does so only if this node has seen most, which is all
// that any writer had seen by then: no update of a deleted life is still on its way.
func (r *Replica) Collect(ctx context.Context, least, most vector.Vector) (done bool, err error) {
	s := (*Store)(r)
	s.mu.Lock()
	due := s.ready && s.seen.Covers(most) && s.seen.Covers(least)
	s.mu.Unlock()
	if !due {
		return false, nil
	}
	for more := true; more && err == nil; {
		_, err = s.submit(ctx, &job{run: func(t *txn) error {
			t.raiseFloor(least)
			more = t.collect(least) == maxCollect
			return nil
		}})
	}
	return err == nil, err
}

func (t *txn) raiseFloor(to vector.Vector) {
	if !t.floor.Covers(to) {
		t.floor, t.raised = vector.Union(t.floor, to), true
	}
}

// collect empties _writes of the given writes, with their tombstones, and returns how many it took.
func (t *txn) collect(least vector.Vector) (n int) {
	for o, spans := range least {
		for _, span := range spans {
			var last int64
			t.while(`SELECT number, tombstone, tbl, key FROM _writes WHERE origin = ? AND number BETWEEN ? AND ?`, func(s *sqlite.Stmt) bool {
				if last = s.Int(0); s.Bool(1) {
					t.exec(`DELETE FROM _rows WHERE tbl = ? AND key = ? AND state = 1`, s.Int(2), s.Text(3))
					t.store.metrics.collected.Inc()
				}
				n++
				return n < maxCollect
			}, o[:], int64(span.First), int64(span.Last))
			if last > 0 {
				t.exec(`DELETE FROM _writes WHERE origin = ? AND number BETWEEN ? AND ?`, o[:], int64(span.First), last)
			}
			if n == maxCollect {
				return n
			}
		}
	}
	return n
}

package engine

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// maxClock is as far as another node can push this one's clock: some time after
// the year 3000. A row that is stamped beyond it can still be outbid, but only it.
const maxClock = row.MaxClock / 2

// An Index is the values by which a served row can be found beside its key. Each table gives them its own meaning.
type Index struct{ Owner, Tag, Login sqlite.Nullable }

// NextStamp returns the stamp that a local write over the row was would get. Was may be nil.
func (t *Txn) NextStamp(was *row.Row) row.Stamp {
	wall := min(uint64(max(t.engine.Now().UnixMilli(), 0)), maxClock>>16) << 16
	clock := max(wall, t.state.Clock+1, was.Newest().Clock+1)
	if was != nil {
		clock = max(clock, was.Life.Clock+1)
	}
	return row.Stamp{Clock: clock, Origin: t.state.Head.Origin, Number: t.state.Head.Number + 1}
}

// Observe raises the hybrid clock.
func (t *Txn) Observe(clock uint64) { t.state.Clock = max(t.state.Clock, min(clock, maxClock)) }

// Originate stores a local write, which carries the next stamp, and queues it for
// the peers. The named workers are among the first to get it.
func (t *Txn) Originate(was Stored, now *row.Row, workers []string) error {
	stamp, data := now.Newest(), now.Append(make([]byte, 0, 256))
	switch {
	case len(data) > row.MaxSize:
		return fmt.Errorf("%w: the row takes %d bytes, and may take %d", ErrTooLarge, len(data), row.MaxSize)
	case stamp.Clock > row.MaxClock:
		return fmt.Errorf("%s was last written at the end of time and cannot change; use another name", now.Key)
	}
	t.savepoint()
	t.state.Head = stamp
	t.Observe(stamp.Clock)
	if len(t.writes) < MaxOutbox {
		t.writes = append(t.writes, Write{Stamp: stamp, Table: now.Table, Data: data, Workers: workers})
	}
	t.Report(workers, stamp)
	t.Save(was, now, string(data))
	return t.Err
}

// Report adds writes, and the workers that they concern, to the running job's receipt.
func (t *Txn) Report(workers []string, stamps ...row.Stamp) {
	if t.receipt == nil {
		return
	}
	t.receipt.Stamps = append(t.receipt.Stamps, stamps...)
	for _, w := range workers {
		if i, found := slices.BinarySearch(t.receipt.Workers, w); !found {
			t.receipt.Workers = slices.Insert(t.receipt.Workers, i, w)
		}
	}
}

// Receipt returns what the running job has reported so far, without a cursor.
func (t *Txn) Receipt() Receipt { return *t.receipt }

// Save replaces was by now, whose encoding is data. Every change of a row, local or remote, passes here.
func (t *Txn) Save(was Stored, now *row.Row, data string) {
	t.reindex(was.Row, now)
	t.engine.Tables.Replaced(t, now.Table, now.Key, was.Row, now)
	state, index := t.materialize(now)
	if state != Served && was.Served() {
		t.engine.Tables.Retract(t, now.Table, now.Key)
	}
	if state == Tombstone {
		t.state.Deletes++
	}
	t.Upsert(`INSERT OR IGNORE INTO _rows (tbl, key, state, owner, tag, login, data) VALUES (?, ?, ?, ?, ?, ?, ?)`,
		`UPDATE _rows SET state = ?3, owner = ?4, tag = ?5, login = ?6, data = ?7 WHERE tbl = ?1 AND key = ?2`, was.Row != nil,
		int(now.Table), now.Key, int(state), index.Owner, index.Tag, index.Login, sqlite.Blob(data))
	if state == Served || was.Served() {
		t.engine.Tables.Changed(t, now.Table, now.Key, was, Stored{now, state})
	}
}

func (t *Txn) materialize(r *row.Row) (RowState, Index) {
	if !r.Live() {
		return Tombstone, Index{}
	}
	index, err := t.engine.Tables.Materialize(t, r)
	if err != nil {
		t.engine.Metrics.Refused("unserved_row")
		t.engine.Log.Warn("a row is kept and relayed, but not served", "table", r.Table, "key", r.Key, "err", err)
		return Unserved, Index{}
	}
	return Served, index
}

// Drop forgets a row and leaves no tombstone.
func (t *Txn) Drop(was Stored) {
	t.reindex(was.Row, nil)
	t.engine.Tables.Replaced(t, was.Table, was.Key, was.Row, nil)
	t.engine.Tables.Retract(t, was.Table, was.Key)
	t.Exec(`DELETE FROM _rows WHERE tbl = ? AND key = ?`, int(was.Table), was.Key)
	if was.Served() {
		t.engine.Tables.Changed(t, was.Table, was.Key, was, Stored{})
	}
}

// reindex keeps _writes in step with the writes that a row shows.
func (t *Txn) reindex(was, now *row.Row) {
	before, after := was.Stamps(), now.Stamps()
	for _, s := range before {
		if !slices.Contains(after, s) {
			t.indexWrites() // it may be among them
			t.Exec(`DELETE FROM _writes WHERE origin = ? AND number = ?`, s.Origin[:], int64(s.Number))
		}
	}
	for _, s := range after {
		// A tombstone is indexed even under the floor, since collection finds it here.
		if !slices.Contains(before, s) && (!now.Live() || !t.floor.Has(s.Origin, s.Number)) {
			t.unindexed = append(t.unindexed, shownWrite{s, now})
		}
	}
	if !t.batching {
		t.indexWrites()
	}
}

// A shownWrite is an entry of _writes.
type shownWrite struct {
	row.Stamp
	in *row.Row
}

// Batch calls save, which merges many rows. They come in the order of their keys, which
// is random in _writes. So that table is brought up to date afterwards, in its own order.
func (t *Txn) Batch(save func()) {
	t.batching = true
	save()
	t.batching = false
	t.indexWrites()
}

func (t *Txn) indexWrites() {
	slices.SortFunc(t.unindexed, func(a, b shownWrite) int {
		if a.Origin != b.Origin {
			return bytes.Compare(a.Origin[:], b.Origin[:])
		}
		return cmp.Compare(a.Number, b.Number)
	})
	for _, w := range t.unindexed {
		t.Exec(`REPLACE INTO _writes VALUES (?, ?, ?, ?, ?)`, w.Origin[:], int64(w.Number), int(w.in.Table), w.in.Key, !w.in.Live())
	}
	t.unindexed = t.unindexed[:0]
}

// Collect empties _writes of up to limit of the given writes, with their tombstones, and returns how many it took.
func (t *Txn) Collect(writes vector.Vector, limit int) (n int) {
	for o, spans := range writes {
		for _, span := range spans {
			var last int64
			t.While(`SELECT number, tombstone, tbl, key FROM _writes WHERE origin = ? AND number BETWEEN ? AND ?`, func(s *sqlite.Stmt) bool {
				last = s.Int(0)
				if s.Bool(1) && !t.engine.Tables.KeepsTombstone(row.Table(s.Int(2)), s.Text(3)) {
					t.Exec(`DELETE FROM _rows WHERE tbl = ? AND key = ? AND state = 1`, s.Int(2), s.Text(3))
					t.engine.Metrics.collected.Inc()
				}
				n++
				return n < limit
			}, o[:], int64(span.First), int64(span.Last))
			if last > 0 {
				t.Exec(`DELETE FROM _writes WHERE origin = ? AND number BETWEEN ? AND ?`, o[:], int64(span.First), last)
			}
			if n == limit {
				return n
			}
		}
	}
	return n
}

package engine

import (
	"fmt"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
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

// A LocalWrite is a row that carries the next stamp, and is fit to be stored.
type LocalWrite struct {
	was     Stored
	now     *row.Row
	data    []byte
	workers []string
}

// NewLocalWrite checks the write that replaces was by now. The named workers are among the first to get it.
func NewLocalWrite(was Stored, now *row.Row, workers []string) (LocalWrite, error) {
	data := now.Append(make([]byte, 0, 256))
	switch {
	case len(data) > row.MaxSize:
		return LocalWrite{}, fmt.Errorf("%w: the row takes %d bytes, and may take %d", ErrTooLarge, len(data), row.MaxSize)
	case now.Newest().Clock > row.MaxClock:
		return LocalWrite{}, fmt.Errorf("%s was last written at the end of time and cannot change; use another name", now.Key)
	}
	return LocalWrite{was, now, data, workers}, nil
}

// Originate stores a local write, and queues it for the peers. Only storage can fail it.
func (t *Txn) Originate(w LocalWrite) {
	stamp := w.now.Newest()
	t.savepoint()
	t.state.Head = stamp
	t.Observe(stamp.Clock)
	if len(t.writes) < MaxOutbox {
		t.writes = append(t.writes, Write{Stamp: stamp, Table: w.now.Table, Data: w.data, Workers: w.workers})
	}
	t.Report(w.workers, stamp)
	t.Save(w.was, w.now, string(w.data))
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

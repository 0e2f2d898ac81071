package engine

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// maxUnindexed bounds a [writeIndex].
const maxUnindexed = 1 << 16

// A writeIndex holds the entries that a transaction has yet to insert into _writes. A sync
// brings rows in the order of their keys, which is random there, so they are sorted first.
type writeIndex []shownWrite

// A shownWrite is an entry of _writes.
type shownWrite struct {
	row.Stamp
	in *row.Row
}

var insertWrites = newBulkInsert(`REPLACE INTO _writes VALUES`, 5)

func (w *writeIndex) flush(v *View) {
	entries := *w
	slices.SortFunc(entries, func(a, b shownWrite) int {
		if a.Origin != b.Origin {
			return bytes.Compare(a.Origin[:], b.Origin[:])
		}
		return cmp.Compare(a.Number, b.Number)
	})
	insertWrites.run(v, len(entries), func(args []any, i int) []any {
		e := &entries[i]
		return append(args, e.Origin[:], int64(e.Number), int(e.in.Table), e.in.Key, !e.in.Live())
	})
	*w = entries[:0]
}

// reindex keeps _writes in step with the writes that a row shows.
func (t *Txn) reindex(was, now *row.Row) {
	before, after := was.Stamps(), now.Stamps()
	for _, s := range before {
		if !slices.Contains(after, s) {
			t.index.flush(&t.View) // it may be among them
			t.Exec(`DELETE FROM _writes WHERE origin = ? AND number = ?`, s.Origin[:], int64(s.Number))
		}
	}
	for _, s := range after {
		// A tombstone is indexed even under the floor, since collection finds it here.
		if !slices.Contains(before, s) && (!now.Live() || !t.Vector.UnderFloor(s)) {
			t.index = append(t.index, shownWrite{s, now})
		}
	}
	if len(t.index) >= maxUnindexed {
		t.index.flush(&t.View)
	}
}

// Collect empties _writes of up to limit of the given writes, with their tombstones, and returns how many it took.
func (t *Txn) Collect(writes vector.Vector, limit int) (n int) {
	t.index.flush(&t.View)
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

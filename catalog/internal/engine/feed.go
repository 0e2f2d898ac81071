package engine

import (
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

const (
	// MaxChanges bounds one batch of changes.
	MaxChanges = 4096

	maxFeed   = 1 << 17 // entries that the feed keeps
	feedSlack = 1024    // the feed is trimmed once in this many entries
)

// Everything is the table of a change which says that any row may have changed.
const Everything row.Table = 0

// A Change is one entry of the change feed. It names a row to read again.
type Change struct {
	Cursor  int64
	Table   row.Table
	Key     string
	Deleted bool
	Event   string // of an event only: its type, such as idle or node_down
	Payload string // of an event only: a JSON object, or empty
}

// Feed appends a change, at the next cursor.
func (t *Txn) Feed(c Change) {
	t.state.Cursor++
	c.Cursor = t.state.Cursor
	t.changes = append(t.changes, c)
	if len(t.changes) == bulkRows {
		t.changes.flush(&t.View)
	}
}

// A feedBuffer holds the changes that a transaction has yet to insert into _feed.
type feedBuffer []Change

var insertChanges = newBulkInsert(`INSERT OR FAIL INTO _feed VALUES`, 6) // an error fails the commit, so the statement need not undo itself

func (f *feedBuffer) flush(v *View) {
	changes := *f
	insertChanges.run(v, len(changes), func(args []any, i int) []any {
		c := &changes[i]
		return append(args, c.Cursor, int(c.Table), c.Key, c.Deleted, sqlite.Nullable(c.Event), sqlite.Nullable(c.Payload))
	})
	*f = changes[:0]
}

// LastCursor is the position of the feed's latest change.
func (v *View) LastCursor() int64 { return v.Number(`SELECT max(cursor) FROM _feed`) }

// Changes returns up to limit changes that follow a cursor, or [ErrCursor] if some are no longer kept.
func (v *View) Changes(after int64, limit int) (changes []Change, err error) {
	if limit <= 0 || limit > MaxChanges {
		limit = MaxChanges
	}
	v.While(`SELECT cursor, tbl, key, deleted, event, payload FROM _feed WHERE cursor > ? ORDER BY cursor`, func(s *sqlite.Stmt) bool {
		changes = append(changes, Change{s.Int(0), row.Table(s.Int(1)), s.Text(2), s.Bool(3), s.Text(4), s.Text(5)})
		return len(changes) < limit
	}, after)
	if len(changes) > 0 && changes[0].Cursor != after+1 || len(changes) == 0 && after != v.LastCursor() {
		return nil, ErrCursor
	}
	return changes, nil
}

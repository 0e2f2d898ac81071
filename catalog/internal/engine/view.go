package engine

import (
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// A View reads and writes the file through one connection. Its first error
// sticks: later calls do nothing, and whoever made the view checks Err at the end.
type View struct {
	Conn *sqlite.Conn
	Err  error

	withheld *Withholding // nil shows every row
}

// A RowState is the state column of _rows.
type RowState int

// The states. Their values are stored.
const (
	Served    RowState = iota
	Tombstone          // kept until the floor passes it
	Unserved           // fails a check of this build; kept and relayed
)

// A Stored row is one of _rows. Its Row is nil if there is none.
type Stored struct {
	*row.Row
	State RowState
}

// Served reports whether there is a live row that passes its checks.
func (s Stored) Served() bool { return s.Row != nil && s.State == Served }

// LiveRow returns the row, or nil for a tombstone.
func (s Stored) LiveRow() *row.Row {
	if s.Live() {
		return s.Row
	}
	return nil
}

// Fail sets the view's error, unless it has one.
func (v *View) Fail(err error) {
	if v.Err == nil {
		v.Err = StorageError(err)
	}
}

// Exec runs a statement.
func (v *View) Exec(query string, args ...any) { v.While(query, nil, args...) }

// Upsert writes one row by an INSERT OR IGNORE or by an UPDATE, which take the same arguments.
// Exists is a guess, which decides only which is tried first.
//
// REPLACE would say that in one statement. But on a table with an index SQLite then prepares to undo
// half of it, by copying each page that it touches to a statement journal, which costs more than the write.
func (v *View) Upsert(insert, update string, exists bool, args ...any) {
	first, second := insert, update
	if exists {
		first, second = update, insert
	}
	v.Exec(first, args...)
	if v.Err == nil && v.Conn.Changed() == 0 {
		v.Exec(second, args...)
	}
}

// While visits a query's rows until visit returns false.
func (v *View) While(query string, visit func(*sqlite.Stmt) bool, args ...any) {
	if v.Err == nil {
		v.Fail(v.Conn.Each(query, visit, args...))
	}
}

// Each visits all of a query's rows.
func (v *View) Each(query string, visit func(*sqlite.Stmt), args ...any) {
	v.While(query, func(s *sqlite.Stmt) bool { visit(s); return v.Err == nil }, args...)
}

// Number returns the first column of the first row, or 0.
func (v *View) Number(query string, args ...any) (n int64) {
	v.While(query, func(s *sqlite.Stmt) bool { n = s.Int(0); return false }, args...)
	return n
}

// Parse decodes a stored row. It returns nil for one that is withheld, and else only with the view's error set.
func (v *View) Parse(data string) *row.Row {
	r, err := row.Parse(data)
	if err != nil {
		v.Fail(damaged(err))
		return nil
	}
	if v.Withholds(r.Table, r.Key, r) {
		return nil
	}
	return r
}

// Load reads one row, in whatever state.
func (v *View) Load(table row.Table, key string) (stored Stored) {
	v.While(`SELECT data, state FROM _rows WHERE tbl = ? AND key = ?`, func(s *sqlite.Stmt) bool {
		stored = Stored{v.Parse(s.Text(0)), RowState(s.Int(1))}
		return false
	}, int(table), key)
	return stored
}

// Rows runs a query whose first column is the data of _rows.
func (v *View) Rows(query string, args ...any) (rows []*row.Row) {
	v.Each(query, func(s *sqlite.Stmt) {
		if r := v.Parse(s.Text(0)); r != nil {
			rows = append(rows, r)
		}
	}, args...)
	return rows
}

// All returns a table's served rows, by key.
func (v *View) All(table row.Table) []*row.Row {
	return v.Rows(`SELECT data FROM _rows WHERE tbl = ? AND state = 0 ORDER BY key`, int(table))
}

// Owned returns the served rows with the given [Index.Owner], by key.
func (v *View) Owned(table row.Table, owner string) []*row.Row {
	return v.Rows(`SELECT data FROM _rows INDEXED BY _rows_by_owner WHERE tbl = ? AND owner = ? ORDER BY key`, int(table), owner)
}

// Logged reports whether SQL has written to a public table since the log was last drained.
func (v *View) Logged() bool { return v.Number(`SELECT 1 FROM _log LIMIT 1`) != 0 }

// Seen reports whether the file's vector holds a write.
func (v *View) Seen(write row.Stamp) (seen bool) {
	v.Each(`SELECT seen FROM _origins WHERE origin = ?`, func(s *sqlite.Stmt) {
		seen = v.spans(s.Raw(0)).Has(write.Number)
	}, write.Origin[:])
	return seen
}

// Vectors returns the file's version vector and its floor.
func (v *View) Vectors() (seen, floor vector.Vector) {
	seen, floor = vector.Vector{}, vector.Vector{}
	v.Each(`SELECT origin, seen, floor FROM _origins`, func(s *sqlite.Stmt) {
		var o vector.Origin
		copy(o[:], s.Raw(0))
		if spans := v.spans(s.Raw(1)); len(spans) > 0 {
			seen[o] = spans
		}
		if spans := v.spans(s.Raw(2)); len(spans) > 0 {
			floor[o] = spans
		}
	})
	return seen, floor
}

func (v *View) spans(encoded []byte) vector.Spans {
	spans, _, err := vector.ParseSpans(encoded)
	if err != nil {
		v.Fail(damaged(err))
	}
	return spans
}

package catalog

import (
	"cmp"
	"fmt"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// A view reads and writes the file through one connection. Its first error
// sticks: later calls do nothing, and whoever made the view checks err at the end.
type view struct {
	conn *sqlite.Conn
	err  error
}

// A rowState is the state column of _rows.
type rowState int

const (
	served    rowState = iota
	tombstone          // kept until the floor passes it
	unserved           // fails a check of this build; kept and relayed
)

// A held row is one of _rows. Its Row is nil if there is none.
type held struct {
	*row.Row
	state rowState
}

func (h held) served() bool { return h.Row != nil && h.state == served }

func (v *view) fail(err error) {
	if v.err == nil {
		v.err = storageError(err)
	}
}

func (v *view) exec(query string, args ...any) { v.while(query, nil, args...) }

// while visits rows until visit returns false.
func (v *view) while(query string, visit func(*sqlite.Stmt) bool, args ...any) {
	if v.err == nil {
		v.fail(v.conn.Each(query, visit, args...))
	}
}

func (v *view) each(query string, visit func(*sqlite.Stmt), args ...any) {
	v.while(query, func(s *sqlite.Stmt) bool { visit(s); return v.err == nil }, args...)
}

// number returns the first column of the first row, or 0.
func (v *view) number(query string, args ...any) (n int64) {
	v.while(query, func(s *sqlite.Stmt) bool { n = s.Int(0); return false }, args...)
	return n
}

// parse decodes a stored row. It returns nil only with the view's error set.
func (v *view) parse(data string) *row.Row {
	r, err := row.Parse(data)
	if err != nil {
		v.fail(fmt.Errorf("%w (%w)", ErrDamaged, err))
	}
	return r
}

func (v *view) load(table Table, key string) (h held) {
	v.while(`SELECT data, state FROM _rows WHERE tbl = ? AND key = ?`, func(s *sqlite.Stmt) bool {
		h = held{v.parse(s.Text(0)), rowState(s.Int(1))}
		return false
	}, int(table), key)
	return h
}

// get reads one served row.
func get[T any](v *view, table Table, key string, decode func(*row.Row) T) (value T, err error) {
	h := v.load(table, key)
	if !h.served() {
		return value, cmp.Or(v.err, ErrNotFound)
	}
	return decode(h.Row), nil
}

// rows runs a query whose first column is the data of _rows.
func (v *view) rows(query string, args ...any) (rows []*row.Row) {
	v.each(query, func(s *sqlite.Stmt) {
		if r := v.parse(s.Text(0)); r != nil {
			rows = append(rows, r)
		}
	}, args...)
	return rows
}

// all returns a table's served rows, by key.
func (v *view) all(table Table) []*row.Row {
	return v.rows(`SELECT data FROM _rows WHERE tbl = ? AND state = 0 ORDER BY key`, int(table))
}

// owned returns the served rows with the given owner column.
func (v *view) owned(table Table, owner string) []*row.Row {
	return v.rows(`SELECT data FROM _rows INDEXED BY _rows_by_owner WHERE tbl = ? AND owner = ? ORDER BY key`, int(table), owner)
}

// onWorker returns a worker's sandboxes. Their owner column is the worker, a space and the target.
func (v *view) onWorker(worker string) []*row.Row {
	return v.rows(`SELECT data FROM _rows INDEXED BY _rows_by_owner WHERE tbl = 1 AND owner >= ? AND owner < ?`, worker+" ", worker+"!")
}

func (v *view) spans(encoded []byte) vector.Spans {
	spans, _, err := vector.ParseSpans(encoded)
	if err != nil {
		v.fail(fmt.Errorf("%w (%w)", ErrDamaged, err))
	}
	return spans
}

// vectors returns the version vector and the floor.
func (v *view) vectors() (seen, floor vector.Vector) {
	seen, floor = vector.Vector{}, vector.Vector{}
	v.each(`SELECT origin, seen, floor FROM _origins`, func(s *sqlite.Stmt) {
		var o Origin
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

func (v *view) lastCursor() int64 { return v.number(`SELECT max(cursor) FROM _feed`) }

func convert[T any](rows []*row.Row, f func(*row.Row) T) []T {
	out := make([]T, len(rows))
	for i, r := range rows {
		out[i] = f(r)
	}
	return out
}

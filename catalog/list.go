package catalog

import (
	"encoding/json"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// The sizes of a [Page].
const (
	defaultPage  = 100
	maxPage      = 10_000
	maxPageBytes = 4 << 20 // a page ends after the row that passes it
)

// A Query selects sandboxes. Empty fields select all.
type Query struct {
	Project string
	Worker  string
	Label   string // a key, or key=value
	Search  string // part of the id
	// Where, unless it is nil, must hold too. Labels is JSON text, for [HasLabel].
	Where func(id, labels string) bool

	After string // the Next of the page before
	Limit int    // 0 is 100; at most 10,000
}

// A Page is part of a listing, by id.
type Page struct {
	Rows   []SandboxRow
	Next   string // empty on the last page
	Cursor int64  // the page shows the feed's changes up to here
}

// List reads one page of sandboxes.
func (r *Reader) List(q Query) (Page, error) {
	if q.Limit <= 0 {
		q.Limit = defaultPage
	}
	return readSnapshot(r.pool, func(v *engine.View) (Page, error) {
		page, size := Page{Cursor: v.LastCursor()}, 0
		q.scan(v, func(r *row.Row, bytes int) bool {
			if len(page.Rows) == min(q.Limit, maxPage) || size >= maxPageBytes {
				page.Next = page.Rows[len(page.Rows)-1].ID
				return false
			}
			page.Rows, size = append(page.Rows, sandboxRowOf(r)), size+bytes
			return true
		})
		return page, nil
	})
}

// pageOf reads one page of the rows whose data a query selects, and reports whether more follow.
func pageOf(v *engine.View, limit int, query string, args ...any) (rows []*row.Row, more bool) {
	size := 0
	v.While(query, func(s *sqlite.Stmt) bool {
		more = len(rows) == min(limit, maxPage) || size >= maxPageBytes
		if more {
			return false
		}
		if r := v.Parse(s.Text(0)); r != nil {
			rows, size = append(rows, r), size+len(s.Raw(0))
		}
		return v.Err == nil
	}, args...)
	return rows, more
}

// Count counts the sandboxes that a query selects, on all of its pages. Unless that is all of them, it reads each.
func (r *Reader) Count(q Query) (int64, error) {
	if q.Project == "" && q.Worker == "" && q.Label == "" && q.Search == "" && q.Where == nil {
		return read(r.pool, func(v *engine.View) (int64, error) { return v.Number(`SELECT count(*) FROM sandboxes`), nil })
	}
	q.After = ""
	return readSnapshot(r.pool, func(v *engine.View) (n int64, _ error) {
		q.scan(v, func(*row.Row, int) bool { n++; return true })
		return n, nil
	})
}

// scan yields the rows that the query selects, by id and with their stored sizes, until yield returns false.
func (q *Query) scan(v *engine.View, yield func(r *row.Row, bytes int) bool) {
	visit := func(s *sqlite.Stmt) bool {
		r := v.Parse(s.Text(0))
		switch {
		case r == nil:
			return false
		case q.Project != "" && projectOfRow(r) != q.Project, q.Worker != "" && r.Fields(placementPart).At[fieldWorker] != q.Worker:
		case q.Label != "" && !HasLabel(r.Fields(settingsPart).At[fieldLabels], q.Label):
		case q.Where != nil && !q.Where(r.Key, r.Fields(settingsPart).At[fieldLabels]):
		default:
			return yield(r, len(s.Raw(0)))
		}
		return true
	}
	switch {
	case q.Project != "" && q.Project != DefaultProject:
		v.While(`SELECT data FROM sandboxes CROSS JOIN _rows ON tbl = 1 AND key = id
			WHERE project = ? AND project <> 'default' AND id > ? AND _rows.state = 0 AND instr(id, ?) ORDER BY id`, visit, q.Project, q.After, q.Search)
	case q.Worker == "":
		v.While(`SELECT data FROM _rows WHERE tbl = 1 AND key > ? AND state = 0 AND instr(key, ?) ORDER BY key`, visit, q.After, q.Search)
	default:
		v.While(`SELECT data FROM _rows WHERE tbl = 1 AND key IN (
			SELECT key FROM _rows INDEXED BY _rows_by_owner WHERE tbl = 1 AND owner >= ? AND owner < ? AND key > ? AND instr(key, ?)
		) ORDER BY key`, visit, q.Worker+" ", q.Worker+"!", q.After, q.Search)
	}
}

// HasLabel reports whether labels have a key, or key=value. It compares a value that is no string by its JSON text.
func HasLabel(labels, selector string) bool {
	key, want, exact := strings.Cut(selector, "=")
	mentioned := strings.Contains(labels, `"`+key+`"`) && strings.Contains(labels, want)
	if !mentioned && !strings.Contains(labels, `\`) { // without escapes, the text tells
		return false
	}
	var values map[string]json.RawMessage
	if json.Unmarshal([]byte(labels), &values) != nil || values[key] == nil {
		return false
	}
	got := string(values[key])
	_ = json.Unmarshal(values[key], &got) // only a string changes it
	return !exact || got == want
}

package catalog

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// A restored catalog may hold a write that the mesh had lost, and the mesh cannot
// order that against rows which it has since deleted and forgotten. So the file is
// set aside, and the node refills from empty. Once it has, it names the rows that
// only the old file holds, for the operator to publish again.

// maxAsideRows bounds the rows that are named for one file.
const maxAsideRows = 1000

// SetAside names the rows of a restored file that the mesh does not have.
type SetAside struct {
	File string
	Rows []string // such as "sandbox web"
	More bool     // there are others, or the file could not be read to its end
}

// asides is what a store knows of the restored files beside it.
type asides struct {
	engine *engine.Engine
	tables *tables

	mu    sync.Mutex
	files []asideFile
}

type asideFile struct {
	path string
	rows []*row.Row
	more bool
}

// scanAside visits the rows of a restored file that a query selects, as far as the file can be read.
func scanAside(path, query string, visit func(remoteRow) bool) error {
	conn, err := engine.OpenForReading(path)
	if err != nil {
		return err
	}
	defer conn.Close()
	v := engine.View{Conn: conn}
	v.While(query, func(s *sqlite.Stmt) bool {
		data := s.Text(0)
		r := v.Parse(data)
		return r != nil && visit(remoteRow{Row: r, data: data})
	})
	return v.Err
}

// recallMembers takes the members, the removals and the level from the restored files. They are
// signed and never undone, and the node must know them to judge whom it may refill from.
func (m *merger) recallMembers() (err error) {
	for _, path := range engine.RestoredFiles(m.engine.Path) {
		var rows []remoteRow
		unread := scanAside(path, `SELECT data FROM _rows WHERE tbl IN (5, 9) OR tbl = 6 AND key LIKE 'level/%'`, func(a remoteRow) bool {
			if guarded(a.Table, a.Key) {
				rows = append(rows, a)
			}
			return true
		})
		err = errors.Join(err, unread, m.takeGuarded(context.Background(), rows))
	}
	return err
}

// lacks reports whether a live row shows a write that this node has neither seen nor outdone.
func lacks(v *engine.View, seen func(Origin, uint64) bool, r *row.Row) bool {
	if shownBy(r, seen) {
		return false
	}
	stored := v.Load(r.Table, r.Key)
	return row.Merge(stored.Row, r) != stored.Row
}

func (a *asides) seen(o Origin, number uint64) bool { return a.engine.Spans(o).Has(number) }

// review waits for the first sync, and then goes through the restored files. One that holds nothing of its own is deleted.
func (a *asides) review(ctx context.Context) {
	paths := engine.RestoredFiles(a.engine.Path)
	for state := a.engine.State(); len(paths) > 0 && !state.Ready && ctx.Err() == nil; state = a.engine.State() {
		a.engine.Wait(ctx, state.Cursor)
	}
	for _, path := range paths {
		file := asideFile{path: path}
		err := a.engine.Readers.Stream(func(v *engine.View) error {
			return scanAside(path, `SELECT data FROM _rows WHERE state <> 1 AND tbl NOT IN (5, 9, 11)`, func(old remoteRow) bool {
				if lacks(v, a.seen, old.Row) {
					file.rows = append(file.rows, old.Row)
				}
				return len(file.rows) < maxAsideRows && ctx.Err() == nil
			})
		})
		if err == nil {
			err = recallUsage(ctx, a.tables, path)
		}
		if ctx.Err() != nil {
			return
		}
		file.more = err != nil || len(file.rows) == maxAsideRows
		if len(file.rows) == 0 && !file.more {
			engine.RemoveFile(path)
			continue
		}
		a.engine.Log.Warn("a restored catalog held rows that the mesh does not have; they are not served", "file", path, "rows", convert(file.rows, rowName), "err", err)
		a.mu.Lock()
		a.files = append(slices.DeleteFunc(a.files, func(f asideFile) bool { return f.path == path }), file)
		a.mu.Unlock()
	}
}

// list leaves out the rows that have arrived or been written anew since, and the files that the operator has deleted.
func (a *asides) list(v *engine.View) (list []SetAside) {
	a.mu.Lock()
	files := slices.Clone(a.files)
	a.mu.Unlock()
	for _, file := range files {
		rows := slices.DeleteFunc(slices.Clone(file.rows), func(r *row.Row) bool { return !lacks(v, a.seen, r) })
		if _, err := os.Stat(file.path); err == nil && (len(rows) > 0 || file.more) {
			list = append(list, SetAside{File: file.path, Rows: convert(rows, rowName), More: file.more})
		}
	}
	return list
}

func rowName(r *row.Row) string {
	switch r.Table {
	case Sandboxes:
		return "sandbox " + r.Key
	case Domains:
		return "domain " + r.Key
	case Projects:
		return "project " + r.Key
	case Hosts:
		return "host " + r.Key
	case Links:
		return "link " + r.Key
	case drains:
		return "drain " + r.Key
	case Records:
		return strings.Replace(r.Key, "/", " ", 1)
	}
	return "row " + r.Key
}

package engine

import (
	"maps"
	"slices"
	"sync"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
)

// MaxWithheld bounds the rows that are withheld one by one. Beyond it all rows of their tables are.
const MaxWithheld = 10_000

// Withheld names a row that readers must take for missing, because a write
// which closes it has reached the node and could not be stored.
type Withheld struct {
	Table row.Table
	Key   string    // empty for every row of the table
	Write row.Stamp // the row is shown again once the file has this write, or a later one of that row
}

type rowID struct {
	table row.Table
	key   string
}

// A Withholding is a set of [Withheld] rows. The zero value is ready, and safe for concurrent use.
//
// Only the file ends an entry, by catching up. So nothing has to tell a reader that
// the trouble is over, and a node that restarts and has forgotten it opens nothing.
type Withholding struct {
	mu      sync.RWMutex
	rows    map[rowID]row.Stamp
	version int // rises with each change
}

// Add withholds rows, and reports whether that changed anything.
func (w *Withholding) Add(rows ...Withheld) (changed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, r := range rows {
		id := rowID{r.Table, r.Key}
		if _, listed := w.rows[id]; !listed && len(w.rows) >= MaxWithheld {
			id.key = ""
		}
		if !r.Write.After(w.rows[id]) {
			continue
		}
		if w.rows == nil {
			w.rows = map[rowID]row.Stamp{}
		}
		w.rows[id], changed = r.Write, true
		w.version++
	}
	return changed
}

// List returns the set, and a number that rises whenever it changes.
func (w *Withholding) List() (rows []Withheld, version int) {
	w.mu.RLock()
	defer w.mu.RUnlock()
	for id, write := range w.rows {
		rows = append(rows, Withheld{id.table, id.key, write})
	}
	return rows, w.version
}

// Prune forgets the rows that the file has caught up on, and returns the set's version.
func (w *Withholding) Prune(v *View) int {
	rows, version := w.List()
	stored := View{Conn: v.Conn} // which withholds nothing
	rows = slices.DeleteFunc(rows, func(r Withheld) bool { return !stored.caughtUp(stored.Load(r.Table, r.Key).Row, r.Write) })
	v.Fail(stored.Err)
	if len(rows) == 0 || v.Err != nil {
		return version
	}
	done := map[rowID]row.Stamp{}
	for _, r := range rows {
		done[rowID{r.Table, r.Key}] = r.Write
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.rows, func(id rowID, write row.Stamp) bool { return done[id] == write })
	w.version++
	return w.version
}

func (v *View) caughtUp(stored *row.Row, write row.Stamp) bool {
	return stored.Newest().After(write) || v.Seen(write)
}

// Withholds reports whether a key's row, which is nil if the file has none, awaits a write that could not be stored.
func (v *View) Withholds(table row.Table, key string, stored *row.Row) bool {
	if v.withheld == nil {
		return false
	}
	v.withheld.mu.RLock()
	write, listed := v.withheld.rows[rowID{table, key}]
	last, all := v.withheld.rows[rowID{table, ""}]
	v.withheld.mu.RUnlock()
	return listed && !v.caughtUp(stored, write) || all && stored != nil && !v.Seen(last)
}

package catalog

import (
	"cmp"
	"errors"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// drain turns what SQL wrote to the public tables into replicated writes: it
// compares each row that the triggers have logged with its last replicated value.
//
// A row can pass the schema's constraints and still be refused here. That fails
// the transaction, unless another program has already committed the row: then
// the last replicated value is put back, and the drain goes on.
// The request is nil for such a program.
func drain(t txn, request *sqlWrite) error {
	if !t.Logged() {
		return t.Err
	}
	ts := t.tables
	ts.source = fromSQL
	if request == nil {
		ts.source = fromOutside
	}
	defer func() { ts.source, ts.keepPublic = fromGo, false }()

	var refusal error
	pass := func(d *descriptor, deleted bool, write func(key string) error) {
		if d.drain == nil || refusal != nil {
			return
		}
		t.While(`SELECT DISTINCT key FROM _log WHERE tbl = ? AND deleted = ? ORDER BY key`, func(s *sqlite.Stmt) bool {
			key, err := s.Text(0), cmp.Or(mayWriteRoutes(t), request.mayGoOn())
			if err == nil {
				ts.keepPublic = deleted
				err = write(key)
				ts.keepPublic = false
			}
			switch {
			case err == nil || errors.Is(err, ErrNotFound):
			case request == nil:
				revert(t, d.id, key, err)
			default:
				refusal = err
			}
			return refusal == nil && t.Err == nil
		}, int(d.id), deleted)
	}
	// Deletes go first, so that DELETE and then INSERT begins a new life. The
	// public row is by then the new one, and must stay.
	for _, d := range slices.Backward(ts.ordered) {
		pass(d, true, func(key string) error { return deleteRow(t, d.id, key) })
	}
	for _, d := range ts.ordered {
		pass(d, false, func(key string) error { return d.drain(t, key) })
	}
	t.Exec(`DELETE FROM _log`)
	return cmp.Or(t.Err, refusal)
}

// revert puts a public row back as it was last replicated.
func revert(t txn, table Table, key string, why error) {
	e := t.tables.engine
	e.Metrics.Refused("reverted_row")
	e.Log.Error("a row written to the file was refused and undone", "key", key, "err", why)
	t.tables.Retract(t.Txn, table, key)
	rematerialize(t, t.Load(table, key))
}

package catalog

import (
	"context"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/schema"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// schemaInterval is how often the schema's count of changes is read.
const schemaInterval = 2 * time.Second

// watchSchema puts back the triggers, indexes and views that another program drops, until ctx ends.
func watchSchema(ctx context.Context, ts *tables) {
	checked := int64(-1)
	for running := !ts.engine.Volatile; running; running = wait.Sleep(ctx, schemaInterval) {
		var version int64
		var missing []schema.Object
		err := ts.engine.Readers.Snapshot(func(v *engine.View) (err error) {
			version = v.Number(`PRAGMA schema_version`)
			if version != checked {
				missing, err = schema.Missing(v.Conn)
			}
			return err
		})
		if err == nil && len(missing) > 0 {
			_, err = ts.engine.WriteAlone(ctx, func(t *engine.Txn) error { return repairSchema(txn{t, ts}) })
		}
		if err == nil { // else the fault shows in the status, and the next round tries again
			checked = version
		}
	}
}

// repairSchema also finds the writes that no trigger logged meanwhile, by having the drain compare every row.
func repairSchema(t txn) error {
	missing, err := schema.Missing(t.Conn)
	t.Fail(err)
	for _, o := range missing {
		t.tables.engine.Log.Error("a part of the catalog's schema was dropped, and is created again", "name", o.Name)
		t.Fail(t.Conn.Script(o.SQL))
	}
	for _, d := range t.tables.ordered {
		if d.relog != "" {
			t.Exec(d.relog, int(d.id))
		}
	}
	// A link that has come before its sandbox is not listed, and was not deleted either.
	t.Exec(`DELETE FROM _log WHERE tbl = 4 AND deleted AND (SELECT owner FROM _rows r WHERE r.tbl = 4 AND r.key = _log.key) NOT IN (SELECT id FROM sandboxes)`)
	return drain(t, nil)
}

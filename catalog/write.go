package catalog

import (
	"cmp"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
)

// mayWriteRoutes says why this node cannot write the unsigned tables, if it cannot.
func mayWriteRoutes(t txn) error {
	switch {
	case t.tables.self.ReadOnly && (t.tables.journal == nil || !t.tables.journal.dryRun):
		return ErrReadOnly
	case !t.Ready():
		return ErrNotReady
	}
	return nil
}

// An edit is a local write of one unsigned row.
type edit struct {
	table  Table
	key    string
	was    engine.Stored
	stamp  Stamp        // that the write gets, unless it changes nothing
	fields []row.Fields // of each part
	rank   uint64       // of the first part
	forced partSet      // written even if they have not changed
	named  []string     // the columns that forced them
	claims bool         // a sandbox claims its address anew
}

// beginEdit loads a row that is about to be written. If another write comes before the edit's own, that needs a new stamp.
func beginEdit(t txn, table Table, key string) edit {
	was := t.Load(table, key)
	return edit{table: table, key: key, was: was, stamp: t.NextStamp(was.Row)}
}

// apply prepares the edit and stores it.
func (e edit) apply(t txn) error {
	p, err := e.prepare(t)
	if err != nil {
		return err
	}
	p.store(t)
	return t.Err
}

// A prepared edit can no longer be refused. It holds the next stamp, so it must be stored before any other write is begun.
type prepared struct {
	was   engine.Stored
	now   *row.Row // was's own if nothing changes
	write engine.LocalWrite
}

// prepare stamps the parts that have changed or are forced.
func (e edit) prepare(t txn) (prepared, error) {
	now := &row.Row{Table: e.table, Key: e.key, Life: e.stamp}
	var old []row.Part
	if e.was.Live() {
		now.Life, old = e.was.Life, e.was.Parts
	}
	parts, changed := make([]row.Part, len(e.fields)), false
	for i := range parts {
		p := row.Part{Stamp: e.stamp, Value: e.fields[i].Encode()}
		if i == 0 {
			p.Rank = e.rank
		} else if i < len(old) {
			p.Rank = old[i].Rank
		}
		if i < len(old) && !e.forced[i] && old[i].Rank == p.Rank && old[i].Value == p.Value {
			p = old[i]
		} else {
			changed = true
		}
		parts[i] = p
	}
	if !changed {
		t.tables.journal.note(t, e.was, e.was.Row, e.named)
		return prepared{was: e.was, now: e.was.Row}, nil
	}
	now.Parts = append(parts, old[min(len(old), len(parts)):]...) // those of a later version stay
	t.tables.journal.note(t, e.was, now, e.named)
	write, err := engine.NewLocalWrite(e.was, now, t.tables.workersOf(e.table, e.was.Row, now))
	return prepared{e.was, now, write}, err
}

func (p *prepared) store(t txn) {
	if p.now != p.was.Row {
		t.Originate(p.write)
		return
	}
	t.Report(t.tables.workersOf(p.now.Table, p.now), p.now.Stamps()...)
	if t.tables.source != fromGo { // the public row may differ all the same, in its spelling or defaults
		rematerialize(t, p.was)
	}
}

// originate stores a local write whose row is already stamped.
func originate(t txn, was engine.Stored, now *row.Row, workers []string) error {
	write, err := engine.NewLocalWrite(was, now, workers)
	if err != nil {
		return err
	}
	t.Originate(write)
	return t.Err
}

// rematerialize writes a stored row's public form again.
func rematerialize(t txn, stored engine.Stored) {
	if stored.Served() {
		_, _ = t.tables.Materialize(t.Txn, stored.Row) // a served row has passed its checks
	}
}

// putChecked writes a checked value of a table that keeps nothing but its columns.
func putChecked[R any](t txn, table Table, key string, c *codec[R], value *R) error {
	e := beginEdit(t, table, key)
	e.fields = c.encode(t, value, e.was.LiveRow())
	return e.apply(t)
}

// deleteRow ends the life of an unsigned row.
func deleteRow(t txn, table Table, key string) error {
	was := t.Load(table, key)
	if !was.Live() {
		return cmp.Or(t.Err, ErrNotFound)
	}
	if deleting := t.tables.describe(table).deleting; deleting != nil {
		if err := deleting(t, was); err != nil {
			return err
		}
	}
	return originateDelete(t, was)
}

func originateDelete(t txn, was engine.Stored) error {
	t.tables.journal.note(t, was, nil, nil)
	tombstone := &row.Row{Table: was.Table, Key: was.Key, Life: was.Life, Ended: t.NextStamp(was.Row)}
	return originate(t, was, tombstone, t.tables.workersOf(was.Table, was.Row))
}

package catalog

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/activity"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A Table says what kind of row a [Change] is about.
type Table = row.Table

// The tables in the change feed. Their values are stored.
const (
	// Everything means that the reader missed changes and must forget all it has cached.
	Everything = engine.Everything

	Sandboxes Table = 1 // keyed by id
	Domains   Table = 2 // keyed by name
	Hosts     Table = 3 // keyed by name
	Links     Table = 4 // keyed by token hash
	Nodes     Table = 5 // keyed by name; removals and drains too
	Records   Table = 6 // keyed by kind, a slash, and the record's key
	Events    Table = 7 // no rows: things that happened, keyed by a sandbox's id or a node's name

	Projects Table = 10 // keyed by name
	epitaphs Table = 11 // keyed by the name of a life; not in the feed

	// The feed shows these as Nodes.
	drains   Table = 8 // keyed by name
	removals Table = 9 // keyed by node key
)

// A descriptor holds all that is particular to one table. Every field but id is optional.
//
// A row has two forms. The replicated one lies in _rows and is what nodes trade
// and readers read. The public one is a projection of it into an ordinary SQL
// table, which users query and may write. Materialize goes from the first to the
// second, and drain the other way.
type descriptor struct {
	id Table

	// signed is nil for a table that any writer may write, on its word alone.
	signed *signing

	// materialize checks a live row by its own values, writes its public form, and returns what it is indexed under.
	materialize func(t txn, r *row.Row) (engine.Index, error)
	// retract is the statement that deletes a public row, given its key.
	retract string
	// drain makes a local write of what SQL has left in the public row with that key, if it is still there.
	drain func(t txn, key string) error
	// relog is the statement that logs every public row as written, and every missing one as deleted, given the id.
	relog string

	// deleting runs before a local delete, and may refuse it.
	deleting func(t txn, was engine.Stored) error
	// changed follows each change of a served row, local or remote. If it is nil, the change is only fed.
	changed func(t txn, key string, was, now engine.Stored)
	// worker names the worker that a live row concerns, which gets its writes by the shortest way.
	worker func(*row.Row) string
	// bulk keeps the table out of the feed during the first sync, whose end tells readers to forget everything.
	bulk bool
}

// signing says who may write a table whose rows carry their author's signature.
type signing struct {
	// mayWrite judges a member by its certificate. If it is nil, only the mesh's CA key may sign.
	mayWrite  func(author identity.Member, r *row.Row) bool
	deletable bool
}

// descriptors lists the tables, each after those that its rows may name.
var descriptors = []*descriptor{projectsTable, domainsTable, sandboxesTable, hostsTable, linksTable, epitaphsTable, nodesTable, drainsTable, removalsTable, recordsTable}

// tables is the engine's view of the descriptors, and what they keep in memory.
type tables struct {
	engine    *engine.Engine
	self      *identity.Self
	ordered   []*descriptor
	activity  *activity.Store
	retention time.Duration // of usage

	sums            guardedSums
	hasLinks        atomic.Bool // false spares every new sandbox a search for its links
	committedNaming atomic.Pointer[naming]
	superseded      chan *row.Row // sandboxes that still need an epitaph
	overlinked      chan *row.Row // deleted sandboxes whose links are still there

	// The rest belongs to the running transaction.
	naming      *naming
	source      source
	journal     *journal
	level       Level
	crowds      crowds
	linkCount   ownedCount // by sandbox
	hostCount   ownedCount // by project
	hasProjects bool       // false spares every new sandbox the search for its project and its name's owner
	hasContests bool       // false spares every change of a sandbox a search for its contests
	// keepPublic is set while writes must leave the public tables alone.
	keepPublic bool
	// checked is set while a sandbox is written here, which spares decoding and checking it a second time.
	checked *SandboxRow
	scratch [maxCodecParts]row.Fields // see [codec.encode]
}

// A source is where the writes of a transaction come from.
type source int

const (
	fromGo      source = iota
	fromSQL            // they stand in the public tables, and can still be rolled back
	fromOutside        // likewise, but another program has committed them
)

// A txn is a transaction of the engine, as descriptors see it.
type txn struct {
	*engine.Txn
	tables *tables
}

func newTables(cfg engine.Config) *tables {
	ts := &tables{self: cfg.Self, ordered: descriptors, crowds: crowds{}, superseded: make(chan *row.Row, maxSuperseded)}
	ts.overlinked = make(chan *row.Row, maxOverlinked)
	cfg.Tables = ts
	ts.engine = engine.New(cfg)
	ts.activity = newActivityStore(ts)
	return ts
}

// describe returns a table's descriptor, or nil if this build has none.
func (ts *tables) describe(table Table) *descriptor {
	for _, d := range ts.ordered {
		if d.id == table {
			return d
		}
	}
	return nil
}

// write is [engine.Engine.Write] for a function that knows the tables.
func (ts *tables) write(ctx context.Context, run func(txn) error) (engine.Receipt, error) {
	return ts.engine.Write(ctx, func(t *engine.Txn) error { return run(txn{t, ts}) })
}

// writeInBackground is like write, for upkeep that nobody waits for. A large SQL request does not give way to it.
func (ts *tables) writeInBackground(ctx context.Context, run func(txn) error) error {
	_, err := ts.engine.WriteInBackground(ctx, func(t *engine.Txn) error { return run(txn{t, ts}) })
	return err
}

// Load implements [engine.Tables].
func (ts *tables) Load(v *engine.View) {
	ts.level, ts.hasContests = readLevel(v), v.Number(`SELECT 1 FROM _contests LIMIT 1`) != 0
	ts.hasProjects = v.Number(`SELECT 1 FROM _rows WHERE tbl = 10 LIMIT 1`) != 0
	ts.sums.load(v)
	ts.naming = readNaming(v)
	ts.committedNaming.Store(ts.naming)
	ts.hasLinks.Store(v.Number(`SELECT 1 FROM _rows WHERE tbl = 4 LIMIT 1`) != 0)
}

// Migrate implements [engine.Tables].
func (ts *tables) Migrate(v *engine.View, from int64) {
	if from == 1 {
		repairDocuments(v)
	}
}

// Synced implements [engine.Tables].
func (ts *tables) Synced(t *engine.Txn) { findContests(txn{t, ts}, "") }

// Begin implements [engine.Tables].
func (ts *tables) Begin(t *engine.Txn) error { return drain(txn{t, ts}, nil) }

// Materialize implements [engine.Tables].
func (ts *tables) Materialize(t *engine.Txn, r *row.Row) (engine.Index, error) {
	switch d := ts.describe(r.Table); {
	case d == nil:
		return engine.Index{}, fmt.Errorf("this build knows no table %d: upgrade sandmesh", r.Table)
	case d.materialize == nil:
		return engine.Index{}, nil
	default:
		return d.materialize(txn{t, ts}, r)
	}
}

// Retract implements [engine.Tables].
func (ts *tables) Retract(t *engine.Txn, table Table, key string) {
	if d := ts.describe(table); d != nil && d.retract != "" && !ts.keepPublic {
		t.Exec(d.retract, key)
	}
}

// Changed implements [engine.Tables].
func (ts *tables) Changed(t *engine.Txn, table Table, key string, was, now engine.Stored) {
	if d := ts.describe(table); d != nil && d.changed != nil {
		d.changed(txn{t, ts}, key, was, now)
		return
	}
	feed(txn{t, ts}, Change{Table: table, Key: key, Deleted: !now.Served()})
}

// workersOf lists the workers that rows of one table concern. Any of the rows may be nil.
func (ts *tables) workersOf(table Table, rows ...*row.Row) (workers []string) {
	d := ts.describe(table)
	for _, r := range rows {
		if d.worker == nil || !r.Live() {
			continue
		}
		if w := d.worker(r); w != "" && !slices.Contains(workers, w) {
			workers = append(workers, w)
		}
	}
	return workers
}

// feed appends a change to the feed, unless it is one of the many that a first sync brings.
func feed(t txn, c Change) {
	if d := t.tables.describe(c.Table); t.Ready() || d == nil || !d.bulk {
		t.Feed(c)
	}
}

package catalog

// A node that bills keeps a row in _usage for each life of a sandbox. It learns of a life in three ways, in any order:
//
//   - It holds the sandbox's row, and sees that begin and end.
//   - It gets the life's epitaph. A node that was cut off may never hold the row, and if the id is used again not
//     even its tombstone. So whoever deletes a sandbox also writes a replicated row that says whose the life was.
//     Nobody deletes a life that loses a race for its id, so there the node that began it writes the epitaph.
//   - The life's byte counts settle, which may happen more than once. They only rise.
//
// A sandbox in the default project with no labels needs no epitaph, since its counts say all there is.

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/activity"
	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// epitaphLife outlasts the time for which a deleted sandbox's byte counts spread.
const epitaphLife = time.Hour

// maxSuperseded bounds the lives that wait for a sweep to write their epitaphs.
const maxSuperseded = 1024

// ErrNoUsage means that the node's retention is 0.
var ErrNoUsage = errors.New("this node keeps no usage: ask a control node, or set usage.retention")

// The fields of an epitaph, whose key is the life's name.
const (
	epitaphSandbox = iota
	epitaphProject
	epitaphLabels
	epitaphStarted
)

// epitaphsTable is indexed by the time of the delete. It has no public form, and is not fed.
var epitaphsTable = &descriptor{
	id: epitaphs,
	materialize: func(_ txn, r *row.Row) (engine.Index, error) {
		f := r.Fields(0)
		if check.ID(f.At[epitaphSandbox])+check.ID(f.At[epitaphProject])+check.Labels(f.At[epitaphLabels]) != "" {
			return engine.Index{}, row.ErrMalformed
		}
		return engine.Index{Tag: sqlite.Nullable(expiryTag(time.UnixMilli(millisOf(r.Life))))}, nil
	},
	changed: func(t txn, life string, _, now engine.Stored) {
		if now.Served() && t.tables.retention > 0 {
			f := now.Fields(0)
			t.Exec(`INSERT INTO _usage (sandbox, life, project, labels, started, ended) VALUES (?, ?, ?3, ?4, ?5, ?6)
				ON CONFLICT DO UPDATE SET project = ?3, labels = ?4, ended = min(ended, ?6)`,
				f.At[epitaphSandbox], life, f.At[epitaphProject], f.At[epitaphLabels], f.Int(epitaphStarted), millisOf(now.Life))
		}
	},
}

func millisOf(s Stamp) int64 { return int64(s.Clock >> 16) }

// writeEpitaph precedes the delete of a sandbox. For a confined worker, its writer does that.
func writeEpitaph(t txn, was engine.Stored) error {
	if journal := t.tables.journal; !was.Served() || journal != nil && journal.dryRun || !needsEpitaph(t, was.Row) {
		return nil
	}
	return putEpitaph(t, was.Row)
}

func needsEpitaph(t txn, r *row.Row) bool {
	return t.tables.level >= Level2 && (projectOfRow(r) != DefaultProject || columnsOf(r).Labels != "{}")
}

func putEpitaph(t txn, was *row.Row) error {
	c := columnsOf(was)
	var f row.Fields
	f.At[epitaphSandbox], f.At[epitaphProject], f.At[epitaphLabels] = c.ID, c.Project, c.Labels
	f.SetInt(epitaphStarted, millisOf(was.Life))
	e := beginEdit(t, epitaphs, LifeName(was.Life))
	e.fields = []row.Fields{f}
	return e.apply(t)
}

// noteSuperseded leaves it to the next sweep to write the epitaph of a life that this node began and
// that another has replaced. This transaction stores a peer's rows, and may yet be rolled back.
func noteSuperseded(t txn, was, now *row.Row) {
	if now == nil || now.Life == was.Life || !originOf(was.Life.Origin, t.tables.self.Key) || !needsEpitaph(t, was) || t.Load(epitaphs, LifeName(was.Life)).Served() {
		return
	}
	select {
	case t.tables.superseded <- was:
	default:
	}
}

// writeLateEpitaphs writes those that [noteSuperseded] has left. If it fails, they wait for the next call.
func writeLateEpitaphs(ctx context.Context, ts *tables) error {
	var due []*row.Row
	for range len(ts.superseded) {
		select {
		case was := <-ts.superseded:
			due = append(due, was)
		default:
		}
	}
	if len(due) == 0 {
		return nil
	}
	err := ts.writeInBackground(ctx, func(t txn) error {
		for _, was := range due {
			now := t.Load(Sandboxes, was.Key)
			if now.Served() && now.Life == was.Life || t.Load(epitaphs, LifeName(was.Life)).Served() {
				continue
			}
			if err := putEpitaph(t, was); err != nil {
				return err
			}
		}
		return nil
	})
	for i := 0; err != nil && i < len(due); i++ {
		select {
		case ts.superseded <- due[i]:
		default:
		}
	}
	return err
}

// usageBegan notes a life that is served. It may have seemed over before, while the node was refilled.
func usageBegan(t txn, r *row.Row) {
	if t.tables.retention > 0 {
		t.Exec(`INSERT INTO _usage (sandbox, life, project, started) VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET ended = NULL`,
			r.Key, LifeName(r.Life), projectOfRow(r), millisOf(r.Life))
	}
}

// usageEnded notes the end of a life, with what has been counted so far. Now is its tombstone, a later life, or nil.
func usageEnded(t txn, was, now *row.Row) {
	noteSuperseded(t, was, now)
	if t.tables.retention == 0 {
		return
	}
	ended := t.tables.engine.Now().UnixMilli()
	if now != nil && (!now.Live() || now.Life != was.Life) {
		ended = millisOf(cmp.Or(now.Ended, now.Life))
	}
	if epitaph := t.Load(epitaphs, LifeName(was.Life)); epitaph.Served() {
		ended = millisOf(epitaph.Life)
	}
	t.Exec(`INSERT INTO _usage SELECT ?1, ?2, ?3, ?4, ?5, ?6, CAST(total(i) AS INTEGER), CAST(total(o) AS INTEGER), CAST(total(ei) AS INTEGER), CAST(total(eo) AS INTEGER)
		FROM (SELECT max(bytes_in) AS i, max(bytes_out) AS o, max(egress_in) AS ei, max(egress_out) AS eo
			FROM _activity_entries WHERE sandbox = ?1 AND living GROUP BY counter) WHERE true
		ON CONFLICT DO UPDATE SET labels = ?4, ended = ?6, bytes_in = max(bytes_in, excluded.bytes_in), bytes_out = max(bytes_out, excluded.bytes_out),
			egress_in = max(egress_in, excluded.egress_in), egress_out = max(egress_out, excluded.egress_out)`,
		was.Key, LifeName(was.Life), projectOfRow(was), columnsOf(was).Labels, millisOf(was.Life), ended)
}

// Settled implements [activity.Catalog].
func (av activityView) Settled(id string, life row.Stamp, total activity.Bytes) error {
	t := av.t
	event := struct {
		Life      string `json:"life"`
		Project   string `json:"project,omitempty"`
		Started   int64  `json:"started,omitempty"`
		BytesIn   int64  `json:"bytes_in"`
		BytesOut  int64  `json:"bytes_out"`
		EgressIn  int64  `json:"egress_in,omitempty"`
		EgressOut int64  `json:"egress_out,omitempty"`
	}{Life: LifeName(life), BytesIn: total.In, BytesOut: total.Out, EgressIn: total.EgressIn, EgressOut: total.EgressOut}
	if epitaph := t.Load(epitaphs, event.Life); epitaph.Served() {
		event.Project = epitaph.Fields(0).At[epitaphProject]
	}
	if t.tables.retention > 0 {
		t.Each(`INSERT INTO _usage (sandbox, life, project, started, ended, bytes_in, bytes_out, egress_in, egress_out) VALUES (?, ?, ?, ?, ?, ?6, ?7, ?8, ?9)
			ON CONFLICT DO UPDATE SET bytes_in = max(bytes_in, ?6), bytes_out = max(bytes_out, ?7),
				egress_in = max(egress_in, ?8), egress_out = max(egress_out, ?9) RETURNING project`,
			func(s *sqlite.Stmt) { event.Project = s.Text(0) },
			id, event.Life, cmp.Or(event.Project, DefaultProject), millisOf(life), t.tables.engine.Now().UnixMilli(),
			total.In, total.Out, total.EgressIn, total.EgressOut)
	}
	if cmp.Or(event.Project, DefaultProject) != DefaultProject { // its name may be used again
		event.Started = millisOf(life)
	}
	payload, _ := json.Marshal(event) // strings and numbers always marshal
	return av.Emit(UsageEvent, id, string(payload))
}

// alignUsage follows a start, since the retention may have been 0 before it or be so now.
func alignUsage(ctx context.Context, ts *tables) error {
	if ts.retention == 0 {
		return pruneUsage(ctx, ts, `ended IS NULL AND ?1`, 1)
	}
	missing, err := read(ts.engine.Readers, func(v *engine.View) (ids []string, _ error) {
		v.Each(`SELECT id FROM sandboxes WHERE NOT EXISTS (SELECT 1 FROM _usage WHERE sandbox = id AND ended IS NULL)`,
			func(s *sqlite.Stmt) { ids = append(ids, s.Text(0)) })
		return ids, nil
	})
	for ids := range slices.Chunk(missing, maxSweep) {
		if err := ts.writeInBackground(ctx, func(t txn) error {
			for _, id := range ids {
				if stored := t.Load(Sandboxes, id); stored.Served() {
					usageBegan(t, stored.Row)
				}
			}
			return nil
		}); err != nil {
			return err
		}
	}
	return err
}

// recallUsage takes the ended lives from a restored file, since no peer can give them back.
func recallUsage(ctx context.Context, ts *tables, path string) error {
	if ts.retention == 0 {
		return nil
	}
	conn, err := engine.OpenForReading(path)
	if err != nil {
		return err
	}
	defer conn.Close()
	old := engine.View{Conn: conn}
	if old.Number(`SELECT 1 FROM sqlite_schema WHERE name = '_usage'`) == 0 { // the first release has none
		return old.Err
	}
	for last := (UsageRow{}); ; {
		var rows []UsageRow
		old.Each(`SELECT * FROM _usage WHERE (sandbox, life) > (?, ?) AND ended > 0 ORDER BY sandbox, life LIMIT ?`,
			func(s *sqlite.Stmt) { rows = append(rows, scanUsage(s)) }, last.Sandbox, last.Life, maxSweep)
		if len(rows) == 0 {
			return old.Err
		}
		last = rows[len(rows)-1]
		if err := ts.writeInBackground(ctx, func(t txn) error {
			for _, u := range rows {
				t.Exec(`INSERT INTO _usage VALUES (?, ?, ?3, ?4, ?, ?, ?7, ?8, ?9, ?10)
					ON CONFLICT DO UPDATE SET project = ?3, labels = ?4, bytes_in = max(bytes_in, ?7), bytes_out = max(bytes_out, ?8),
						egress_in = max(egress_in, ?9), egress_out = max(egress_out, ?10)`,
					u.Sandbox, u.Life, u.Project, u.Labels, u.Started, u.Ended, u.BytesIn, u.BytesOut, u.EgressIn, u.EgressOut)
			}
			return nil
		}); err != nil {
			return err
		}
	}
}

// pruneUsage deletes the rows that meet a condition, which has the one parameter ?1.
func pruneUsage(ctx context.Context, ts *tables, condition string, arg int64) error {
	due := `SELECT sandbox, life FROM _usage WHERE ` + condition + ` LIMIT ?2`
	for {
		some, err := read(ts.engine.Readers, func(v *engine.View) (bool, error) { return v.Number(`SELECT 1 FROM (`+due+`)`, arg, 1) != 0, nil })
		if !some {
			return err
		}
		if err := ts.writeInBackground(ctx, func(t txn) error {
			t.Exec(`DELETE FROM _usage WHERE (sandbox, life) IN (`+due+`)`, arg, maxSweep)
			return nil
		}); err != nil {
			return err
		}
	}
}

func deleteOldUsage(ctx context.Context, ts *tables) error {
	return pruneUsage(ctx, ts, `ended < ?1`, ts.engine.Now().Add(-ts.retention).UnixMilli())
}

// deleteOldEpitaphs deletes those that this node answers for.
func deleteOldEpitaphs(ctx context.Context, ts *tables) error {
	due, err := read(ts.engine.Readers, func(v *engine.View) (due []string, _ error) {
		var ours func(Origin) bool
		v.Each(`SELECT data FROM _rows INDEXED BY _rows_by_tag WHERE tbl = 11 AND tag < ?`, func(s *sqlite.Stmt) {
			if ours == nil {
				ours = answersFor(ts.self.Key, readNodes(v))
			}
			if r := v.Parse(s.Text(0)); r != nil && ours(r.Life.Origin) {
				due = append(due, r.Key)
			}
		}, expiryTag(ts.engine.Now().Add(-epitaphLife)))
		return due, nil
	})
	for keys := range slices.Chunk(due, maxSweep) {
		if err := ts.writeInBackground(ctx, func(t txn) error {
			for _, key := range keys {
				if err := deleteRow(t, epitaphs, key); err != nil && !errors.Is(err, ErrNotFound) {
					return err
				}
			}
			return nil
		}); err != nil {
			return err
		}
	}
	return err
}

// A UsageRow is one life's row of the usage table. Times are Unix milliseconds.
type UsageRow struct {
	Sandbox, Life, Project string
	Labels                 string // JSON
	Started, Ended         int64  // Ended is 0 while the life goes on
	BytesIn, BytesOut      int64
	EgressIn, EgressOut    int64
}

func scanUsage(s *sqlite.Stmt) UsageRow {
	return UsageRow{s.Text(0), s.Text(1), s.Text(2), s.Text(3), s.Int(4), s.Int(5), s.Int(6), s.Int(7), s.Int(8), s.Int(9)}
}

// A UsageQuery selects lives. Empty fields select all.
type UsageQuery struct {
	Project                 string
	StartedFrom             int64  // leaves out the lives that started earlier
	EndedAfter              int64  // leaves out the lives that go on
	AfterSandbox, AfterLife string // the last row of the page before
	Limit                   int
}

// Usage reads one page of the usage table, by sandbox and life, and reports whether more follows.
func (a *ActivityLog) Usage(q UsageQuery) (rows []UsageRow, more bool, err error) {
	if a.reader.owner.retention == 0 {
		return nil, false, ErrNoUsage
	}
	inProject := `?1 IN ('', project)`
	if q.Project != "" && q.Project != DefaultProject {
		inProject = `project = ?1 AND project <> 'default'` // which has an index
	}
	err = a.reader.pool.Snapshot(func(v *engine.View) error {
		size := 0
		v.While(`SELECT * FROM usage WHERE `+inProject+` AND (sandbox, life) > (?2, ?3) AND (?4 = 0 OR ended > ?4) AND started >= ?5 ORDER BY sandbox, life`, func(s *sqlite.Stmt) bool {
			if more = len(rows) == min(q.Limit, maxPage) || size >= maxPageBytes; !more {
				rows = append(rows, scanUsage(s))
				size += len(s.Raw(3))
			}
			return !more
		}, q.Project, q.AfterSandbox, q.AfterLife, q.EndedAfter, q.StartedFrom)
		return nil
	})
	return rows, more, err
}

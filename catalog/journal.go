package catalog

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
)

// A Ref names a row.
type Ref struct {
	Table Table  `json:"table"`
	Key   string `json:"key"`
}

// An Edit is a change that a dry run made to one row. Another node can make it again through a [Tx].
// Of the tables other than sandboxes and links, it says only which row was written.
type Edit struct {
	Ref
	Existed bool   // the row was there before
	Base    string // the ETag that a sandbox had before the run

	// With neither of these, the edit is a delete.
	Sandbox *SandboxRow
	Link    *Link

	Named []string // as for [Tx.PutSandbox]
	Lost  []Loss   // as for [Tx.Displace]; only a [Replica.GiveUp] lists any

	linkTo string // the sandbox of a link that is deleted
}

// A journal follows the local writes of one call of Update or Exec.
type journal struct {
	dryRun bool

	versions  map[string]string
	moved     bool
	displaced map[string]string // the ETag that each sandbox had before the run first displaced it

	edits []Edit // of a dry run
}

// errDryRun rolls a dry run back.
var errDryRun = errors.New("a dry run")

// DryRun is like [Writer.Update], but changes nothing, and returns what it would have changed.
// A read-only node may make one. The result's stamps and versions hold only if there is no edit.
func (w *Writer) DryRun(ctx context.Context, fn func(*Tx) error) (Result, []Edit, error) {
	j := &journal{dryRun: true}
	result, err := j.run(ctx, w.tables, true, func(t txn) error { return runTx(t, fn) })
	return result, j.netEdits(), err
}

// DryExec is to [SQL.Exec] what [Writer.DryRun] is to Update.
func (s *SQL) DryExec(ctx context.Context, statements ...Statement) (Result, []Edit, error) {
	j := &journal{dryRun: true}
	result, err := s.exec(ctx, j, statements)
	return result, j.netEdits(), err
}

// run calls fn in a transaction that may write routes, if need be in one of its own.
func (j *journal) run(ctx context.Context, ts *tables, alone bool, fn func(txn) error) (Result, error) {
	write := ts.engine.Write
	if alone {
		write = ts.engine.WriteAlone
	}
	var receipt engine.Receipt
	committed, err := write(ctx, func(et *engine.Txn) error {
		t := txn{et, ts}
		ts.journal = j
		defer func() { ts.journal = nil }()
		if err := mayWriteRoutes(t); err != nil {
			return err
		}
		if !j.dryRun {
			return fn(t)
		}
		t.Exec(`UPDATE _meta SET read_only = 0`) // for the triggers
		if err := fn(t); err != nil {
			return err
		}
		receipt = t.Receipt()
		return errDryRun
	})
	switch {
	case err == nil:
		receipt = committed
	case errors.Is(err, errDryRun):
		receipt.Cursor = ts.engine.State().Cursor
	default:
		return Result{}, err
	}
	return Result{
		Stamps: receipt.Stamps, Workers: receipt.Workers, Cursor: receipt.Cursor,
		Versions: j.versions, Moved: j.moved, Displaced: slices.Collect(maps.Keys(j.displaced)),
	}, nil
}

// note is called before a local write is stored. Now is nil for a delete, and was's own row if nothing changes.
// The journal is nil for the node's own writes, and for those of another program.
func (j *journal) note(t txn, was engine.Stored, now *row.Row, named []string) {
	if j == nil {
		return
	}
	if now != nil && now.Table == Sandboxes {
		if j.versions == nil {
			j.versions = map[string]string{}
		}
		j.versions[now.Key] = etagOf(now)
		j.moved = j.moved || mayBeMove(was.LiveRow(), now, named)
	}
	if j.dryRun && now != was.Row {
		j.addEdit(t, was, now, named)
	}
}

// noteDisplaced is called before a sandbox is displaced. That is no edit, since it follows from the one that takes its target.
func (j *journal) noteDisplaced(was *row.Row) {
	if j == nil || j.displaced[was.Key] != "" {
		return
	}
	if j.displaced == nil {
		j.displaced = map[string]string{}
	}
	j.displaced[was.Key] = etagOf(was)
}

// mayBeMove reports whether a write takes a sandbox from a worker, or may repeat one that did.
// A client goes on waiting for a write by repeating it, so the repeat must wait for as many nodes.
func mayBeMove(was, now *row.Row, named []string) bool {
	if was == nil {
		return false
	}
	before, after := was.Fields(placementPart), now.Fields(placementPart)
	repeat := now == was || slices.Contains(named, "worker")
	return before.At[fieldWorker] != after.At[fieldWorker] || repeat && (now.Parts[placementPart].Rank > 1 || after.At[fieldLastWorker] != "")
}

func (j *journal) addEdit(t txn, was engine.Stored, now *row.Row, named []string) {
	either := cmp.Or(now, was.Row)
	e := Edit{Ref: Ref{either.Table, either.Key}, Existed: was.Served(), Named: named}
	switch e.Table {
	case Sandboxes:
		if e.Existed {
			e.Base = cmp.Or(j.displaced[e.Key], etagOf(was.Row))
		}
		if now != nil {
			e.Sandbox = columnsOf(now)
		}
		// A resume by SQL claims no target, and must not pass for a whole row's, which may.
		if e.Existed && now != nil && t.tables.source == fromSQL && e.Sandbox.State != was.Fields(placementPart).At[fieldState] {
			e.Named = []string{"state"}
		}
	case Links:
		e.Existed = e.Existed && opens(&t.View, linkOf(was.Row))
		if now != nil {
			e.Link = new(linkOf(now))
		} else {
			e.linkTo = linkOf(was.Row).Sandbox
		}
	}
	j.edits = append(j.edits, e)
}

// netEdits leaves out the deletes of links that end with their sandbox, since the sandbox's delete repeats them.
func (j *journal) netEdits() []Edit {
	ended := map[string]bool{}
	for _, e := range j.edits {
		if e.Table == Sandboxes && e.Sandbox == nil {
			ended[e.Key] = true
		}
	}
	return slices.DeleteFunc(j.edits, func(e Edit) bool { return ended[e.linkTo] })
}

// Export returns rows as they are stored and pushed, tombstones included, and skips those that this
// node lacks. It stops before maxBytes would be passed, and then reports that there are more.
func (r *Reader) Export(refs []Ref, maxBytes int) (rows [][]byte, more bool, err error) {
	err = r.pool.Snapshot(func(v *engine.View) error {
		for _, ref := range refs {
			stored := v.Load(ref.Table, ref.Key)
			if stored.Row == nil {
				continue
			}
			data := stored.Append(nil)
			maxBytes -= len(data)
			if maxBytes < 0 {
				more = true
				break
			}
			rows = append(rows, data)
		}
		return nil
	})
	return rows, more, err
}

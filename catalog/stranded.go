package catalog

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A write is stranded if only read-only members have it: the writers that had it have
// lost their catalogs. No node takes a route from a read-only member, so it can never spread,
// and its holders would differ from the rest for good. They give it up instead. Each takes a full
// copy from a writer, puts that in place of every row which shows such a write, and forgets the write.
//
// The exception is a write that closes one of the worker's own sandboxes. The edges have never heard of it, so
// the worker's row is all that keeps an old URL from a new tenant, or a private app from the public. That row stays.

// Unshared returns the writes of other nodes that this one has seen and that a vector lacks.
func (r *Replica) Unshared(theirs vector.Vector) vector.Vector {
	rest := vector.Without(r.Vector(), theirs)
	maps.DeleteFunc(rest, func(o Origin, _ vector.Spans) bool { return originOf(o, r.self.Key) })
	return rest
}

// FullRequest is like [Replica.Request], but always asks for a full copy.
func (r *Replica) FullRequest() []byte { return []byte{syncVersion, flagsLevel | flagFull} }

// GiveUp undoes stranded writes on a read-only node, with the answer to a [Replica.FullRequest].
// It first sets a copy of the catalog aside, and [Status] then names the rows that only that holds.
func (r *Replica) GiveUp(ctx context.Context, stranded vector.Vector, peer identity.Member, next func() ([]byte, error)) (Applied, error) {
	if !r.self.ReadOnly {
		return Applied{}, errors.New("a writer gives up no write, since it can pass it on")
	}
	if !r.setAside.Load() { // a try that was cut has made the copy, and changed rows since
		if err := Backup(r.engine.Path, engine.FreeName(r.engine.Path+engine.RestoredSuffix)); err != nil {
			return Applied{}, err
		}
		r.setAside.Store(true)
	}
	applied, err := r.receiveSync(ctx, receiver{Replica: r, peer: peer, limit: syncCommit, stranded: stranded}, next)
	if err == nil {
		r.setAside.Store(false)
		r.asides.review(ctx)
	}
	return applied, err
}

func (in *receiver) showsStranded(r *row.Row) bool {
	return slices.ContainsFunc(append(r.Stamps(), r.Life), func(s Stamp) bool { return in.stranded.Has(s.Origin, s.Number) })
}

// reopens reports whether a writer's row would have this worker serve what the row that it holds has closed.
func (in *receiver) reopens(theirs, held *row.Row) bool {
	own := theirs.Table == Sandboxes && theirs.Live() && theirs.Fields(placementPart).At[fieldWorker] == in.self.Name
	return own && closes(engine.Stored{Row: theirs}, row.Merge(theirs, held))
}

// replaceStranded makes the stretch that pending spans like the peer's, wherever a stranded write may have made the difference.
func (in *receiver) replaceStranded(t txn) {
	held := t.Rows(`SELECT data FROM _rows WHERE (tbl, key) > (?, ?) AND (tbl, key) <= (?, ?)`, in.committed.table, in.committed.key, in.last.table, in.last.key)
	for _, r := range held {
		if guarded(r.Table, r.Key) || !in.showsStranded(r) {
			continue
		}
		i, sent := slices.BinarySearchFunc(in.pending, placeOf(r), func(a remoteRow, p place) int { return placeOf(a.Row).compare(p) })
		if sent && in.reopens(in.pending[i].Row, r) {
			in.engine.Log.Error("every writer has lost a change that closed a sandbox of this worker; it stays closed here: delete it, and publish it again", "sandbox", r.Key)
			continue
		}
		for _, s := range r.Stamps() { // a write that came after the peer's snapshot goes with the row, and must be fetched again
			if !in.header.seen.Has(s.Origin, s.Number) && !in.stranded.Has(s.Origin, s.Number) {
				t.Forget(vector.Vector{s.Origin: vector.One(s.Number)})
			}
		}
		if was := t.Load(r.Table, r.Key); sent {
			t.Save(was, in.pending[i].Row, in.pending[i].data)
		} else if was.Row != nil {
			t.Drop(was)
		}
	}
	for _, a := range in.pending { // a stranded delete may have been collected since
		if was := t.Load(a.Table, a.Key); was.Row == nil && a.Live() && !guarded(a.Table, a.Key) && t.UnderFloor(a.Life) {
			t.Save(was, a.Row, a.data)
		}
	}
}

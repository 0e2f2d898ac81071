package catalog

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/sandmesh/sandmesh/catalog/internal/activity"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// maxCollect bounds one transaction of a collection, in rows.
const maxCollect = 8192

// A Replica is the part of a [Store] that faces other nodes: it gives out this
// node's writes, and judges and merges theirs. It is for catalog/gossip.
type Replica struct {
	engine   *engine.Engine
	tables   *tables
	self     *identity.Self
	merger   *merger
	asides   *asides
	setAside atomic.Bool // a copy stands aside for the writes that are being given up

	mu       sync.Mutex // guards the rest; never held across I/O
	progress Progress
	noneAt   int // the engine's count of deletes at which a search last found no tombstone; -1 if none has
}

func newReplica(ts *tables, membership *Membership, asides *asides, proofs *ProofCache) *Replica {
	m := &merger{engine: ts.engine, tables: ts, membership: membership, self: ts.self, proofs: proofs}
	return &Replica{engine: ts.engine, tables: ts, self: ts.self, merger: m, asides: asides, noneAt: -1}
}

// A Write is one local write, ready to be pushed. Its Workers are a sandbox's, before and after.
type Write = engine.Write

// Applied says what became of another node's rows.
type Applied struct {
	Fresh   int // held a write that was new here
	Refused int // were malformed, or not their sender's to write

	FromReady bool // they were a sync from a writer that has finished its own first sync
}

// Written signals that [Replica.Take] has writes. It is for one consumer.
func (r *Replica) Written() <-chan struct{} { return r.engine.Written() }

// Take returns the committed local writes since the last call, in order. Under
// load some are left out; peers learn of them from [Replica.Head], and pull them.
func (r *Replica) Take() []Write { return r.engine.Take() }

// Head is this boot's latest write. Before the first, only its Origin is set.
func (r *Replica) Head() Stamp { return r.engine.State().Head }

// Cursor is the position of the feed's latest change.
func (r *Replica) Cursor() int64 { return r.engine.State().Cursor }

// Ready reports whether the first sync is done.
func (r *Replica) Ready() bool { return r.engine.State().Ready }

// Activity returns the pages that catalog/gossip trades.
func (r *Replica) Activity() *activity.Store { return r.tables.activity }

// Has reports whether this node has seen one write.
func (r *Replica) Has(o Origin, number uint64) bool { return r.engine.Spans(o).Has(number) }

// Covers reports whether this node has seen all of an origin's writes up to a number.
func (r *Replica) Covers(o Origin, number uint64) bool { return r.engine.Spans(o).Head() >= number }

// Digest is a hash of the vector: nodes that have seen the same writes have the same.
func (r *Replica) Digest() [16]byte {
	digest, _ := r.engine.Digest()
	return digest
}

// Count is how many writes this node has seen.
func (r *Replica) Count() uint64 {
	_, count := r.engine.Digest()
	return count
}

// Tombstones reports whether any tombstone awaits collection.
func (r *Replica) Tombstones(context.Context) (bool, error) {
	deletes := r.engine.State().Deletes
	r.mu.Lock()
	none := deletes == r.noneAt
	r.mu.Unlock()
	if none { // finding none means reading all of _writes, so that is done once
		return false, nil
	}
	some, err := read(r.engine.Readers, func(v *engine.View) (bool, error) {
		return v.Number(`SELECT 1 FROM _writes WHERE tombstone LIMIT 1`) != 0, nil
	})
	if err == nil && !some {
		r.mu.Lock()
		r.noneAt = deletes
		r.mu.Unlock()
	}
	return some, err
}

// Vector returns the writes that this node has seen.
func (r *Replica) Vector() vector.Vector { return r.engine.Vector() }

// Floor returns the writes whose tombstones this node may have dropped.
func (r *Replica) Floor() vector.Vector { return r.engine.Floor() }

// Member is [identity.Mesh.Member] with a cache.
func (r *Replica) Member(cert []byte) (identity.Member, error) {
	return r.merger.proofs.member(r.self.Mesh, string(cert))
}

// Apply merges pushed writes, and returns once they are on disk. The caller has
// checked that signer signed them. A removed signer gets [ErrRemoved].
func (r *Replica) Apply(ctx context.Context, signer identity.Member, writes [][]byte) (Applied, error) {
	var applied Applied
	remoteRows := make([]remoteRow, 0, len(writes))
	for _, write := range writes {
		a := remoteRow{data: string(write)}
		var err error
		if a.Row, err = row.Parse(a.data); err != nil {
			r.engine.Metrics.Refused("malformed_row")
		}
		if err != nil || !r.merger.admit(signer, a) {
			applied.Refused++
		} else if guarded(a.Table, a.Key) || !shownBy(a.Row, r.Has) {
			remoteRows = append(remoteRows, a)
		}
	}
	if len(remoteRows) == 0 {
		return applied, nil
	}
	err := r.merger.receive(ctx, signer, remoteRows, func(t txn) {
		for _, a := range remoteRows {
			if r.merger.merge(t, signer, a) {
				applied.Fresh++
				// A row that a member hands over may have merged concurrent writes. One that the
				// vector left out would be in no digest, and a peer that lacks it would seem current.
				for _, s := range a.Stamps() {
					if !t.Vector.Has(s.Origin, s.Number) {
						r.merger.note(t, signer, s)
					}
				}
				if !a.Live() { // the insert may never come, and this node must know the life once the tombstone is gone
					r.merger.note(t, signer, a.Life)
				}
			}
		}
	})
	if err != nil {
		return Applied{}, err
	}
	return applied, nil
}

// Collect raises the floor to least, which every member has seen, and drops the
// tombstones under it. It does so only if this node has seen most, which is all
// that any writer had seen by then: no update of a deleted life is still on its way.
func (r *Replica) Collect(ctx context.Context, least, most vector.Vector) (done bool, err error) {
	if !r.Ready() || !r.engine.Covers(most) || !r.engine.Covers(least) {
		return false, nil
	}
	for more := true; more && err == nil; {
		_, err = r.engine.WriteInBackground(ctx, func(t *engine.Txn) error {
			t.Vector.RaiseFloor(least)
			more = t.Collect(least, maxCollect) == maxCollect
			return nil
		})
	}
	return err == nil, err
}

package catalog

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sandmesh/sandmesh/catalog/internal/activity"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// maxCollect bounds one transaction of a collection, in rows.
const maxCollect = 8192

// A Replica is the part of a [Store] that faces other nodes: it gives out this
// node's writes, and judges and merges theirs. It is for catalog/gossip.
type Replica struct {
	engine       *engine.Engine
	tables       *tables
	membership   *Membership
	self         *identity.Self
	proofs       *ProofCache
	withheld     engine.Withholding
	withheldMore wait.Broadcast
	asides       *asides
	setAside     atomic.Bool // a copy stands aside for the writes that are being given up
	budget       spanBudget

	mu       sync.Mutex // guards the rest; never held across I/O
	progress Progress
	noneAt   int // the engine's count of deletes at which a search last found no tombstone; -1 if none has
}

func newReplica(ts *tables, membership *Membership, proofs *ProofCache) *Replica {
	return &Replica{engine: ts.engine, tables: ts, membership: membership, self: ts.self, proofs: proofs, noneAt: -1}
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
	return r.proofs.member(r.self.Mesh, string(cert))
}

// A remoteRow is a row from another node that has been let in.
type remoteRow struct {
	*row.Row
	data   string
	unheld bool // the transaction has found that no row has its key
}

// admit judges a row by itself and its sender alone. Routes are taken from
// writers only; a read-only member speaks for its own signed rows, and for removals.
func (r *Replica) admit(sender identity.Member, a remoteRow) bool {
	d := r.tables.describe(a.Table)
	signed := d != nil && d.signed != nil
	var reason string
	switch {
	case sender.ReadOnly && (!signed || !speaksFor(sender.Key, a.Row)):
		reason = "read_only_sender"
	case signed && r.proofs.verify(r.self.Mesh, d.signed, a.Row, a.data) != nil:
		reason = "bad_signature"
	case a.Table == Everything || a.Table == Events || d != nil && !signed && a.Cert+a.Signature != "":
		reason = "malformed_row"
	default:
		return true
	}
	r.engine.Metrics.Refused(reason)
	return false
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
		if err != nil || !r.admit(signer, a) {
			applied.Refused++
		} else if guarded(a.Table, a.Key) || !shownBy(a.Row, r.Has) {
			remoteRows = append(remoteRows, a)
		}
	}
	if len(remoteRows) == 0 {
		return applied, nil
	}
	err := r.receive(ctx, signer, remoteRows, func(t txn) {
		for _, a := range remoteRows {
			if r.merge(t, signer, a) {
				applied.Fresh++
				// A row that a member hands over may have merged concurrent writes. One that the
				// vector left out would be in no digest, and a peer that lacks it would seem current.
				for _, s := range a.Stamps() {
					if !t.Has(s.Origin, s.Number) {
						r.note(t, signer, s)
					}
				}
				if !a.Live() { // the insert may never come, and this node must know the life once the tombstone is gone
					r.note(t, signer, a.Life)
				}
			}
		}
	})
	if err != nil {
		return Applied{}, err
	}
	return applied, nil
}

// receive runs a job that merges rows from another node. If it cannot be stored, what they close is withheld.
func (r *Replica) receive(ctx context.Context, sender identity.Member, rows []remoteRow, run func(txn)) error {
	_, err := r.tables.write(ctx, func(t txn) error {
		if isRemoved(&t.View, sender.Key.String()) {
			r.engine.Metrics.Refused("removed_sender")
			return ErrRemoved
		}
		run(t)
		return nil
	})
	if unstorable(ctx, err) {
		if removed, _ := read(r.engine.Readers, func(v *engine.View) (bool, error) { return isRemoved(v, sender.Key.String()), nil }); !removed {
			r.withhold(rows)
		}
	}
	return err
}

// unstorable reports whether a write failed for the file's sake, and not by its sender or the caller.
func unstorable(ctx context.Context, err error) bool {
	return err != nil && ctx.Err() == nil && !errors.Is(err, ErrRemoved) && !errors.Is(err, ErrClosed) && !errors.Is(err, ErrDamaged)
}

// shownBy reports whether has holds every write that a row shows.
func shownBy(r *row.Row, has func(Origin, uint64) bool) bool {
	return !slices.ContainsFunc(r.Stamps(), func(s Stamp) bool { return !has(s.Origin, s.Number) })
}

// merge joins another node's row with the stored one, and reports whether it showed a new write.
func (r *Replica) merge(t txn, sender identity.Member, a remoteRow) (fresh bool) {
	seen, isGuarded := shownBy(a.Row, t.Has), guarded(a.Table, a.Key)
	if seen && !isGuarded {
		return false
	}
	table := a.Table
	if table != Nodes { // only its author outbids a node's row, so a read-only worker needs no say in our clock
		t.Observe(max(a.Newest().Clock, a.Life.Clock))
	}
	var was engine.Stored
	if !a.unheld {
		was = t.Load(table, a.Key)
	}
	now := row.Merge(was.Row, a.Row)
	switch {
	case now == was.Row:
		return !seen
	case isGuarded && table == Records && was.Row == nil && now.Live() && mayBeReplayed(t, sender, now):
		return !seen
	case !isGuarded && now.Live() && (was.Row == nil || was.Life != now.Life) && t.Has(now.Life.Origin, now.Life.Number):
		return true // this node saw the life begin and no longer holds it: it was deleted
	case table == Nodes && isRemoved(&t.View, a.Key):
		return !seen
	case now != a.Row:
		// Valid parts always fit together, but those of two invalid rows may not.
		a.data = string(now.Append(nil))
		if len(a.data) > row.MaxSize {
			r.engine.Metrics.Refused("oversize_merge")
			return true
		}
	}
	t.Save(was, now, a.data)
	r.engine.Metrics.Merged()
	if table == Nodes && a.Key == r.self.Key.String() {
		r.membership.rival.Store(new(nodeOf(now).NodeInfo))
		if err := r.membership.assertOwnRow(t); err != nil {
			r.engine.Log.Error("this node's own row is out of date", "err", err)
		}
	}
	return true
}

// Collect raises the floor to least, which every member has seen, and drops the
// tombstones under it. It does so only if this node has seen most, which is all
// that any writer had seen by then: no update of a deleted life is still on its way.
func (r *Replica) Collect(ctx context.Context, least, most vector.Vector) (done bool, err error) {
	if !r.Ready() || !r.engine.Covers(most) || !r.engine.Covers(least) {
		return false, nil
	}
	for more := true; more && err == nil; {
		_, err = r.engine.Write(ctx, func(t *engine.Txn) error {
			t.RaiseFloor(least)
			more = t.Collect(least, maxCollect) == maxCollect
			return nil
		})
	}
	return err == nil, err
}

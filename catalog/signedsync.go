package catalog

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"hash/crc32"
	"sync"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A vector is only some writer's word. A stolen writer can claim any number of
// any origin, and whoever adopts the claim would take the real write for one that
// it has seen. That must not hide a removal or a revoked key, so the guarded rows
// do not depend on vectors at all:
//
//   - One is merged whenever it arrives, whatever the vector says.
//   - None is dropped for being missing from a full copy.
//   - Their tombstones are never collected, since the floor is made of vectors too.
//   - Nodes compare them by hashes of the rows themselves, in a sync of their own.
//
// That sync is a request, and then the same frames as any other but for the header:
//
//	request = sum[8]...    one for each bucket, or for those of a smaller [Scope]
//
// The answer holds every row of each bucket whose sum differs.
const (
	removalBuckets = 32
	nodeBuckets    = 64
	recordBuckets  = 160
	allBuckets     = removalBuckets + nodeBuckets + recordBuckets

	sumSize = 8
)

// A Scope says which guarded rows a sync is about. Its value is the number of buckets that those fill.
type Scope int

// The scopes.
const (
	OnlyRemovals Scope = removalBuckets
	OnlyMembers  Scope = removalBuckets + nodeBuckets // the removals too
	AllSigned    Scope = allBuckets
)

// guarded reports whether a key's rows are kept safe from vectors. That is all
// signed ones but ACME's challenges, which last for seconds and are each under a new key.
func guarded(table Table, key string) bool {
	return table == removals || table == Nodes || table == Records && kindOf(key) != ChallengeRecord
}

// eachGuardedKey visits the keys of the guarded rows, the removals first.
func eachGuardedKey(v *engine.View, scope Scope, visit func(Table, string)) {
	for _, table := range []Table{removals, Nodes, Records} {
		if bucketOf(table, "") >= int(scope) {
			return
		}
		v.Each(`SELECT key FROM _rows WHERE tbl = ?`, func(s *sqlite.Stmt) {
			if key := s.Text(0); guarded(table, key) {
				visit(table, key)
			}
		}, int(table))
	}
}

func bucketOf(table Table, key string) int {
	hash := int(crc32.ChecksumIEEE([]byte(key)) >> 1)
	switch table {
	case removals:
		return hash % removalBuckets
	case Nodes:
		return removalBuckets + hash%nodeBuckets
	}
	return removalBuckets + nodeBuckets + hash%recordBuckets
}

// guardedSums has, for each bucket, the exclusive or of its rows' hashes.
type guardedSums struct {
	mu      sync.Mutex
	buckets [allBuckets]uint64
}

// toggle adds a row to the sums or takes it out again. The row may be nil. What
// is hashed is the signature, which covers the row and which nobody else can foresee.
func (g *guardedSums) toggle(r *row.Row) {
	if r == nil {
		return
	}
	hash := sha256.Sum256([]byte(r.Signature))
	g.mu.Lock()
	defer g.mu.Unlock()
	g.buckets[bucketOf(r.Table, r.Key)] ^= binary.BigEndian.Uint64(hash[:])
}

func (g *guardedSums) load(v *engine.View) {
	g.mu.Lock()
	clear(g.buckets[:])
	g.mu.Unlock()
	eachGuardedKey(v, AllSigned, func(table Table, key string) { g.toggle(v.Load(table, key).Row) })
}

func (g *guardedSums) read() [allBuckets]uint64 {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.buckets
}

// Replaced implements [engine.Tables].
func (ts *tables) Replaced(t *engine.Txn, table Table, key string, was, now *row.Row) {
	ts.hasProjects = ts.hasProjects || table == Projects
	if guarded(table, key) {
		t.Finally(func() {
			ts.sums.toggle(was)
			ts.sums.toggle(now)
		}, nil)
	}
}

// KeepsTombstone implements [engine.Tables].
func (*tables) KeepsTombstone(table Table, key string) bool { return guarded(table, key) }

// SignedSum is equal on nodes that hold the same members, removals and records. It is never 0.
func (r *Replica) SignedSum() (sum uint64) {
	for _, bucket := range r.tables.sums.read() {
		sum ^= bucket
	}
	return sum | 1
}

// SignedRequest returns what a peer's [Replica.SendSigned] needs to find the signed rows that this node may lack.
func (r *Replica) SignedRequest(scope Scope) (request []byte) {
	for i, sum := range r.tables.sums.read() {
		if i < int(scope) {
			request = binary.BigEndian.AppendUint64(request, sum)
		}
	}
	return request
}

// SendSigned answers a peer's [Replica.SignedRequest]. Emit must not keep a frame, and may block.
func (r *Replica) SendSigned(ctx context.Context, request []byte, emit func(frame []byte) error) error {
	scope := Scope(len(request) / sumSize)
	if len(request)%sumSize != 0 || scope != OnlyRemovals && scope != OnlyMembers && scope != AllSigned {
		return errMalformedSync
	}
	sums := r.tables.sums.read()
	return r.stream(ctx, emit, func(out *sender) error {
		eachGuardedKey(out.View, scope, func(table Table, key string) {
			if i := bucketOf(table, key); sums[i] == binary.BigEndian.Uint64(request[i*sumSize:]) {
				return
			}
			if stored := out.Load(table, key); stored.Row != nil && (!r.self.ReadOnly || speaksFor(r.self.Key, stored.Row)) {
				out.add(stored.Append(nil))
			}
		})
		return nil
	})
}

// ReceiveSigned merges the answer to a [Replica.SignedRequest], and takes no other row than it asked for.
func (r *Replica) ReceiveSigned(ctx context.Context, peer identity.Member, scope Scope, next func() ([]byte, error)) (Applied, error) {
	in := receiver{merger: r.merger, peer: peer, limit: syncCommit, only: func(a *row.Row) bool {
		return guarded(a.Table, a.Key) && bucketOf(a.Table, a.Key) < int(scope)
	}}
	err := in.readRows(ctx, next)
	return in.applied, err
}

// Removal returns the signed row that removed a key, and the write that made it. Without one it returns nil.
func (r *Replica) Removal(key identity.Key) (proof []byte, write Stamp, err error) {
	err = r.engine.Readers.Read(func(v *engine.View) error {
		if stored := v.Load(removals, key.String()); stored.Row != nil {
			proof, write = stored.Append(nil), stored.Life
		}
		return nil
	})
	return proof, write, err
}

// TakeRemoval stores a row that another node's [Replica.Removal] returned. The mesh's
// signature is all that counts, so it does not matter who hands it over.
func (r *Replica) TakeRemoval(ctx context.Context, proof []byte) error {
	a := remoteRow{data: string(proof)}
	var err error
	if a.Row, err = row.Parse(a.data); err != nil || a.Table != removals {
		return row.ErrMalformed
	}
	return r.merger.takeGuarded(ctx, []remoteRow{a})
}

// takeGuarded checks and stores guarded rows that have no sender. The vector is left to the next sync.
func (m *merger) takeGuarded(ctx context.Context, rows []remoteRow) error {
	for _, a := range rows {
		if err := m.proofs.verify(m.self.Mesh, m.tables.describe(a.Table).signed, a.Row, a.data); err != nil {
			return err
		}
	}
	_, err := m.tables.write(ctx, func(t txn) error {
		for _, a := range rows {
			m.merge(t, identity.Member{}, a)
		}
		return nil
	})
	return err
}

// speaksFor reports whether a read-only member may hand over a signed row: any removal, or a row of its own.
func speaksFor(key identity.Key, signed *row.Row) bool {
	return signed.Table == removals || originOf(signed.Life.Origin, key)
}

// mayBeReplayed reports whether a live record that this node does not hold may be
// one that was deleted. The first release collected the tombstones of records, and
// only a record under the floor can have lost its tombstone that way. It is taken
// from a member that could have signed it anyway, and in a first sync, like all else.
//
// Nothing that was written since the raise to level 2 has lost one. Any writer may hand that
// over, or a mesh's only control node could never get what a liar left out of its refill.
func mayBeReplayed(t txn, sender identity.Member, record *row.Row) bool {
	if !t.Ready() || !t.Vector.UnderFloor(record.Life) || mayWriteRecord(sender, record) || kindOf(record.Key) == levelRecord {
		return false
	}
	// The node that signed the raise had seen every write under the floor, so its clock was past them.
	raise := t.Load(Records, levelKey(Level2))
	return !raise.Served() || !record.Life.After(raise.Life)
}

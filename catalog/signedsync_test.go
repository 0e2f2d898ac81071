package catalog

import (
	"encoding/binary"
	"io"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/fixture"
	"github.com/sandmesh/sandmesh/internal/identity"
)

func replay(frames [][]byte) func() ([]byte, error) {
	return func() (frame []byte, _ error) {
		if len(frames) == 0 {
			return nil, io.ErrUnexpectedEOF
		}
		frame, frames = frames[0], frames[1:]
		return frame, nil
	}
}

func (n *testNode) pullSigned(from *testNode, scope Scope) {
	n.t.Helper()
	var frames [][]byte
	n.ok(from.Replica().SendSigned(n.t.Context(), n.Replica().SignedRequest(scope), func(frame []byte) error {
		frames = append(frames, slices.Clone(frame))
		return nil
	}))
	must(n.Replica().ReceiveSigned(n.t.Context(), from.cfg.Self.Member, scope, replay(frames)))
}

// hearClaim has a node take a sync that holds a header and no row.
func (n *testNode) hearClaim(from *testNode, header syncHeader) {
	header.flags |= flagsLevel
	must(n.receive(from, [][]byte{header.encode(), {frameEnd}}))
}

func (n *testNode) hasRecord(kind RecordKind, key string) bool {
	_, err := n.Reader().Record(kind, key)
	return err == nil
}

func TestSignedRowsArriveAndStayWhateverAWriterClaims(t *testing.T) {
	m, ctx := newMesh(t), t.Context()
	control, pushed, synced := m.writer("control"), m.writer("pushed"), m.writer("synced")
	thief := m.member(identity.Grant{Name: "thief", Roles: identity.Worker})
	for _, r := range []Record{{Kind: APIKeyRecord, Key: "kept"}, {Kind: APIKeyRecord, Key: "revoked"}, {Kind: CertRecord, Key: "a.test"}} {
		control.ok(control.PutRecord(ctx, r))
	}
	control.ok(control.RaiseLevel(ctx))
	before := control.take()

	// A full copy without a row, whose vector and floor hold the control node's past and future.
	future := vector.Vector{control.Replica().Head().Origin: {{First: 1, Last: 1000}}}
	for _, n := range []*testNode{pushed, synced} {
		n.pull(control)
		n.hearClaim(thief, syncHeader{flags: flagFull | flagReady, seen: future, floor: future})
	}
	control.ok(control.DeleteRecord(ctx, APIKeyRecord, "revoked"))
	control.ok(control.PutRecord(ctx, Record{Kind: APIKeyRecord, Key: "new"}))
	pushed.apply(control, control.take()...)
	must(pushed.Replica().Collect(ctx, future, future))
	pushed.apply(thief, before...)
	control.ok(control.RemoveKey(ctx, "thief", thief.cfg.Self.Key))
	pushed.apply(control, control.take()...)
	synced.pullSigned(control, AllSigned)

	for _, n := range []*testNode{pushed, synced} {
		n.restart()
		if !must(n.Reader().Removed(thief.cfg.Self.Key)) || must(n.Reader().Level()) != TopLevel {
			t.Errorf("%s lacks the removal or the level", n.cfg.Self.Name)
		}
		if !n.hasRecord(APIKeyRecord, "kept") || !n.hasRecord(APIKeyRecord, "new") || !n.hasRecord(CertRecord, "a.test") || n.hasRecord(APIKeyRecord, "revoked") {
			t.Errorf("%s has the keys %+v, or lacks the certificate", n.cfg.Self.Name, must(n.Reader().Records(APIKeyRecord, "")))
		}
		if n.Replica().SignedSum() != control.Replica().SignedSum() {
			t.Errorf("%s has another sum than the control node", n.cfg.Self.Name)
		}
	}
}

func TestAKeyWhoseTombstoneTheFirstReleaseCollectedCannotBeReplayed(t *testing.T) {
	m, ctx := newMesh(t), t.Context()
	control := m.writer("control")
	thief := m.member(identity.Grant{Name: "thief", Roles: identity.Worker})
	edge := m.writer("edge")
	control.ok(control.PutRecord(ctx, Record{Kind: APIKeyRecord, Key: "revoked"}))
	key := control.take()
	control.ok(control.DeleteRecord(ctx, APIKeyRecord, "revoked"))
	converge(control, edge)
	collect(control, edge)
	control.ok(control.RaiseLevel(ctx))
	edge.pull(control)
	must(edge.engine.Write(ctx, func(t *engine.Txn) error {
		t.Drop(t.Load(Records, "apikey/revoked"))
		return nil
	}))
	if edge.apply(thief, key...); edge.hasRecord(APIKeyRecord, "revoked") {
		t.Error("the key is back")
	}
}

func TestWhatALiarLeftOutOfARefillComesFromAnyWriter(t *testing.T) {
	m, ctx := newMesh(t), t.Context()
	control := m.writer("control")
	control.ok(control.RaiseLevel(ctx))
	control.ok(control.PutRecord(ctx, Record{Kind: APIKeyRecord, Key: "kept"}))
	honest := m.member(identity.Grant{Name: "honest", Roles: identity.Worker})
	thief := m.member(identity.Grant{Name: "thief", Roles: identity.Worker})

	refilled, all := m.unsynced(identity.Grant{Name: "refilled", Roles: identity.Control}), control.Replica().Vector()
	refilled.hearClaim(thief, syncHeader{flags: flagFull | flagReady, seen: all, floor: all})
	for range 2 { // the key sorts before the level, which vouches for it
		refilled.pullSigned(honest, AllSigned)
	}
	if !refilled.hasRecord(APIKeyRecord, "kept") || must(refilled.Reader().Level()) != TopLevel {
		t.Error("the key or the level is lost")
	}
}

func TestARequestForMembersTakesThemAndNoRecord(t *testing.T) {
	m := newMesh(t)
	control, late := m.writer("control"), m.writer("late")
	control.ok(control.SetNodeInfo(t.Context(), NodeInfo{Region: "moved"}))
	control.ok(control.PutRecord(t.Context(), Record{Kind: APIKeyRecord, Key: "key"}))
	late.pullSigned(control, OnlyMembers)
	if must(late.Reader().Node("control")).Region != "moved" || late.hasRecord(APIKeyRecord, "key") {
		t.Error("want the member's row, and not the key")
	}
}

func TestARequestForRemovalsTakesThemFromAnyMemberAndNothingElse(t *testing.T) {
	m := newMesh(t)
	control, late, old := m.writer("control"), m.writer("late"), m.writer("old")
	control.publish("web")
	route := control.take()[0]
	control.ok(control.RemoveKey(t.Context(), "old", old.cfg.Self.Key))
	worker := m.member(identity.Grant{Name: "worker", Roles: identity.Worker, ReadOnly: true})

	smuggled := append(binary.AppendUvarint([]byte{frameRows}, uint64(len(route))), route...)
	_, err := late.Replica().ReceiveSigned(t.Context(), old.cfg.Self.Member, OnlyRemovals, replay([][]byte{smuggled, {frameEnd}}))
	wantError(t, err, errMalformedSync)
	if late.Replica().TakeRemoval(t.Context(), route) == nil {
		t.Error("a route passed for a removal")
	}
	late.pullSigned(worker, OnlyRemovals)
	late.wantIDs()
	if !must(late.Reader().Removed(old.cfg.Self.Key)) {
		t.Error("the removal did not arrive")
	}
}

func TestARemovedNodeRemembersItAndServesNothing(t *testing.T) {
	m := newMesh(t)
	control, old, unaware := m.writer("control"), m.writer("old"), m.writer("unaware")
	control.ok(control.RemoveKey(t.Context(), "old", old.cfg.Self.Key))
	proof, _, err := control.Replica().Removal(old.cfg.Self.Key)
	control.ok(err)
	forged := slices.Clone(proof)
	forged[len(forged)-1] ^= 1
	if old.Replica().TakeRemoval(t.Context(), forged) == nil || !old.Ready() {
		t.Fatal("a forged removal was believed")
	}
	old.ok(old.Replica().TakeRemoval(t.Context(), proof))
	old.restart()
	if old.pull(unaware); must(old.Reader().Ready()) {
		t.Error("its catalog is ready")
	}
	wantError(t, old.Replica().Send(t.Context(), unaware.Replica().Request(), func([]byte) error { return nil }), ErrRemoved)
}

// invented returns a vector of origins that begin with a member's key.
func invented(key identity.Key, round, origins int) vector.Vector {
	v := vector.Vector{}
	for i := range origins {
		o := Origin(key[:])
		binary.BigEndian.PutUint32(o[12:], uint32(round*origins+i))
		v[o] = vector.One(1)
	}
	return v
}

func TestInventedOriginsAreBoundedForEachKey(t *testing.T) {
	m := newMesh(t)
	ams, writer := m.writer("ams"), m.writer("writer")
	worker := m.member(identity.Grant{Name: "worker", Roles: identity.Worker, ReadOnly: true})
	before := len(ams.Replica().Vector())
	ams.hearClaim(worker, syncHeader{seen: invented(worker.cfg.Self.Key, 0, 20_000)})
	if grown := len(ams.Replica().Vector()) - before; grown == 0 || grown > 2*ownSpanBurst {
		t.Errorf("a read-only member added %d origins", grown)
	}
	before = len(ams.Replica().Vector())
	ams.hearClaim(writer, syncHeader{seen: invented(writer.cfg.Self.Key, 0, 20_000)})
	if grown := len(ams.Replica().Vector()) - before; grown != maxKeySpans {
		t.Errorf("a writer added %d origins", grown)
	}
}

func TestAReadOnlyMemberStopsGainingOriginsFarBelowWhatWritersPassOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var budget spanBudget
		sender := identity.Member{Key: identity.Key{1}, Grant: identity.Grant{ReadOnly: true}}
		held := invented(sender.Key, 0, maxOwnSpans-20)
		for round := range 10 {
			claims := invented(sender.Key, 1000+round, 100)
			budget.bound(sender, held, claims)
			held = vector.Union(held, claims)
			time.Sleep(time.Hour)
		}
		if len(held) != maxOwnSpans {
			t.Errorf("it has %d origins", len(held))
		}
	})
}

// Nodes that bucket or hash a row differently would sync it for ever.
func TestRecordedSumsOfSignedRowsStay(t *testing.T) {
	var sums guardedSums
	for _, table := range []Table{removals, Nodes, Records} {
		sums.toggle(&row.Row{Table: table, Key: "key", Signature: "signature"})
	}
	var now []byte // each sum that is not 0, after its bucket's number
	for bucket, sum := range sums.read() {
		if sum != 0 {
			now = binary.BigEndian.AppendUint64(append(now, byte(bucket)), sum)
		}
	}
	if recorded := fixture.Bytes(t, "testdata/signed-sums.hex", now); !slices.Equal(now, recorded) {
		t.Errorf("the sums are %x, not %x", now, recorded)
	}
}

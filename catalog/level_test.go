package catalog

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/schema"
	"github.com/sandmesh/sandmesh/internal/identity"
)

func (n *testNode) announce(level Level) {
	n.t.Helper()
	n.ok(n.SetNodeInfo(n.t.Context(), NodeInfo{Level: level}))
}

func (n *testNode) opensToOldBuilds() bool {
	return n.count(`SELECT oldest FROM _meta`) < schema.Version
}

func wantHeldUpBy(t *testing.T, err error, names ...string) {
	t.Helper()
	e, ok := errors.AsType[*LevelError](err)
	if !ok || !slices.Equal(e.Nodes, names) || !strings.Contains(e.Error(), strings.Join(names, ", ")) {
		t.Fatalf("got %v, want a refusal that names %q", err, names)
	}
}

func TestTheLevelRisesOnceEveryMemberHasIt(t *testing.T) {
	m := newMesh(t)
	ams, sjc, sin := m.writer("ams"), m.writer("sjc"), m.writer("sin")
	ams.announce(Level2)
	sjc.announce(Level1)
	sin.announce(0) // as the first release does
	converge(ams, sjc, sin)
	wantHeldUpBy(t, ams.RaiseLevel(t.Context()), "sin", "sjc")
	wantHeldUpBy(t, sin.Reader().RequireLevel(Level2, "a project"), "sin", "sjc")

	sjc.announce(Level2)
	ams.ok(ams.RemoveKey(t.Context(), "sin", sin.cfg.Self.Key))
	converge(ams, sjc)
	wantHeldUpBy(t, sjc.Reader().RequireLevel(Level2, "a project"))
	if !ams.opensToOldBuilds() {
		t.Error("the file is closed to old builds before the raise")
	}

	ams.ok(ams.RaiseLevel(t.Context()))
	sjc.announce(Level1) // an old edge has just been started there
	sjc.pull(ams)
	sjc.ok(sjc.Reader().RequireLevel(Level2, "a project"))
	if ams.opensToOldBuilds() || !sjc.opensToOldBuilds() {
		t.Error("a file must be closed to old builds just when none has it open")
	}
	sjc.announce(Level2)
	if sjc.opensToOldBuilds() {
		t.Error("the file stays open to old builds after the last has gone")
	}
}

func TestOnlyAControlNodeRaisesTheLevelAndNobodyLowersIt(t *testing.T) {
	m := newMesh(t)
	ams, edge := m.writer("ams"), m.member(identity.Grant{Name: "edge", Roles: identity.Edge})
	forge := func(n *testNode, value ...string) []byte {
		must(n.tables.write(t.Context(), func(t txn) error { return putSigned(t, Records, levelKey(Level2), value...) }))
		writes := n.take()
		return writes[len(writes)-1]
	}
	if edge.RaiseLevel(t.Context()) == nil || ams.apply(edge, forge(edge, "")).Refused != 1 || must(ams.Reader().Level()) != Level1 {
		t.Error("an edge raised the level")
	}

	sjc := m.writer("sjc")
	ams.ok(ams.RaiseLevel(t.Context()))
	sjc.pull(ams)
	wantField(t, ams.DeleteRecord(t.Context(), levelRecord, "2"), "kind")
	if tombstone := forge(ams); must(row.Parse(string(tombstone))).Live() || sjc.apply(ams, tombstone).Refused != 1 {
		t.Error("a delete of the raise was taken")
	}
}

func TestAfterTheRaiseAnOldBuildSyncsInNeitherDirection(t *testing.T) {
	ams, old := pair(t)
	oldRequest := []byte{syncVersion, 0}
	oldAnswer := old.answer(oldRequest)
	oldAnswer[0][2] &= flagFull | flagReady
	must(ams.receive(old, oldAnswer))
	ams.answer(oldRequest)

	ams.ok(ams.RaiseLevel(t.Context()))
	var frames [][]byte
	err := ams.Replica().Send(t.Context(), oldRequest, func(frame []byte) error {
		frames = append(frames, frame)
		return nil
	})
	if err == nil || len(frames) != 1 {
		t.Fatalf("an old build got %d frames, and the error is %v", len(frames), err)
	}
	if _, err := parseSyncHeader(frames[0]); err == nil || !strings.Contains(err.Error(), "upgrade sandmesh") {
		t.Errorf("a reader of format 1 makes %v of the answer", err)
	}
	if _, err := ams.receive(old, oldAnswer); err == nil {
		t.Error("an old build's rows were taken")
	}
}

package catalog

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/sandmesh/sandmesh/internal/identity"
)

// These tests restore a backup that holds a write which the mesh had lost: it
// reached no peer, and its node's file was lost. The floor rule cannot wait for such a write.

func (n *testNode) backUp() string {
	n.t.Helper()
	backup := filepath.Join(n.t.TempDir(), "backup.db")
	n.ok(Backup(n.cfg.Path, backup))
	return backup
}

func (n *testNode) restore(backup string) {
	n.t.Helper()
	n.Close()
	n.ok(Restore(n.cfg.Path, backup, n.cfg.Self, false))
	n.start()
}

func (n *testNode) loseFileAndRefill(from *testNode) {
	n.t.Helper()
	n.Close()
	n.ok(os.Remove(n.cfg.Path))
	n.start()
	n.pull(from)
}

func (n *testNode) wantNoTombstone() {
	n.t.Helper()
	if must(n.Replica().Tombstones(n.t.Context())) {
		n.t.Fatalf("%s keeps a tombstone", n.cfg.Self.Name)
	}
}

func TestALostUpdateRevivesNoCollectedRow(t *testing.T) {
	m := newMesh(t)
	ams := m.writer("ams")
	ams.publish("web")
	sjc, sin := m.writer("sjc"), m.writer("sin")
	sjc.edit("web", func(c *SandboxRow) { c.Wake = true })
	delayed, backup := sjc.take(), sjc.backUp()
	sjc.loseFileAndRefill(ams)
	ams.unpublish("web")
	converge(ams, sjc, sin)
	collect(ams, sjc, sin)
	ams.wantNoTombstone()
	sin.wantNoTombstone()

	if ams.apply(sjc, delayed...).Fresh != 1 {
		t.Fatal("the update was not new")
	}
	ams.wantIDs()

	sjc.restore(backup)
	if sin.pull(sjc).Fresh != 1 {
		t.Fatal("the backup's update was not new")
	}
	sin.wantIDs()
	sjc.pull(sin)
	sjc.wantIDs()
}

func TestALostInsertStaysDeletedIfOnlyItsDeleteSpread(t *testing.T) {
	ams, sjc := pair(t)
	sjc.publish("brief")
	backup := sjc.backUp()
	sjc.unpublish("brief")
	ams.apply(sjc, sjc.take()[1])
	sjc.loseFileAndRefill(ams)
	collect(ams, sjc)
	ams.wantNoTombstone()

	sjc.restore(backup)
	converge(ams, sjc)
	ams.wantIDs("web")
	sjc.wantIDs("web")
}

// loseAnInsert returns a backup of sjc that holds the only copy of a row, whose id ams has since used and deleted.
func loseAnInsert(ams, sjc, sin *testNode) string {
	sjc.publish("web")
	backup := sjc.backUp()
	sjc.loseFileAndRefill(ams)
	ams.skew = year
	ams.publish("web")
	ams.unpublish("web")
	converge(ams, sjc, sin)
	return backup
}

// An insert that the mesh had lost returns with its backup. If a later life's
// tombstone is half collected just then, the nodes that still hold it leave the
// row out, and no sync tells them. The manual promises that deleting the row ends that.
func TestADeleteSettlesALostInsertThatReturnsDuringACollection(t *testing.T) {
	for _, keep := range []bool{false, true} {
		m := newMesh(t)
		ams, sjc, sin := m.writer("ams"), m.writer("sjc"), m.writer("sin")
		backup := loseAnInsert(ams, sjc, sin)
		all := ams.Replica().Vector()
		must(ams.Replica().Collect(t.Context(), all, all))
		sjc.restore(backup)
		converge(ams, sjc, sin)

		var want []string
		if sjc.unpublish("web"); keep {
			sjc.publish("web")
			want = []string{"web"}
		}
		converge(ams, sjc, sin)
		for _, n := range []*testNode{ams, sjc, sin} {
			n.wantIDs(want...)
		}
	}
}

// The last to hold the tombstone may be a read-only member, which cannot write the delete again.
func TestADeleteSettlesALostInsertThatAReadOnlyMemberLeftOut(t *testing.T) {
	m := newMesh(t)
	ams, sjc := m.writer("ams"), m.writer("sjc")
	sin := m.member(identity.Grant{Name: "sin", Roles: identity.Worker, ReadOnly: true})
	backup := loseAnInsert(ams, sjc, sin)
	collect(ams, sjc)
	ams.wantNoTombstone()
	sjc.restore(backup)
	converge(ams, sjc, sin)
	t.Logf("equal digests: %t; ams serves %q and sin %q", ams.Replica().Digest() == sin.Replica().Digest(),
		must(ams.Reader().SandboxIDs()), must(sin.Reader().SandboxIDs()))

	sjc.unpublish("web")
	sjc.publish("web")
	converge(ams, sjc, sin)
	for _, n := range []*testNode{ams, sjc, sin} {
		n.wantIDs("web")
	}
}

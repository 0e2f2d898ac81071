package catalog

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/testenv"
)

// Most of these tests restore a backup that holds a write which the mesh had lost: it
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
	must(Restore(n.cfg.Path, backup, n.cfg.Self, false))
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
	if sin.pull(sjc).Fresh != 0 {
		t.Fatal("the restored node gave a row")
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

// setAside returns what a node that has refilled says of its restored files.
func (n *testNode) setAside() string {
	n.asides.review(n.t.Context())
	var rows []string
	for _, aside := range n.Status().SetAside {
		rows = append(rows, aside.Rows...)
	}
	return fmt.Sprint(rows)
}

// The tombstone of the id's later life is half collected, and the last to hold it is a read-only member.
func TestALostInsertIsSetAsideByNameAndAllNodesAgree(t *testing.T) {
	m := newMesh(t)
	ams, sjc := m.writer("ams"), m.writer("sjc")
	sin := m.member(identity.Grant{Name: "sin", Roles: identity.Worker, ReadOnly: true})
	ams.publish("kept")
	sjc.pull(ams)
	backup := loseAnInsert(ams, sjc, sin)
	collect(ams, sjc)
	sjc.restore(backup)
	converge(ams, sjc, sin)
	for _, n := range []*testNode{ams, sjc, sin} {
		n.wantIDs("kept")
	}
	if got := sjc.setAside(); got != "[sandbox web]" {
		t.Errorf("set aside: %s", got)
	}
	must(os.Stat(sjc.Status().SetAside[0].File))
	sjc.publish("web")
	if aside := sjc.Status().SetAside; aside != nil {
		t.Errorf("after it was published again: %+v", aside)
	}
}

func TestARestoredNodeRemembersRemovalsAndLeavesNoNeedlessFile(t *testing.T) {
	m := newMesh(t)
	ams, sjc, old := m.writer("ams"), m.writer("sjc"), m.writer("old")
	ams.publish("web")
	sjc.pull(ams)
	ams.ok(ams.RemoveKey(t.Context(), "old", old.cfg.Self.Key))
	ams.restore(ams.backUp())
	if !must(ams.Reader().Removed(old.cfg.Self.Key)) {
		t.Error("the removal was set aside with the routes")
	}
	ams.pull(sjc)
	if got, files := ams.setAside(), must(filepath.Glob(ams.cfg.Path+".restored*")); got != "[]" || files != nil {
		t.Errorf("set aside: %s, in %q", got, files)
	}
}

func TestAnOlderCopyInTheFilesPlaceIsNoticedAndRefilled(t *testing.T) {
	// The copying is left to other processes, since closing the file here would drop this one's locks.
	run := func(n *testNode, program string, args ...string) {
		if out, err := exec.Command(testenv.Program(n.t, program), args...).CombinedOutput(); err != nil {
			n.t.Fatalf("%s: %v: %s", program, err, out)
		}
	}
	for name, overwrite := range map[string]func(n *testNode, backup string){
		"sqlite3 .restore": func(n *testNode, backup string) { run(n, "sqlite3", n.cfg.Path, ".restore "+backup) },
		"cp":               func(n *testNode, backup string) { run(n, "cp", backup, n.cfg.Path) },
		"cp of the main file as it was": func(n *testNode, _ string) {
			run(n, "cp", n.cfg.Path+".old", n.cfg.Path)
		},
		"cp while stopped": func(n *testNode, backup string) {
			n.Close()
			run(n, "cp", backup, n.cfg.Path)
			n.start()
		},
	} {
		t.Run(name, func(t *testing.T) {
			ams, sjc := pair(t)
			ams.edit("web", func(c *SandboxRow) { c.Access = "public" })
			ams.publish("deleted")
			sjc.pull(ams)
			sjc.cfg.Volatile = false
			sjc.restart()
			run(sjc, "cp", sjc.cfg.Path, sjc.cfg.Path+".old")
			backup := sjc.backUp()
			ams.edit("web", func(c *SandboxRow) { c.Access = "private" })
			ams.unpublish("deleted")
			sjc.pull(ams)
			sjc.restart() // which ends in a checkpoint
			sjc.edit("web", func(c *SandboxRow) { c.Wake = true })
			ams.pull(sjc)

			edge := OpenReader(sjc.cfg.Path)
			defer edge.Close()
			must(edge.Sandbox("web"))
			overwrite(sjc, backup)
			if web, err := edge.Sandbox("web"); err == nil && web.Access.Public {
				t.Error("before the node has noticed, the edge reads the row as public")
			}
			if err := sjc.tryPut(sample("later")); !errors.Is(err, ErrDamaged) && !errors.Is(err, ErrNotReady) {
				t.Fatalf("a write to the older copy gave %v", err)
			}
			sjc.restart()
			sjc.wantIDs()
			converge(ams, sjc)
			sjc.wantIDs("web")
			if web := sjc.sandbox("web"); web.Access.Public || !web.Settings.Wake {
				t.Errorf("the row is %+v", web)
			}
		})
	}
}

func TestAnOlderCopyIsNoticedThoughNoRowWasWrittenSince(t *testing.T) {
	for name, since := range map[string]func(ams, sjc *testNode){
		"tombstones were collected": func(ams, sjc *testNode) { collect(ams, sjc) },
		"bytes were counted": func(_, sjc *testNode) {
			usage := Usage{Sandbox: "web", Life: sjc.sandbox("web").Life, BytesIn: 5}
			sjc.ok(sjc.RecordUsage(context.Background(), UsageReport{Counter: 1, Usage: []Usage{usage}}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			ams, sjc := pair(t)
			ams.publish("deleted")
			ams.unpublish("deleted")
			converge(ams, sjc)
			backup := sjc.backUp()
			since(ams, sjc)
			sjc.ok(exec.Command(testenv.Program(t, "sqlite3"), sjc.cfg.Path, ".restore "+backup).Run())
			wantError(t, sjc.tryPut(sample("later")), ErrDamaged)
		})
	}
}

func TestReadersServeNothingOfAnOlderCopyWhileTheNodeIsDown(t *testing.T) {
	for _, refilled := range []bool{false, true} {
		ams, sjc := pair(t)
		backup := sjc.backUp()
		if refilled { // so the copy is of another file, and its position says nothing
			sjc.loseFileAndRefill(ams)
		}
		ams.unpublish("web")
		sjc.pull(ams)
		running, started := OpenReader(sjc.cfg.Path), OpenReader(sjc.cfg.Path)
		defer running.Close()
		defer started.Close()
		must(running.Ready())
		sjc.Close()
		sjc.ok(exec.Command(testenv.Program(t, "sqlite3"), sjc.cfg.Path, ".restore "+backup).Run())

		for _, edge := range []*Reader{running, started} {
			_, err := edge.Sandbox("web")
			wantError(t, err, ErrNotReady)
		}
		sjc.start()
		sjc.pull(ams)
		for _, edge := range []*Reader{running, started} {
			_, err := edge.Sandbox("web")
			wantError(t, err, ErrNotFound)
		}
	}
}

func TestFollowPacesASignalThatNeverWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams, _ := pair(t)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		const most = maxFruitless + 2*int(time.Second/fruitlessPause)
		calls := 0
		ams.ok(ams.Reader().Follow(ctx, func(context.Context, int64) {
			calls++
			if calls > most {
				t.Fatal("it spins")
			}
		}, func([]Change) {}))
	})
}

func TestAnotherProgramsCheckpointIsNoRestore(t *testing.T) {
	_, sjc := pair(t)
	for _, script := range []string{`PRAGMA wal_checkpoint(TRUNCATE)`, `CREATE INDEX mine ON hosts (port); PRAGMA wal_checkpoint`, `VACUUM; PRAGMA wal_checkpoint`} {
		sjc.edit("web", func(c *SandboxRow) { c.IdleTimeout++ })
		sjc.ok(sjc.outsider().Script(script))
		sjc.edit("web", func(c *SandboxRow) { c.IdleTimeout++ })
	}
	sjc.restart()
	if !sjc.Ready() {
		t.Error("the catalog was set aside")
	}
}

func TestANodeThatNeverHadAPeerKeepsTheOlderCopy(t *testing.T) {
	ams := newMesh(t).writer("ams")
	ams.publish("web")
	backup, feed := ams.backUp(), ams.FeedID()
	ams.unpublish("web")
	ams.Close()
	ams.ok(errors.Join(os.Remove(ams.cfg.Path+"-wal"), os.Rename(backup, ams.cfg.Path)))
	ams.start()
	ams.wantIDs("web")
	if !ams.Ready() || ams.FeedID() == feed {
		t.Error("it is not ready, or its feed kept the name")
	}
}

package node_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/node"
)

func (n *member) backUp() string {
	t := n.mesh.t
	t.Helper()
	file := filepath.Join(t.TempDir(), "backup.tar.gz")
	check(t, node.Backup(t.Context(), node.BackupOptions{Dir: n.Dir, File: file}))
	return file
}

func (n *member) restore(file string, alone bool) error {
	_, err := node.Restore(n.mesh.t.Context(), node.RestoreOptions{Dir: n.Dir, File: file, Alone: alone})
	return err
}

func TestOnlyControlNodeIsLostAndRestored(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, _ *mesh, home *member) {
		worker, edge := home.admit("worker", "worker").up(), home.admit("edge", "edge").up()
		worker.publish("deleted")
		within(t, 5*time.Second, "the row arrives", func() bool { return home.holds("deleted") })
		file := home.backUp()
		home.down()
		check(t, os.RemoveAll(home.Dir))

		// The mesh needs no control node to take writes and serve them.
		_, err := worker.Delete(t.Context(), "deleted")
		check(t, err)
		worker.publish("later")
		wantText(t, edge.visit("later"), "200 later")

		check(t, home.restore(file, false))
		home.up()
		if home.holds("deleted") || !home.holds("later") {
			t.Error("the restored node was ready before it had caught up")
		}
		home.admit("newcomer", "worker").up().publish("newest")
		within(t, 10*time.Second, "the newcomer is served", func() bool { return edge.visit("newest") == "200 newest" })
		wantText(t, edge.visit("deleted"), "404")
	})
}

func TestLastSurvivorIsReadyOnlyWhenToldThatItIsAlone(t *testing.T) {
	inMesh(t, "control,edge,worker", func(t *testing.T, _ *mesh, home *member) {
		lost := home.admit("lost", "worker").up()
		home.publish("web")
		file := home.backUp()
		wantText(t, home.restore(file, true), "node is already running")
		lost.down()
		home.down()

		check(t, home.restore(file, false))
		home.start()
		wantText(t, home.status(10*time.Second), "waiting for its first sync")
		wantText(t, node.Backup(t.Context(), node.BackupOptions{Dir: home.Dir, File: file}), "nothing to save yet")
		home.down()

		check(t, home.restore(file, true))
		wantText(t, home.up().visit("web"), "200 web")
		_, err := home.RemoveNode(t.Context(), "lost")
		check(t, err)
	})
}

func TestTheOnlyWriterGetsItsRowsBackFromAConfinedWorker(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		worker := home.admit("worker", "worker").up()
		worker.publish("web")
		worker.publish("deleted")
		_, err := worker.Delete(t.Context(), "deleted")
		check(t, err)
		home.down()
		check(t, os.Remove(home.path(datadir.CatalogFile)))
		home.start()
		wantText(t, home.status(10*time.Second), "a fresh backup of a worker")
		home.down()

		file := worker.backUp()
		wantText(t, home.restore(file, false), "with --alone on the last writer")
		check(t, home.restore(file, true))
		wantText(t, home.up().visit("web"), "200 web")
		wantText(t, home.visit("deleted"), "404")

		// The two agree, so the worker can go on writing the rows that it had.
		_, err = worker.Patch(t.Context(), "web", client.Patch{Access: new(client.Private)}, waiting)
		check(t, err)
		wantText(t, home.visit("web"), "401")
		home.admit("newcomer", "worker").up().publish("newest")
	})
}

func TestSecondRestoreKeepsWhatTheFirstSetAside(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, _ *mesh, home *member) {
		file := home.backUp()
		_, err := home.Put(t.Context(), client.Sandbox{ID: "since", State: client.Paused})
		check(t, err)
		home.down()

		first, err := node.Restore(t.Context(), node.RestoreOptions{Dir: home.Dir, File: file})
		check(t, err)
		home.start()
		home.down()
		second, err := node.Restore(t.Context(), node.RestoreOptions{Dir: home.Dir, File: file, Alone: true})
		check(t, err)
		kept := catalog.OpenReader(first.Replaced)
		defer kept.Close()
		if _, err := kept.Sandbox("since"); err != nil || second.Replaced == first.Replaced {
			t.Errorf("the catalogs are kept as %s and %s, and the only copy of a row gives %v", first.Replaced, second.Replaced, err)
		}
	})
}

func TestBadBackupChangesNothing(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, m *mesh, home *member) {
		good, err := os.ReadFile(home.backUp())
		check(t, err)
		_, err = home.Put(t.Context(), client.Sandbox{ID: "since", State: client.Paused})
		check(t, err)
		home.down()

		stranger := m.newMember("stranger")
		_, err = node.Init(t.Context(), node.InitOptions{Setup: stranger.Setup, Domain: domain})
		check(t, err)
		wantText(t, home.restore(stranger.backUp(), true), "of another mesh")

		flipped := bytes.Clone(good)
		flipped[len(flipped)-6] ^= 1 // in the checksum, so that all else reads well
		file := filepath.Join(t.TempDir(), "bad")
		for _, bad := range []struct {
			content []byte
			want    string
		}{{nil, "not a file that"}, {home.read("catalog.db"), "not a file that"}, {good[:len(good)-100], "damaged or cut short"}, {flipped, "damaged or cut short"}} {
			check(t, os.WriteFile(file, bad.content, 0o600))
			wantText(t, home.restore(file, true), bad.want)
		}
		wantText(t, node.Backup(t.Context(), node.BackupOptions{Dir: home.Dir, File: home.path("catalog.db")}), "is not a backup")
		if !home.up().holds("since") {
			t.Error("the catalog was replaced")
		}
	})
}

func TestBackupReplacesOnlyThatOfTheSameNode(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, m *mesh, home *member) {
		over := func(n *member, file string) error {
			return node.Backup(t.Context(), node.BackupOptions{Dir: n.Dir, File: file})
		}
		worker := home.admit("worker", "worker").up()
		homes, workers := home.backUp(), worker.backUp()
		check(t, over(home, homes))
		wantText(t, over(worker, homes), "is the backup of home, so it is left alone")

		stranger := m.newMember("home")
		_, err := node.Init(t.Context(), node.InitOptions{Setup: stranger.Setup, Domain: domain})
		check(t, err)
		wantText(t, over(stranger, homes), "in another mesh")

		worker.down()
		_, err = home.RemoveNode(t.Context(), "worker")
		check(t, err)
		wantText(t, over(home.admit("worker", "worker").up(), workers), "an earlier node called worker")
	})
}

func TestFilesThatTheConfigNamesSurviveARestore(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, _ *mesh, home *member) {
		n := home.admit("both", "edge,worker", "worker.hook=hooks/idle.sh", "edge.access_log=logs/edge/access.log", "api.audit_log=audit/api.log",
			"egress.log=outbound/egress.log", "webhook.url=https://192.0.2.99/events", "webhook.secret_file=webhook.key")
		check(t, errors.Join(os.Mkdir(n.path("hooks"), 0o750), os.MkdirAll(n.path("logs/edge"), 0o750), os.Mkdir(n.path("audit"), 0o750)))
		check(t, os.WriteFile(n.path("webhook.key"), bytes.Repeat([]byte("k"), 32), 0o600))
		check(t, os.WriteFile(n.path("hooks/idle.sh"), []byte("#!/bin/sh\n"), 0o700))
		file := n.up().backUp()
		n.down()
		check(t, os.RemoveAll(n.Dir))

		check(t, n.restore(file, false))
		wantText(t, string(n.up().read("hooks/idle.sh")), "#!/bin/sh")
		_, err := os.Stat(n.path("outbound"))
		check(t, err)
	})
}

func TestLostOrCorruptCatalogSaysSoAndRefills(t *testing.T) {
	inMesh(t, "control,worker", func(t *testing.T, _ *mesh, home *member) {
		edge := home.admit("edge", "edge").up()
		home.publish("web")
		edge.durable = true
		remove := func(names ...string) {
			for _, name := range names {
				check(t, os.RemoveAll(edge.path(name)))
			}
		}
		wantRefilled := func(why string) {
			t.Helper()
			edge.awaitReady()
			wantText(t, edge.status(0).Warnings, why)
			within(t, 10*time.Second, "served again", func() bool { return edge.visit("web") == "200 web" })
		}

		edge.down()
		remove("catalog.db", "catalog.db-wal", "catalog.db-shm", "ca.pem")
		edge.start()
		wantText(t, edge.status(0).Services[0], "the catalog was lost")
		wantRefilled("lost")

		edge.down()
		remove("catalog.db-wal", "catalog.db-shm")
		check(t, os.WriteFile(edge.path("catalog.db"), bytes.Repeat([]byte("garbage "), 4096), 0o600))
		edge.start()
		wantRefilled("corrupt")

		remove("catalog.db") // under the running node
		time.Sleep(15 * time.Second)
		wantRefilled("lost")
	})
}

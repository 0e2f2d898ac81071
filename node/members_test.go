package node_test

import (
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node"
)

func TestRemovedNodeIsOutAndItsNameIsFree(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		worker, absent := home.admit("worker", "worker").up(), home.admit("absent", "edge").up()
		worker.publish("web")
		wantText(t, home.visit("web"), "200 web")
		absent.down()
		oldKey := string(home.read("gossip.key"))

		removal, err := home.RemoveNode(t.Context(), "worker")
		check(t, err)
		if removal.Paused != 1 || string(home.read("gossip.key")) == oldKey {
			t.Errorf("got %+v, want one sandbox paused and a new gossip key", removal)
		}
		wantText(t, home.visit("web"), "paused")
		within(t, time.Minute, "the worker knows", func() bool { return !worker.status(0).Ready })
		wantText(t, worker.status(0), "removed from the mesh")
		time.Sleep(time.Second)
		_, err = worker.Put(t.Context(), client.Sandbox{ID: "from-outside", State: client.Paused})
		wantText(t, err, "removed from the mesh")

		// A member that missed the rotation comes back, and a new node takes the name.
		absent.up()
		home.admit("worker", "worker").up().publish("again")
		within(t, time.Minute, "the new worker is served", func() bool { return absent.visit("again") == "200 again" })
	})
}

func TestInterruptedRemovalRotatesTheKeyAtTheNextStart(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, _ *mesh, home *member) {
		home.admit("worker", "worker").up().down()
		other := home.admit("other", "worker").up()
		other.down() // or it would fetch the key that the crash is to lose
		path, oldKey := home.path("gossip.key"), home.read("gossip.key")
		keyAfterRestart := func() string {
			home.down()
			home.up()
			time.Sleep(time.Second)
			return string(home.read("gossip.key"))
		}

		// The new key cannot be saved, which leaves on disk what a crash after the commit does.
		check(t, os.Remove(path))
		check(t, os.Mkdir(path, 0o700))
		_, err := home.RemoveNode(t.Context(), "worker")
		wantText(t, err, "worker is removed, but")
		home.down()
		check(t, os.Remove(path))
		check(t, os.WriteFile(path, oldKey, 0o600))
		other.start()

		newKey := keyAfterRestart()
		if newKey == string(oldKey) {
			t.Fatal("the gossip key was not rotated")
		}
		wantText(t, newKey, "barred")
		within(t, time.Minute, "the other member has it", func() bool { return string(other.read("gossip.key")) == newKey })
		_, err = home.RemoveNode(t.Context(), "worker")
		wantText(t, err, "removed already")

		// Neither the finished removal nor one that never committed rotates it again.
		check(t, os.WriteFile(home.path("removing-"+identity.Key{1}.String()), nil, 0o600))
		if keyAfterRestart() != newKey {
			t.Error("the gossip key was rotated again")
		}
	})
}

func TestNodeThatNeverRanCanBeRemoved(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, _ *mesh, home *member) {
		ghost := home.admit("worker", "worker")
		_, err := home.RemoveNode(t.Context(), "worker")
		check(t, err)
		home.admit("worker", "worker").up()

		ghost.start()
		wantText(t, ghost.status(10*time.Second), "removed from the mesh")
	})
}

func TestEphemeralNodeIsRemovedWhenDeadButNotWhenOutOfSight(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, m *mesh, home *member) {
		const lifetime = 20 * time.Second
		token := home.invite(node.InviteOptions{Roles: "worker", Ephemeral: lifetime})
		doomed, other := m.newMember("doomed"), m.newMember("other")
		check(t, doomed.join(token))
		check(t, other.join(token))
		other.up()
		doomed.up().publish("web")
		oldKey := string(home.read("gossip.key"))

		m.net.Partition([]netip.Addr{home.Advertise}, []netip.Addr{doomed.Advertise, other.Advertise})
		time.Sleep(3 * lifetime)
		wantText(t, home.status(0).Warnings, "most members are down")
		m.net.Heal()
		within(t, lifetime, "both are back", func() bool { return home.sees("doomed").Status == "up" && home.sees("other").Status == "up" })

		doomed.down()
		time.Sleep(lifetime - 5*time.Second)
		wantText(t, home.sees("doomed").Status, "down")
		within(t, lifetime, "it is removed", func() bool { return other.sees("doomed").Status == "" })
		web, err := other.Get(t.Context(), "web")
		check(t, err)
		wantText(t, web.State, client.Paused)
		if string(home.read("gossip.key")) != oldKey {
			t.Error("the gossip key was rotated")
		}
	})
}

func TestFeedTellsOfMembers(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, _ *mesh, home *member) {
		events, err := home.Events(t.Context(), "")
		check(t, err)
		defer events.Close()
		next := func(want string) {
			t.Helper()
			defer time.AfterFunc(time.Minute, func() { events.Close() }).Stop()
			event, err := events.Next()
			check(t, err)
			wantText(t, event.Type+" "+event.Node, want)
		}
		worker := home.admit("worker", "worker").up()
		next("node_up worker")
		worker.down()
		next("node_down worker")
		_, err = home.RemoveNode(t.Context(), "worker")
		check(t, err)
		next("node_removed worker")
	})
}

func TestDrainedEdgeIsNotReadyButStillServes(t *testing.T) {
	inMesh(t, "control,worker", func(t *testing.T, _ *mesh, home *member) {
		edge := home.admit("edge", "edge", "edge.health=:8081").up()
		health := func(path string) string { return edge.fetch("http://edge"+path, "127.0.0.1:8081") }
		home.publish("web")
		within(t, 10*time.Second, "ready", func() bool { return health("/readyz") == "200 ok\n" })

		spread, err := home.SetDraining(t.Context(), "edge", true)
		if err != nil || len(spread.Pending) > 0 {
			t.Fatal(spread, err)
		}
		wantText(t, health("/readyz"), "503 edge: ")
		wantText(t, edge.admin("/readyz"), "503 edge: ")
		wantText(t, health("/healthz"), "200 ok")
		wantText(t, edge.visit("web"), "200 web")

		_, err = edge.SetDraining(t.Context(), "edge", false)
		check(t, err)
		wantText(t, edge.admin("/readyz"), "200 ok")
		_, err = edge.SetDraining(t.Context(), "home", true)
		wantText(t, err, "home is not an edge")
	})
}

func TestNodeVouchesForItsEdgeOnlyWhileItRuns(t *testing.T) {
	inMesh(t, "control,worker", func(t *testing.T, _ *mesh, home *member) {
		edge := home.admit("edge", "edge", "edge.health=:8081")
		edge.start("node")
		edge.start("edge")
		within(t, 10*time.Second, "serving", func() bool { return home.sees("edge").Serving })

		edge.stop("node")
		wantText(t, edge.fetch("http://edge/readyz", "127.0.0.1:8081"), "200 ok")
		edge.start("node")
		for range 50 {
			time.Sleep(100 * time.Millisecond)
			if !edge.sees("edge").Serving {
				t.Fatal("a restart of the node withdrew its edge")
			}
		}

		edge.stop("edge")
		within(t, time.Second, "withdrawn", func() bool { return !home.sees("edge").Serving })
	})
}

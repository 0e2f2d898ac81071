package node_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/node"
)

func (n *member) makePrivate(id string) {
	n.mesh.t.Helper()
	row, err := n.Get(n.mesh.t.Context(), id)
	check(n.mesh.t, err)
	row.Access = client.Private
	_, err = n.Put(n.mesh.t.Context(), row)
	check(n.mesh.t, err)
}

func TestEdgeWithBlockedPortsStaysCurrentAndNamesThem(t *testing.T) {
	inMesh(t, "control,worker", func(t *testing.T, m *mesh, home *member) {
		edge := home.admit("edge", "edge").up()
		home.publish("web")
		wantText(t, edge.visit("web"), "200 web")
		m.net.SetFilter(func(_ string, _, to netip.AddrPort) bool {
			return to.Addr() != edge.Advertise || to.Port() != 7946 && to.Port() != 7947
		})
		home.makePrivate("web")
		within(t, 5*time.Second, "the edge asks for a token", func() bool { return strings.HasPrefix(edge.visit("web"), "401") })
		time.Sleep(20 * time.Second)
		wantText(t, edge.doctor(), "Verdict:fail Detail:other members cannot reach this node on 7946/udp, 7946/tcp, 7947/tcp")
		status := edge.status(0)
		wantText(t, status.Warnings, "7946/udp, 7946/tcp, 7947/tcp")
		if other := edge.sees("home"); status.LagAgeMillis == nil || other.RTTMillis != 0 || other.LagAgeMillis != nil {
			t.Errorf("its status is %+v, and it sees %+v", status, other)
		}
		wantText(t, edge.admin("/readyz"), "200")

		m.net.Partition([]netip.Addr{home.Advertise}, []netip.Addr{edge.Advertise})
		time.Sleep(20 * time.Second)
		if edge.status(0).LagAgeMillis != nil {
			t.Error("cut off, it still knows its lag")
		}
		wantText(t, edge.status(0).Warnings, "no other member answers")
	})
}

func TestRemovedEdgeServesNoVisitorEvenAfterARestartAlone(t *testing.T) {
	inMesh(t, "control,worker", func(t *testing.T, _ *mesh, home *member) {
		edge, absent := home.admit("edge", "edge").up(), home.admit("absent", "worker").up()
		home.publish("web")
		wantText(t, edge.visit("web"), "200 web")
		absent.down()
		removal, err := home.RemoveNode(t.Context(), "edge")
		check(t, err)
		if !slices.Equal(removal.Unconfirmed, []string{"absent"}) {
			t.Errorf("unconfirmed: %q", removal.Unconfirmed)
		}
		within(t, 5*time.Second, "it serves nothing", func() bool { return strings.Contains(edge.visit("web"), "not_ready") })

		home.down()
		edge.down()
		edge.start()
		wantText(t, edge.status(10*time.Second), "removed from the mesh")
		if got := edge.visit("web"); strings.HasPrefix(got, "200") {
			t.Errorf("a visitor gets %s", got)
		}
	})
}

func TestCopyOfADataDirectoryStopsByName(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		worker := home.admit("worker", "worker").up()
		worker.down()
		clone := m.newMember("worker")
		check(t, os.CopyFS(clone.Dir, os.DirFS(worker.Dir)))
		keys, err := filepath.Glob(clone.path("*.key"))
		check(t, err)
		for _, key := range keys {
			check(t, os.Chmod(key, 0o600))
		}
		worker.up()
		time.Sleep(5 * time.Second)
		run := func() error {
			options := clone.options()
			options.Environ = []string{"SANDMESH_ADVERTISE=" + clone.Advertise.String()}
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			defer cancel()
			return node.Run(ctx, options)
		}
		wantStop := func(err error) {
			t.Helper()
			if !errors.Is(err, membership.ErrCopy) {
				t.Fatalf("the copy ended with %v", err)
			}
			wantText(t, err, "worker is at "+worker.Advertise.String())
		}
		wantStop(run())
		wantText(t, home.sees("worker").Address, worker.Advertise.String())
		wantText(t, m.log.String(), "a copy of this node's data directory was started elsewhere")

		// One that cannot call the other writes its address, and stops when that keeps being overwritten.
		m.net.Partition([]netip.Addr{clone.Advertise}, []netip.Addr{worker.Advertise})
		wantStop(run())
		within(t, time.Minute, "the address is the first copy's", func() bool { return home.sees("worker").Address == worker.Advertise.String() })
		worker.awaitReady()
	})
}

func TestEphemeralMembersThatLeaveTogetherAreRemoved(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, m *mesh, home *member) {
		const lifetime = 20 * time.Second
		home.admit("edge", "edge").up()
		var workers []*member
		for i := range 4 {
			workers = append(workers, m.newMember(fmt.Sprint("w", i)))
			check(t, workers[i].join(home.invite(node.InviteOptions{Roles: "worker", Ephemeral: lifetime})))
			workers[i].up()
		}
		for _, worker := range workers {
			worker.down()
		}
		within(t, 4*lifetime, "they are removed", func() bool { return home.status(0).Members == 2 })
	})
}

func TestLogHasOneLineWhenAMemberDiesAndOneWhenItReturns(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, m *mesh, home *member) {
		worker := home.admit("worker", "worker").up()
		time.Sleep(10 * time.Second)
		worker.down()
		time.Sleep(time.Minute)
		check(t, os.WriteFile(worker.path("seeds.json"), worker.read("seeds.json")[:5], 0o600)) // which does not keep it from starting
		worker.up()
		time.Sleep(time.Minute)
		for _, line := range []string{`"a member is down"`, `"a member is up again"`} {
			if count := strings.Count(m.log.String(), line); count != 1 {
				t.Errorf("%s was logged %d times", line, count)
			}
		}
	})
}

func TestStatusNamesTheRowsThatOnlyARestoredBackupHeld(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		edge := home.admit("edge", "edge").up()
		m.net.Partition([]netip.Addr{home.Advertise}, []netip.Addr{edge.Advertise})
		_, err := edge.Put(t.Context(), client.Sandbox{ID: "lost", State: client.Paused}, client.IfAbsent())
		check(t, err)
		file := edge.backUp()
		edge.down()
		check(t, edge.restore(file, false))
		m.net.Heal()
		edge.up()
		within(t, 10*time.Second, "it is named", func() bool { return strings.Contains(fmt.Sprint(edge.status(0).Warnings), "held sandbox lost") })
		if edge.holds("lost") || home.holds("lost") {
			t.Error("the row is served")
		}
	})
}

// Another program's lock stands in for a full disk: either fails every commit.
func TestEdgeThatCannotStoreAChangeStopsServingWhatItCloses(t *testing.T) {
	inMesh(t, "control,worker", func(t *testing.T, _ *mesh, home *member) {
		edge := home.admit("edge", "edge").up()
		home.publish("web")
		home.publish("other")
		wantText(t, edge.visit("web"), "200 web")
		db, err := sql.Open("sqlite", edge.path("catalog.db")+"?_txlock=immediate")
		check(t, err)
		defer db.Close()
		lock, err := db.Begin()
		check(t, err)

		home.makePrivate("web")
		within(t, 15*time.Second, "the row is withheld", func() bool { return strings.HasPrefix(edge.visit("web"), "404") })
		wantText(t, edge.visit("other"), "200 other")
		wantText(t, edge.status(0).Warnings, "could not be stored")
		check(t, lock.Rollback())
		within(t, 15*time.Second, "the edge asks for a token", func() bool { return strings.HasPrefix(edge.visit("web"), "401") })
	})
}

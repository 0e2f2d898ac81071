package node_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/node"
)

// tenantOn writes a public row for an app that listens on the worker's loopback.
func (n *member) tenantOn(worker, id string, port int) {
	n.mesh.t.Helper()
	row := client.Sandbox{ID: id, Worker: worker, Target: "127.0.0.1", Access: client.Public, Ports: []client.Port{{Port: 80, TargetPort: port}}}
	_, err := n.Put(n.mesh.t.Context(), row, client.IfAbsent())
	check(n.mesh.t, err)
}

func TestTheEdgeRefusesADisplacedRowWhileTheWorkersNodeIsDown(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		worker := home.admit("worker", "worker")
		worker.start("node")
		worker.start("forwarder")
		worker.awaitReady()
		port := worker.serve("app", "127.0.0.1:0")
		home.tenantOn("worker", "old", port)
		within(t, time.Minute, "the worker has the row", func() bool { return worker.holds("old") })

		worker.stop("node")
		home.tenantOn("worker", "new", port)
		time.Sleep(time.Second)
		wantText(t, home.visit("old"), "target_taken")
		wantText(t, home.visit("new"), "200 app")
	})
}

func TestAContestedTargetShowsInStatusAndExplain(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		worker := m.newMember("worker")
		check(t, worker.join(home.invite(node.InviteOptions{Roles: "worker", Writer: true})))
		port := worker.up().serve("app", "127.0.0.1:0")
		m.net.Partition([]netip.Addr{home.Advertise}, []netip.Addr{worker.Advertise})
		home.tenantOn("worker", "here", port)
		worker.tenantOn("worker", "there", port)
		m.net.Heal()
		within(t, time.Minute, "both have both rows", func() bool { return home.holds("there") && worker.holds("here") })
		time.Sleep(time.Second)

		wantText(t, worker.status(0).Warnings, "here and there claim one target")
		explained, err := home.Explain(t.Context(), "80-here."+domain, "")
		check(t, err)
		wantText(t, explained, "there claimed it too")

		_, err = home.Patch(t.Context(), "there", client.Patch{Target: new("127.0.0.1")}, client.Wait(10*time.Second))
		check(t, err)
		wantText(t, home.visit("there"), "200 app")
		wantText(t, home.visit("here"), "target_taken")
	})
}

func TestAConfinedWorkerLearnsOfADisplacementWithTheWriteThatMadeIt(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		worker := home.admit("worker", "worker").up()
		port := worker.serve("app", "127.0.0.1:0")
		worker.tenantOn("worker", "old", port)

		m.net.SetFilter(func(kind string, _, _ netip.AddrPort) bool { return kind != "udp" }) // so no push helps
		worker.tenantOn("worker", "new", port)
		if warnings := fmt.Sprint(worker.status(0).Warnings); strings.Contains(warnings, "claim one target") {
			t.Error(warnings)
		}
		if here, there := worker.row("old").Version, home.row("old").Version; here != there {
			t.Errorf("the displaced row has the version %s on the worker, and %s on the writer", here, there)
		}
	})
}

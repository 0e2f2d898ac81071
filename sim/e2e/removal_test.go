package e2e

import (
	"errors"
	"net/http"
	"testing"

	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

func TestRemovedEdgeLosesItsTunnelsAndNobodyElseNotices(t *testing.T) {
	m := inNamespaces(t)
	control := m.add(rig.NodeSpec{Name: "ams-edge", Region: "ams", Roles: "edge"})
	stolen := m.add(rig.NodeSpec{Name: "sjc-edge", Region: "sjc", Roles: "edge"})
	worker := m.add(rig.NodeSpec{Name: "sjc-worker", Region: "sjc", Roles: "worker"})
	ended := make(chan struct{}, 2)
	socket := m.publish(worker, "term", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		echoSocket(w, r)
		ended <- struct{}{}
	}))
	kept, lost := m.webSocket(m.client(control), socket), m.webSocket(m.client(stolen), socket)
	check(t, lost.echoes("before"))
	traffic := m.load(m.publish(worker, "web", says("hello")), m.client(control))

	m.sandmesh(control, "nodes", "rm", "sjc-edge")
	eventually(t, func() error { return atLeast("tunnels ended", int64(len(ended)), 1) })
	check(t, kept.echoes("after"))
	eventually(t, func() error {
		if answers(m.client(stolen), rig.URL("web", 80), http.StatusOK, "hello") == nil {
			return errors.New("the removed edge still reaches the worker")
		}
		return nil
	})

	// Writes still spread under the new gossip key, but not to the removed node.
	check(t, answers(m.client(control), m.publish(worker, "later", says("later")), http.StatusOK, "later"))
	if out, _ := stolen.Sandmesh(t.Context(), "sql", "SELECT id FROM sandboxes"); holds(out, "later") == nil {
		t.Error("the removed edge learned of a new row")
	}
	traffic.wantNoFailure()
}

package e2e

import (
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

func TestLosingAReplicasWorkerFailsOnlyRequestsInFlight(t *testing.T) {
	m := inNamespaces(t)
	edge := m.add(rig.NodeSpec{Name: "ams-edge", Region: "ams", Roles: "edge"})
	workers := []*member{
		m.add(rig.NodeSpec{Name: "ams-worker", Region: "ams", Roles: "worker"}),
		m.add(rig.NodeSpec{Name: "sjc-worker", Region: "sjc", Roles: "worker"}),
		m.add(rig.NodeSpec{Name: "syd-worker", Region: "syd", Roles: "worker"}),
	}
	served := make([]atomic.Int64, len(workers))
	for i, worker := range workers {
		m.publish(worker, worker.Name, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { served[i].Add(1) }), "--app", "shop")
	}
	clients := []*http.Client{m.client(edge), m.client(edge), m.client(edge), m.client(edge)}
	traffic := m.load(rig.URL("shop", 80), clients...)
	traffic.goOn(200)

	// With WireGuard in the same process, the worker goes silent, as a host that loses power does.
	nearest := 0
	for i := range served {
		if served[i].Load() > served[nearest].Load() {
			nearest = i
		}
	}
	workers[nearest].process[""].Kill()
	traffic.goOn(400)
	if failures := traffic.stop(); len(failures) > len(clients) {
		t.Errorf("%d requests failed, and at most %d were in flight: %q", len(failures), len(clients), failures)
	}
}

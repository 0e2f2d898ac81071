package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"syscall"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

func TestUpgradeOfEveryServiceDropsNothing(t *testing.T) {
	m := inNamespaces(t)
	edge := m.addSplit(rig.NodeSpec{Name: "ams-edge", Region: "ams", Roles: "edge", Set: map[string]string{"edge.ssh": ":22"}})
	farEdge := m.addSplit(rig.NodeSpec{Name: "syd-edge", Region: "syd", Roles: "edge"})
	worker := m.addSplit(rig.NodeSpec{Name: "sjc-worker", Region: "sjc", Roles: "worker"})
	const size = 16 << 20
	halfway := make(gate)
	url := m.publish(worker, "web", transfers(size, halfway))
	terminals := map[string]terminal{
		"WebSocket": m.webSocket(m.client(edge), m.publish(worker, "term", http.HandlerFunc(echoSocket))),
		"SSH":       m.shell(edge, worker),
	}
	got := m.download(m.client(farEdge), url+"/down")
	http2, fresh := m.client(edge), m.client(farEdge)
	http2.Transport.(*http.Transport).ForceAttemptHTTP2 = true
	fresh.Transport.(*http.Transport).DisableKeepAlives = true
	traffic := m.load(url, m.client(edge), http2, fresh)

	for _, n := range []*member{edge, farEdge, worker} {
		for _, service := range n.Services() {
			m.upgrade(n, service)
			traffic.goOn(10)
			for name, terminal := range terminals {
				if err := terminal.echoes(service); err != nil {
					t.Fatalf("%s after the upgrade of %s on %s: %v", name, service, n.Name, err)
				}
			}
		}
	}
	traffic.wantNoFailure()
	close(halfway)
	check(t, holds(<-got, summary(noise(size))))
	// The second half went through the old forwarder after its successor took over.
	eventually(t, func() error { return atLeast("bytes_out", m.activity(edge, "web").BytesOut, size) })
}

// upgrade replaces a service's process as the package does: by a handover where there is one, else by a restart.
func (m *mesh) upgrade(n *member, service string) {
	m.t.Helper()
	old := n.process[service]
	if service == "node" || service == "backhaul" {
		check(m.t, old.Signal(syscall.SIGTERM))
		check(m.t, old.Wait(m.t.Context()))
		m.start(n, service)
		return
	}
	check(m.t, syscall.Kill(old.PID, syscall.SIGHUP))
	eventually(m.t, func() error {
		var status client.Status
		out, err := n.Sandmesh(m.t.Context(), "status", "--json")
		if err == nil {
			err = json.Unmarshal([]byte(out), &status)
		}
		for _, s := range status.Services {
			if s.PID == old.PID {
				return fmt.Errorf("%s has not handed over", service)
			}
		}
		return err
	})
}

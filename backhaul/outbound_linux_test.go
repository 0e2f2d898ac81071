package backhaul

import (
	"net/netip"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/guest"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/testenv"
)

func TestOutboundOnlyWorkerInTunMode(t *testing.T) {
	if testenv.Isolated(t) {
		testOutboundOnly(t, Tun)
	}
}

func TestOutboundOnlyWorkerInKernelMode(t *testing.T) {
	if !guest.Inside() {
		guest.Run(t, "^TestOutboundOnlyWorkerInKernelMode$")
		return
	}
	testOutboundOnly(t, Kernel)
}

// testOutboundOnly restarts an edge, which so loses both the session and the worker's endpoint.
// WireGuard by itself would shake hands again after two minutes, which is beyond the test's patience.
func testOutboundOnly(t *testing.T, mode Mode) {
	m := newMesh(t)
	worker := m.enrol("worker", identity.Worker).start(Config{Mode: mode, Port: 51820, OutboundOnly: true}).echo()
	_, key := worker.self.WireGuard()
	worker.announce(catalog.NodeInfo{OutboundOnly: true, BackhaulMode: string(mode), WireGuardKey: key, ForwarderPort: forwarderPort})

	edge, config := m.enrol("edge", identity.Edge), Config{Mode: Netstack, Bind: localhost, Port: 51821, MTU: defaultMTU}
	for range 2 {
		edge.start(config).wantPeers("worker")
		if got, want := edge.Status().Peers[0].Endpoint, netip.AddrPortFrom(localhost, 51820); got != want {
			t.Errorf("the edge has the worker at %s, want %s", got, want)
		}
		wantEcho(t, edge.dial("worker"))
		row := must(m.catalog.Reader().Node("edge"))
		row.EgressPort = forwarderPort // where it echoes
		edge.echo()
		back := must(worker.DialEdge(t.Context(), row))
		wantEcho(t, back)
		back.Close()
		edge.stop()
	}
}

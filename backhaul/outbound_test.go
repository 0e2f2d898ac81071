package backhaul

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
)

func TestOutboundOnlyWorkerShakesHandsWithASilentEdge(t *testing.T) {
	key := wgtypes.Key{1}
	want := peerSet{key: {endpoint: netip.MustParseAddrPort("192.0.2.1:51820"), first: true, keepalive: keepaliveFromOutbound}}
	// The edge is heard for a minute, is then away until 66.2 s, and answers only a new handshake after that.
	const lastHeard, back = time.Minute, 66200 * time.Millisecond
	var (
		monitor    edgeMonitor
		device     = wgtypes.Peer{PublicKey: key}
		handshakes []time.Duration
		refreshes  int
	)
	for at := time.Duration(0); at < 2*time.Minute; at += monitorEvery {
		if at%keepaliveToOutbound == 0 && (at <= lastHeard || len(handshakes) > 0 && slices.Max(handshakes) > back) {
			device.ReceiveBytes += 32
		}
		switch changes := monitor.plan(want, []wgtypes.Peer{device}, time.Unix(0, 0).Add(at)); {
		case len(changes) == 0:
		case changes[0].Remove:
			if added := changes[1]; added.Endpoint.String() != "192.0.2.1:51820" || *added.PersistentKeepaliveInterval != keepaliveFromOutbound {
				t.Fatalf("the edge is added again as %+v", added)
			}
			handshakes, device.ReceiveBytes = append(handshakes, at), 0
		case at <= lastHeard:
			refreshes++
		}
	}
	if want := []time.Duration{63 * time.Second, 65 * time.Second, 67 * time.Second}; !slices.Equal(handshakes, want) {
		t.Errorf("handshakes at %v, want %v", handshakes, want)
	}
	if refreshes != 7 {
		t.Errorf("%d keepalives went out in the first minute, want one in 10 s", refreshes)
	}
}

// The edge comes back at every moment of the worker's cycle. One that joins was never heard, and one that restarts was.
func TestOutboundOnlyWorkerShakesHandsSoonAfterAnEdgeStarts(t *testing.T) {
	const limit = 4 * time.Second // which leaves one of the promised five for the handshake and a request
	key := wgtypes.Key{1}
	want := peerSet{key: {endpoint: netip.MustParseAddrPort("192.0.2.1:51820"), first: true, keepalive: keepaliveFromOutbound}}
	for _, received := range []int64{0, 32} {
		for back := time.Duration(0); back < time.Minute; back += 70 * time.Millisecond {
			var monitor edgeMonitor
			device := wgtypes.Peer{PublicKey: key, ReceiveBytes: received} // by time 0, which the worker sees one look later
			for at := monitorEvery; ; at += monitorEvery {
				if at > back+limit {
					t.Fatalf("no handshake by %v with an edge that is back since %v", at, back)
				}
				if changes := monitor.plan(want, []wgtypes.Peer{device}, time.Unix(0, 0).Add(at)); len(changes) > 0 && changes[0].Remove {
					device.ReceiveBytes = 0
					if at > back {
						break
					}
				}
			}
		}
	}
}

func TestEdgeLeavesAnOutboundOnlyWorkersEndpointToItsPackets(t *testing.T) {
	authority, err := identity.NewAuthority()
	if err != nil {
		t.Fatal(err)
	}
	edge, err := authority.Enrol(identity.Grant{Name: "edge", Roles: identity.Edge})
	if err != nil {
		t.Fatal(err)
	}
	worker := catalog.Node{NodeInfo: catalog.NodeInfo{OutboundOnly: true, BackhaulMode: "tun", WireGuardKey: [32]byte{1}}}
	worker.Roles = identity.Worker
	changes, waiting := plan(peersOf(edge, false, []catalog.Node{worker}), nil, nil, true, false)
	if len(changes) != 1 || waiting || changes[0].Endpoint != nil || *changes[0].PersistentKeepaliveInterval != keepaliveToOutbound {
		t.Errorf("the worker is added as %+v, waiting = %t", changes, waiting)
	}
}

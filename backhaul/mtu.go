package backhaul

import (
	"net/netip"

	"github.com/sandmesh/sandmesh/backhaul/internal/wg"
	"github.com/sandmesh/sandmesh/internal/network"
)

const (
	// What WireGuard puts around a packet: an IP header, a UDP header, and 32 bytes of its own.
	overhead4, overhead6 = 20 + 8 + 32, 40 + 8 + 32
	// padding is the multiple to which WireGuard rounds a packet up.
	padding = 16
	// minPathMTU keeps one forged ICMP message from making every packet tiny.
	minPathMTU = 576
)

// pathMTU returns the largest overlay packet that reaches every peer in one piece, as far as this
// host's routes know. It is at most the device's MTU. The other end of a connection need not
// know, because TCP uses the smaller of the two ends' sizes in both directions.
func (b *Backhaul) pathMTU(peers peerSet) int {
	mtu := b.config.MTU
	if _, onHost := b.config.Network.(*network.System); !onHost {
		return mtu
	}
	for _, p := range peers {
		if p.endpoint.IsValid() {
			mtu = fit(mtu, p.endpoint.Addr(), wg.RouteMTU(p.endpoint))
		}
	}
	return mtu
}

// fit lowers an overlay's MTU to what a route carries. A route MTU of 0 is unknown.
func fit(mtu int, to netip.Addr, routeMTU int) int {
	room := routeMTU - overhead6
	if to.Is4() {
		room = routeMTU - overhead4
	}
	if routeMTU == 0 || room >= mtu {
		return mtu
	}
	return max(room/padding*padding, minPathMTU)
}

// Package target decides which addresses a forwarder may dial, and for which sandbox.
package target

import (
	"net/netip"
	"slices"
)

// A Guard keeps a row from opening what the operator never meant to publish.
type Guard struct {
	Networks []netip.Prefix          // forwarder.networks; without any, [Routes] has the last word
	Host     map[netip.Addr]bool     // this host's addresses; loopback need not be listed
	OwnPorts []uint16                // where this node's services listen, on any of them
	Overlay  netip.Prefix            // the backhaul
	Members  map[netip.Addr][]uint16 // where the mesh's nodes listen, which is often in the sandboxes' own range
}

// IsHost reports whether addr is the worker itself, which sandboxes share port by port.
func (g *Guard) IsHost(addr netip.Addr) bool { return addr.IsLoopback() || g.Host[addr] }

// Allows reports whether the target may be dialled, whatever a row says.
func (g *Guard) Allows(target netip.AddrPort) bool {
	addr := target.Addr()
	switch {
	case addr.IsUnspecified(), addr.IsMulticast(), addr.Is4In6(), addr.Zone() != "": // other names for other addresses
		return false
	case g.Overlay.Contains(addr), slices.Contains(g.Members[addr], target.Port()), g.IsHost(addr) && slices.Contains(g.OwnPorts, target.Port()):
		return false
	case len(g.Networks) == 0:
		return !g.IsHost(addr) && g.Members[addr] == nil && !addr.IsLinkLocalUnicast()
	}
	return slices.ContainsFunc(g.Networks, func(network netip.Prefix) bool {
		return network.Contains(addr) && g.meant(network, addr)
	})
}

// meant reports whether a network that holds addr was listed for it. A wide range
// is for sandboxes, and does not open the host or a cloud's metadata service.
func (g *Guard) meant(network netip.Prefix, addr netip.Addr) bool {
	switch base := network.Masked().Addr(); {
	case addr.IsLoopback():
		return base.IsLoopback()
	case g.Host[addr]:
		return network.IsSingleIP()
	case addr.IsLinkLocalUnicast():
		return base.IsLinkLocalUnicast()
	}
	return true
}

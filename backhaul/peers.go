package backhaul

import (
	"bytes"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// keepalive keeps a session ready for the first request, and makes the last
	// handshake a measure of the path. Switching it on starts a handshake, which is
	// how a restarted device tells its peers that their session is gone.
	keepalive = 25 * time.Second
	// secondTurn is how long one side of a pair leaves that handshake to the other.
	// Two that cross spoil each other, and WireGuard tries again only after 5 s.
	secondTurn = 700 * time.Millisecond
)

// A peer is what the catalog says that the device should know of another node.
type peer struct {
	name     string
	endpoint netip.AddrPort   // zero for an outbound-only worker, whose packets say where it is
	overlay  []netip.Addr     // more than one only if a node announces another's key
	rivals   []netip.AddrPort // the endpoints of all who announce the key, if there are several
	first    bool             // this side shakes hands first

	keepalive time.Duration
}

type peerSet map[wgtypes.Key]peer

// peersOf pairs edges with workers.
func peersOf(self *identity.Self, outboundOnly bool, nodes []catalog.Node) peerSet {
	_, own := self.WireGuard()
	peers := peerSet{}
	for _, n := range nodes {
		dials := self.Roles.Has(identity.Edge) && n.Roles.Has(identity.Worker)
		dialled := self.Roles.Has(identity.Worker) && n.Roles.Has(identity.Edge)
		speaks := Mode(n.BackhaulMode) != Direct && n.WireGuardKey != [32]byte{} && (n.OutboundOnly || n.Advertise.IsValid() && n.BackhaulPort != 0)
		if !dials && !dialled || !speaks || n.WireGuardKey == own {
			continue
		}
		// A key's true holder keeps its address whoever else names the key.
		key, endpoint := wgtypes.Key(n.WireGuardKey), netip.AddrPortFrom(n.Advertise.Unmap(), n.BackhaulPort)
		interval := keepalive
		switch {
		case n.OutboundOnly:
			endpoint, interval = netip.AddrPort{}, keepaliveToOutbound
		case outboundOnly:
			interval = keepaliveFromOutbound
		}
		if p, contested := peers[key]; contested {
			for _, rival := range []netip.AddrPort{p.endpoint, endpoint} {
				if rival.IsValid() && !slices.Contains(p.rivals, rival) {
					p.rivals = append(p.rivals, rival)
				}
			}
			p.keepalive = min(p.keepalive, interval)
			p.name, p.overlay = p.name+" or "+n.Name, append(p.overlay, self.Mesh.ID.Overlay(n.Key))
			peers[key] = p
			continue
		}
		peers[key] = peer{
			name:     n.Name,
			endpoint: endpoint,
			overlay:  []netip.Addr{self.Mesh.ID.Overlay(n.Key)},
			// The worker goes first, because an edge shakes hands anyway when it has a request.
			// One that has no endpoint for the worker cannot cross it, and need not wait.
			first:     dialled && (!dials || bytes.Compare(own[:], key[:]) < 0) || n.OutboundOnly,
			keepalive: interval,
		}
	}
	return peers
}

// plan returns the least changes that turn the device's peers into the wanted ones,
// and whether some are waiting for a second pass to get their keepalive.
//
// An endpoint is set only when the catalog's differs from the last plan's: in
// between, WireGuard follows the source of the peer's packets.
//
// Nothing proves who holds a key that several nodes announce, except a handshake. So a session under
// such a key is left alone, and while there is none, each plan tries the next of their endpoints.
func plan(want, last peerSet, have []wgtypes.Peer, mayRemove, secondPass bool) (changes []wgtypes.PeerConfig, waiting bool) {
	present := make(map[wgtypes.Key]wgtypes.Peer, len(have))
	for _, p := range have {
		present[p.PublicKey] = p
		if _, ok := want[p.PublicKey]; !ok && mayRemove {
			changes = append(changes, wgtypes.PeerConfig{PublicKey: p.PublicKey, Remove: true})
		}
	}
	for key, p := range want {
		now, change := present[key], wgtypes.PeerConfig{PublicKey: key}
		was, known := last[key]
		if known && was.rivals == nil && p.rivals == nil && p.endpoint.IsValid() && was.endpoint != p.endpoint && now.Endpoint != nil && endpointOf(now) != p.endpoint {
			// Starting afresh shakes hands at once. A peer that has tried the old address would wait 5 s or more.
			changes, now = append(changes, wgtypes.PeerConfig{PublicKey: key, Remove: true}), wgtypes.Peer{}
		}
		switch {
		case p.rivals == nil && p.endpoint.IsValid() && (now.Endpoint == nil || was.endpoint != p.endpoint):
			change.Endpoint = net.UDPAddrFromAddrPort(p.endpoint)
		case p.rivals != nil && time.Since(now.LastHandshakeTime) >= sessionLife:
			next := slices.Index(p.rivals, endpointOf(now)) + 1
			change.Endpoint = net.UDPAddrFromAddrPort(p.rivals[next%len(p.rivals)])
		}
		if !allowsExactly(now, p.overlay) {
			change.ReplaceAllowedIPs = true
			for _, addr := range p.overlay {
				change.AllowedIPs = append(change.AllowedIPs, net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(128, 128)})
			}
		}
		if now.PersistentKeepaliveInterval != p.keepalive {
			if p.first || secondPass {
				change.PersistentKeepaliveInterval = new(p.keepalive)
			} else {
				waiting = true
			}
		}
		if change.Endpoint != nil || change.ReplaceAllowedIPs || change.PersistentKeepaliveInterval != nil {
			changes = append(changes, change)
		}
	}
	return changes, waiting
}

func allowsExactly(p wgtypes.Peer, addrs []netip.Addr) bool {
	return len(p.AllowedIPs) == len(addrs) && !slices.ContainsFunc(p.AllowedIPs, func(allowed net.IPNet) bool {
		addr, _ := netip.AddrFromSlice(allowed.IP)
		ones, _ := allowed.Mask.Size()
		return ones != 128 || !slices.Contains(addrs, addr)
	})
}

func endpointOf(p wgtypes.Peer) netip.AddrPort {
	at := p.Endpoint.AddrPort() // zero if there is none
	return netip.AddrPortFrom(at.Addr().Unmap(), at.Port())
}

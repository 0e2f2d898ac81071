package forwarder

import (
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/forwarder/internal/target"
)

// hostAddrsLife is how long the list of the host's addresses is believed. Reading
// it for each tunnel would be slow on a host with a link for every sandbox.
const hostAddrsLife = time.Second

// guards caches what a [target.Guard] is made of. Nothing is read before the first tunnel.
type guards struct {
	mu      sync.Mutex // guards the fields below; never held across I/O
	current *target.Guard
	madeAt  time.Time
	epoch   int // rises when the members change
}

func (g *guards) membersChanged() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.current = nil
	g.epoch++
}

func (f *Forwarder) guard() (*target.Guard, error) {
	f.guards.mu.Lock()
	old, fresh, epoch := f.guards.current, time.Since(f.guards.madeAt) < hostAddrsLife, f.guards.epoch
	f.guards.mu.Unlock()
	if old != nil && fresh {
		return old, nil
	}
	guard := &target.Guard{Networks: f.config.Networks, OwnPorts: f.config.OwnPorts, Overlay: f.config.Self.Mesh.ID.OverlayPrefix()}
	addrs, err := f.config.HostAddrs()
	if err != nil {
		return nil, fmt.Errorf("list the host's addresses: %w", err)
	}
	guard.Host = make(map[netip.Addr]bool, len(addrs)+1)
	for _, addr := range addrs {
		guard.Host[addr.Unmap().WithZone("")] = true
	}
	if self, err := f.config.Reader.Node(f.config.Self.Name); err == nil {
		guard.Host[self.Advertise.Unmap()] = true // behind NAT it is on no interface
	}
	if old != nil {
		guard.Members = old.Members
	} else if guard.Members, err = f.memberPorts(); err != nil {
		return nil, err
	}
	f.guards.mu.Lock()
	defer f.guards.mu.Unlock()
	if epoch == f.guards.epoch {
		f.guards.current, f.guards.madeAt = guard, time.Now()
	}
	return guard, nil
}

// memberPorts lists where the mesh's nodes listen. Their addresses are often in the sandboxes' own range.
func (f *Forwarder) memberPorts() (map[netip.AddrPort]bool, error) {
	nodes, err := f.config.Reader.Nodes()
	ports := map[netip.AddrPort]bool{}
	for _, n := range nodes {
		for _, port := range []uint16{n.GossipPort, n.PeerPort, n.ForwarderPort, n.HTTPSPort} {
			ports[netip.AddrPortFrom(n.Advertise.Unmap(), port)] = true
		}
	}
	return ports, err
}

func interfaceAddrs() ([]netip.Addr, error) {
	found, err := net.InterfaceAddrs()
	addrs := make([]netip.Addr, 0, len(found))
	for _, a := range found {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			addrs = append(addrs, prefix.Addr())
		}
	}
	return addrs, err
}

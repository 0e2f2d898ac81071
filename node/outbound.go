package node

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/sandmesh/sandmesh/backhaul"
	"github.com/sandmesh/sandmesh/edge"
	"github.com/sandmesh/sandmesh/internal/resolver"
)

// edgeEgress opens the port on which an edge takes workers' tunnels, and gives it its way to the hosts of secrets.
//
// A port that is taken does not stop the edge. In direct mode it is the host's, and two edges that have
// shared a host since before the key existed would otherwise fail on an upgrade, for a feature that they do not use.
func (p *process) edgeEgress(ctx context.Context, s *service, overlay *backhaul.Backhaul) (edge.EgressConfig, error) {
	const key = "edge.egress_port"
	c := edge.EgressConfig{Lookup: resolver.New(p.config.Egress.Resolvers, p.Network).Lookup, Dial: p.Network.DialContext, HostAddrs: p.hostAddrs}
	if p.inputs.egressRoots != nil {
		c.Roots = x509.NewCertPool()
		c.Roots.AppendCertsFromPEM(p.inputs.egressRoots)
	}
	ln, err := p.listenOnOverlay(ctx, s, overlay, key, p.config.Edge.EgressPort)
	if errors.Is(err, syscall.EADDRINUSE) {
		s.log.Error("this edge carries no private names and no secrets", "err", err)
		return c, nil
	}
	c.Listener = ln
	return c, err
}

// listenOnOverlay opens a service's port for its peers, or inherits it.
func (p *process) listenOnOverlay(ctx context.Context, s *service, overlay *backhaul.Backhaul, key string, port uint16) (net.Listener, error) {
	addr := fmt.Sprintf(":%d", port)
	name := s.name + " on the overlay" + addr
	if p.config.Backhaul.Mode == string(backhaul.Direct) {
		name = s.name + " on " + p.config.Bind.String() + addr
	}
	ln, err := inherit(p, s, name, net.FileListener, func() (net.Listener, error) { return overlay.Listen(ctx, port) })
	if err != nil {
		return nil, explainListen(key, addr, err)
	}
	s.bound[key] = ln.Addr().String()
	return ln, nil
}

// hostAddrs lists the addresses at which this machine would answer its own call.
func (p *process) hostAddrs() ([]netip.Addr, error) {
	addrs := []netip.Addr{p.config.Advertise}
	if !p.hostNet {
		return addrs, nil
	}
	networks, err := net.InterfaceAddrs()
	for _, network := range networks {
		if prefix, err := netip.ParsePrefix(network.String()); err == nil {
			addrs = append(addrs, prefix.Addr())
		}
	}
	return addrs, err
}

package listener

import (
	"bufio"
	"bytes"
	"net/netip"
	"slices"

	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/proxyheader"
)

// readProxyHeader returns the client that a trusted proxy names at the start of its stream, or the zero Addr.
func readProxyHeader(stream *pipe.Stream) (netip.Addr, error) {
	in := bufio.NewReader(stream)
	client, err := proxyheader.Read(in)
	ahead, _ := in.Peek(in.Buffered())
	stream.Unread(bytes.Clone(ahead))
	return network.AddrOf(client), err
}

// Trusts reports whether an address is a trusted proxy's.
func (s *Server) Trusts(addr netip.Addr) bool {
	return slices.ContainsFunc(s.cfg.TrustedProxies, func(p netip.Prefix) bool { return p.Contains(addr) })
}

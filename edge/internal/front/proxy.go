package front

import (
	"bufio"
	"bytes"
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/pires/go-proxyproto"

	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

// identify says who is at the other end. A trusted proxy may name its own client in a PROXY header.
func (s *Server) identify(stream *pipe.Stream) (*Client, error) {
	addr := addrOf(stream.RemoteAddr())
	if s.Trusts(addr) {
		in := bufio.NewReader(stream)
		header, err := proxyproto.Read(in)
		if err != nil && !errors.Is(err, proxyproto.ErrNoProxyProtocol) {
			return nil, err
		}
		if err == nil && header.Command.IsProxy() && addrOf(header.SourceAddr).IsValid() {
			addr = addrOf(header.SourceAddr)
		}
		ahead, _ := in.Peek(in.Buffered())
		stream.Unread(bytes.Clone(ahead))
	}
	return &Client{Addr: addr, Text: addr.String(), Trusted: s.Trusts(addr)}, nil
}

// Trusts reports whether an address is a trusted proxy's.
func (s *Server) Trusts(addr netip.Addr) bool {
	return slices.ContainsFunc(s.cfg.TrustedProxies, func(p netip.Prefix) bool { return p.Contains(addr) })
}

func addrOf(addr net.Addr) netip.Addr {
	if tcp, ok := addr.(*net.TCPAddr); ok {
		return tcp.AddrPort().Addr().Unmap().WithZone("")
	}
	return netip.Addr{}
}

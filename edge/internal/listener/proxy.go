package listener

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

// maxProxyLine is the longest header of the PROXY protocol's version 1.
const maxProxyLine = 107

// ReadProxyHeader takes a PROXY header, of either version, off the start of a trusted proxy's stream.
// It returns the client that this names, or the zero Addr if it names none or there is no header.
func ReadProxyHeader(stream *pipe.Stream) (netip.Addr, error) {
	in := bufio.NewReader(stream)
	awaitProxyLine(in)
	header, err := proxyproto.Read(in)
	if err != nil && !errors.Is(err, proxyproto.ErrNoProxyProtocol) {
		return netip.Addr{}, err
	}
	ahead, _ := in.Peek(in.Buffered())
	stream.Unread(bytes.Clone(ahead))
	if err != nil || !header.Command.IsProxy() {
		return netip.Addr{}, nil
	}
	return addrOf(header.SourceAddr), nil
}

// awaitProxyLine buffers the whole of a header of version 1, since the parser refuses one that comes in pieces.
func awaitProxyLine(in *bufio.Reader) {
	for n := 1; n <= maxProxyLine; n++ {
		got, err := in.Peek(n) // the parser meets a failure again
		if err != nil || got[n-1] == '\n' || n <= len(proxyproto.SIGV1) && !bytes.HasPrefix(proxyproto.SIGV1, got) {
			return
		}
	}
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

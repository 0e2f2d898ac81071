package network

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
)

// AddrPortOf returns a TCP or UDP address, and the zero value for any other or for nil.
//
// The result is unmapped and has no zone. A dual-stack socket reports an IPv4 peer as ::ffff:a.b.c.d, and a
// link-local one with its interface, and [netip.Prefix.Contains] would find neither in the prefix that holds it.
func AddrPortOf(addr net.Addr) netip.AddrPort {
	ip, ok := addr.(interface{ AddrPort() netip.AddrPort })
	if !ok {
		return netip.AddrPort{}
	}
	at := ip.AddrPort()
	return netip.AddrPortFrom(at.Addr().Unmap().WithZone(""), at.Port())
}

// AddrOf is [AddrPortOf] without the port.
func AddrOf(addr net.Addr) netip.Addr { return AddrPortOf(addr).Addr() }

// PortOf returns the port that a listener is bound to, or 0 for nil.
func PortOf(ln net.Listener) uint16 {
	if ln == nil {
		return 0
	}
	return AddrPortOf(ln.Addr()).Port()
}

// CloseWith closes c when ctx ends or the result is called.
func CloseWith(ctx context.Context, c io.Closer) func() {
	stop := context.AfterFunc(ctx, func() { c.Close() })
	return func() {
		stop()
		c.Close()
	}
}

// Exhausted reports whether the host has run out of something that returns by itself, such as descriptors.
func Exhausted(err error) bool {
	errno, _ := errors.AsType[syscall.Errno](err)
	return errno == syscall.EMFILE || errno == syscall.ENFILE || errno == syscall.ENOBUFS || errno == syscall.ENOMEM
}

package wg

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// Dial connects over the host's device. Binding the source makes it fail while there is
// no device, where it would otherwise send the overlay's packets down the default route.
func Dial(ctx context.Context, from netip.Addr, to netip.AddrPort) (net.Conn, error) {
	dialer := net.Dialer{
		LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(from, 0)),
		// Without this all workers would share one range of source ports.
		Control: enable(unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT),
	}
	conn, err := dialer.DialContext(ctx, "tcp6", to.String())
	if errors.Is(err, unix.EADDRNOTAVAIL) {
		return nil, fmt.Errorf("%w: is the backhaul service running?", err)
	}
	return conn, err
}

// Listen listens on the overlay address, even before the device has it.
func Listen(ctx context.Context, at netip.AddrPort) (net.Listener, error) {
	config := net.ListenConfig{Control: enable(unix.IPPROTO_IP, unix.IP_FREEBIND)}
	config.SetMultipathTCP(false) // an MPTCP socket takes no kernel TLS
	return config.Listen(ctx, "tcp6", at.String())
}

func enable(level, option int) func(_, _ string, raw syscall.RawConn) error {
	return func(_, _ string, raw syscall.RawConn) error {
		var errOption error
		err := raw.Control(func(fd uintptr) { errOption = unix.SetsockoptInt(int(fd), level, option, 1) })
		return errors.Join(err, errOption)
	}
}

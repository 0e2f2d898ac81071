package doctor

import (
	"net"
	"net/netip"

	"golang.org/x/sys/unix"
)

// routeMTU is the MTU of the route to an address, lowered by any ICMP that
// has come back along it, or 0. Connecting a UDP socket sends nothing.
func routeMTU(to netip.AddrPort) (mtu int) {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to))
	if err != nil {
		return 0
	}
	defer conn.Close()
	level, option := unix.IPPROTO_IPV6, unix.IPV6_MTU
	if to.Addr().Is4() {
		level, option = unix.IPPROTO_IP, unix.IP_MTU
	}
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { mtu, _ = unix.GetsockoptInt(int(fd), level, option) }) // a failure leaves 0
	}
	return mtu
}

package wg

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/conn"
)

// narrowMetric puts the route that [overlayRoute.limit] adds before the kernel's own, at 256,
// and before the one that routeBySource adds, at 1024.
const narrowMetric = 128

// RouteMTU returns the MTU of the route to an address, lowered by any ICMP message that the
// kernel has had about it; 0 if there is no route. It sends nothing.
func RouteMTU(to netip.AddrPort) (mtu int) {
	socket, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to))
	if err != nil {
		return 0
	}
	defer socket.Close()
	level, option := unix.IPPROTO_IPV6, unix.IPV6_MTU
	if to.Addr().Is4() {
		level, option = unix.IPPROTO_IP, unix.IP_MTU
	}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { mtu, _ = unix.GetsockoptInt(int(fd), level, option) }) // a failure leaves 0
	}
	return mtu
}

// An overlayRoute is where the host's route to the overlay lies.
type overlayRoute struct {
	link, table int
	overlay     netip.Prefix
	deviceMTU   int
}

// limit keeps TCP's packets within mtu, both those that it sends and those that it asks for. It does
// so by a route, because a device with an MTU under 1,280 would lose its IPv6 address.
func (r overlayRoute) limit(mtu int) error {
	route := &netlink.Route{LinkIndex: r.link, Table: r.table, Dst: ipNet(r.overlay), Priority: narrowMetric}
	if mtu >= r.deviceMTU {
		_ = netlink.RouteDel(route) // there is seldom one
		return nil
	}
	route.MTU, route.AdvMSS = mtu, mtu-tcpHeaders
	if err := netlink.RouteReplace(route); err != nil {
		return fmt.Errorf("give the overlay's route the MTU %d: %w", mtu, err)
	}
	return nil
}

// A fragmentingBind is wireguard-go's own, for paths that are narrower than its packets.
//
// That one hands the kernel a batch as a single datagram to be segmented. The kernel fragments
// no such segment, and refuses the whole batch, so that only what TCP sends again gets through.
type fragmentingBind struct{ conn.Bind }

func (b fragmentingBind) Send(packets [][]byte, to conn.Endpoint) error {
	err := b.Bind.Send(packets, to)
	if tooLarge := errors.Is(err, unix.EMSGSIZE) || errors.Is(err, unix.EINVAL); !tooLarge || len(packets) == 1 { // kernels differ
		return err
	}
	for i := range packets { // the peer drops any that it has had already
		if err := b.Bind.Send(packets[i:i+1], to); err != nil {
			return err
		}
	}
	return nil
}

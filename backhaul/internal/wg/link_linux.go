package wg

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

var errNotAdmin = errors.New("this process may not manage network devices: run it as root or with CAP_NET_ADMIN")

func checkAdmin() error {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return os.NewSyscallError("capget", err)
	}
	if sets[0].Effective&(1<<unix.CAP_NET_ADMIN) == 0 {
		return errNotAdmin
	}
	return nil
}

// keepLink reports whether an earlier run left a link of the wanted type. It deletes one of another mode.
func keepLink(name, linkType string) (kept bool, err error) {
	link, err := netlink.LinkByName(name)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing {
		return false, nil
	} else if err != nil {
		return false, fmt.Errorf("look for %s: %w", name, err)
	}
	if link.Type() == linkType {
		return true, nil
	}
	if err := netlink.LinkDel(link); err != nil {
		return false, fmt.Errorf("delete %s, which another mode left: %w", name, err)
	}
	return false, nil
}

// bringUp gives the link its MTU, address and route. On a link that has them it changes nothing.
func bringUp(c Config) (route overlayRoute, err error) {
	link, err := netlink.LinkByName(c.Name)
	if err != nil {
		return route, fmt.Errorf("find %s: %w", c.Name, err)
	}
	if err := netlink.LinkSetMTU(link, c.MTU); err != nil {
		return route, fmt.Errorf("set the MTU of %s to %d: %w", c.Name, c.MTU, err)
	}
	// Hosts that use only IPv4 often turn IPv6 off for new links. If this fails and matters, the address does too.
	_ = os.WriteFile("/proc/sys/net/ipv6/conf/"+c.Name+"/disable_ipv6", []byte("0"), 0)
	if c.DialsSelf { // packets to the host's own addresses pass through lo, which would drop them
		_ = os.WriteFile("/proc/sys/net/ipv6/conf/lo/disable_ipv6", []byte("0"), 0)
	}
	if err := netlink.LinkSetUp(link); errors.Is(err, unix.EADDRINUSE) {
		return route, portTaken(c, err)
	} else if err != nil {
		return route, fmt.Errorf("bring up %s: %w", c.Name, err)
	}
	if err := netlink.AddrReplace(link, &netlink.Addr{IPNet: ipNet(c.Addr), Flags: unix.IFA_F_NODAD}); err != nil {
		return route, fmt.Errorf("give %s the address %s, which needs IPv6 in the kernel: %w", c.Name, c.Addr, err)
	}
	table, err := routeBySource(link, c.Addr)
	return overlayRoute{link: link.Attrs().Index, table: table, overlay: c.Addr.Masked(), deviceMTU: c.MTU}, err
}

func portTaken(c Config, err error) error {
	return fmt.Errorf("open UDP port %d: %w: stop what uses it, or set backhaul.port", c.Port, err)
}

// routeBySource is for a host with several nodes of one mesh. Their routes to the
// overlay are equal, and a peer takes a node's packets only from that node's device.
// The node that came first keeps the main table. It returns the table that this node uses.
func routeBySource(link netlink.Link, addr netip.Prefix) (table int, err error) {
	overlay := ipNet(addr.Masked())
	routes, err := netlink.RouteListFiltered(unix.AF_INET6, &netlink.Route{Dst: overlay}, netlink.RT_FILTER_DST)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return 0, fmt.Errorf("list routes: %w", err)
	}
	if len(routes) < 2 {
		return unix.RT_TABLE_MAIN, nil
	}
	table = int(binary.BigEndian.Uint32(addr.Addr().AsSlice()[12:])>>2 | 1<<30) // far above those that people choose
	rule := netlink.NewRule()
	rule.Family, rule.Table, rule.Priority = unix.AF_INET6, table, rulePriority
	rule.Src = ipNet(netip.PrefixFrom(addr.Addr(), 128))
	err = netlink.RouteReplace(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: overlay, Table: table})
	if err == nil {
		err = netlink.RuleAdd(rule)
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return 0, fmt.Errorf("route by source, as a second node on this host must: %w", err)
	}
	return table, nil
}

// rulePriority comes just before the main table's.
const rulePriority = 32700

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

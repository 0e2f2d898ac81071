package target

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// devicesTTL is how long a device's kind is cached. Finding that of a bridge takes a list
	// of all links, which is long on a host with many sandboxes.
	devicesTTL = 10 * time.Second
	// maxLists is how often that list is asked for while links keep changing under it.
	maxLists = 10
)

// Routes tells by the host's routing table whether an address is a local sandbox's.
// The zero value is ready, and safe for concurrent use.
type Routes struct {
	mu      sync.Mutex   // held while the kernel is asked, so that a burst of dials asks once; the simulator has no Routes
	devices map[int]bool // by index, whether it leads only to sandboxes
	since   time.Time
}

// LeadsToSandbox reports whether a packet to addr would leave by a veth, a tap, or a bridge of
// only those. A device with a default route never counts: it is the uplink of a worker that
// itself runs in a container.
func (r *Routes) LeadsToSandbox(addr netip.Addr) (bool, error) {
	route, err := lookUp(addr, nil)
	if route == nil || route.Type != unix.RTN_UNICAST {
		return false, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.since) >= devicesTTL {
		r.devices, r.since = map[int]bool{}, time.Now()
	}
	sandbox, known := r.devices[route.LinkIndex]
	if !known {
		if sandbox, err = IsSandboxDevice(route.LinkIndex); err != nil {
			return false, err
		}
		r.devices[route.LinkIndex] = sandbox
	}
	return sandbox, nil
}

// lookUp asks the kernel for the route to an address, which sends no packet. It is nil if there is none.
func lookUp(addr netip.Addr, options *netlink.RouteGetOptions) (*netlink.Route, error) {
	routes, err := netlink.RouteGetWithOptions(addr.AsSlice(), options)
	switch errno, _ := errors.AsType[unix.Errno](err); errno {
	case unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EACCES, unix.EINVAL: // no route, or one of the types unreachable, prohibit and blackhole
		return nil, nil
	case unix.EOPNOTSUPP: // the kernel has no IPv6
		return nil, nil
	}
	if err != nil || len(routes) == 0 {
		return nil, err
	}
	return &routes[0], nil
}

// IsSandboxDevice is [Routes.LeadsToSandbox] for the device with an index, without a cache.
func IsSandboxDevice(index int) (bool, error) {
	link, err := netlink.LinkByIndex(index)
	if err != nil {
		return false, err
	}
	if uplink, err := HasDefaultRoute(index); uplink || err != nil {
		return false, err
	}
	if link.Type() != "bridge" {
		return isCable(link), nil
	}
	for range maxLists { // a list that a change interrupted may lack the very port that matters
		var links []netlink.Link
		if links, err = netlink.LinkList(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			leavesHost := func(port netlink.Link) bool { return port.Attrs().MasterIndex == index && !isCable(port) }
			return err == nil && !slices.ContainsFunc(links, leavesHost), err
		}
	}
	return false, err
}

// HasDefaultRoute asks which of a device's routes covers an address that no network uses, in either
// family. Half of all addresses counts as a default too, because a VPN overrides one with two such halves.
func HasDefaultRoute(index int) (bool, error) {
	for _, unused := range []string{"192.0.0.8", "100::1"} { // RFC 7600 and RFC 6666
		route, err := lookUp(netip.MustParseAddr(unused), &netlink.RouteGetOptions{OifIndex: index, FIBMatch: true})
		if err != nil {
			return false, err
		}
		if route != nil && route.Type == unix.RTN_UNICAST && prefixLength(route.Dst) <= 1 {
			return true, nil
		}
	}
	return false, nil
}

func prefixLength(network *net.IPNet) (bits int) {
	if network != nil {
		bits, _ = network.Mask.Size()
	}
	return bits
}

// isCable reports whether a link is a veth or a tap. A TUN device is a VPN's.
func isCable(link netlink.Link) bool {
	tap, ok := link.(*netlink.Tuntap)
	return link.Type() == "veth" || ok && tap.Mode == netlink.TUNTAP_MODE_TAP
}

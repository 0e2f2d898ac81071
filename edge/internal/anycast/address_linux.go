package anycast

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// loopback has this index in every network namespace.
func loopback() netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1, Name: "lo"}}
}

func permitted() error {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return fmt.Errorf("read this process's capabilities: %w", err)
	}
	if sets[0].Effective&(1<<unix.CAP_NET_ADMIN) == 0 {
		return errors.New("holding an address needs CAP_NET_ADMIN: grant it to the edge service, or clear the setting")
	}
	return nil
}

func hostAddress(addr netip.Addr) *netlink.Addr {
	return &netlink.Addr{IPNet: &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(addr.BitLen(), addr.BitLen())}}
}

func hold(addr netip.Addr) error {
	a := hostAddress(addr)
	// A preferred lifetime of zero keeps IPv6 from choosing the address as the
	// source of the host's own connections, whose answers would reach another edge.
	a.ValidLft, a.PreferedLft = int(lifetime.Seconds()), 0
	if addr.Is6() {
		a.Flags = unix.IFA_F_NODAD
	}
	return netlink.AddrReplace(loopback(), a)
}

func release(addr netip.Addr) error {
	if err := netlink.AddrDel(loopback(), hostAddress(addr)); !errors.Is(err, unix.EADDRNOTAVAIL) {
		return err
	}
	return nil
}

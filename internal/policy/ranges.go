package policy

import (
	"net/netip"
	"slices"
)

var (
	internalRanges = prefixes(
		"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12",
		"192.0.0.0/24", "192.168.0.0/16", "224.0.0.0/4", "240.0.0.0/4",
		"::/96",          // unspecified, loopback, and the old form of IPv4 in IPv6
		"64:ff9b:1::/48", // a site's own NAT64, in which the IPv4 address has no fixed place
		"fc00::/7", "fe80::/10", "fec0::/10", "ff00::/8",
	)
	nat64     = netip.MustParsePrefix("64:ff9b::/96")
	sixToFour = netip.MustParsePrefix("2002::/16")
)

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

// plain returns the IPv4 address that a mapped, NAT64 or 6to4 address leads to, and any other without its zone.
func plain(addr netip.Addr) netip.Addr {
	addr = addr.WithZone("")
	switch b := addr.As16(); {
	case nat64.Contains(addr):
		return netip.AddrFrom4([4]byte(b[12:]))
	case sixToFour.Contains(addr):
		return netip.AddrFrom4([4]byte(b[2:]))
	}
	return addr.Unmap()
}

func contains(networks []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(networks, func(n netip.Prefix) bool { return n.Contains(addr) })
}

// covers reports whether one of the networks holds all of another.
func covers(networks []netip.Prefix, inner netip.Prefix) bool {
	return slices.ContainsFunc(networks, func(n netip.Prefix) bool { return n.Bits() <= inner.Bits() && n.Contains(inner.Addr()) })
}

// Internal reports whether an address is not the public internet's, in whatever form it is spelled.
// The ranges for documentation are public.
func Internal(addr netip.Addr) bool {
	return !addr.IsValid() || contains(internalRanges, plain(addr))
}

// InternalRanges lists the addresses that are [Internal], in all their [Forms]. No two overlap.
func InternalRanges() (all []netip.Prefix) {
	for _, network := range internalRanges {
		all = append(all, Forms(network)...)
	}
	return all
}

// Forms lists a network and, if it is of IPv4, its mapped, NAT64 and 6to4 forms. A packet filter needs them all.
func Forms(network netip.Prefix) []netip.Prefix {
	forms := []netip.Prefix{network}
	if !network.Addr().Is4() {
		return forms
	}
	for _, outer := range []netip.Prefix{netip.MustParsePrefix("::ffff:0:0/96"), nat64, sixToFour} {
		b := outer.Addr().As16()
		copy(b[outer.Bits()/8:], network.Addr().AsSlice())
		forms = append(forms, netip.PrefixFrom(netip.AddrFrom16(b), outer.Bits()+network.Bits()))
	}
	return forms
}

// A Worker is the part of a worker's config that bears on verdicts. It announces this to the mesh.
type Worker struct {
	Networks      []netip.Prefix `json:"networks"`          // egress.networks
	Private       []netip.Prefix `json:"private,omitempty"` // egress.private
	DenyByDefault bool           `json:"deny,omitempty"`    // egress.default
}

// Equal reports whether two have the same settings.
func (w Worker) Equal(other Worker) bool {
	return slices.Equal(w.Networks, other.Networks) && slices.Equal(w.Private, other.Private) && w.DenyByDefault == other.DenyByDefault
}

// Governs reports whether the worker judges what a sandbox with that address sends.
func (w Worker) Governs(addr netip.Addr) bool { return contains(w.Networks, addr.Unmap()) }

// Members holds the public TCP ports of each address of the mesh's nodes. All their other ports are internal.
type Members map[netip.Addr][]uint16

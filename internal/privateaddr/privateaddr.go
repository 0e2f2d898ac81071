// Package privateaddr gives private names, such as db.internal, their addresses.
//
// An address is a hash of the name. So every worker gives the same one with nothing to store or
// agree on, and a sandbox that remembers it through a restart, a snapshot or a move is still right.
// No packet is ever routed to one: the egress service captures the connection and turns the address back into the name.
//
// The function is part of the wire format, since sandboxes keep its results. It must never change.
package privateaddr

import (
	"crypto/sha256"
	"net/netip"
)

// Choices is how many addresses a name has. It takes a later one only where another name has the earlier ones too.
const Choices = 2

// The IPv4 range is reserved, so it hides no real host, and is large enough for collisions to be rare.
// An IPv6 address is the IPv4 one behind a unique-local prefix.
var (
	range4 = netip.MustParsePrefix("240.0.0.0/5")
	range6 = netip.MustParsePrefix("fd73:6d69:6e74::/96")
)

// Of returns the IPv4 addresses of an id or an app's name, in the order of preference.
func Of(name string) (choices [Choices]netip.Addr) {
	sum := sha256.Sum256([]byte("sandmesh private name/1\x00" + name))
	for i := range choices {
		b := [4]byte(sum[4*i:])
		b[0] = 240 | b[0]&7
		choices[i] = netip.AddrFrom4(b)
	}
	return choices
}

// To6 returns the IPv6 form of an address from [Of].
func To6(v4 netip.Addr) netip.Addr {
	b := range6.Addr().As16()
	copy(b[12:], v4.AsSlice())
	return netip.AddrFrom16(b)
}

// To4 returns the IPv4 form of an address, and whether it lies in the ranges of private names at all.
func To4(addr netip.Addr) (netip.Addr, bool) {
	addr = addr.Unmap()
	if range6.Contains(addr) {
		b := addr.As16()
		addr = netip.AddrFrom4([4]byte(b[12:]))
	}
	return addr, range4.Contains(addr)
}

//go:build !linux

package doctor

import "net/netip"

// routeMTU is unknown: only Linux tells.
func routeMTU(netip.AddrPort) int { return 0 }

//go:build !linux

package target

import "net/netip"

// Routes finds no sandbox outside Linux, where forwarder.networks must be set.
type Routes struct{}

// LeadsToSandbox is always false.
func (*Routes) LeadsToSandbox(netip.Addr) (bool, error) { return false, nil }

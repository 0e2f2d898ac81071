//go:build !linux

package capture

import (
	"context"
	"errors"
	"net"
	"net/netip"
)

var errNeedsLinux = errors.New("governing sandboxes' traffic needs Linux and its nftables: remove egress.networks from the config")

// Tables exist only on Linux.
type Tables struct{}

// Check fails.
func Check() error { return errNeedsLinux }

// Install fails.
func Install(Config, Change) (*Tables, error) { return nil, errNeedsLinux }

// Destination fails.
func Destination(net.Conn) (netip.AddrPort, error) { return netip.AddrPort{}, errNeedsLinux }

// PrepareDNS fails.
func PrepareDNS(*net.UDPConn) error { return errNeedsLinux }

func (*Tables) Apply(Change) error                                       { return errNeedsLinux }
func (*Tables) Run(context.Context, func(netip.Addr, Count), func(Note)) {}
func (*Tables) Release()                                                 {}
func (*Tables) Err() error                                               { return errNeedsLinux }
func (*Tables) Unbound() []netip.Addr                                    { return nil }
func (*Tables) Stopped() map[string]uint64                               { return nil }

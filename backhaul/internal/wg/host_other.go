//go:build !linux

package wg

import (
	"context"
	"errors"
	"net"
	"net/netip"
)

var errNotLinux = errors.New("the kernel and tun modes need Linux")

// CheckKernel says what a kernel device lacks here.
func CheckKernel() error { return errNotLinux }

// CheckTun says what a TUN device lacks here.
func CheckTun() error { return errNotLinux }

// OpenKernel needs Linux.
func OpenKernel(Config) (Device, error) { return nil, errNotLinux }

// OpenTun needs Linux.
func OpenTun(Config) (Device, error) { return nil, errNotLinux }

// RouteMTU is unknown, because only Linux tells.
func RouteMTU(netip.AddrPort) int { return 0 }

// Dial needs Linux.
func Dial(context.Context, netip.Addr, netip.AddrPort) (net.Conn, error) { return nil, errNotLinux }

// Listen needs Linux.
func Listen(context.Context, netip.AddrPort) (net.Listener, error) { return nil, errNotLinux }

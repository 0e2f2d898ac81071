//go:build !linux

package anycast

import (
	"errors"
	"net/netip"
)

var errNotLinux = errors.New("leased addresses need Linux: clear the setting")

func permitted() error         { return errNotLinux }
func hold(netip.Addr) error    { return errNotLinux }
func release(netip.Addr) error { return errNotLinux }

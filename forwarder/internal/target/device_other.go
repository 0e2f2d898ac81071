//go:build !linux

package target

import (
	"fmt"
	"net/netip"
)

// FindDevice finds none outside Linux.
func FindDevice(name, _ string, _ netip.Addr) (Device, error) {
	return Device{}, fmt.Errorf("%w: only Linux has taps and veths such as %s", ErrWrongDevice, name)
}

// Answered is never reached.
func (Device) Answered() error { return ErrWrongDevice }

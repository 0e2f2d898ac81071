package target

import (
	"errors"
	"net/netip"
)

// ErrWrongDevice says that the device which a row names does not lead to its target.
var ErrWrongDevice = errors.New("its device does not lead there")

// A Device is the tap or veth that a row names, as it was found before a dial.
//
// A row can outlast its sandbox, as while the orchestrator is down, and a runtime then gives the address to the
// next one. The device tells the two apart, because it goes with the first. A runtime that reuses
// device names too, as Podman does, is told apart by the sandbox's hardware address.
type Device struct {
	name, mac string // mac is "" if the row gives none
	index     int
	via       int        // the device by which the route leaves: this one, or its bridge
	nextHop   netip.Addr // the target, or its gateway
}

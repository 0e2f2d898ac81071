// Package preamble is the wire format of the last hop: the one signed frame with
// which an edge opens a tunnel, and the one status with which a forwarder answers.
// All that follows them belongs to the app, until each side has sent a close_notify.
package preamble

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/hashicorp/go-msgpack/v2/codec"

	"github.com/sandmesh/sandmesh/catalog"
)

// A Route is an edge's request for a tunnel. It says enough about the row that a
// forwarder whose catalog lacks it can still act, and judge later.
type Route struct {
	Sandbox    string
	Life       catalog.Stamp
	Worker     string
	Target     netip.Addr
	Port       uint16 // as published
	TargetPort uint16
	KeepsAwake bool

	Placement     catalog.Version
	Access        catalog.Stamp
	TargetClaimed catalog.Stamp // when the row took the address
	PortClaimed   catalog.Stamp // when it took the target port

	// Probe asks for the verdict and a trial dial only. The forwarder closes the
	// connection after its status, and nothing counts as activity.
	Probe bool
	// NoWait asks for [PortClosed] at once, where the forwarder would give a newly
	// placed app a moment to listen. It is for an edge that has another replica to try.
	NoWait bool
	// Reuse offers the connection for another tunnel, once this one has ended cleanly
	// in both directions. A forwarder accepts with [Ready]; any other closes the connection.
	Reuse bool
}

// NewRoute returns the route to one port of a sandbox.
func NewRoute(s *catalog.Sandbox, p catalog.Port) Route {
	return Route{
		Sandbox:       s.ID,
		Life:          s.Life,
		Worker:        s.Placement.Worker,
		Target:        s.Placement.Target,
		Port:          p.Port,
		TargetPort:    p.TargetPort,
		KeepsAwake:    p.KeepsAwake,
		Placement:     s.Placement.Version,
		Access:        s.Access.Stamp,
		TargetClaimed: s.Placement.Claimed,
		PortClaimed:   p.Claimed,
	}
}

// body is a Route as it travels: a msgpack map, whose unknown keys a reader skips.
type body struct {
	Binding       []byte `codec:"binding"`
	Sandbox       string `codec:"id"`
	Life          []byte `codec:"life"`
	Worker        string `codec:"worker"`
	Target        []byte `codec:"target"`
	Port          uint16 `codec:"port"`
	TargetPort    uint16 `codec:"target_port"`
	KeepsAwake    bool   `codec:"keeps_awake"`
	Generation    uint64 `codec:"generation"`
	Placement     []byte `codec:"placement"`
	Access        []byte `codec:"access"`
	TargetClaimed []byte `codec:"target_claimed"`
	PortClaimed   []byte `codec:"port_claimed"`
	Probe         bool   `codec:"probe,omitempty"`
	NoWait        bool   `codec:"no_wait,omitempty"`
	Reuse         bool   `codec:"reuse,omitempty"`
}

// msgpack is never changed. It is shared because it caches what it learns by reflection.
var msgpack = func() *codec.MsgpackHandle {
	h := &codec.MsgpackHandle{WriteExt: true}
	h.MaxInitLen = maxBody // a length inside the body cannot claim more memory than that
	return h
}()

func (r Route) encode(binding Binding) (b []byte, err error) {
	err = codec.NewEncoderBytes(&b, msgpack).Encode(&body{
		Binding:       binding[:],
		Sandbox:       r.Sandbox,
		Life:          packStamp(r.Life),
		Worker:        r.Worker,
		Target:        r.Target.Unmap().AsSlice(),
		Port:          r.Port,
		TargetPort:    r.TargetPort,
		KeepsAwake:    r.KeepsAwake,
		Generation:    r.Placement.Generation,
		Placement:     packStamp(r.Placement.Stamp),
		Access:        packStamp(r.Access),
		TargetClaimed: packStamp(r.TargetClaimed),
		PortClaimed:   packStamp(r.PortClaimed),
		Probe:         r.Probe,
		NoWait:        r.NoWait,
		Reuse:         r.Reuse,
	})
	return b, err
}

func decodeRoute(data []byte, binding Binding) (Route, error) {
	var b body
	if err := codec.NewDecoderBytes(data, msgpack).Decode(&b); err != nil {
		return Route{}, fmt.Errorf("%w: %w", ErrMalformed, err)
	}
	if !bytes.Equal(b.Binding, binding[:]) {
		return Route{}, ErrReplayed
	}
	for _, stamp := range [][]byte{b.Life, b.Placement, b.Access, b.TargetClaimed, b.PortClaimed} {
		if len(stamp) != stampSize {
			return Route{}, fmt.Errorf("%w: a stamp has %d bytes, not %d", ErrMalformed, len(stamp), stampSize)
		}
	}
	target, ok := netip.AddrFromSlice(b.Target)
	if !ok || b.Sandbox == "" || b.Worker == "" || b.Port == 0 || b.TargetPort == 0 {
		return Route{}, fmt.Errorf("%w: the sandbox, worker, target or a port is missing", ErrMalformed)
	}
	return Route{
		Sandbox:       b.Sandbox,
		Life:          unpackStamp(b.Life),
		Worker:        b.Worker,
		Target:        target.Unmap(),
		Port:          b.Port,
		TargetPort:    b.TargetPort,
		KeepsAwake:    b.KeepsAwake,
		Placement:     catalog.Version{Generation: b.Generation, Stamp: unpackStamp(b.Placement)},
		Access:        unpackStamp(b.Access),
		TargetClaimed: unpackStamp(b.TargetClaimed),
		PortClaimed:   unpackStamp(b.PortClaimed),
		Probe:         b.Probe,
		NoWait:        b.NoWait,
		Reuse:         b.Reuse,
	}, nil
}

// stampSize covers the clock (8 bytes), the origin (16) and the number (8), big-endian.
const stampSize = 32

func packStamp(s catalog.Stamp) []byte {
	b := binary.BigEndian.AppendUint64(make([]byte, 0, stampSize), s.Clock)
	return binary.BigEndian.AppendUint64(append(b, s.Origin[:]...), s.Number)
}

func unpackStamp(b []byte) catalog.Stamp {
	return catalog.Stamp{
		Clock:  binary.BigEndian.Uint64(b),
		Origin: catalog.Origin(b[8:24]),
		Number: binary.BigEndian.Uint64(b[24:]),
	}
}

package preamble

import (
	"encoding/binary"
	"io"

	"github.com/sandmesh/sandmesh/internal/identity"
)

// A Sequence is the preambles of one connection, as either end keeps them.
//
// The last eight bytes of the binding count them, so a frame is worthless later on its own
// connection too. A route that the connection's last tunnel had is not signed again: its frame
// has no body, and the binding itself in place of a signature. That saves an app without
// keep-alive a quarter of a request's cost, and still the forwarder acts only on a route which
// this edge has signed for this connection.
type Sequence struct {
	binding Binding
	last    Route // zero before the first
}

// NewSequence starts with a connection's first tunnel.
func NewSequence(binding Binding) Sequence { return Sequence{binding: binding} }

// Started reports whether the connection has had a preamble.
func (s *Sequence) Started() bool { return s.last.Sandbox != "" }

// Repeats reports whether the route is that of the last tunnel, and so needs no signature.
func (s *Sequence) Repeats(r *Route) bool { return s.Started() && s.last == *r }

// Append is [Append] for the connection's next tunnel.
func (s *Sequence) Append(dst []byte, r Route, edge identity.PrivateKey) (frame []byte, err error) {
	if s.Repeats(&r) {
		frame = append(appendHeader(dst, 0), s.binding[:]...)
	} else {
		frame, err = Append(dst, r, edge, s.binding)
	}
	s.advance(r)
	return frame, err
}

// Read is [Read] for the connection's next tunnel. After an error there is no next.
func (s *Sequence) Read(r io.Reader, edge identity.Key) (Route, error) {
	frame, length, err := readHeader(r, magic, version)
	route := s.last
	switch {
	case err != nil:
	case length == 0 && s.Started():
		err = readBinding(r, frame[headerSize:][:len(s.binding)], s.binding)
	default:
		route, err = readSigned(r, frame, length, edge, s.binding)
	}
	if err != nil {
		return Route{}, err
	}
	s.advance(route)
	return route, nil
}

func (s *Sequence) advance(r Route) {
	counter := s.binding[len(s.binding)-8:]
	binary.BigEndian.PutUint64(counter, binary.BigEndian.Uint64(counter)+1)
	s.last = r
}

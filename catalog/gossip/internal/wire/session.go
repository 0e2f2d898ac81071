package wire

import (
	"encoding/binary"
	"errors"
	"io"
	"math"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
)

// A session is a call that stays open. After the [Answer], each side sends
// [Frame]s: a type, a big-endian length of two bytes, and that many bytes.
const (
	frameHeader = 3
	idSize      = len(roster.ID{})

	// MaxIDs is how many IDs fit a session's frame.
	MaxIDs = math.MaxUint16 / idSize
	// MaxVouched is how many fit a [Vouch].
	MaxVouched = 120
)

// A FrameType says what a session's frame holds. A reader skips the types that it does not know.
type FrameType uint8

// The types of frame. Their values are on the wire.
const (
	FrameHeartbeat  FrameType = iota + 1 // nothing
	FrameDatagram                        // the receiver's ID, and a datagram
	FrameBroadcasts                      // from the worker: 1 if it wants what is sent to everyone, else 0
	FrameDown                            // from the carrier: the IDs of all members that are not live
	FrameCall                            // from the carrier: the ticket of a call that waits for the worker
	FrameCopy                            // from the carrier: an older process has the worker's key
)

// A Frame is one message of a session.
type Frame struct {
	Type FrameType
	Data []byte // at most 65,535 bytes
}

// Append encodes the frame.
func (f Frame) Append(buf []byte) []byte {
	return append(binary.BigEndian.AppendUint16(append(buf, byte(f.Type)), uint16(len(f.Data))), f.Data...)
}

// ReadFrame returns a session's next frame, in memory of its own.
func ReadFrame(r io.Reader) (Frame, error) {
	var header [frameHeader]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return Frame{}, err
	}
	f := Frame{Type: FrameType(header[0]), Data: make([]byte, binary.BigEndian.Uint16(header[1:]))}
	_, err := io.ReadFull(r, f.Data)
	return f, err
}

// An Addressed is a datagram on its way through a carrier.
type Addressed struct {
	To roster.ID
	Datagram
}

var errAddressed = errors.New("a carried datagram is cut short")

// Frame is the datagram's form in a session.
func (a Addressed) Frame() Frame { return Frame{FrameDatagram, slices.Concat(a.To[:], a.Bytes())} }

// ParseAddressed reads the data of a [FrameDatagram].
func ParseAddressed(data []byte) (Addressed, error) {
	if len(data) < idSize {
		return Addressed{}, errAddressed
	}
	d, err := ParseDatagram(data[idSize:])
	return Addressed{roster.ID(data), d}, err
}

// Forward is the datagram's form over UDP. It shares the outer header, which leaves room for a full piece.
func (a Addressed) Forward() Datagram {
	return Datagram{Kind: KindForward, From: a.From, Body: slices.Concat(a.To[:], []byte{byte(a.Kind)}, a.Body)}
}

// ParseForward reads a datagram of [KindForward].
func ParseForward(from roster.ID, body []byte) (Addressed, error) {
	if len(body) <= idSize {
		return Addressed{}, errAddressed
	}
	return Addressed{roster.ID(body), Datagram{Kind: Kind(body[idSize]), From: from, Body: body[idSize+1:]}}, nil
}

// IDs is members' IDs, one after the other.
type IDs []byte

// JoinIDs encodes a list.
func JoinIDs(ids []roster.ID) (joined IDs) {
	for _, id := range ids {
		joined = append(joined, id[:]...)
	}
	return joined
}

// List decodes the IDs, and ignores a rest that is too short for one.
func (b IDs) List() (ids []roster.ID) {
	for ; len(b) >= idSize; b = b[idSize:] {
		ids = append(ids, roster.ID(b))
	}
	return ids
}

// A Vouch is a carrier's word on some outbound-only workers.
type Vouch struct {
	Carrier roster.ID
	Route   Route
	Gone    bool // it has lost them; otherwise it has heard from each lately
	Workers IDs
}

// A Hello opens a session.
type Hello struct {
	Boot uint64        // drawn at random when the worker's node service starts
	For  time.Duration // how long ago that was
}

// Spliced answers a request for a call to an outbound-only worker.
type Spliced struct {
	OK  bool // what follows is the worker's peer port, from its TLS handshake on
	Try IDs  // otherwise, the members that vouch for it
}

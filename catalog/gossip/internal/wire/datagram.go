// Package wire is the format of what members send each other: datagrams inside
// memberlist's user messages, and calls on the peer port. docs/internals/wire-gossip.md
// describes it in full.
//
// Every struct travels as a msgpack array of its fields, in order. A reader
// ignores fields beyond those it knows, so new ones go at the end.
package wire

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/hashicorp/go-msgpack/v2/codec"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/keyring"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
)

// A datagram is a version, a kind, the sender's ID and a msgpack body.
const (
	// Version changes only when an older reader would misread a message.
	Version = 1
	// MaxDatagram leaves room for memberlist's type, label and encryption in a 1,400-byte packet.
	MaxDatagram = 1340

	// MaxRuns is how many runs fit a datagram.
	MaxRuns = 32

	headerSize = 2 + len(roster.ID{})
)

// ErrVersion means that a message is in a format that this build does not read.
var ErrVersion = errors.New("another version of the gossip protocol: upgrade the older node")

// A Kind says which struct a datagram's body is.
type Kind uint8

// The kinds of datagram. Their values are on the wire.
const (
	KindPiece Kind = iota + 1
	KindHead
	KindWant
	KindDigest
	KindPing
	KindPong
	KindAwait
	KindActed
	KindForward
	KindVouch

	// KindActivity is the first of the kinds that are set aside for activity.
	KindActivity Kind = 32
)

// A Run is consecutive writes of one origin, both ends included.
type Run struct {
	Origin      [16]byte
	First, Last uint64
}

// Author returns the ID of the member whose writes these are.
func (r Run) Author() roster.ID { return roster.ID(r.Origin[:len(roster.ID{})]) }

// A Route tells the receiver of a message whom to pass it on to.
type Route struct {
	Span roster.Span
	Salt uint32 // chooses the relays
}

// A Piece is one datagram's share of a signed batch.
type Piece struct {
	Run          Run
	Route        Route
	Index, Count uint8
	Data         []byte
}

// A Head announces an origin's latest write.
type Head struct {
	Origin [16]byte
	Number uint64
	Route  Route
	Pull   bool // not all were pushed, so a node that lacks some must sync
}

// A Want asks an origin to push some of its writes again.
type Want struct{ Runs []Run }

// A Contact is where a member says it listens, which its row may not say yet.
type Contact struct {
	Addr                 []byte // 4 or 16 bytes
	GossipPort, PeerPort uint16
}

// Addrs returns the contact's gossip and peer addresses, which are invalid if it is malformed.
func (c Contact) Addrs() (gossip, peer netip.AddrPort) {
	addr, _ := netip.AddrFromSlice(c.Addr)
	return netip.AddrPortFrom(addr, c.GossipPort), netip.AddrPortFrom(addr, c.PeerPort)
}

// A Digest sums up what its sender holds.
type Digest struct {
	Hash    [16]byte // of the version vector
	Count   uint64   // of the writes in it
	Floor   uint64   // of the writes under its floor
	Key     keyring.ID
	Contact Contact
	Reply   bool   // it answers a digest, and gets no answer
	News    bool   // the sender has just synced writes that were not being pushed
	Signed  uint64 // the sum of its signed rows; 0 from the first release
}

// A Ping asks for a pong, which has the same form and echoes Sent.
type Ping struct {
	Sent  time.Duration // on the pinger's own clock
	Count uint64        // of the writes that the sender holds
	Hears bool          // the sender has had an answer from the receiver lately
	Clock int64         // in a pong, the sender's wall clock in Unix milliseconds
	Hash  [16]byte      // in a pong, of the sender's vector; zero from the first release
}

// An Await asks for an [Acted] once the receiver's services act on some writes.
type Await struct {
	ID   uint64
	Runs []Run
}

// An Acted answers the [Await] with the same ID.
type Acted struct{ ID uint64 }

// maxPrealloc bounds what a claimed length can make the decoder allocate ahead of the data.
const maxPrealloc = 4096

// handle is never changed, and only caches what it learns about types.
var handle = func() *codec.MsgpackHandle {
	h := &codec.MsgpackHandle{WriteExt: true}
	h.StructToArray = true
	h.MaxInitLen = maxPrealloc
	return h
}()

// Marshal encodes a message.
func Marshal[T any](msg T) []byte {
	var body []byte
	codec.NewEncoderBytes(&body, handle).MustEncode(&msg) // fails only for types such as channels
	return body
}

// Unmarshal decodes a message. The result shares no memory with body.
func Unmarshal[T any](body []byte) (msg T, err error) {
	if err := codec.NewDecoderBytes(body, handle).Decode(&msg); err != nil {
		return msg, fmt.Errorf("malformed %T: %w", msg, err)
	}
	return msg, nil
}

// A Datagram is a message whose body is still encoded.
type Datagram struct {
	Kind Kind
	From roster.ID
	Body []byte
}

// Bytes encodes the datagram.
func (d Datagram) Bytes() []byte {
	buf := append(make([]byte, 0, headerSize+len(d.Body)), Version, byte(d.Kind))
	return append(append(buf, d.From[:]...), d.Body...)
}

// ParseDatagram reads a datagram's header. Its body is part of buf.
func ParseDatagram(buf []byte) (Datagram, error) {
	if len(buf) > 0 && buf[0] != Version {
		return Datagram{}, ErrVersion
	}
	if len(buf) < headerSize || len(buf) > MaxDatagram {
		return Datagram{}, fmt.Errorf("a datagram of %d bytes", len(buf))
	}
	return Datagram{Kind: Kind(buf[1]), From: roster.ID(buf[2:headerSize]), Body: buf[headerSize:]}, nil
}

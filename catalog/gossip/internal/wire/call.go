package wire

import (
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/keyring"
)

// A call is one mTLS connection to a peer port. Each side sends frames: a
// four-byte big-endian length, then that many bytes. The caller's first is a
// [Call], the other side's an [Answer]; the rest depend on the call.
const (
	// Protocol is the ALPN name of calls. It carries their version.
	Protocol = "sandmesh-peer/1"
	// MaxFrame bounds one frame.
	MaxFrame = 8 << 20

	lengthSize = 4
	// joinedFrame is the size up to which a frame is copied behind its length, to make one TLS record.
	joinedFrame = 16 << 10
)

// A Call opens a connection. Every call also trades the gossip key.
type Call struct {
	Name    string
	Key     keyring.Offer
	Request []byte
}

// An Answer admits or refuses a [Call].
type Answer struct {
	Refusal Refusal
	Key     keyring.Offer
	Contact Contact
	Removal []byte // with the refusal [Removed], the signed row that proves it
}

// A Refusal is why a call was not taken. It is empty if it was.
type Refusal string

// The refusals.
const (
	Removed     Refusal = "removed"
	Busy        Refusal = "busy"
	UnknownCall Refusal = "unknown_call"
)

func (r Refusal) Error() string { return "the peer refused the call: " + string(r) }

// Held opens the calls that gather and spread the floor. It names by their hashes what the caller need not be sent.
type Held struct {
	Digest []byte // of its vector, or nil
	Floor  []byte
}

// Vectors answers those calls. Both are in the catalog's encoding.
type Vectors struct {
	Same   bool // the vector has the digest that the caller sent, and is left out
	Vector []byte
	Floor  []byte
	Ready  bool // the sender has finished its first sync
	Above  bool // the floor that the caller named is left out of both
}

// Reached says which of the caller's TCP ports a member could call back.
type Reached struct{ Gossip, Peer bool }

// Uptime is what one copy of a node tells another.
type Uptime struct {
	Boot    uint64 // drawn at random
	For     time.Duration
	Contact Contact
}

// A Stream reads and writes frames, giving each its own deadline.
type Stream struct {
	Conn    net.Conn
	Timeout time.Duration
}

// Cut closes the connection under the stream's TLS. It sends no close_notify, which could block.
func (s Stream) Cut() {
	conn := s.Conn
	if secured, ok := conn.(*tls.Conn); ok {
		conn = secured.NetConn()
	}
	_ = conn.Close() // fails only when closed already
}

// Write sends one frame.
func (s Stream) Write(frame []byte) error {
	if len(frame) > MaxFrame {
		return fmt.Errorf("a frame of %d bytes is over the limit of %d", len(frame), MaxFrame)
	}
	if err := s.Conn.SetWriteDeadline(time.Now().Add(s.Timeout)); err != nil {
		return err
	}
	n := min(len(frame), joinedFrame-lengthSize)
	start := binary.BigEndian.AppendUint32(make([]byte, 0, lengthSize+n), uint32(len(frame)))
	if _, err := s.Conn.Write(append(start, frame[:n]...)); err != nil || n == len(frame) {
		return err
	}
	_, err := s.Conn.Write(frame[n:])
	return err
}

// Read returns the next frame, in memory of its own.
func (s Stream) Read() ([]byte, error) { return readFrame(patient(s)) }

// patient reads under a deadline that moves with each byte, so a slow link is not a dead one.
type patient Stream

func (p patient) Read(buf []byte) (int, error) {
	if err := p.Conn.SetReadDeadline(time.Now().Add(p.Timeout)); err != nil {
		return 0, err
	}
	return p.Conn.Read(buf)
}

func readFrame(r io.Reader) ([]byte, error) {
	var length [lengthSize]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(length[:])
	if size > MaxFrame {
		return nil, fmt.Errorf("a frame of %d bytes is over the limit of %d", size, MaxFrame)
	}
	// The buffer grows with what arrives, not with what is claimed.
	var frame []byte
	for have := 0; have < int(size); have = len(frame) {
		more := min(int(size)-have, max(joinedFrame, 3*have))
		frame = slices.Grow(frame, more)[:have+more]
		if _, err := io.ReadFull(r, frame[have:]); err != nil {
			return nil, fmt.Errorf("a frame was cut short: %w", err)
		}
	}
	return frame, nil
}

// Receive reads one frame and decodes it.
func Receive[T any](s Stream) (msg T, err error) {
	frame, err := s.Read()
	if err != nil {
		return msg, err
	}
	return Unmarshal[T](frame)
}

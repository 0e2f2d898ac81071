package preamble

import (
	"crypto/ed25519"
	"crypto/subtle"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/sandmesh/sandmesh/internal/identity"
)

// A frame is:
//
//	magic      4 bytes  "SMSH"
//	version    1 byte
//	length     2 bytes  big-endian, of the body; at most maxBody
//	body       msgpack map: the route, and the binding of the connection
//	signature  64 bytes Ed25519, by the edge, of all of the above
//
// A [Sequence] has a shorter form for a route that repeats.
const (
	magic      = "SMSH"
	version    = 1
	headerSize = len(magic) + 1 + 2
	maxBody    = 1024

	exporterLabel = "EXPORTER-sandmesh-preamble"
)

const purpose identity.Purpose = "preamble/1"

// The ways in which [Read] refuses a frame.
var (
	ErrMalformed = errors.New("malformed preamble")
	ErrVersion   = errors.New("preamble of an unknown version")
	ErrOversize  = errors.New("oversize preamble")
	ErrCut       = errors.New("preamble cut short")
	ErrSignature = errors.New("preamble not signed by this peer")
	ErrReplayed  = errors.New("preamble made for another connection")
)

// A Binding is a value that only the two ends of one TLS connection know.
// Signing it makes a frame worthless on any other, with no need for clocks.
type Binding [32]byte

// Bind returns the binding of a handshaken connection.
func Bind(state tls.ConnectionState) (Binding, error) {
	if !state.HandshakeComplete {
		return Binding{}, errors.New("bind preamble: the TLS handshake has not finished")
	}
	value, err := state.ExportKeyingMaterial(exporterLabel, nil, len(Binding{}))
	if err != nil {
		return Binding{}, fmt.Errorf("bind preamble: %w", err)
	}
	return Binding(value), nil
}

// Append signs the route for one connection and appends its frame to dst.
// The app's first bytes may follow the frame in the same write.
func Append(dst []byte, r Route, edge identity.PrivateKey, binding Binding) ([]byte, error) {
	encoded, err := r.encode(binding)
	if err != nil {
		return nil, fmt.Errorf("encode preamble: %w", err)
	}
	if len(encoded) > maxBody {
		return nil, ErrOversize
	}
	start := len(dst)
	dst = append(appendHeader(dst, len(encoded)), encoded...)
	return append(dst, edge.Sign(purpose, dst[start:])...), nil
}

func appendHeader(dst []byte, length int) []byte {
	return binary.BigEndian.AppendUint16(append(append(dst, magic...), version), uint16(length))
}

// Read takes one frame from r, and not a byte more, and checks that the edge signed
// it for this connection. An error from before the frame's first byte is returned as it is.
func Read(r io.Reader, edge identity.Key, binding Binding) (Route, error) {
	first := NewSequence(binding)
	return first.Read(r, edge)
}

// readHeader returns the frame so far, with room for the usual rest, and the length of its body.
func readHeader(r io.Reader, magic string, version byte) (frame []byte, length int, err error) {
	frame = make([]byte, headerSize, 512)
	if n, err := io.ReadFull(r, frame); err != nil {
		if n == 0 {
			return nil, 0, err
		}
		return nil, 0, fmt.Errorf("%w: %w", ErrCut, err)
	}
	length = int(binary.BigEndian.Uint16(frame[headerSize-2:]))
	switch {
	case string(frame[:len(magic)]) != magic:
		err = fmt.Errorf("%w: wrong magic", ErrMalformed)
	case frame[len(magic)] != version:
		err = fmt.Errorf("%w: got %d and this build reads %d: upgrade sandmesh", ErrVersion, frame[len(magic)], version)
	case length > maxBody:
		err = fmt.Errorf("%w: %d bytes, and the limit is %d", ErrOversize, length, maxBody)
	}
	return frame, length, err
}

func readSigned(r io.Reader, frame []byte, length int, edge identity.Key, binding Binding) (Route, error) {
	signed := headerSize + length
	frame = slices.Grow(frame, length+ed25519.SignatureSize)[:signed+ed25519.SignatureSize]
	if _, err := io.ReadFull(r, frame[headerSize:]); err != nil {
		return Route{}, fmt.Errorf("%w: %w", ErrCut, err)
	}
	if !edge.Verify(purpose, frame[:signed], frame[signed:]) {
		return Route{}, ErrSignature
	}
	return decodeRoute(frame[headerSize:signed], binding)
}

func readBinding(r io.Reader, buf []byte, want Binding) error {
	if _, err := io.ReadFull(r, buf); err != nil {
		return fmt.Errorf("%w: %w", ErrCut, err)
	}
	if subtle.ConstantTimeCompare(buf, want[:]) != 1 {
		return ErrReplayed
	}
	return nil
}

// Package record is the TLS 1.3 record layer of the last hop (RFC 8446, section 5).
//
// crypto/tls does the handshake, and then gives up the traffic keys, to this
// package or to the kernel. Its own records would cost a system call each, a copy,
// and tens of kilobytes on every idle tunnel; and it reads a bare FIN as a clean
// end, where a tunnel must tell the two apart. On the wire this is ordinary TLS,
// except that two peers may agree to go on after both have sent a close_notify.
package record

import (
	"crypto/cipher"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// The sizes of a record's parts. Its content type is encrypted, behind the payload.
const (
	headerSize = 5
	MaxPayload = 1 << 14
	tagSize    = 16
	overhead   = headerSize + 1 + tagSize
	slotSize   = MaxPayload + overhead
	maxSealed  = MaxPayload + 256 // what a peer that pads may put behind the header
)

// A Type says what a record holds.
type Type uint8

// The types that may follow the handshake.
const (
	Alert     Type = 21
	Handshake Type = 22
	Data      Type = 23
)

// The bodies of the two alerts that end a direction of a tunnel.
const (
	CloseNotify   = "\x01\x00" // a clean end
	InternalError = "\x02\x50" // a cut that still lets the bytes before it through
)

// The ways in which a stream ends badly, beside the errors of its socket.
var (
	ErrCut       = fmt.Errorf("tunnel cut: %w", io.ErrUnexpectedEOF)
	ErrCorrupt   = errors.New("corrupt TLS record")
	ErrKeyUpdate = errors.New("the peer changed its TLS keys, which a tunnel does not support")
)

// Control returns what a record other than [Data] means for its stream: [io.EOF] for
// a clean end, another error for a bad one, and nil if the stream goes on.
func Control(kind Type, body []byte) error {
	const (
		newSessionTicket, keyUpdate = 4, 24
		closeNotify, internalError  = 0, 80
	)
	switch {
	case kind == Alert && len(body) == 2 && body[1] == closeNotify:
		return io.EOF
	case kind == Alert && len(body) == 2 && body[1] == internalError:
		return ErrCut
	case kind == Alert && len(body) == 2:
		return fmt.Errorf("%w: the peer sent %w", ErrCut, tls.AlertError(body[1]))
	case kind == Handshake && len(body) > 0 && body[0] == keyUpdate:
		return ErrKeyUpdate
	case kind == Handshake && len(body) > 0 && body[0] == newSessionTicket:
		return nil
	}
	return fmt.Errorf("%w: unexpected type %d", ErrCorrupt, kind)
}

// A half protects the records of one direction.
type half struct {
	aead     cipher.AEAD
	iv       [ivSize]byte
	usage    Usage
	sequence uint64       // cannot wrap: that would take centuries
	nonce    [ivSize]byte // here so that it is not allocated for each record
}

func (h *half) nextNonce() []byte {
	h.nonce = h.iv
	binary.BigEndian.PutUint64(h.nonce[4:], binary.BigEndian.Uint64(h.iv[4:])^h.sequence)
	h.sequence++
	return h.nonce[:]
}

// seal encrypts, in place, the n bytes that lie behind the room for a header in slot.
// It returns the size of the record.
func (h *half) seal(slot []byte, kind Type, n int) int {
	header, inner := slot[:headerSize], slot[headerSize:headerSize+n+1]
	header[0], header[1], header[2] = byte(Data), 3, 3 // every TLS 1.3 record claims to be TLS 1.2 data
	binary.BigEndian.PutUint16(header[3:], uint16(n+1+tagSize))
	inner[n] = byte(kind)
	h.usage.Add(n)
	h.aead.Seal(inner[:0], h.nextNonce(), inner, header)
	return n + overhead
}

// open decrypts a whole record: into dst if it fits there, and otherwise in place.
func (h *half) open(dst, record []byte) (payload []byte, kind Type, inDst bool, err error) {
	header, sealed := record[:headerSize], record[headerSize:]
	h.usage.Add(len(record) - overhead)
	if h.usage.Exceeded() {
		return nil, 0, false, ErrKeyLimit
	}
	inDst = len(dst) >= len(sealed)-tagSize
	if !inDst {
		dst = sealed
	}
	inner, err := h.aead.Open(dst[:0], h.nextNonce(), sealed, header)
	if err != nil {
		return nil, 0, false, ErrCorrupt
	}
	end := len(inner) - 1
	for end >= 0 && inner[end] == 0 { // padding
		end--
	}
	if end < 0 || end > MaxPayload {
		return nil, 0, false, ErrCorrupt
	}
	return inner[:end], Type(inner[end]), inDst, nil
}

// recordSize returns the size of the record that b starts with, or 0 if not all of it is there.
func recordSize(b []byte) (int, error) {
	if len(b) < headerSize {
		return 0, nil
	}
	sealed := int(binary.BigEndian.Uint16(b[3:]))
	switch {
	case Type(b[0]) != Data || sealed <= tagSize || sealed > maxSealed:
		return 0, ErrCorrupt
	case len(b) < headerSize+sealed:
		return 0, nil
	}
	return headerSize + sealed, nil
}

package record

import (
	"errors"
	"io"

	"github.com/sandmesh/sandmesh/internal/socket"
)

// inbound is the reading side of a Conn. It holds a buffer only while bytes are in it.
type inbound struct {
	half
	buf        *buffer
	start, end int    // the sealed bytes in buf
	opened     []byte // decrypted in buf, and not read yet
	bulk       bool   // the last read brought more than a record
	err        error  // how the stream ended; reported after opened
}

// Lend implements [socket.Room]. It is called only when nothing opened is left.
func (in *inbound) Lend() [][]byte {
	old := in.buf
	if old == nil || in.bulk && !old.large() {
		in.buf = borrow(in.bulk)
	}
	if old != nil && (old != in.buf || in.start > 0) {
		in.start, in.end = 0, copy(in.buf.bytes, old.bytes[in.start:in.end])
	}
	if old != nil && old != in.buf {
		old.giveBack()
	}
	return append(in.buf.pieces, in.buf.bytes[in.end:])
}

// Unused implements [socket.Room]: it gives back the buffer if that holds nothing.
func (in *inbound) Unused() {
	// What follows a clean end is kept for [Conn.ResumeReading].
	if in.buf != nil && len(in.opened) == 0 && (in.start == in.end || in.err != nil && !errors.Is(in.err, io.EOF)) {
		in.buf.giveBack()
		in.buf, in.start, in.end, in.opened = nil, 0, 0, nil
	}
}

// filled takes the result of a read from the socket. It returns only a timeout,
// the one error that does not end the stream.
func (in *inbound) filled(n int, err error) error {
	switch {
	case err == nil:
		in.end += n
		in.bulk = n > slotSize
	case socket.IsTimeout(err):
		return err
	case errors.Is(err, io.EOF):
		in.err = ErrCut // a clean end is close_notify
	default:
		in.err = err
	}
	return nil
}

// next decrypts the next payload, into dst if it fits there. It returns nothing
// when it needs more bytes, or the stream has ended.
func (in *inbound) next(dst []byte) (payload []byte, inDst bool) {
	for in.err == nil && in.buf != nil {
		sealed := in.buf.bytes[in.start:in.end]
		var size int
		if size, in.err = recordSize(sealed); size == 0 {
			break
		}
		in.start += size
		payload, kind, inDst, err := in.open(dst, sealed[:size])
		switch {
		case err != nil:
			in.err = err
		case kind != Data:
			in.err = Control(kind, payload)
		case len(payload) > 0:
			return payload, inDst
		}
	}
	return nil, false
}

// drain moves into p what has arrived.
func (in *inbound) drain(p []byte) (n int) {
	for n < len(p) {
		if len(in.opened) == 0 {
			payload, inDst := in.next(p[n:])
			if payload == nil {
				break
			}
			if inDst {
				n += len(payload)
				continue
			}
			in.opened = payload
		}
		copied := copy(p[n:], in.opened)
		in.opened = in.opened[copied:]
		n += copied
	}
	in.Unused()
	return n
}

// ready reports whether a read would find bytes or the stream's end.
func (in *inbound) ready() bool {
	if len(in.opened) == 0 {
		in.opened, _ = in.next(nil)
	}
	return len(in.opened) > 0 || in.err != nil
}

// Read returns [io.EOF] only after the peer's close_notify. A stream that ends in any other way gives an error.
func (c *Conn) Read(p []byte) (int, error) {
	for {
		if n := c.in.drain(p); n > 0 || len(p) == 0 {
			return n, nil
		}
		if c.in.err != nil {
			return 0, c.in.err
		}
		if err := c.in.filled(c.sock.ReadInto(&c.in)); err != nil {
			return 0, err
		}
	}
}

// Wait blocks, holding no buffer, until Read would not. It returns the error that Read would.
func (c *Conn) Wait() error {
	for !c.in.ready() {
		if err := c.in.filled(c.sock.ReadInto(&c.in)); err != nil {
			return err
		}
	}
	if len(c.in.opened) > 0 {
		return nil
	}
	c.in.Unused()
	return c.in.err
}

// Quiet reports, without waiting, that the connection is open and the peer has sent
// nothing that is still unread. It counts as a read, and may clear the read deadline.
func (c *Conn) Quiet() bool {
	if c.in.ready() || c.in.buf != nil && c.in.start < c.in.end {
		return false
	}
	n, err := c.sock.PollInto(&c.in)
	return c.in.filled(n, err) == nil && n == 0 && err == nil
}

// ResumeReading lets reads go on behind the peer's close_notify. It does nothing after any other end.
func (c *Conn) ResumeReading() {
	if errors.Is(c.in.err, io.EOF) {
		c.in.err = nil
	}
}

// A PlainError is a failure of the plain stream that SendFrom or ReceiveTo was given, not of the TLS connection.
type PlainError struct{ Err error }

func (e PlainError) Error() string { return e.Err.Error() }
func (e PlainError) Unwrap() error { return e.Err }

// ReceiveTo writes all that the peer sends to dst, and returns nil after its close_notify.
// The records of one read are decrypted in place and leave in one write.
func (c *Conn) ReceiveTo(dst *socket.Conn, moved func(n int)) error {
	for {
		if err := c.Wait(); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		pieces := append(c.in.buf.pieces, c.in.opened)
		c.in.opened = nil
		for len(pieces) < cap(pieces) {
			payload, _ := c.in.next(nil)
			if payload == nil {
				break
			}
			pieces = append(pieces, payload)
		}
		err := dst.WriteAll(pieces, moved)
		c.in.Unused()
		if err != nil {
			return PlainError{err}
		}
	}
}

package record

import (
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/sandmesh/sandmesh/internal/socket"
)

var errEnded = fmt.Errorf("write after the end of the stream: %w", net.ErrClosed)

// Write sends p, up to 256 KiB in one system call.
func (c *Conn) Write(p []byte) (int, error) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	return c.write(Data, p)
}

func (c *Conn) write(kind Type, p []byte) (written int, err error) {
	if c.writeErr != nil {
		return 0, c.writeErr // sealing would use up a record's number, which ResumeWriting needs
	}
	buf := borrow(len(p) > smallSlots*MaxPayload)
	defer buf.giveBack()
	for written < len(p) {
		taken, size := written, 0
		for taken < len(p) && size < len(buf.bytes) {
			n := copy(buf.bytes[size+headerSize:][:MaxPayload], p[taken:])
			size += c.out.seal(buf.bytes[size:], kind, n)
			taken += n
		}
		if err := c.flush(buf, size, nil); err != nil {
			return written, err
		}
		written = taken
	}
	return written, nil
}

func (c *Conn) flush(buf *buffer, size int, progress func(int)) error {
	if c.writeErr == nil && c.out.usage.Exceeded() {
		c.writeErr = ErrKeyLimit
		c.Abort() // or the peer, and this side's reader, would wait for ever
	}
	if c.writeErr == nil {
		c.writeErr = c.sock.WriteAll(append(buf.pieces, buf.bytes[:size]), progress)
	}
	return c.writeErr
}

// CloseWrite ends this direction cleanly, and leaves the other open.
func (c *Conn) CloseWrite() error { return c.End(CloseNotify) }

// End ends this direction with an alert, behind all that was written.
func (c *Conn) End(alert string) error {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	return c.end(alert)
}

func (c *Conn) end(alert string) error {
	if _, err := c.write(Alert, []byte(alert)); err != nil {
		return err
	}
	c.writeErr = errEnded
	return nil
}

// ResumeWriting lets writes go on behind the alert that ended this direction.
func (c *Conn) ResumeWriting() {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if errors.Is(c.writeErr, errEnded) {
		c.writeErr = nil
	}
}

// SendFrom sends all that src does, and returns nil at its end, which it does not pass on.
// Each read lands in the payloads of a row of records, which are encrypted in place and leave in one write.
func (c *Conn) SendFrom(src *socket.Conn, moved func(n int)) error {
	batch := &batch{moved: moved}
	progress := batch.progress
	for {
		n, err := src.ReadInto(batch)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return PlainError{err}
		}
		batch.bulk, batch.uncounted = n >= MaxPayload, n
		err = c.sendBatch(batch.buf, n, progress)
		batch.Unused()
		if err != nil {
			return err
		}
	}
}

func (c *Conn) sendBatch(buf *buffer, n int, progress func(int)) error {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	size := 0
	for ; n > 0; n -= MaxPayload {
		size += c.out.seal(buf.bytes[size:], Data, min(n, MaxPayload))
	}
	return c.flush(buf, size, progress)
}

// A batch is the [socket.Room] for plain bytes on their way out.
type batch struct {
	buf       *buffer
	bulk      bool // the last read filled a record
	uncounted int
	moved     func(int)
}

func (b *batch) Lend() [][]byte {
	b.buf = borrow(b.bulk)
	pieces := b.buf.pieces
	for slot := 0; slot == 0 || b.bulk && slot < len(b.buf.bytes); slot += slotSize {
		pieces = append(pieces, b.buf.bytes[slot+headerSize:][:MaxPayload])
	}
	return pieces
}

func (b *batch) Unused() {
	b.buf.giveBack()
	b.buf = nil
}

// progress counts payload as the socket takes it, so that a slow reader still shows as activity.
func (b *batch) progress(written int) {
	if n := min(written, b.uncounted); n > 0 {
		b.uncounted -= n
		b.moved(n)
	}
}

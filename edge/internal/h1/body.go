package h1

import (
	"errors"
	"io"
	"os"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// A body implements httpmsg.Body. Its reader has the connection's input to itself until the handler returns.
type body struct {
	conn    *conn
	chunked bool
	chunks  httpmsg.Dechunker
	left    int64 // of a declared length
	seen    int   // how much of the trailer has been searched for its end
	err     error // what the next read returns

	stopped atomic.Bool // set with the connection's mutex held

	// Guarded by the connection's mutex.
	done     bool // read to its end
	answered bool // by an app, so that reads have no deadline
}

func (b *body) Read(p []byte) (n int, err error) {
	if err := b.failure(); err != nil || len(p) == 0 {
		return 0, err
	}
	if b.chunked {
		n, err = b.readChunks(p)
	} else {
		n, err = b.readData(p, &b.left)
		if b.left == 0 {
			err = io.EOF
		}
	}
	b.err = err
	if errors.Is(err, io.EOF) {
		b.finish()
	}
	return n, err
}

func (b *body) failure() error {
	if b.err == nil && b.stopped.Load() {
		b.err = httpmsg.ErrBodyStopped
	}
	return b.err
}

// readData reads up to *left bytes. What is not buffered yet goes straight into p.
func (b *body) readData(p []byte, left *int64) (n int, err error) {
	in := &b.conn.in
	p = p[:min(int64(len(p)), *left)]
	if len(in.buffered()) > 0 {
		n = copy(p, in.buffered())
		in.discard(n)
	} else {
		b.setDeadline()
		n, err = io.ReadAtLeast(b.conn.stream, p, 1)
	}
	*left -= int64(n)
	return n, b.explain(err)
}

// readChunks waits for the client only as long as it has nothing to return.
func (b *body) readChunks(p []byte) (n int, err error) {
	for in := &b.conn.in; ; {
		used, err := b.chunks.Skip(in.buffered())
		in.discard(used)
		if errors.Is(err, io.EOF) {
			err = b.takeTrailer()
		}
		hasData := b.chunks.Left > 0
		switch {
		case err != nil, n == len(p), n > 0 && (!hasData || len(in.buffered()) == 0):
			return n, err
		case hasData:
			var more int
			more, err = b.readData(p[n:], &b.chunks.Left)
			n += more
		default:
			b.setDeadline()
			err = b.explain(in.fill())
		}
		if err != nil {
			return n, err
		}
	}
}

// takeTrailer returns io.EOF once it has the whole trailer, and nil while it needs more.
func (b *body) takeTrailer() error {
	c := b.conn
	got := c.in.buffered()
	end := httpmsg.HeadEnd(got, b.seen)
	b.seen = len(got)
	if end < 0 && len(got) >= httpmsg.MaxHead {
		return httpmsg.ErrHeadTooLong
	} else if end < 0 {
		return nil
	}
	// A proxy in front may not take a bare LF for the end of a line here, and so for the end of the request.
	for i, char := range got[:end] {
		if char == '\n' && (i == 0 || got[i-1] != '\r') {
			return httpmsg.ErrBadChunk
		}
	}
	c.in.discard(end)
	if end > len("\r\n") {
		trailer, err := httpmsg.ParseFields(nil, string(got[:end]), httpmsg.Strict)
		if err != nil {
			return err
		}
		c.requestHold.Grow(trailer.Size())
		c.request.Trailer = trailer
	}
	return io.EOF
}

func (b *body) Wait() error {
	if err := b.failure(); err != nil || len(b.conn.in.buffered()) > 0 {
		return err
	}
	b.setDeadline()
	b.err = b.explain(b.conn.stream.Wait())
	return b.err
}

// setDeadline precedes each read that may wait.
func (b *body) setDeadline() {
	c := b.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if !b.answered && !b.stopped.Load() {
		c.setReadDeadline(time.Now().Add(httpmsg.BodyTimeout))
	}
}

// explain names the failure of a read from the connection.
func (b *body) explain(err error) error {
	switch {
	case err == nil:
		return nil
	case b.stopped.Load():
		return httpmsg.ErrBodyStopped
	case errors.Is(err, os.ErrDeadlineExceeded):
		return httpmsg.ErrBodyTimeout
	case errors.Is(err, io.EOF):
		return io.ErrUnexpectedEOF
	}
	return err
}

func (b *body) finish() {
	b.conn.mu.Lock()
	b.done = true
	b.conn.mu.Unlock()
	b.conn.startWatch()
}

func (b *body) Stop() {
	c := b.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	b.stopped.Store(true)
	if !b.done && !c.response.hijacked { // or else the one who reads is not the body
		c.setReadDeadline(longAgo)
	}
}

// answer notes the final response's head, and reports whether the client has more of its request to send.
func (b *body) answer(fromApp bool) (unfinished bool) {
	c := b.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	b.answered = fromApp
	if fromApp && !b.done && !b.stopped.Load() {
		c.setReadDeadline(time.Time{})
	}
	return !b.done
}

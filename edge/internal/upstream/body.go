package upstream

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

const (
	// maxReplay is the largest body that is kept, so that it can be sent again.
	maxReplay = 16 << 10
	// maxIdleReplay is the most room for one that an exchange keeps between requests.
	maxIdleReplay = 2 << 10
	// uploadGrace is how long an upload may go on after a complete, successful response.
	uploadGrace = time.Second
	// framingRoom is left free on both sides of each piece of an upload, for a chunk's framing.
	framingRoom = 16
)

// A requestBody is how far the client's body has been read. An attempt sends kept first, and then
// streams the rest unless the body has ended. While it streams, all but ended is the upload's.
type requestBody struct {
	src     httpmsg.Body // set by the first attempt
	kept    []byte       // the start of the body
	ended   atomic.Bool  // src has been read to its end
	spent   bool         // more has been taken from src than is kept
	taken   int64        // bytes, from src
	failure error        // why src failed

	sending chan struct{} // closed when the upload's goroutine has ended; nil without one
	sent    bool          // by then: the app was sent all of the body
}

func (b *requestBody) reset() {
	if cap(b.kept) > maxIdleReplay {
		b.kept = nil
	}
	*b = requestBody{kept: b.kept[:0]}
}

// Abort ends a wait for the body.
func (b *requestBody) Abort() { b.src.Stop() }

// streams reports whether the client has more of the body to send.
func (b *requestBody) streams() bool { return b.src != nil && !b.ended.Load() }

// prefetch reads a small body before a tunnel is chosen, so that it can travel with its head and be sent again.
func (x *Exchange) prefetch() error {
	r, b := x.Request, &x.body
	if r.Body == nil || b.src != nil {
		return nil
	}
	b.src = r.Body
	if r.Length < 0 || r.Length > maxReplay || r.Header.Has("Expect") {
		return nil
	}
	x.waitOn(b)
	var n int
	err := b.src.Wait()
	if err == nil {
		// One read only: a client that trickles its body may be waiting for the response.
		r.Hold.Grow(int(r.Length))
		b.kept = slices.Grow(b.kept, int(r.Length))[:r.Length]
		n, err = b.src.Read(b.kept)
		b.kept, b.taken = b.kept[:n], int64(n)
	}
	live := x.waitOn(nil)
	switch {
	case int64(n) == r.Length && (err == nil || errors.Is(err, io.EOF)):
		b.ended.Store(true)
	case !live:
		b.spent = true // the body has been stopped
		return ErrAborted
	case err != nil:
		b.spent = true
		return fmt.Errorf("%w: %w", ErrRequestBody, err)
	}
	return nil
}

// A bodyWriter is the way to the app of an attempt that streams a body.
type bodyWriter interface {
	// writeBody sends the n bytes that follow framingRoom in buf, which it may
	// change, and after the last of them the trailer. Without bytes, buf may be nil.
	writeBody(buf []byte, n int, last bool) error
	// Abort cuts the attempt.
	Abort()
}

// startUpload streams the rest of the body. With keep, one that ends within maxReplay can be sent again.
func (x *Exchange) startUpload(dst bodyWriter, keep bool) {
	b := &x.body
	b.sending = make(chan struct{})
	go func() { // stopUpload waits for it
		defer close(b.sending)
		b.sent = x.upload(dst, keep)
		b.spent = b.spent || !b.ended.Load()
	}()
}

// upload reports whether it sent the whole body. When the app stops taking that, its answer may still be on the way.
func (x *Exchange) upload(dst bodyWriter, keep bool) bool {
	b, hold := &x.body, x.Request.Hold
	for bulk := false; !b.ended.Load(); {
		var n int
		var buf buffer
		err := b.src.Wait()
		if err == nil {
			buf = borrowFor(hold, bulk)
			n, err = b.src.Read(buf[framingRoom : len(buf)-framingRoom])
			bulk = n >= smallSize/2
			b.taken += int64(n)
		}
		last := errors.Is(err, io.EOF)
		b.spent = b.spent || !keep || len(b.kept)+n > maxReplay
		if !b.spent && n > 0 {
			hold.Grow(n)
			b.kept = append(b.kept, buf[framingRoom:][:n]...)
		}
		if err == nil || last {
			b.ended.Store(last)
			err = dst.writeBody(buf, n, last)
		} else {
			if !errors.Is(err, httpmsg.ErrBodyStopped) {
				b.failure = fmt.Errorf("%w: %w", ErrRequestBody, err)
			}
			dst.Abort()
		}
		if buf != nil {
			buf.giveBackFor(hold)
		}
		if err != nil {
			return false
		}
	}
	return true
}

// stopUpload ends the upload's goroutine, if there is one, and reports whether the app was sent the
// whole request. The upload has a moment to finish if the app has answered in full and not refused it.
func (x *Exchange) stopUpload(dst bodyWriter, answered bool) (sent bool) {
	b := &x.body
	if b.sending == nil {
		return true
	}
	defer func() { b.sending = nil }()
	select {
	case <-b.sending:
		return b.sent
	default:
	}
	if answered && (x.Response.Status < 300 || b.ended.Load()) {
		select {
		case <-b.sending:
			return b.sent
		case <-time.After(uploadGrace):
		}
	}
	dst.Abort()
	if !b.ended.Load() {
		b.src.Stop()
	}
	<-b.sending
	return false
}

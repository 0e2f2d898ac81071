package upstream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/front/h1"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
)

const (
	// appHandshakeTimeout bounds the TLS handshake with an https port.
	appHandshakeTimeout = 10 * time.Second
	// maxInterim bounds the 1xx responses before the final one.
	maxInterim = 32
	// uploadGrace is how long an upload may go on after a complete, successful response.
	uploadGrace = time.Second
	// maxKeptHead is the largest request buffer that a pooled tunnel keeps.
	maxKeptHead = 2 << 10
)

// An appConn is a tunnel, or TLS inside one.
type appConn interface {
	pipe.Conn
	net.Conn
}

// A link is a tunnel that speaks HTTP/1.1.
type link struct {
	conn    appConn
	tunnel  *tunnel.Conn
	sandbox string
	key     key
	out     []byte

	idleSince time.Time
	idleLimit time.Duration
}

func (l *link) quiet() bool {
	if inner, ok := l.conn.(*pipe.Stream); ok && inner.Buffered() {
		return false
	}
	return l.tunnel.Quiet()
}

// An exchange is one request and its response on a link.
type exchange struct {
	pool    *pool
	link    *link
	request *Request
	in      reader
	unwatch func() bool // detaches the link from the request's context
	head    head
	ended   bool // the response was read to its end

	upload    chan struct{} // closed when the streamed body's goroutine has ended; nil without one
	bodyRead  atomic.Bool   // Body has ended
	bodyError atomic.Bool   // and not well
	uploaded  bool          // all of it was sent
}

func (c *Client) doHTTP1(ctx context.Context, dest *Dest, r *Request) (Response, error) {
	k := keyOf(dest)
	// The app may close an idle connection just as a request sets out. One that
	// cannot be repeated takes only a tunnel that no app would call idle yet.
	maxIdle := idleTimeout
	if !r.idempotent() || r.Body != nil {
		maxIdle = surelyOpen
	}
	if l := c.pool.take(dest.Route.Sandbox, k, maxIdle); l != nil {
		l.out = appendRequest(l.out[:0], r)
		x, err := c.exchange(ctx, l, r, l.out)
		if err == nil {
			return x, nil
		}
		if lost := errors.Is(err, errClosed) || errors.Is(err, ErrCut); !lost || !r.Repeatable() || ctx.Err() != nil {
			return nil, err
		}
	}
	l, unsent, err := c.openLink(ctx, dest, r)
	if err != nil {
		return nil, err
	}
	x, err := c.exchange(ctx, l, r, unsent)
	if err != nil {
		return nil, err
	}
	return x, nil
}

// openLink opens a tunnel, with the start of the request right behind the preamble if it can.
func (c *Client) openLink(ctx context.Context, dest *Dest, r *Request) (l *link, unsent []byte, err error) {
	l = &link{sandbox: dest.Route.Sandbox, key: keyOf(dest), out: appendRequest(nil, r)}
	early := l.out
	if dest.Protocol == catalog.HTTPS {
		early, unsent = nil, l.out
	}
	if l.tunnel, err = c.tunnels.Open(ctx, dest.Route, early, r.idempotent()); err != nil {
		r.delivered = r.delivered || (early != nil && errors.Is(err, tunnel.ErrUnconfirmed))
		return nil, nil, err
	}
	l.conn = l.tunnel
	if dest.Protocol == catalog.HTTPS {
		if l.conn, err = secure(ctx, l.tunnel, r.Host, "http/1.1"); err != nil {
			return nil, nil, err
		}
	}
	return l, unsent, nil
}

// appendRequest appends the request's head and what is at hand of its body.
func appendRequest(dst []byte, r *Request) []byte {
	dst = append(append(append(dst, r.Method...), ' '), r.Target...)
	dst = h1.AppendField(append(dst, " HTTP/1.1\r\n"...), "Host", r.Host)
	dst = h1.AppendFields(dst, r.Header)
	if r.Upgrade != "" {
		dst = h1.AppendField(h1.AppendField(dst, "Connection", "Upgrade"), "Upgrade", r.Upgrade)
	}
	switch {
	case r.Length < 0:
		dst = h1.AppendField(dst, "Transfer-Encoding", "chunked")
		for name := range r.Trailer {
			if httpguts.ValidHeaderFieldName(name) {
				dst = h1.AppendField(dst, "Trailer", name)
			}
		}
	case r.Length > 0, r.Method == http.MethodPost, r.Method == http.MethodPut, r.Method == http.MethodPatch:
		dst = append(strconv.AppendInt(append(dst, "Content-Length: "...), r.Length, 10), "\r\n"...)
	}
	return append(append(dst, "\r\n"...), r.Prefix...)
}

func (c *Client) exchange(ctx context.Context, l *link, r *Request, unsent []byte) (*exchange, error) {
	x := &exchange{pool: c.pool, link: l, request: r, in: reader{src: l.conn}}
	x.unwatch = context.AfterFunc(ctx, l.tunnel.Abort)
	err := x.begin(unsent)
	if err == nil {
		return x, nil
	}
	if x.bodyError.Load() {
		err = ErrRequestBody
	}
	x.Close()
	clear(r.Answer)
	return nil, err
}

func (x *exchange) begin(unsent []byte) error {
	r := x.request
	x.link.tunnel.Expect()
	if len(unsent) > 0 {
		if _, err := x.link.conn.Write(unsent); err != nil {
			return unanswered(err)
		}
	}
	r.delivered = true
	if r.Body != nil {
		r.spent.Store(true)
		x.upload = make(chan struct{})
		go func() { // Close waits for it
			defer close(x.upload)
			x.uploaded = x.sendBody()
		}()
	}
	if err := x.in.fill(); err != nil {
		return unanswered(err)
	}
	for range maxInterim {
		var err error
		if x.head, err = x.in.readHead(r.Method, r.Answer); err != nil {
			return err
		}
		switch status := x.head.status; {
		case status == http.StatusSwitchingProtocols && (r.Upgrade == "" || len(r.Answer["Upgrade"]) == 0):
			return fmt.Errorf("%w: it switched to a protocol that was not asked for", errMalformed)
		case status >= http.StatusOK, status == http.StatusSwitchingProtocols:
			return nil
		}
		r.Interim(x.head.status)
		clear(r.Answer)
	}
	return fmt.Errorf("%w: more than %d interim responses", errMalformed, maxInterim)
}

// unanswered names the failure of a tunnel on which no byte of a response has come.
func unanswered(err error) error {
	switch {
	case errors.Is(err, tunnel.ErrUnreachable):
		return err
	case errors.Is(err, io.EOF):
		return errClosed
	}
	return ErrCut
}

// sendBody streams the request's body. When the app stops taking it, its answer may still be on the way.
func (x *exchange) sendBody() (complete bool) {
	const room = 16 // in front of the data, for a chunk's size
	r, buf := x.request, pipe.Borrow()
	defer buf.Return()
	for owed := r.Length - int64(len(r.Prefix)); ; {
		n, err := r.Body.Read(buf[room : room+pipe.BufferSize])
		owed -= int64(n)
		ended := errors.Is(err, io.EOF) || (r.Length >= 0 && owed == 0)
		if (err != nil && !ended) || (r.Length >= 0 && (owed < 0 || ended && owed > 0)) {
			x.bodyError.Store(true)
			x.link.tunnel.Abort()
			return false
		}
		x.bodyRead.Store(ended)
		out := buf[room : room+n]
		if r.Length < 0 && n > 0 {
			size := h1.AppendChunkSize(make([]byte, 0, room), n)
			out = append(buf[room-len(size):room+n], "\r\n"...)
			copy(out, size)
		}
		if r.Length < 0 && ended {
			out = append(h1.AppendFields(h1.AppendChunkSize(out, 0), validTrailers(r.Trailer)), "\r\n"...)
		}
		if len(out) > 0 {
			if _, err := x.link.conn.Write(out); err != nil {
				return false
			}
		}
		if ended {
			return true
		}
	}
}

func (x *exchange) Status() int { return x.head.status }

func (x *exchange) CopyBody(dst Sink) (trailer http.Header, err error) {
	x.in.sink = dst
	trailer, err = x.in.copyBody(x.head)
	x.ended = err == nil
	if x.ended && x.upload != nil && !x.bodyRead.Load() {
		err = dst.Flush() // Close may wait for the upload
	}
	return trailer, err
}

func (x *exchange) Switched() pipe.Conn {
	x.stopUpload(uploadGrace)
	defer x.in.release()
	if ahead := x.in.buffered(); len(ahead) > 0 {
		stream := pipe.Wrap(x.link.conn)
		stream.Unread(append([]byte(nil), ahead...))
		return stream
	}
	return x.link.conn
}

func (x *exchange) Close() {
	exact := x.ended && len(x.in.buffered()) == 0
	x.in.release()
	var grace time.Duration
	if x.ended && (x.head.status < http.StatusMultipleChoices || x.bodyRead.Load()) {
		grace = uploadGrace
	}
	sent := x.stopUpload(grace)
	switch l := x.link; {
	case !x.unwatch() || !exact || !sent:
		l.tunnel.Abort()
	case !x.head.keepAlive:
		l.conn.Close()
	default:
		if cap(l.out) > maxKeptHead {
			l.out = nil
		}
		l.idleLimit = x.head.idleLimit
		x.pool.put(l)
	}
}

// stopUpload ends the body's goroutine, and reports whether the app was sent the whole request.
func (x *exchange) stopUpload(grace time.Duration) bool {
	if x.upload == nil {
		return true
	}
	timer := time.NewTimer(grace)
	defer timer.Stop()
	select {
	case <-x.upload:
		return x.uploaded
	case <-timer.C:
	}
	x.link.tunnel.Abort()
	if !x.bodyRead.Load() {
		x.request.StopBody()
	}
	<-x.upload
	return false
}

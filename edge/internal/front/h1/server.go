// Package h1 serves HTTP/1.1 on one connection, for a proxy. net/http parses
// the requests. Its Server is not used, because a proxy needs what that one
// lacks: to refuse a request with two framings, to leave "100 Continue" to the
// app, to drain without racing the next request, and to spend no goroutine on a
// request that is answered quickly.
package h1

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

const (
	// MaxHead bounds a request's line and headers together.
	MaxHead = 64 << 10
	// HeadTimeout runs from a request's first byte, or from the start of the connection.
	HeadTimeout = 10 * time.Second
	// IdleTimeout closes a connection between requests.
	IdleTimeout = 2 * time.Minute
	// drainGrace lets an idle client send one more request, whose response says
	// that the connection closes. Closing at once could cross that request.
	drainGrace = 2 * time.Second
	// watchAfter is how long a request runs before the connection is watched for the client's leaving.
	watchAfter = 100 * time.Millisecond
	// lingerFor is how long unread input is discarded, so that no reset overtakes the last response.
	lingerFor = 2 * time.Second

	readBufferSize = 4 << 10
)

// Why a request is not passed to the handler.
var (
	ErrMalformed   = errors.New("the request is not valid HTTP/1.1")
	ErrAmbiguous   = errors.New("the request's length is ambiguous: send Content-Length or Transfer-Encoding, not both")
	ErrHeadTooLong = errors.New("the request's line and headers exceed 64 KiB")
	ErrHeadTimeout = errors.New("the request's headers did not arrive within 10 s")
)

// A Server holds what its connections share.
type Server struct {
	// Handler may panic with http.ErrAbortHandler. Its ResponseWriter flushes, hijacks
	// and sets deadlines; it adds no header but those of framing, and takes trailers
	// by http.TrailerPrefix. A hijacked connection is closed when Handler returns.
	Handler http.Handler
	// Refuse answers in place of Handler.
	Refuse func(w http.ResponseWriter, reason error)
	// Draining ends when connections are to close after their next response.
	Draining context.Context
}

type conn struct {
	server *Server
	stream *pipe.Stream
	in     *bufio.Reader
	leave  context.CancelFunc // ends the context of the connection's requests
	w      response

	head     []byte // the raw bytes from the start of the request
	inHead   bool   // reads add to head
	patience bool   // the next read of the head starts HeadTimeout
	readErr  error  // of the last read of a head

	mu       sync.Mutex
	idle     bool
	watch    *time.Timer
	armed    bool
	watching chan struct{} // closed when the watch's read has returned; nil when there is none
}

// Serve answers requests until the connection ends, and closes it.
func (s *Server) Serve(ctx context.Context, stream *pipe.Stream) {
	c := &conn{server: s, stream: stream}
	ctx, c.leave = context.WithCancel(ctx)
	defer c.leave()
	c.in = bufio.NewReaderSize(c, readBufferSize)
	c.w = response{conn: c, header: make(http.Header)}
	c.watch = time.AfterFunc(IdleTimeout, c.watchClient)
	defer c.stopWatch()
	defer context.AfterFunc(s.Draining, c.hurry)()
	defer func() {
		if p := recover(); p != nil {
			c.breakOff()
			if err, _ := p.(error); !errors.Is(err, http.ErrAbortHandler) {
				panic(p)
			}
		}
	}()

	c.setDeadline(HeadTimeout)
	for first := true; c.await(first) && c.serveOne(ctx); first = false {
	}
	stream.Close()
}

// breakOff ends the connection so that the client cannot take the response for whole.
// A reset may discard what was sent, so it is spared where the framing shows the lack.
func (c *conn) breakOff() {
	if w := &c.w; w.err == nil && (w.chunked || w.owed > 0) {
		c.stream.Close()
	} else {
		c.stream.Abort()
	}
}

// await waits for the first byte of a request.
func (c *conn) await(first bool) bool {
	if c.patience = !first; !first {
		c.setIdle(true)
		defer c.setIdle(false)
	}
	// RFC 9112 asks servers to overlook an empty line before a request.
	for range len("\r\n\r\n") {
		next, err := c.in.Peek(1)
		if err != nil {
			return false
		}
		if next[0] != '\r' && next[0] != '\n' {
			break
		}
		_, _ = c.in.Discard(1) // it is buffered
	}
	return true
}

func (c *conn) setIdle(idle bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch c.idle = idle; {
	case idle && c.server.Draining.Err() != nil:
		c.setDeadline(drainGrace)
	case idle:
		c.setDeadline(IdleTimeout)
	}
}

func (c *conn) hurry() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.idle {
		c.setDeadline(drainGrace)
	}
}

// setDeadline bounds reads from now on; 0 lifts the bound.
func (c *conn) setDeadline(d time.Duration) {
	var deadline time.Time
	if d != 0 {
		deadline = time.Now().Add(d)
	}
	_ = c.stream.SetReadDeadline(deadline) // on a closed connection the read fails anyway
}

// serveOne reports whether the connection can take another request.
func (c *conn) serveOne(ctx context.Context) bool {
	r, err := c.readRequest()
	if err != nil {
		if !errors.Is(err, io.EOF) {
			c.w.reset(&http.Request{ProtoMajor: 1, ProtoMinor: 1, Close: true}, nil)
			c.server.Refuse(&c.w, err)
			c.w.finish()
			c.linger()
		}
		return false
	}
	*r = *r.WithContext(ctx) // in place, because the body stores trailers in r
	var b *body
	if r.Body == http.NoBody {
		c.startWatch()
	} else {
		c.setDeadline(0)
		b = &body{conn: c, src: r.Body}
		r.Body = b
	}
	c.w.reset(r, b)
	c.server.Handler.ServeHTTP(&c.w, r)
	c.stopWatch()
	if c.w.hijacked {
		return false
	}
	c.w.finish()
	if c.w.err != nil {
		c.stream.Abort()
		return false
	}
	if b.unfinished() || (c.w.closing && c.in.Buffered() > 0) {
		c.linger()
		return false
	}
	return !c.w.closing && ctx.Err() == nil
}

// readRequest returns io.EOF when there is no one left to answer.
func (c *conn) readRequest() (*http.Request, error) {
	buffered, _ := c.in.Peek(c.in.Buffered())
	c.head, c.inHead = append(c.head[:0], buffered...), true
	r, err := http.ReadRequest(c.in)
	head := c.head
	if c.inHead = false; cap(c.head) > readBufferSize {
		c.head = nil
	}
	switch {
	case err != nil && len(head) >= MaxHead:
		return nil, ErrHeadTooLong
	case err != nil:
		return nil, c.explain(err)
	}
	return r, validate(r, head)
}

// explain names the reason for a failed parse. A line that a failing read cut short looks malformed, so the connection is asked first.
func (c *conn) explain(parse error) error {
	switch {
	case errors.Is(c.readErr, os.ErrDeadlineExceeded), errors.Is(parse, os.ErrDeadlineExceeded):
		return ErrHeadTimeout
	case c.readErr != nil:
		return io.EOF
	}
	return ErrMalformed
}

// validate adds the checks that net/http makes in its Server, and one that it does not.
func validate(r *http.Request, head []byte) error {
	if r.ProtoMajor != 1 {
		return ErrMalformed
	}
	for name := range r.Header { // the parser has checked the values
		if !httpguts.ValidHeaderFieldName(name) {
			return ErrMalformed
		}
	}
	// The parser settles both cases silently, and a proxy in front may have settled them the other way.
	if len(r.TransferEncoding) > 0 && hasField(head, "Content-Length") || r.ProtoMinor == 0 && hasField(head, "Transfer-Encoding") {
		return ErrAmbiguous
	}
	return nil
}

// Read feeds the parser, and bounds and records a request's head.
func (c *conn) Read(p []byte) (int, error) {
	if !c.inHead {
		return c.stream.Read(p)
	}
	room := MaxHead - len(c.head)
	if room <= 0 {
		return 0, ErrHeadTooLong
	}
	if c.patience {
		c.patience = false
		c.setDeadline(HeadTimeout)
	}
	n, err := c.stream.Read(p[:min(len(p), room)])
	c.head, c.readErr = append(c.head, p[:n]...), err
	return n, err
}

func (c *conn) linger() {
	if c.stream.CloseWrite() == nil {
		c.setDeadline(lingerFor)
		_, _ = io.Copy(io.Discard, c.in) // ends with the client or the deadline
	}
}

// startWatch is called once the whole request has been read.
func (c *conn) startWatch() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.armed = true
	c.watch.Reset(watchAfter)
}

func (c *conn) watchClient() {
	c.mu.Lock()
	if !c.armed || c.watching != nil {
		c.mu.Unlock()
		return
	}
	done := make(chan struct{})
	defer close(done)
	c.watching = done
	c.setDeadline(0)
	c.mu.Unlock()
	if _, err := c.in.Peek(1); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
		c.leave()
	}
}

func (c *conn) stopWatch() {
	c.mu.Lock()
	c.watch.Stop()
	done := c.watching
	c.armed, c.watching = false, nil
	c.mu.Unlock()
	if done != nil {
		c.setDeadline(-time.Second)
		<-done
	}
}

// A body may be read by another goroutine, until the handler returns.
type body struct {
	conn *conn
	src  io.Reader
	done atomic.Bool
}

func (b *body) Read(p []byte) (int, error) {
	if b.done.Load() {
		return 0, io.EOF
	}
	n, err := b.src.Read(p)
	if errors.Is(err, io.EOF) {
		b.done.Store(true)
		b.conn.startWatch()
	}
	return n, err
}

// Close does nothing, where net/http's would read to the end.
func (b *body) Close() error { return nil }

func (b *body) unfinished() bool { return b != nil && !b.done.Load() }

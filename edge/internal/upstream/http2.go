package upstream

import (
	"bytes"
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"net/url"
	"sort"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
)

const (
	// streamWindow is how much of one response is buffered for a client that does not read.
	streamWindow = 1 << 20
	// sessionWindow is large enough that stalled streams leave room for the others.
	sessionWindow = 1 << 30
	// smallRead is what a response's body is read with until it proves to be bulk.
	smallRead = 4 << 10
)

// A session is a tunnel that speaks HTTP/2, shared by many requests.
type session struct {
	key    key
	serial uint64        // rises along a shelf
	ready  chan struct{} // closed once conn and tunnel are set, or opening has failed
	conn   *http.ClientConn
	tunnel *tunnel.Conn
	err    error // why opening failed, unless its opener merely gave up

	// Guarded by the pool's mutex.
	users    int
	lastUsed time.Time
}

// unused reports whether the session is open and has had no request for d.
func (s *session) unused(d time.Duration) bool {
	return s.users == 0 && s.conn != nil && time.Since(s.lastUsed) >= d
}

// spent reports whether the session has no request and will take none.
func (s *session) spent() bool { return s.unused(0) && !s.tunnel.Current() }

func (s *session) close() {
	if s.conn != nil {
		s.conn.Close()
	}
}

// join returns the first session with the key and a serial above tried. If it is a new one, the caller must open it.
// An app decides how many sessions it takes, and the mutex is every sandbox's, so those tried are not walked again.
func (p *pool) join(id string, k key, tried uint64) (s *session, isNew bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	shelf := p.shelf(id)
	i := sort.Search(len(shelf.sessions), func(i int) bool { return shelf.sessions[i].serial > tried })
	for i < len(shelf.sessions) && shelf.sessions[i].key != k {
		i++
	}
	if isNew = i == len(shelf.sessions); isNew {
		p.serial++
		shelf.sessions = append(shelf.sessions, &session{key: k, serial: p.serial, ready: make(chan struct{})})
	}
	s = shelf.sessions[i]
	s.users++
	return s, isNew
}

func (p *pool) leave(id string, s *session, used bool) {
	p.mu.Lock()
	if s.users--; used {
		s.lastUsed = time.Now()
	}
	last := s.users == 0
	p.mu.Unlock()
	select {
	case <-s.ready:
	default:
		return
	}
	broken := s.conn == nil || s.conn.Err() != nil
	// A session that is full without a request will stay so, and each new request would leave another behind.
	if broken || last && (!s.tunnel.Current() || !used && s.conn.Available() == 0) {
		closeAll(p.remove(id, func(*link) bool { return false }, func(other *session) bool { return other == s && (broken || s.users == 0) }))
	}
}

// reserve returns a session with room for one more stream, and opens one when all are full.
func (c *Client) reserve(ctx context.Context, dest *Dest, host string) (*session, error) {
	id := dest.Route.Sandbox
	for tried := uint64(0); ; {
		s, isNew := c.pool.join(id, keyOf(dest), tried)
		if isNew {
			err := c.openSession(ctx, s, dest, host)
			close(s.ready)
			if err != nil {
				c.pool.leave(id, s, false)
				return nil, err
			}
			return s, nil
		}
		select {
		case <-s.ready:
		case <-ctx.Done():
			c.pool.leave(id, s, false)
			return nil, context.Cause(ctx)
		}
		if s.conn != nil && s.tunnel.Current() && s.conn.Reserve() == nil {
			return s, nil
		}
		c.pool.leave(id, s, false)
		if tried = s.serial; s.conn == nil && s.err != nil {
			return nil, s.err // rather than each who waited failing in turn
		}
	}
}

func (c *Client) openSession(ctx context.Context, s *session, dest *Dest, host string) (err error) {
	defer func() {
		if ctx.Err() == nil {
			s.err = err
		}
	}()
	if s.tunnel, err = c.tunnels.Open(ctx, dest.Route, nil, true); err != nil {
		return err
	}
	var conn net.Conn = s.tunnel
	if dest.Protocol == catalog.HTTPS {
		if conn, err = secure(ctx, s.tunnel, host, "h2"); err != nil {
			return err
		}
	}
	transport := &http.Transport{
		DialContext:            func(context.Context, string, string) (net.Conn, error) { return conn, nil },
		Protocols:              new(http.Protocols),
		DisableCompression:     true,
		MaxResponseHeaderBytes: maxHead,
		HTTP2:                  &http.HTTP2Config{MaxReceiveBufferPerStream: streamWindow, MaxReceiveBufferPerConnection: sessionWindow},
	}
	transport.Protocols.SetUnencryptedHTTP2(true)
	client, err := transport.NewClientConn(ctx, "http", "app:80")
	if err == nil {
		err = client.Reserve()
	}
	if err != nil {
		s.tunnel.Abort()
		return err
	}
	s.conn = client
	return nil
}

// A stream is one request and its response in a session.
type stream struct {
	pool     *pool
	sandbox  string
	session  *session
	response *http.Response
	upload   *upload
	cancel   context.CancelFunc
}

func (c *Client) doHTTP2(ctx context.Context, dest *Dest, r *Request) (Response, error) {
	s, err := c.reserve(ctx, dest, r.Host)
	if err != nil {
		return nil, err
	}
	st := &stream{pool: c.pool, sandbox: dest.Route.Sandbox, session: s}
	ctx, st.cancel = context.WithCancel(ctx)
	var (
		sent    atomic.Bool
		interim = make(chan hint, maxInterim) // from the transport's goroutine, which must not wait for our client
		hints   int                           // that goroutine's count of them
		done    = make(chan struct{})
	)
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		WroteHeaderField: func(string, []string) { sent.Store(true) },
		Got1xxResponse: func(status int, h textproto.MIMEHeader) error {
			// HTTP/2 has no 101, and an HTTP/1.1 client would take it for the end of HTTP.
			if hints++; hints > maxInterim || status == http.StatusSwitchingProtocols {
				return errMalformed
			}
			interim <- hint{status, http.Header(h)}
			return nil
		},
	})
	out := st.request(ctx, dest, r)
	s.tunnel.Expect()
	go func() {
		defer close(done)
		st.response, err = s.conn.RoundTrip(out)
	}()
	for waiting := true; waiting || len(interim) > 0; {
		select {
		case h := <-interim:
			maps.Copy(r.Answer, h.header)
			StripHopByHop(r.Answer)
			r.Interim(h.status)
			clear(r.Answer)
		case <-done:
			waiting = false
		}
	}
	r.delivered = r.delivered || sent.Load()
	if err == nil && (st.response.StatusCode < http.StatusOK || st.response.StatusCode > 999) {
		err = errMalformed
	}
	if err != nil {
		clientFailed := st.upload != nil && st.upload.failed.Load()
		st.Close()
		switch {
		case clientFailed:
			return nil, ErrRequestBody
		case errors.Is(err, tunnel.ErrUnreachable):
			return nil, err
		}
		return nil, errors.Join(ErrCut, err)
	}
	st.copyHeader(r.Answer)
	return st, nil
}

type hint struct {
	status int
	header http.Header
}

func (st *stream) request(ctx context.Context, dest *Dest, r *Request) *http.Request {
	u := &url.URL{Scheme: "http", Host: r.Host, Opaque: r.Target}
	if dest.Protocol == catalog.HTTPS {
		u.Scheme = "https"
	}
	if strings.HasPrefix(r.Target, "//") {
		// net/http takes such an Opaque for an authority and a path, and sends only the path.
		u.Opaque = "//" + r.Host + r.Target
	}
	out := &http.Request{Method: r.Method, URL: u, Host: r.Host, Header: r.Header.Clone(), ContentLength: r.Length}
	if _, ok := out.Header["User-Agent"]; !ok {
		out.Header["User-Agent"] = nil // or net/http names itself
	}
	switch {
	case r.Body != nil:
		out.Trailer = make(http.Header, len(r.Trailer))
		for name := range r.Trailer {
			if httpguts.ValidHeaderFieldName(name) && httpguts.ValidTrailerHeader(name) {
				out.Trailer[name] = nil
			}
		}
		if len(out.Trailer) == 0 {
			out.Trailer = nil
		}
		st.upload = &upload{request: r, prefix: r.Prefix, trailer: out.Trailer}
		out.Body = st.upload
	case r.Length > 0:
		out.Body = io.NopCloser(bytes.NewReader(r.Prefix))
	}
	return out.WithContext(ctx)
}

func (st *stream) copyHeader(dst http.Header) {
	maps.Copy(dst, st.response.Header)
	StripHopByHop(dst)
	// The transport lets a malformed length through, and HTTP/1.1 has trailers only after chunks.
	if st.response.ContentLength < 0 || len(st.response.Trailer) > 0 || len(dst["Content-Length"]) > 1 || st.Status() == http.StatusNoContent {
		delete(dst, "Content-Length")
	}
	for name := range st.response.Trailer {
		if httpguts.ValidHeaderFieldName(name) && httpguts.ValidTrailerHeader(name) {
			dst.Add("Trailer", name)
		}
	}
}

func (st *stream) Status() int         { return st.response.StatusCode }
func (st *stream) Switched() pipe.Conn { return nil }

func (st *stream) CopyBody(dst Sink) (http.Header, error) {
	if st.Status() == http.StatusNotModified || st.Status() == http.StatusNoContent {
		return nil, nil // the transport would miss the length that it may declare
	}
	// Headers that end the stream must still do so for the client: that is a gRPC error.
	ended := st.response.ContentLength == 0
	small := make([]byte, smallRead)
	for bulk := false; ; {
		if !ended {
			if err := dst.Flush(); err != nil {
				return nil, err
			}
		}
		n, err := copyOnce(dst, st.response.Body, small, bulk)
		if errors.Is(err, io.EOF) {
			return validTrailers(st.response.Trailer), nil
		}
		if err != nil {
			return nil, err
		}
		bulk, ended = n >= smallRead, false
	}
}

func copyOnce(dst io.Writer, src io.Reader, buf []byte, bulk bool) (int, error) {
	if bulk {
		large := pipe.Borrow()
		defer large.Return()
		buf = large[:pipe.BufferSize]
	}
	n, err := src.Read(buf)
	if n > 0 {
		if _, err := dst.Write(buf[:n]); err != nil {
			return n, err
		}
	}
	return n, err
}

func (st *stream) Close() {
	st.cancel()
	if st.upload != nil {
		st.upload.stop()
	}
	if st.response != nil {
		st.response.Body.Close()
	}
	st.pool.leave(st.sandbox, st.session, true)
}

// An upload lends the client's body to the transport's goroutine, until stop.
type upload struct {
	request *Request
	prefix  []byte
	trailer http.Header
	failed  atomic.Bool

	mu      sync.Mutex
	stopped bool
	reading chan struct{} // closed when the read under way has returned; nil between reads
}

func (u *upload) Read(p []byte) (int, error) {
	if len(u.prefix) > 0 {
		n := copy(p, u.prefix)
		u.prefix = u.prefix[n:]
		return n, nil
	}
	u.mu.Lock()
	if u.stopped {
		u.mu.Unlock()
		return 0, net.ErrClosed
	}
	done := make(chan struct{})
	defer close(done)
	u.reading = done
	u.request.spent.Store(true)
	u.mu.Unlock()

	n, err := u.request.Body.Read(p)
	if errors.Is(err, io.EOF) && u.trailer != nil {
		maps.Copy(u.trailer, validTrailers(u.request.Trailer))
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.reading = nil
	u.failed.Store(err != nil && !errors.Is(err, io.EOF) && !u.stopped)
	return n, err
}

// Close is the transport's way to end a blocked read.
func (u *upload) Close() error {
	u.interrupt()
	return nil
}

func (u *upload) interrupt() (reading chan struct{}) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.reading != nil && !u.stopped {
		u.request.StopBody()
	}
	u.stopped = true
	return u.reading
}

func (u *upload) stop() {
	if reading := u.interrupt(); reading != nil {
		<-reading
	}
}

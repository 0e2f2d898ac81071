package httpmsg

import (
	"context"
	"net/netip"
	"strings"
	"sync"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
)

// A Proto is a version of HTTP.
type Proto uint8

// The versions that clients may speak.
const (
	HTTP11 Proto = iota
	HTTP10
	HTTP2
)

func (p Proto) String() string { return [...]string{"HTTP/1.1", "HTTP/1.0", "HTTP/2.0"}[p] }

// A Client is the other end of a connection.
type Client struct {
	Addr       netip.Addr // as the PROXY protocol gives it, if that was spoken
	Text       string     // Addr, spelled once
	Secure     bool       // the connection is TLS
	ServerName string     // as the TLS handshake gave it
	Trusted    bool       // Addr is a trusted proxy's
}

// A Request is a request whose syntax and framing a codec has checked, so that every part of
// it can be written into an HTTP/1.1 head as it is. The handler may change any exported field.
type Request struct {
	Method string
	// Target is the path and query, byte for byte, or "*". An absolute URL has been split into
	// Host and Target. For CONNECT it is the authority.
	Target string
	// Host may be empty or hold any bytes that a field's value may.
	Host  string
	Proto Proto

	// Header has the fields as they were sent, with those of framing and those for one hop.
	// HTTP/2's names are in lower case, its pseudo-headers are left out, and its cookies are joined.
	Header Header

	// Length is that of the body, or UnknownLength.
	Length int64
	// Body is nil if the request is known to have none. An HTTP/2 request
	// that declares a length of 0 has one only if it announces trailers.
	Body Body
	// Unhurried lifts BodyTimeout from an HTTP/2 request. It may be changed only while nobody reads Body.
	Unhurried bool
	// Trailer is set by the read of Body that returns io.EOF.
	Trailer Header

	Client *Client
	// Hold is the request's account, which the codec has charged with the head and closes
	// after the handler. Its eviction aborts the exchange, and counts as the client's going.
	Hold *budget.Holder

	mu      sync.Mutex // guards the rest, and is held while the watcher is called
	gone    error
	watcher Watcher
	ctx     context.Context
	cancel  context.CancelCauseFunc
}

// Path returns Target without the query. It is not unescaped.
func (r *Request) Path() string {
	path, _, _ := strings.Cut(r.Target, "?")
	return path
}

// A Watcher is told that a request's client has gone.
type Watcher interface {
	// Cancel must not block, nor call the request's methods.
	Cancel(cause error)
}

// Watch has w told, at most once, when the client has gone, and at once if it has already.
// It replaces the earlier Watcher, which is not being called once Watch has returned; nil is none.
//
// An HTTP/1.1 client's going is noticed once its whole request has been read, and has run for a tenth of a second.
func (r *Request) Watch(w Watcher) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.watcher = w
	if w != nil && r.gone != nil {
		w.Cancel(r.gone)
	}
}

// Gone returns why the client has gone, or nil if it has not.
func (r *Request) Gone() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.gone
}

// Context returns a context that ends when the client has gone or the handler has
// returned. It is made by the first call, so only a slow path should ask for it.
func (r *Request) Context() context.Context {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx == nil {
		r.ctx, r.cancel = context.WithCancelCause(context.Background())
		if r.gone != nil {
			r.cancel(r.gone)
		}
	}
	return r.ctx
}

// SetGone is how a codec says that the client has gone. Only the first call counts.
// The codec must hold no lock that its ResponseWriter or Body takes.
func (r *Request) SetGone(cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.gone != nil {
		return
	}
	r.gone = cause
	if r.cancel != nil {
		r.cancel(cause)
	}
	if r.watcher != nil {
		r.watcher.Cancel(cause)
	}
}

// Reset is how a codec ends a request and readies it for the next. It keeps the memory of a small Header.
func (r *Request) Reset() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.cancel != nil {
		r.cancel(nil)
	}
	r.gone, r.watcher, r.ctx, r.cancel = nil, nil, nil, nil
	r.Method, r.Target, r.Host, r.Length, r.Body, r.Trailer = "", "", "", 0, nil, nil
	r.Unhurried = false
	r.Header.Reset()
}

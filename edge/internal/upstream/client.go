// Package upstream sends HTTP requests to apps, over pooled tunnels. For HTTP/1.1
// the caller's own goroutine writes the request and reads the response; only a
// streamed request body gets a second one.
//
// The app is not trusted. A tunnel goes back to the pool only when a response
// ended exactly where it said it would, and is checked again before it is reused.
package upstream

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

var (
	// ErrRequestBody means that the client's body failed, through no fault of the app.
	ErrRequestBody = errors.New("the request's body is cut short or malformed")
	// ErrCut means that the tunnel was reset before any answer, as it is by a pause.
	ErrCut = errors.New("the connection was reset")

	errClosed = errors.New("it closed the connection without an answer")
)

// A Dest is one port of one placement.
type Dest struct {
	Route    preamble.Route
	Protocol catalog.Protocol
}

// A Request may be given to [Client.Do] again for as long as it is Repeatable.
type Request struct {
	Method string
	Target string // path and query, sent byte for byte
	Host   string
	Header http.Header // without Host and the headers of framing
	// Upgrade is the protocol that the client asks to switch to, if any.
	Upgrade string

	// Length is that of the body; -1 is unknown. The body is Prefix, then Body unless nil.
	Length int64
	Prefix []byte
	Body   io.Reader
	// StopBody makes a blocked read of Body fail.
	StopBody func()
	// Trailer lists the announced trailers, and has their values once Body has ended.
	Trailer http.Header

	// Answer receives the response's headers.
	Answer http.Header
	// Interim is called for each 1xx response but 101, with its headers in Answer.
	Interim func(status int)

	delivered bool        // some app may have seen it
	spent     atomic.Bool // Body has been read from
}

// Repeatable reports whether the request can be sent again: whole, and either
// for the first time or with a method that HTTP allows a proxy to repeat.
func (r *Request) Repeatable() bool { return !r.spent.Load() && (!r.delivered || r.idempotent()) }

func (r *Request) idempotent() bool {
	switch r.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, http.MethodPut, http.MethodDelete:
		return true
	}
	return false
}

// A Sink takes a response's body. It is flushed whenever the app makes it wait.
type Sink interface {
	io.Writer
	Flush() error
}

// A Response must be closed. Its headers are in the request's Answer, without the hop-by-hop ones.
type Response interface {
	Status() int
	// CopyBody passes on the body and returns the trailers. Only a complete body gives no error.
	CopyBody(dst Sink) (http.Header, error)
	// Switched returns the raw tunnel of a 101 response, in place of a body.
	Switched() pipe.Conn
	Close()
}

// A Client is safe for concurrent use.
type Client struct {
	tunnels *tunnel.Dialer
	pool    *pool
}

// NewClient returns a Client, which must be closed.
func NewClient(tunnels *tunnel.Dialer) *Client { return &Client{tunnels: tunnels, pool: newPool()} }

// Close closes the pooled tunnels.
func (c *Client) Close() { c.pool.close() }

// Pooled lists the sandboxes that have pooled tunnels.
func (c *Client) Pooled() []string { return c.pool.sandboxes() }

// Holds reports whether a sandbox has pooled tunnels.
func (c *Client) Holds(id string) bool { return c.pool.holds(id) }

// Idle counts the pooled HTTP/1.1 tunnels.
func (c *Client) Idle() int { return c.pool.count() }

// Retire closes a sandbox's idle tunnels that do not lead where its row does. A nil row closes all.
func (c *Client) Retire(id string, row *catalog.Sandbox) { c.pool.retire(id, row) }

// CloseOutdated closes the idle tunnels that may take no more requests.
func (c *Client) CloseOutdated() {
	for _, id := range c.pool.sandboxes() {
		closeAll(c.pool.remove(id, func(l *link) bool { return !l.tunnel.Current() }, (*session).spent))
	}
}

// Do sends a request and returns once the response's headers have arrived.
// The end of ctx cuts the exchange, until the response is closed.
func (c *Client) Do(ctx context.Context, dest *Dest, r *Request) (Response, error) {
	// gRPC needs HTTP/2, and an upgrade needs HTTP/1.1.
	multiplex := r.Upgrade == "" && (dest.Protocol == catalog.H2C ||
		dest.Protocol == catalog.HTTPS && strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc"))
	if multiplex {
		return c.doHTTP2(ctx, dest, r)
	}
	return c.doHTTP1(ctx, dest, r)
}

// secure starts TLS with an app that speaks it. The certificate is not checked:
// the tunnel already leads to the right place.
func secure(ctx context.Context, t *tunnel.Conn, host, protocol string) (*pipe.Stream, error) {
	name, _, _ := strings.Cut(host, ":")
	stream := pipe.Wrap(t)
	conn := stream.StartTLS(tls.Client, &tls.Config{InsecureSkipVerify: true, ServerName: name, NextProtos: []string{protocol}})
	ctx, cancel := context.WithTimeout(ctx, appHandshakeTimeout)
	defer cancel()
	t.Expect()
	if err := conn.HandshakeContext(ctx); err != nil {
		t.Abort()
		return nil, fmt.Errorf("TLS handshake: %w", err)
	}
	return stream, nil
}

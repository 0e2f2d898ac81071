// Package upstream sends HTTP requests to apps, over pooled tunnels.
//
// A request on a pooled tunnel costs no context, timer or goroutine, and one allocation:
// the text of the response's head. For HTTP/1.1 the caller's own goroutine writes the request
// and reads the response, and only a streamed request body gets a second one.
//
// The app is not trusted. A tunnel goes back to the pool only when a well-formed response
// ended exactly where it said it would, and is checked again before it is reused.
package upstream

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

const (
	// appHandshakeTimeout bounds the TLS handshake with an https port.
	appHandshakeTimeout = 10 * time.Second
	// maxInterim bounds the 1xx responses before the final one.
	maxInterim = 32
)

var (
	// ErrRequestBody means that the client's body failed, through no fault of the app. It wraps the body's error.
	ErrRequestBody = errors.New("the request's body is cut short or malformed")
	// ErrCut means that the tunnel was reset before any answer, as it is by a pause.
	ErrCut = errors.New("the connection was reset")
	// ErrClosed means that the app closed the connection before any answer.
	ErrClosed = errors.New("it closed the connection without an answer")
	// ErrAborted is the end of an attempt that [Exchange.Abort] has cut.
	ErrAborted = errors.New("the attempt was aborted")

	errMalformed = errors.New("its response is not valid HTTP")
)

// A Dest is one port of one placement.
type Dest struct {
	Route    preamble.Route
	Protocol catalog.Protocol
}

// A Client is safe for concurrent use.
type Client struct {
	connect connectFunc
	pool    *pool
}

// A connectFunc opens a connection for an exchange. The early bytes travel right behind the preamble. If the
// app speaks TLS there must be none, and protocol is the name that the handshake offers.
// It takes a copy of the Dest, which would otherwise be allocated for every request.
type connectFunc func(ctx context.Context, x *Exchange, dest Dest, early []byte, protocol string) (carrier, appConn, error)

// NewClient returns a Client, which must be closed.
func NewClient(tunnels *tunnel.Dialer) *Client {
	return &Client{connect: through(tunnels), pool: newPool()}
}

// Close closes the pooled tunnels. No exchange may be under way.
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

// Do makes one attempt at an exchange, and returns once the head of the final response is in
// x.Response. The caller must then close the exchange. After an error it may call Do again,
// for as long as the exchange is [Exchange.Repeatable].
func (c *Client) Do(x *Exchange, dest *Dest) error {
	if err := x.prefetch(); err != nil {
		return err
	}
	// gRPC needs HTTP/2, and an upgrade needs HTTP/1.1.
	if x.Upgrade == "" && (dest.Protocol == catalog.H2C || dest.Protocol == catalog.HTTPS && isGRPC(x.Request.Header)) {
		return c.doHTTP2(x, dest)
	}
	return c.doHTTP1(x, dest)
}

// isGRPC is false for gRPC-Web, which is made for HTTP/1.1.
func isGRPC(h httpmsg.Header) bool {
	const grpc = "application/grpc"
	kind := h.Get("Content-Type")
	return httpmsg.HasPrefixFold(kind, grpc) && !strings.HasPrefix(kind[len(grpc):], "-")
}

// An appConn is a tunnel, or TLS inside one.
type appConn interface {
	pipe.Conn
	net.Conn
}

// A carrier is what lies under an appConn: a [tunnel.Conn], whose methods these are, or a connection to a remote host.
type carrier interface {
	Expect()
	Quiet() bool
	Current() bool
	Close() error
	Finish()
	Abort()
}

// open calls the client's connectFunc, until the exchange is aborted.
func (c *Client) open(x *Exchange, dest *Dest, early []byte, protocol string) (carrier, appConn, error) {
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)
	x.waitOn(abortFunc(func() { cancel(ErrAborted) }))
	defer x.waitOn(nil)
	if ctx.Err() != nil {
		return nil, nil, ErrAborted
	}
	return c.connect(ctx, x, *dest, early, protocol)
}

// through connects to apps by way of their workers' forwarders.
func through(tunnels *tunnel.Dialer) connectFunc {
	return func(ctx context.Context, x *Exchange, dest Dest, early []byte, protocol string) (carrier, appConn, error) {
		t, err := tunnels.Open(ctx, dest.Route, early, early == nil || x.idempotent())
		if err != nil || dest.Protocol != catalog.HTTPS {
			return t, t, err
		}
		conn, err := secure(ctx, t, x.Request.Host, protocol)
		return t, conn, err
	}
}

// secure starts TLS with an app that speaks it. The certificate is not checked:
// the tunnel already leads to the right place.
func secure(ctx context.Context, t *tunnel.Conn, host, protocol string) (*pipe.Stream, error) {
	name, _, _ := strings.Cut(host, ":")
	name = strings.Clone(name) // or a pooled tunnel would keep the request's whole head alive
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

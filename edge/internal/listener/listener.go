// Package listener takes the public's connections: it charges each to the budget, reads the
// PROXY protocol, ends TLS, and has it served as HTTP/1.1, HTTP/2 or a raw stream.
package listener

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/h1"
	"github.com/sandmesh/sandmesh/edge/internal/h2"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/internal/network"
)

const (
	// handshakeTimeout bounds the PROXY header and the TLS handshake together.
	handshakeTimeout = 10 * time.Second
	// idleTimeout closes a connection between requests.
	idleTimeout = 2 * time.Minute
	// proxyIdleTimeout is that of a trusted proxy's connection. It outlasts the ten minutes for which
	// load balancers keep theirs, since one that finds its connection closed answers with an error.
	proxyIdleTimeout = 15 * time.Minute
	// acceptPause is the wait after a failed accept, as when descriptors have run out.
	acceptPause = 50 * time.Millisecond

	// connCost is what a silent connection takes: its goroutines, its TLS and its tunnel.
	connCost = 48 << 10
	// handshakeCost is what a TLS handshake may add to that, with a hello of the largest size.
	handshakeCost = 128 << 10
)

// Config is what a Server needs.
type Config struct {
	Handler     httpmsg.Handler
	Certificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)
	// SharedKey returns a key that every edge, and no worker, has for a purpose. With it and the
	// wall clock, sessions resume across edges. Without it they resume within this process.
	SharedKey func(purpose string) [32]byte
	Now       func() time.Time

	// IsRaw reports whether TLS carries something other than HTTP for a server name.
	IsRaw func(serverName string) bool
	// ServeRaw serves such a connection, which is closed when it returns. An eviction ends ctx.
	ServeRaw func(ctx context.Context, client *httpmsg.Client, hold *budget.Holder, conn pipe.Conn)

	Budget         *budget.Budget
	TrustedProxies []netip.Prefix
	DisableHTTP2   bool
	Dropped        func(reason string) // counts a connection that was not served, or not to its end
	Log            *slog.Logger
}

// A Server serves any number of listeners.
type Server struct {
	cfg      Config
	tls      *tls.Config
	http1    h1.Server
	http2    h2.Server
	draining context.Context
	drain    context.CancelFunc
	open     atomic.Int64
	busy     tally // accept loops and connections
}

// New returns a Server.
func New(cfg Config) *Server {
	s := &Server{cfg: cfg}
	s.draining, s.drain = context.WithCancel(context.Background())
	s.http1 = h1.Server{Handler: cfg.Handler, Draining: s.draining}
	s.http2 = h2.Server{Handler: cfg.Handler, Draining: s.draining, Dropped: cfg.Dropped, Panicked: s.panicked}
	s.tls = s.newTLSConfig()
	return s
}

// Connections counts those that are open.
func (s *Server) Connections() int { return int(s.open.Load()) }

// Start serves a listener until Drain or the end of ctx, and then closes it. The end of ctx also cuts its connections.
func (s *Server) Start(ctx context.Context, l net.Listener, secure bool) {
	s.accept(ctx, l, func(ctx context.Context, _ net.Conn, stream *pipe.Stream, hold *budget.Holder) {
		s.serve(ctx, stream, hold, network.AddrOf(stream.RemoteAddr()), secure)
	})
}

// A ServeFunc serves a connection that has been charged to hold, and closes it. An eviction ends ctx and aborts the connection.
type ServeFunc func(ctx context.Context, conn net.Conn, hold *budget.Holder)

// StartWith is Start for a listener that is not the public's. Its connections count and drain as theirs do.
func (s *Server) StartWith(ctx context.Context, l net.Listener, serve ServeFunc) {
	s.accept(ctx, l, func(ctx context.Context, conn net.Conn, _ *pipe.Stream, hold *budget.Holder) { serve(ctx, conn, hold) })
}

// ServeRequests is for a ServeFunc that finds HTTP inside its connection. It closes the stream.
func (s *Server) ServeRequests(ctx context.Context, h httpmsg.Handler, stream *pipe.Stream, client *httpmsg.Client, hold *budget.Holder, http2 bool) {
	if http2 {
		server := s.http2
		server.Handler = h
		server.Serve(ctx, stream, client, hold, idleTimeout)
		return
	}
	server := s.http1
	server.Handler = h
	server.Serve(ctx, stream, client, hold, idleTimeout)
}

// A handleFunc is given a connection both bare and wrapped, and uses one of the two.
type handleFunc func(ctx context.Context, conn net.Conn, stream *pipe.Stream, hold *budget.Holder)

func (s *Server) accept(ctx context.Context, l net.Listener, handle handleFunc) {
	s.busy.Go(func() {
		defer l.Close()
		defer context.AfterFunc(ctx, func() { l.Close() })()
		defer context.AfterFunc(s.draining, func() { l.Close() })()
		for {
			conn, err := l.Accept()
			switch {
			case err == nil:
				s.admit(ctx, conn, handle)
			case errors.Is(err, net.ErrClosed), ctx.Err() != nil, s.draining.Err() != nil:
				return
			default:
				s.cfg.Dropped("accept_failed")
				time.Sleep(acceptPause)
			}
		}
	})
}

// Drain stops accepting, and has each connection close once it has nothing under way.
func (s *Server) Drain() { s.drain() }

// Wait returns when no listener and no connection is left, or ctx ends.
func (s *Server) Wait(ctx context.Context) error { return s.busy.Wait(ctx) }

// admit charges a connection before the next is accepted, so that a flood cannot outrun the evictions.
func (s *Server) admit(ctx context.Context, conn net.Conn, handle handleFunc) {
	stream := pipe.Wrap(conn)
	ctx, cancel := context.WithCancelCause(ctx)
	hold, peer := new(budget.Holder), network.AddrOf(stream.RemoteAddr())
	s.cfg.Budget.Open(hold, peer, connCost, budget.EvictFunc(func() { cancel(budget.ErrEvicted) }))
	s.open.Add(1)
	s.busy.Go(func() {
		defer s.open.Add(-1)
		defer hold.Close()
		defer cancel(nil)
		defer context.AfterFunc(ctx, stream.Abort)()
		defer pipe.AbortWhenVanished(conn, pipe.MaxSilence, func() { cancel(httpmsg.ErrClientGone) })()
		defer func() {
			if p := recover(); p != nil {
				stream.Abort()
				s.panicked(p)
			}
		}()
		handle(ctx, conn, stream, hold)
	})
}

func (s *Server) panicked(value any) {
	s.cfg.Dropped("panic")
	s.cfg.Log.Error("panic while serving a client", "panic", value, "stack", string(debug.Stack()))
}

func (s *Server) serve(ctx context.Context, stream *pipe.Stream, hold *budget.Holder, addr netip.Addr, secure bool) {
	_ = stream.SetDeadline(time.Now().Add(handshakeTimeout)) // on a closed connection the first read fails
	idle := idleTimeout
	if s.Trusts(addr) {
		named, err := readProxyHeader(stream)
		if err != nil {
			s.cfg.Dropped("bad_proxy_header")
			stream.Abort()
			return
		}
		idle = proxyIdleTimeout
		if named.IsValid() {
			addr = named
			hold.SetClient(addr)
		}
	}
	var g greeting
	if secure {
		hold.Grow(handshakeCost)
		err := s.handshake(stream, &g)
		hold.Shrink(handshakeCost)
		if err != nil {
			s.cfg.Dropped("tls_handshake")
			stream.Close()
			return
		}
	}
	_ = stream.SetDeadline(time.Time{})
	client := &httpmsg.Client{Addr: addr, Text: addr.String(), Secure: secure, ServerName: g.serverName, Trusted: s.Trusts(addr)}
	switch {
	case g.protocol == acmeProtocol:
		stream.Close()
	case g.raw:
		s.cfg.ServeRaw(ctx, client, hold, stream)
		stream.Close()
	case g.protocol == "h2":
		s.http2.Serve(ctx, stream, client, hold, idle)
	default:
		s.http1.Serve(ctx, stream, client, hold, idle)
	}
}

// Package front takes the public's connections: it bounds their number, reads the
// PROXY protocol, ends TLS, and serves each as HTTP/1.1, HTTP/2 or a raw stream.
package front

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/front/h1"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

const (
	// handshakeTimeout bounds the PROXY header and the TLS handshake together.
	handshakeTimeout = 10 * time.Second
	// acceptPause is the wait after a failed accept, as when descriptors have run out.
	acceptPause = 50 * time.Millisecond

	// connectProtocol is the ALPN name by which `sandmesh connect` asks for HTTP on a tcp port.
	connectProtocol = "sandmesh-connect"
	// acmeProtocol is that of a TLS-ALPN-01 challenge, which the handshake itself answers.
	acmeProtocol = "acme-tls/1"
)

// Config is what a Server needs.
type Config struct {
	Handler     http.Handler                              // may panic with http.ErrAbortHandler
	Refuse      func(w http.ResponseWriter, reason error) // answers what h1 does not pass on
	Certificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)

	IsRaw    func(serverName string) bool // whether TLS carries something other than HTTP
	ServeRaw func(ctx context.Context, serverName string, conn pipe.Conn)

	TrustedProxies []netip.Prefix
	MaxConnections int
	Dropped        func(reason string) // counts a connection that was not served
	Log            *slog.Logger
}

// A Client is the other end of a connection.
type Client struct {
	Addr    netip.Addr // as the PROXY protocol gives it, if that was spoken
	Text    string     // Addr, spelled once
	Secure  bool
	Trusted bool // Addr is a trusted proxy's
}

type clientKey struct{}

// ClientOf returns the client of a request's or raw stream's context.
func ClientOf(ctx context.Context) *Client { return ctx.Value(clientKey{}).(*Client) }

// A Server serves any number of listeners.
type Server struct {
	cfg      Config
	tls      *tls.Config
	http1    h1.Server
	draining context.Context
	drain    context.CancelFunc
	open     atomic.Int64
	busy     Tally // accept loops, connections and HTTP/2 handlers
}

// New returns a Server.
func New(cfg Config) *Server {
	s := &Server{cfg: cfg}
	s.draining, s.drain = context.WithCancel(context.Background())
	s.http1 = h1.Server{Handler: cfg.Handler, Refuse: cfg.Refuse, Draining: s.draining}
	s.tls = &tls.Config{
		MinVersion:         tls.VersionTLS12,
		GetCertificate:     cfg.Certificate,
		NextProtos:         []string{"h2", "http/1.1", "http/1.0", acmeProtocol},
		GetConfigForClient: s.chooseConfig,
		// For TLS 1.2, only what HTTP/2 allows.
		CipherSuites: []uint16{
			tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
			tls.TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384, tls.TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
			tls.TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256, tls.TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
		},
	}
	return s
}

// Connections counts those that are open.
func (s *Server) Connections() int { return int(s.open.Load()) }

// Start serves a listener until Drain or the end of ctx, and then closes it. The end of ctx also cuts its connections.
func (s *Server) Start(ctx context.Context, l net.Listener, secure bool) {
	s.busy.Go(func() {
		defer l.Close()
		defer context.AfterFunc(ctx, func() { l.Close() })()
		defer context.AfterFunc(s.draining, func() { l.Close() })()
		for {
			conn, err := l.Accept()
			switch {
			case err == nil:
				s.admit(ctx, conn, secure)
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

func (s *Server) admit(ctx context.Context, raw net.Conn, secure bool) {
	stream := pipe.Wrap(raw)
	if s.open.Add(1) > int64(s.cfg.MaxConnections) {
		s.open.Add(-1)
		s.cfg.Dropped("too_many_connections")
		stream.Abort()
		return
	}
	s.busy.Go(func() {
		defer s.open.Add(-1)
		defer context.AfterFunc(ctx, stream.Abort)()
		defer func() {
			if p := recover(); p != nil {
				stream.Abort()
				s.cfg.Dropped("panic")
				s.cfg.Log.Error("panic while serving a connection", "panic", p, "stack", string(debug.Stack()))
			}
		}()
		s.serve(ctx, stream, secure)
	})
}

func (s *Server) serve(ctx context.Context, stream *pipe.Stream, secure bool) {
	_ = stream.SetDeadline(time.Now().Add(handshakeTimeout)) // on a closed connection the first read fails
	client, err := s.identify(stream)
	if err != nil {
		s.cfg.Dropped("bad_proxy_header")
		stream.Abort()
		return
	}
	var g greeting
	if client.Secure = secure; secure {
		if err := g.handshake(stream, s.tls); err != nil {
			s.cfg.Dropped("tls_handshake")
			stream.Close()
			return
		}
	}
	_ = stream.SetDeadline(time.Time{})
	ctx = context.WithValue(ctx, clientKey{}, client)
	switch {
	case g.protocol == acmeProtocol:
		stream.Close()
	case g.raw:
		s.cfg.ServeRaw(ctx, g.serverName, stream)
	case g.protocol == "h2":
		s.serveHTTP2(ctx, stream)
	default:
		s.http1.Serve(ctx, stream)
	}
}

// A greeting is what a TLS handshake settled.
type greeting struct {
	serverName, protocol string
	raw                  bool
}

type greetingKey struct{}

// handshake has a goroutine of its own, so that a connection does not keep the large stack that it grows.
func (g *greeting) handshake(stream *pipe.Stream, config *tls.Config) error {
	conn := stream.StartTLS(tls.Server, config)
	done := make(chan error)
	go func() {
		err := conn.HandshakeContext(context.WithValue(context.Background(), greetingKey{}, g))
		state := conn.ConnectionState()
		g.serverName, g.protocol = state.ServerName, state.NegotiatedProtocol
		done <- err
	}()
	return <-done
}

// chooseConfig lets a raw stream speak whatever protocol its client names. The
// app's own are unknown, so of HTTP's versions it takes the one that all speak.
func (s *Server) chooseConfig(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	offered := hello.SupportedProtos
	if slices.Contains(offered, connectProtocol) || slices.Contains(offered, acmeProtocol) || !s.cfg.IsRaw(hello.ServerName) {
		return nil, nil
	}
	hello.Context().Value(greetingKey{}).(*greeting).raw = true
	config := s.tls.Clone()
	config.NextProtos = append([]string{"http/1.1"}, offered...)
	return config, nil
}

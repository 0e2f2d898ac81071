package front

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"runtime"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/front/h1"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

const (
	// maxStreams bounds the requests under way on one connection.
	maxStreams = 1024
	// streamWindow is how much of an upload is buffered for an app that does not read.
	streamWindow = 1 << 20
	// connWindow leaves room for the other streams when some uploads are stalled.
	connWindow = 16 * streamWindow
	// goodbyeEvery is how often a draining connection is told to go away, in case it had not begun before.
	goodbyeEvery = time.Second
	// handlerStack is about what serving a request needs.
	handlerStack = 10 << 10
)

// serveHTTP2 hands a connection, with its TLS already ended, to net/http. Each
// gets a server of its own, as that is the only way to drain one that arrives late.
func (s *Server) serveHTTP2(ctx context.Context, stream *pipe.Stream) {
	defer stream.Close()
	conn := lend(stream)
	ended := make(chan struct{})
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			growStack(false)
			s.busy.Add(1)
			defer s.busy.Add(-1)
			s.cfg.Handler.ServeHTTP(w, r)
			conn.finishing.Store(true)
		}),
		BaseContext: func(net.Listener) context.Context { return ctx },
		ConnState: func(c net.Conn, state http.ConnState) {
			if c == conn && state == http.StateClosed {
				close(ended)
			}
		},
		Protocols:         new(http.Protocols),
		MaxHeaderBytes:    h1.MaxHead,
		ReadHeaderTimeout: h1.HeadTimeout,
		IdleTimeout:       h1.IdleTimeout,
		ErrorLog:          slog.NewLogLogger(s.cfg.Log.Handler(), slog.LevelDebug),
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams:          maxStreams,
			MaxReceiveBufferPerStream:     streamWindow,
			MaxReceiveBufferPerConnection: connWindow,
		},
	}
	server.Protocols.SetUnencryptedHTTP2(true)
	_ = server.Serve(&oneConn{conn: conn}) // returns as soon as it has taken the connection

	select {
	case <-ended:
		return
	case <-s.draining.Done():
	}
	select {
	case <-ended:
		return
	case <-conn.used: // before that, Shutdown would take the connection for an idle one
	}
	now, cancel := context.WithCancel(ctx)
	cancel()
	for {
		_ = server.Shutdown(now) // sends GOAWAY, and does not wait
		select {
		case <-ended:
			return
		case <-time.After(goodbyeEvery):
		}
	}
}

// growStack has a new goroutine's stack grown once, while it is shallow, instead of three times on the way down.
// The size of its frame does that, so the room need not be touched.
//
//go:noinline
func growStack(touch bool) {
	if touch {
		var room [handlerStack]byte
		runtime.KeepAlive(&room)
	}
}

// oneConn is a listener that yields one connection.
type oneConn struct {
	conn  net.Conn
	taken bool
}

func (l *oneConn) Accept() (net.Conn, error) {
	if l.taken {
		return nil, net.ErrClosed
	}
	l.taken = true
	return l.conn, nil
}

func (l *oneConn) Addr() net.Addr { return l.conn.LocalAddr() }
func (l *oneConn) Close() error   { return nil }

// Package sshgw is the edge's SSH gateway. It checks a client against the
// catalog, logs in to the sandbox's own server with the mesh's gateway key, and
// passes channels and requests between the two connections.
package sshgw

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// loginTimeout bounds a client's handshake and authentication, and then the gateway's own.
	loginTimeout = 30 * time.Second
	// maxLoggingIn bounds the clients that have not authenticated. One more ends
	// the oldest, so that silent connections cannot lock others out.
	maxLoggingIn = 1024
	// maxAuthTries leaves room for an agent that holds many keys.
	maxAuthTries = 20
	// maxChannels bounds the channels of one connection. Each may buffer 2 MiB a direction.
	maxChannels = 128
	// explainTimeout is how long a client whose sandbox is unavailable has to learn why.
	explainTimeout = 10 * time.Second
	// flushTimeout is how long one connection outlives the other, to deliver what is buffered.
	flushTimeout = 500 * time.Millisecond
	// acceptPause is the wait after a failed accept, as when descriptors have run out.
	acceptPause = 100 * time.Millisecond

	version = "SSH-2.0-sandmesh"
)

// Catalog is the part of [catalog.Reader] that the gateway needs.
type Catalog interface {
	sealed.Reader
	Ready() (bool, error)
	Sandbox(id string) (*catalog.Sandbox, error)
	ByToken(tokenSHA256 string) ([]*catalog.Sandbox, error)
	Link(tokenSHA256 string) (catalog.Link, error)
	Domains() ([]catalog.Domain, error)
}

// Config is what a Gateway needs. Only Metrics may be nil.
type Config struct {
	Listener net.Listener
	Vault    *identity.Vault
	Catalog  Catalog
	// Open returns a stream to a port for a caller that is already admitted. It
	// wakes the sandbox, and closes the stream when the placement no longer holds.
	Open    func(ctx context.Context, s *catalog.Sandbox, port uint16) (net.Conn, error)
	Now     func() time.Time
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// A Gateway serves SSH on one listener.
type Gateway struct {
	cfg      Config
	refusals *prometheus.CounterVec
	open     prometheus.Gauge
	stopped  chan struct{} // closed when accepting has stopped and every client has left

	mu        sync.Mutex
	loggingIn []net.Conn // oldest first
	sessions  map[*session]struct{}
}

// A session is a client that has logged in.
type session struct {
	grant  *grant
	cancel context.CancelFunc
	expiry *time.Timer // set for a link
}

// New returns a Gateway. The catalog may still be empty.
func New(cfg Config) *Gateway {
	metrics := promauto.With(cfg.Metrics)
	return &Gateway{
		cfg:      cfg,
		stopped:  make(chan struct{}),
		sessions: map[*session]struct{}{},
		refusals: metrics.NewCounterVec(prometheus.CounterOpts{
			Name: "sandmesh_edge_ssh_refusals_total",
			Help: "SSH connections and channels that were refused or ended, by reason.",
		}, []string{"reason"}),
		open: metrics.NewGauge(prometheus.GaugeOpts{
			Name: "sandmesh_edge_ssh_connections",
			Help: "SSH clients that are logged in.",
		}),
	}
}

// Run serves until ctx ends, which cuts every connection, or until a drain is over.
func (g *Gateway) Run(ctx context.Context) error {
	defer close(g.stopped)
	var clients sync.WaitGroup
	defer clients.Wait()
	defer context.AfterFunc(ctx, func() { g.cfg.Listener.Close() })()
	for {
		conn, err := g.cfg.Listener.Accept()
		switch {
		case err == nil:
			g.enter(conn)
			clients.Go(func() { g.serve(ctx, conn) })
		case errors.Is(err, net.ErrClosed), ctx.Err() != nil:
			return nil
		default:
			g.refuse("accept_failed", err)
			time.Sleep(acceptPause)
		}
	}
}

// Drain stops accepting, and returns when all clients have left or ctx ends.
func (g *Gateway) Drain(ctx context.Context) {
	g.cfg.Listener.Close()
	select {
	case <-g.stopped:
	case <-ctx.Done():
	}
}

func (g *Gateway) refuse(reason string, err error) {
	g.refusals.WithLabelValues(reason).Inc()
	g.cfg.Log.Debug("ssh refused", "reason", reason, "err", err)
}

func (g *Gateway) serve(ctx context.Context, conn net.Conn) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer conn.Close()
	context.AfterFunc(ctx, func() { conn.Close() })

	client, admitted, err := g.logIn(conn)
	if err != nil {
		g.refuse("login_failed", err)
		return
	}
	g.cfg.Log.Info("ssh login", "sandbox", admitted.sandbox.ID, "client", conn.RemoteAddr(), "by", admitted.credential())
	s := &session{grant: admitted, cancel: cancel}
	defer g.track(s)()
	defer client.discard()

	sandbox, err := g.connect(ctx, admitted)
	if err != nil {
		g.refuse("sandbox_unavailable", err)
		explain(ctx, client, err)
		return
	}
	g.bridge(ctx, client, sandbox)
}

// connect logs in to the sandbox's own server.
func (g *Gateway) connect(ctx context.Context, to *grant) (peer, error) {
	key, err := GatewayKey.signer(g.cfg.Catalog, g.cfg.Vault)
	if err != nil {
		return peer{}, err
	}
	stream, err := g.cfg.Open(ctx, to.sandbox, to.port.Port)
	if err != nil {
		return peer{}, err
	}
	context.AfterFunc(ctx, func() { stream.Close() })
	defer time.AfterFunc(loginTimeout, func() { stream.Close() }).Stop()
	conn, channels, requests, err := ssh.NewClientConn(stream, to.sandbox.ID, &ssh.ClientConfig{
		User:          to.user(),
		Auth:          []ssh.AuthMethod{ssh.PublicKeys(key)},
		ClientVersion: version,
		// The worker was authenticated by its key, and it vouches for the target.
		HostKeyCallback: ssh.InsecureIgnoreHostKey(),
	})
	if err != nil {
		return peer{}, fmt.Errorf("cannot log in to %s as %s: is the output of `sandmesh cert ssh-key` in that user's authorized_keys? (%w)",
			to.sandbox.ID, to.user(), err)
	}
	return peer{conn, channels, requests}, nil
}

// explain refuses the client's first channel with the cause, which OpenSSH prints.
func explain(ctx context.Context, client peer, cause error) {
	ctx, cancel := context.WithTimeout(ctx, explainTimeout)
	defer cancel()
	for {
		select {
		case channel, ok := <-client.channels:
			if ok && channel.Reject(ssh.ConnectionFailed, "sandmesh: "+cause.Error()) == nil {
				continue // the client reads the refusal and leaves; closing first could lose it
			}
			return
		case request, ok := <-client.requests:
			if !ok || request.Reply(false, nil) != nil {
				return
			}
		case <-ctx.Done():
			return
		}
	}
}

// track keeps a session under the eye of Apply until the returned function is called.
func (g *Gateway) track(s *session) (untrack func()) {
	s.expiry = time.AfterFunc(time.Hour, func() { g.recheck(s) })
	s.expiry.Stop()
	g.mu.Lock()
	g.sessions[s] = struct{}{}
	g.mu.Unlock()
	g.open.Inc()
	g.recheck(s) // the row may have changed during the login
	return func() {
		g.mu.Lock()
		delete(g.sessions, s)
		g.mu.Unlock()
		s.expiry.Stop()
		g.open.Dec()
	}
}

// Apply ends the sessions whose key, token or link the changes took away.
func (g *Gateway) Apply(changes []catalog.Change) {
	g.mu.Lock()
	if len(g.sessions) == 0 {
		g.mu.Unlock()
		return
	}
	everything, changed := false, make(map[string]bool, len(changes))
	for _, c := range changes {
		everything = everything || c.Table == catalog.Everything || c.Table == catalog.Domains
		changed[c.Key] = true
	}
	var affected []*session
	for s := range g.sessions {
		if everything || changed[s.grant.sandbox.ID] || changed[s.grant.link] {
			affected = append(affected, s)
		}
	}
	g.mu.Unlock()
	for _, s := range affected {
		g.recheck(s)
	}
}

func (g *Gateway) recheck(s *session) {
	until, err := g.holds(s.grant)
	switch {
	case err != nil:
		g.refuse("revoked", err)
		s.cancel()
	case !until.IsZero():
		s.expiry.Reset(until.Sub(g.cfg.Now()))
	}
}

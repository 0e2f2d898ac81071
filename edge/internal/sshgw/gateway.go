// Package sshgw is the gate's adapter for SSH. It shows the gate a client's
// key or token, logs in to the sandbox's own server with the mesh's gateway key, and
// passes channels and requests between the two connections.
package sshgw

import (
	"cmp"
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

	"github.com/sandmesh/sandmesh/edge/internal/gate"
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

// Config is what a Gateway needs. Only Metrics may be nil.
type Config struct {
	Listener net.Listener
	Vault    *identity.Vault
	Catalog  sealed.Reader // holds the gateway's keys
	Gate     *gate.Gate
	Log      *slog.Logger
	Metrics  prometheus.Registerer
}

// A Gateway serves SSH on one listener.
type Gateway struct {
	cfg      Config
	refusals *prometheus.CounterVec
	open     prometheus.Gauge
	stopped  chan struct{} // closed when accepting has stopped and every client has left

	mu        sync.Mutex
	loggingIn []net.Conn // oldest first
}

// New returns a Gateway. The catalog may still be empty.
func New(cfg Config) *Gateway {
	metrics := promauto.With(cfg.Metrics)
	return &Gateway{
		cfg:     cfg,
		stopped: make(chan struct{}),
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
	defer client.discard()
	g.cfg.Log.Info("ssh login", "sandbox", admitted.query.Target.Sandbox, "client", conn.RemoteAddr(), "by", admitted.by)
	g.open.Inc()
	defer g.open.Dec()

	r := g.cfg.Gate.NewRequest(gate.SSH)
	defer r.Close()
	r.Query = admitted.query
	r.Bind(ctx)
	sandbox, lease, err := g.connect(ctx, r)
	if err != nil {
		g.refuse("sandbox_unavailable", err)
		explain(ctx, client, err)
		return
	}
	context.AfterFunc(lease.Context(), cancel)
	g.bridge(ctx, client, sandbox)
	if cut := lease.Err(); cut != nil && cut.Code != gate.ClientGone {
		g.refuse("revoked", cut)
	}
}

// connect logs in to the sandbox's own server.
func (g *Gateway) connect(ctx context.Context, r *gate.Request) (peer, *gate.Lease, error) {
	key, err := GatewayKey.signer(g.cfg.Catalog, g.cfg.Vault)
	if err != nil {
		return peer{}, nil, err
	}
	stream, lease, refusal := g.cfg.Gate.Open(r)
	if refusal != nil {
		return peer{}, nil, refusal
	}
	id, user := lease.Backend.Row.ID, cmp.Or(lease.Backend.Port.User, "root")
	context.AfterFunc(ctx, func() { stream.Close() })
	defer time.AfterFunc(loginTimeout, func() { stream.Close() }).Stop()
	conn, channels, requests, err := ssh.NewClientConn(stream, id, &ssh.ClientConfig{
		User:          user,
		Auth:          []ssh.AuthMethod{ssh.PublicKeys(key)},
		ClientVersion: version,
		// The worker was authenticated by its key, and it vouches for the target.
		HostKeyCallback: ssh.InsecureIgnoreHostKey(),
	})
	if err != nil {
		return peer{}, nil, fmt.Errorf("cannot log in to %s as %s: is the output of `sandmesh cert ssh-key` in that user's authorized_keys? (%w)",
			id, user, err)
	}
	return peer{conn, channels, requests}, lease, nil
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

// Package sshgw is the gate's adapter for SSH. It shows the gate a client's
// key or token, logs in to the sandbox's own server with the mesh's gateway key, and
// passes channels and requests between the two connections.
package sshgw

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/accesslog"
	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/record"
)

const (
	// loginTimeout bounds a client's handshake and authentication, and then the gateway's own.
	loginTimeout = 30 * time.Second
	// proxyHeaderTimeout is how long a trusted proxy has to send its PROXY header.
	proxyHeaderTimeout = 10 * time.Second
	// maxAuthTries leaves room for an agent that holds many keys.
	maxAuthTries = 20
	// maxChannels bounds the channels of one connection.
	maxChannels = 128
	// explainTimeout is how long a client whose sandbox is unavailable has to learn why.
	explainTimeout = 10 * time.Second
	// flushTimeout is how long one connection outlives the other, to deliver what is buffered.
	flushTimeout = 500 * time.Millisecond
	// acceptPause is the wait after a failed accept, as when descriptors have run out.
	acceptPause = 100 * time.Millisecond

	// connCost is what a client's connection and the one to its sandbox take, with
	// the buffer that the library makes for as large a packet as a stranger announces.
	connCost = 384 << 10
	// channelCost is what a channel takes in goroutines and buffers.
	channelCost = 192 << 10

	// OpenSSH says that it has stopped reading a command's output only to a peer whose version begins
	// as its own does. Without that, `ssh box 'tail -f log' | head -1` would never end.
	version = "SSH-2.0-OpenSSH_compatible sandmesh"
)

// Config is what a Gateway needs. Only TrustedProxies and Metrics may be nil.
type Config struct {
	Listener       net.Listener
	TrustedProxies []netip.Prefix // may begin with a PROXY header
	Budget         *budget.Budget
	Keyring        *vault.Keyring
	Catalog        sealed.Reader // holds the gateway's keys
	Gate           *gate.Gate
	AccessLog      *accesslog.Log
	Now            func() time.Time
	Log            *slog.Logger
	Metrics        prometheus.Registerer
}

// A Gateway serves SSH on one listener.
type Gateway struct {
	cfg      Config
	refusals *prometheus.CounterVec
	open     prometheus.Gauge
	stopped  chan struct{} // closed when accepting has stopped and every client has left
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
			g.admit(ctx, conn, &clients)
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

// admit charges a connection before the next is accepted, so that a flood cannot outrun the evictions.
func (g *Gateway) admit(ctx context.Context, conn net.Conn, clients *sync.WaitGroup) {
	ctx, cancel := context.WithCancelCause(ctx)
	hold := new(budget.Holder)
	g.cfg.Budget.Open(hold, network.AddrOf(conn.RemoteAddr()), connCost, budget.EvictFunc(func() { cancel(budget.ErrEvicted) }))
	clients.Go(func() {
		defer hold.Close()
		defer cancel(nil)
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { conn.Close() })()
		defer pipe.AbortWhenVanished(conn, pipe.MaxSilence, func() { cancel(nil) })()
		g.serve(ctx, conn, hold)
	})
}

func (g *Gateway) serve(ctx context.Context, conn net.Conn, hold *budget.Holder) {
	entry := accesslog.Entry{Began: time.Now(), RequestID: accesslog.NewRequestID(), Protocol: "ssh"}
	var who caller
	client, admitted, err := g.logIn(conn, hold, &who)
	r := g.cfg.Gate.NewRequest(gate.SSH)
	defer r.Close()
	entry.Client = who.addr.String()
	if err != nil {
		g.refuse("login_failed", err)
		if who.refusal != nil { // scanners, who name no sandbox, are only counted
			r.Target, entry.Err = who.wanted, who.refusal
			g.cfg.AccessLog.Note(&entry, r)
		}
		return
	}
	defer client.discard()
	g.cfg.Log.Info("ssh login", "sandbox", admitted.query.Target.Sandbox, "client", client.RemoteAddr(), "by", admitted.by)
	g.open.Inc()
	defer g.open.Dec()

	entry.Key = admitted.key
	defer g.cfg.AccessLog.Note(&entry, r)
	r.Query, r.Hold = admitted.query, hold
	r.Bind(ctx)
	sandbox, lease, err := g.connect(r)
	if err != nil {
		g.refuse("sandbox_unavailable", err)
		entry.Err = gate.NotReady.At(gate.Edge, "this edge cannot read the gateway's key")
		errors.As(err, &entry.Err)
		explain(ctx, client, err)
		return
	}
	entry.Answered = time.Now()
	session := lease.Context()
	defer context.AfterFunc(session, func() { conn.Close() })()
	g.bridge(session, client, sandbox, hold)
	entry.BytesIn, entry.BytesOut = client.backlog.passed.Load(), sandbox.backlog.passed.Load()
	if cut := lease.Err(); cut != nil && cut.Code != gate.ClientGone {
		g.refuse("revoked", cut)
		entry.Err = cut
	}
}

// connect logs in to the sandbox's own server.
func (g *Gateway) connect(r *gate.Request) (sandbox peer, _ *gate.Lease, _ error) {
	keys, err := g.signers(GatewayKey)
	if err != nil {
		return peer{}, nil, err
	}
	_, lease, refusal := g.cfg.Gate.OpenWith(r, func(stream *tunnel.Conn, b *gate.Backend) (err error) {
		defer time.AfterFunc(loginTimeout, stream.Abort).Stop()
		user := cmp.Or(b.Port.User, "root")
		sandbox.backlog = &backlog{Conn: stream, hold: r.Hold}
		sandbox.Conn, sandbox.channels, sandbox.requests, err = ssh.NewClientConn(sandbox.backlog, b.Row.ID, &ssh.ClientConfig{
			User:          user,
			Auth:          []ssh.AuthMethod{ssh.PublicKeys(keys...)},
			ClientVersion: version,
			// The worker was authenticated by its key, and it vouches for the target.
			HostKeyCallback: ssh.InsecureIgnoreHostKey(),
		})
		switch {
		case err == nil:
			return nil
		case errors.Is(err, io.EOF):
			return gate.ErrClosed
		case errors.Is(err, record.ErrCut):
			return gate.ErrReset
		}
		return fmt.Errorf("cannot log in to %s as %s: is the output of `sandmesh cert ssh-key` in that user's authorized_keys? (%w)", b.Row.ID, user, err)
	})
	if refusal != nil {
		return peer{}, nil, refusal
	}
	return sandbox, lease, nil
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

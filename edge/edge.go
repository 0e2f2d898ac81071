// Package edge is the public side of a mesh. It ends TLS, finds the sandbox that a
// host name means, checks who asks, and carries the request or stream through
// a tunnel to the sandbox's worker. It decides from the local catalog alone.
//
// This package only wires the parts together. A connection is taken in by package listener, and
// read by an adapter: httpproxy, tcpproxy, sshgw or egressgw. Each asks package gate where it may go, and
// gets there through package tunnel. docs/internals/architecture.md follows a request all the way.
package edge

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/accesslog"
	"github.com/sandmesh/sandmesh/edge/internal/acme"
	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/edge/internal/egressgw"
	"github.com/sandmesh/sandmesh/edge/internal/explain"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/listener"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
	"github.com/sandmesh/sandmesh/edge/internal/secretproxy"
	"github.com/sandmesh/sandmesh/edge/internal/sshgw"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
	"github.com/sandmesh/sandmesh/edge/internal/upstream"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	defaultWakeTimeout           = 30 * time.Second
	defaultMaxConnections        = 1 << 16
	defaultMaxSandboxConnections = 1 << 13
)

// An Edge is the edge service of one node.
type Edge struct {
	cfg       Config
	metrics   *metrics
	budget    *budget.Budget
	accessLog *accesslog.Log

	// The path of a request, from the outside in.
	listener *listener.Server
	ssh      *sshgw.Gateway // nil when off
	gate     *gate.Gate
	routes   *routes.Cache
	upstream *upstream.Client
	tunnels  *tunnel.Dialer

	// The path of a sandbox's own connection, as far as it differs.
	egress  *egressgw.Gateway
	secrets *secretproxy.Proxy

	keyring   *vault.Keyring
	certs     *certs.Manager
	acme      *acme.Issuer // nil when off
	discovery *discovery

	listening chan struct{}   // closed once Run has taken the listeners
	draining  context.Context // ends when Drain is called
	drain     context.CancelFunc
}

// New returns an edge. It reads nothing and accepts no one until Run.
func New(cfg Config) (*Edge, error) {
	switch {
	case cfg.Self == nil, cfg.Reader == nil, cfg.Signal == nil, cfg.Dial == nil, cfg.Node == nil:
		return nil, errors.New("edge: Config needs Self, Reader, Signal, Dial and Node")
	case !cfg.Self.Roles.Has(identity.Edge):
		return nil, fmt.Errorf("node %s does not have the edge role: join with an invite that grants it", cfg.Self.Name)
	case cfg.WakeTimeout < 0, cfg.MaxConnections < 0, cfg.MaxSandboxConnections < 0, cfg.MaxMemory < 0:
		return nil, errors.New("edge: WakeTimeout and the limits may not be negative")
	}
	cfg.WakeTimeout = cmp.Or(cfg.WakeTimeout, defaultWakeTimeout)
	cfg.MaxConnections = cmp.Or(cfg.MaxConnections, defaultMaxConnections)
	cfg.MaxSandboxConnections = cmp.Or(cfg.MaxSandboxConnections, defaultMaxSandboxConnections)
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	if cfg.Now == nil {
		cfg.Now = time.Now
	}

	e := &Edge{cfg: cfg, listening: make(chan struct{})}
	e.draining, e.drain = context.WithCancel(context.Background())
	e.metrics = newMetrics(e)
	if err := e.wireCertificates(); err != nil {
		return nil, err
	}
	e.budget = budget.New(budget.Config{Memory: budget.Share(cfg.MaxMemory), Slots: cfg.MaxConnections, Evicted: e.metrics.evicted})
	e.accessLog = accesslog.New(cfg.AccessLog, cfg.Recent, cfg.Now, cfg.Metrics)
	e.wireGate()
	e.wireAdapters()
	var err error
	if e.discovery, err = newDiscovery(&e.cfg, e.serving, e.tunnels.Reaches); err != nil {
		return nil, err
	}
	return e, nil
}

// Run serves until ctx ends, then cuts what is left. It may be called once.
func (e *Edge) Run(ctx context.Context) error {
	defer e.accessLog.Flush()
	defer e.tunnels.Close()
	defer e.upstream.Close()
	group, ctx := errgroup.WithContext(ctx)
	e.routes.CheckReady()
	if e.cfg.HTTPS != nil {
		e.listener.Start(ctx, e.cfg.HTTPS, true)
	}
	if e.cfg.HTTP != nil {
		e.listener.Start(ctx, e.cfg.HTTP, false)
	}
	if e.cfg.Egress.Listener != nil {
		e.listener.StartWith(ctx, e.cfg.Egress.Listener, e.egress.Serve)
	}
	close(e.listening)

	group.Go(func() error {
		if err := e.cfg.Reader.Follow(ctx, e.cfg.Signal, e.apply); err != nil && ctx.Err() == nil {
			return fmt.Errorf("follow the catalog: %w", err)
		}
		return nil
	})
	group.Go(func() error { e.gate.Run(ctx); return nil })
	group.Go(func() error { e.egress.Run(ctx); return nil })
	group.Go(func() error { e.followLiveness(ctx); return nil })
	if e.ssh != nil {
		group.Go(func() error { return e.ssh.Run(ctx) })
	}

	// The rest stops with a drain, as a successor may be carrying on.
	current, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(e.draining, stop)()
	group.Go(func() error { return e.discovery.run(current) })
	if e.acme != nil {
		group.Go(func() error { return e.acme.Run(current) })
	}
	err := group.Wait()
	return errors.Join(err, e.listener.Wait(context.WithoutCancel(ctx)))
}

// Withdraw is for an edge that stops with no successor. It gives up the anycast
// addresses and its place in DNS, and goes on serving for the few seconds that
// clients take to learn of it. Call Drain next.
func (e *Edge) Withdraw(ctx context.Context) { e.discovery.withdraw(ctx) }

// Drain stops accepting, and returns when the open streams have ended or ctx does.
// Meanwhile Run goes on following the catalog, so revocations still take effect.
func (e *Edge) Drain(ctx context.Context) error {
	e.drain()
	e.listener.Drain()
	if e.ssh != nil {
		e.ssh.Drain(ctx)
	}
	select {
	case <-e.listening:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := e.listener.Wait(ctx); err != nil {
		return err
	}
	return e.gate.WaitIdle(ctx)
}

// Status says whether the edge can serve, and how busy it is.
func (e *Edge) Status() Status {
	s := Status{Connections: e.listener.Connections(), Streams: e.gate.Leases()}
	if !e.routes.Ready() {
		s.Reason = "the catalog has not finished its first sync"
		return s
	}
	if err := e.certs.Ready(); err != nil {
		s.Reason = "no certificate to serve: " + err.Error()
		return s
	}
	s.Ready = true
	switch err := e.discovery.unfit(); {
	case e.draining.Err() != nil:
		s.Reason = "draining"
	case err != nil:
		s.Reason = err.Error()
	default:
		s.Healthy = true
	}
	return s
}

// serving returns why this edge cannot take a client.
func (e *Edge) serving() error {
	if e.cfg.HTTPS == nil && (e.cfg.HTTP == nil || !e.cfg.ServeHTTP) {
		return errors.New("edge.https is off")
	}
	return e.certs.Ready()
}

// Explain walks the path of a URL up to a trial connection to the app. It sends
// the app no byte, wakes nothing, and needs no token.
func (e *Edge) Explain(ctx context.Context, u *url.URL) client.Explanation {
	explainer := explain.Explainer{
		Self: e.cfg.Self.Name, Gate: e.gate, Routes: e.routes, Node: e.cfg.Node, Dial: e.cfg.Dial, Now: e.cfg.Now,
		Status: func() (ready, healthy bool, reason string) {
			s := e.Status()
			return s.Ready, s.Healthy, s.Reason
		},
	}
	return explainer.Explain(ctx, u)
}

// apply acts on a batch of the change feed. The gate comes first, so that nothing delays a revocation.
func (e *Edge) apply(changes []catalog.Change) {
	e.gate.Apply(changes)
	e.secrets.Apply(changes)
	e.egress.Apply(changes)
	for _, change := range changes {
		switch change.Table {
		case catalog.Sandboxes:
			e.retire(change.Key)
		case catalog.Everything, catalog.Domains:
			for _, id := range e.upstream.Pooled() {
				e.retire(id)
			}
		}
	}
	e.certs.Apply(changes)
	if e.acme != nil {
		e.acme.Apply(changes)
	}
	e.discovery.apply(changes)
}

// retire closes the pooled tunnels that a sandbox's row no longer leads to.
func (e *Edge) retire(id string) {
	if e.upstream.Holds(id) {
		row, _ := e.routes.Sandbox(id) // without a row, all go
		e.upstream.Retire(id, row)
	}
}

func (e *Edge) followLiveness(ctx context.Context) {
	for {
		changed := e.cfg.Node.Changed()
		e.tunnels.LivenessChanged()
		e.discovery.health.Look()
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

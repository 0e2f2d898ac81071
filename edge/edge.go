// Package edge is the public side of a mesh. It ends TLS, finds the sandbox that a
// host name means, checks who asks, and carries the request or stream through
// a tunnel to the sandbox's worker. It decides from the local catalog alone.
//
// A request's way is: http.go or raw.go take it in, resolve.go finds the rows
// that admit it, replicas.go picks one, and carry.go gets it there through wakes
// and moves. streams.go ends it when its row no longer allows it.
package edge

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/front"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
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
	name      []string // the node's, as the value of a header
	metrics   *metrics
	accessLog slog.Handler // nil when off
	routes    *routes.Cache
	outer     *outer
	front     *front.Server
	tunnels   *tunnel.Dialer
	apps      *upstream.Client
	streams   registry
	failures  failures

	held      atomic.Int64  // requests that wait for a wake
	synced    atomic.Bool   // the catalog has had its first sync
	draining  atomic.Bool   // Drain was called
	listening chan struct{} // closed once Run has taken the listeners
}

// New returns an edge. It reads nothing and accepts no one until Run.
func New(cfg Config) (*Edge, error) {
	switch {
	case cfg.Self == nil, cfg.Reader == nil, cfg.Signal == nil, cfg.Dial == nil, cfg.Node == nil:
		return nil, errors.New("edge: Config needs Self, Reader, Signal, Dial and Node")
	case !cfg.Self.Roles.Has(identity.Edge):
		return nil, fmt.Errorf("node %s does not have the edge role: join with an invite that grants it", cfg.Self.Name)
	case cfg.WakeTimeout < 0, cfg.MaxConnections < 0, cfg.MaxSandboxConnections < 0:
		return nil, errors.New("edge: WakeTimeout, MaxConnections and MaxSandboxConnections may not be negative")
	}
	cfg.WakeTimeout = cmp.Or(cfg.WakeTimeout, defaultWakeTimeout)
	cfg.MaxConnections = cmp.Or(cfg.MaxConnections, defaultMaxConnections)
	cfg.MaxSandboxConnections = cmp.Or(cfg.MaxSandboxConnections, defaultMaxSandboxConnections)
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	if cfg.Now == nil {
		cfg.Now = time.Now
	}

	e := &Edge{cfg: cfg, name: []string{cfg.Self.Name}, listening: make(chan struct{})}
	if cfg.AccessLog != nil {
		e.accessLog = slog.NewJSONHandler(cfg.AccessLog, nil)
	}
	e.metrics = newMetrics(e)
	e.routes = routes.New(cfg.Reader, e.metrics.cacheMisses.Inc)
	e.tunnels = tunnel.NewDialer(tunnel.Config{
		Self: cfg.Self, Dial: cfg.Dial, Node: e.routes.Node, Live: cfg.Node.Live, Opened: e.metrics.opened,
		Outdated: func() { e.apps.CloseOutdated() },
	})
	e.apps = upstream.NewClient(e.tunnels)
	var err error
	if e.outer, err = newOuter(&e.cfg, e.open, e.tunnels.Reaches); err != nil {
		return nil, err
	}
	e.front = front.New(front.Config{
		Handler:        http.HandlerFunc(e.serveHTTP),
		Refuse:         e.refuseUnparsed,
		Certificate:    e.outer.certificate,
		IsRaw:          e.isRaw,
		ServeRaw:       e.serveRaw,
		TrustedProxies: cfg.TrustedProxies,
		MaxConnections: cfg.MaxConnections,
		Dropped:        func(reason string) { e.metrics.drops.WithLabelValues(reason).Inc() },
		Log:            cfg.Log,
	})
	return e, nil
}

// Run serves until ctx ends, then cuts what is left. It may be called once.
func (e *Edge) Run(ctx context.Context) error {
	defer e.tunnels.Close()
	defer e.apps.Close()
	group, ctx := errgroup.WithContext(ctx)
	e.noteSync()
	if e.cfg.HTTPS != nil {
		e.front.Start(ctx, e.cfg.HTTPS, true)
	}
	if e.cfg.HTTP != nil {
		e.front.Start(ctx, e.cfg.HTTP, false)
	}
	close(e.listening)

	group.Go(func() error {
		if err := e.cfg.Reader.Follow(ctx, e.cfg.Signal, e.apply); err != nil && ctx.Err() == nil {
			return fmt.Errorf("follow the catalog: %w", err)
		}
		return nil
	})
	group.Go(func() error {
		e.followLiveness(ctx)
		return nil
	})
	group.Go(func() error { return e.outer.run(ctx) })
	err := group.Wait()
	return errors.Join(err, e.front.Wait(context.WithoutCancel(ctx)))
}

// Withdraw is for an edge that stops with no successor. It gives up the anycast
// addresses and its place in DNS, and goes on serving for the few seconds that
// clients take to learn of it. Call Drain next.
func (e *Edge) Withdraw(ctx context.Context) { e.outer.withdraw(ctx) }

// Drain stops accepting, and returns when the open streams have ended or ctx does.
// Meanwhile Run goes on following the catalog, so revocations still take effect.
func (e *Edge) Drain(ctx context.Context) error {
	e.draining.Store(true)
	e.front.Drain()
	e.outer.stop(ctx)
	select {
	case <-e.listening:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := e.front.Wait(ctx); err != nil {
		return err
	}
	return e.streams.open.Wait(ctx)
}

// Status says whether the edge can serve, and how busy it is.
func (e *Edge) Status() Status {
	s := Status{Connections: e.front.Connections(), Streams: e.streams.open.Count()}
	if !e.synced.Load() {
		s.Reason = "the catalog has not finished its first sync"
		return s
	}
	if err := e.outer.certs.Ready(); err != nil {
		s.Reason = "no certificate to serve: " + err.Error()
		return s
	}
	s.Ready = true
	switch err := e.outer.unfit(); {
	case e.draining.Load():
		s.Reason = "draining"
	case err != nil:
		s.Reason = err.Error()
	default:
		s.Healthy = true
	}
	return s
}

// noteSync keeps its last answer while the file cannot be read, as the cache still holds routes.
func (e *Edge) noteSync() {
	if ready, err := e.cfg.Reader.Ready(); err == nil {
		e.synced.Store(ready)
	}
}

// apply acts on a batch of the change feed. The cache forgets first, so that all after it reads the new rows.
func (e *Edge) apply(changes []catalog.Change) {
	e.routes.Apply(changes)
	e.outer.apply(changes)
	var everything, nodes bool
	for _, change := range changes {
		switch change.Table {
		case catalog.Everything, catalog.Domains:
			everything = true
		case catalog.Nodes:
			nodes = true
		case catalog.Sandboxes:
			e.retire(change.Key)
			fallthrough
		case catalog.Links, catalog.Hosts:
			e.reviewAll(e.streams.relyingOn(change.Table, change.Key))
		}
	}
	if everything || !e.synced.Load() {
		e.noteSync()
	}
	if everything || nodes {
		e.tunnels.NodesChanged()
	}
	if everything {
		e.reviewAll(e.streams.all())
		for _, id := range e.apps.Pooled() {
			e.retire(id)
		}
	}
}

// retire closes the pooled tunnels that a sandbox's row no longer leads to.
func (e *Edge) retire(id string) {
	if e.apps.Holds(id) {
		row, _ := e.routes.Sandbox(id) // without a row, all go
		e.apps.Retire(id, row)
	}
}

func (e *Edge) followLiveness(ctx context.Context) {
	for {
		changed := e.cfg.Node.Changed()
		e.tunnels.LivenessChanged()
		e.outer.health.Look()
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

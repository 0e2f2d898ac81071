// Package gate decides who may reach which sandbox, and for how long. It knows no
// protocol: HTTP, raw TCP and SSH are adapters, which each take the same three steps.
//
//  1. [Gate.Resolve] turns the name that a client gave into a [Target].
//  2. [Gate.Authorize] finds the backends of that target that admit the client's credentials.
//  3. [Gate.Do] picks one, wakes it if need be, and calls the adapter's [Attempt] until an
//     app has answered. The result is a [Lease].
//
// A lease lasts only while the rows allow it. [Gate.Apply] takes the catalog's changes, judges
// the leases that they concern by the same rule that admitted them, and cuts those that fail.
// A catalog that is not ready or cannot be read cuts nothing, and [Gate.Run] repeats the check
// until it succeeds.
//
// A request whose rows are cached and whose first attempt succeeds allocates nothing here.
package gate

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
)

const (
	// recheckEvery is how often a check is repeated that the catalog could not answer.
	recheckEvery = 250 * time.Millisecond
	// complainEvery spaces the log lines about a catalog that cannot be read.
	complainEvery = 10 * time.Second
)

// Config is what a Gate needs. Only Metrics may be left out.
type Config struct {
	Self    string // this node's name
	Routes  *routes.Cache
	Tunnels *tunnel.Dialer
	Node    Node

	// PortPolicy applies the reservations of a domain's dialect to a port that a row publishes.
	PortPolicy func(domain *catalog.Domain, port catalog.Port) PortPolicy

	WakeTimeout           time.Duration
	MaxSandboxConnections int // for a row that names no limit

	Now     func() time.Time // the wall clock, by which links expire
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// Node is what the gate asks of the node service. Only Wake and Touch may block.
type Node interface {
	Live(name string) bool
	RTT(name string) (time.Duration, bool)
	Wake(ctx context.Context, wake catalog.WakeRequest) error
	Touch(ctx context.Context, id string) error
}

// A Gate is safe for concurrent use.
type Gate struct {
	cfg        Config
	routes     *routes.Cache
	apps       *apps
	resolver   *resolver
	authorizer *authorizer
	ranker     *ranker
	waker      *waker
	leases     registry
	logins     *logins
	limiters   limiters
	requests   sync.Pool
	retries    *prometheus.CounterVec
}

// New returns a Gate. It needs Run, and Apply for every batch of the change feed.
func New(cfg Config) *Gate {
	g := &Gate{cfg: cfg, routes: cfg.Routes}
	g.apps = newApps(g)
	g.logins = newLogins(&g.cfg)
	g.resolver = &resolver{routes: g.routes, apps: g.apps}
	g.authorizer = &authorizer{cfg: &g.cfg, routes: g.routes, logins: g.logins}
	g.ranker = &ranker{cfg: &g.cfg, leases: &g.leases}
	g.waker = newWaker(&g.cfg, &g.leases)
	g.requests.New = func() any { return newRequest(g) }

	metrics := promauto.With(cfg.Metrics)
	g.retries = metrics.NewCounterVec(prometheus.CounterOpts{
		Name: "sandmesh_edge_retries_total", Help: "Attempts that failed and were made again, by error code.",
	}, []string{"code"})
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "sandmesh_edge_streams", Help: "Requests and raw streams under way.",
	}, func() float64 { return float64(g.Leases()) })
	return g
}

// Leases counts the leases that are held.
func (g *Gate) Leases() int { return g.leases.total() }

// WaitIdle returns once no lease is held, or ctx ends.
func (g *Gate) WaitIdle(ctx context.Context) error { return g.leases.waitEmpty(ctx) }

// Domains returns the mesh's domains, by which an adapter reads a host name.
func (g *Gate) Domains() (*routes.Domains, *Error) {
	domains, err := g.routes.Domains()
	return domains, lookupError(err)
}

// Region returns this edge's region.
func (g *Gate) Region() string { return g.ranker.regionOf(g.cfg.Self) }

// Apply acts on a batch of the change feed. The caches forget first, so that all after it reads the new rows.
func (g *Gate) Apply(changes []catalog.Change) {
	g.routes.Apply(changes)
	g.apps.apply(changes)
	if touches(changes, catalog.Nodes) {
		g.cfg.Tunnels.NodesChanged()
	}
	if touches(changes, catalog.Domains) || touches(changes, catalog.Projects) {
		g.revalidateAll(g.leases.all())
		return
	}
	for _, change := range changes {
		g.revalidateAll(g.leases.relyingOn(subject{change.Table, change.Key}))
	}
}

// touches reports whether any of the changes may concern a table.
func touches(changes []catalog.Change, table catalog.Table) bool {
	return slices.ContainsFunc(changes, func(c catalog.Change) bool { return c.Table == table || c.Table == catalog.Everything })
}

// Run repeats the checks that the catalog could not answer, until ctx ends. Each
// look-up that fails asks for another round, so the rounds go on until all succeed.
func (g *Gate) Run(ctx context.Context) {
	var complained time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case err := <-g.routes.Failed():
			if !errors.Is(err, catalog.ErrNotReady) && time.Since(complained) > complainEvery {
				complained = time.Now()
				g.cfg.Log.Warn("cannot read the catalog", "err", err)
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(recheckEvery):
		}
		if !g.routes.Ready() {
			g.routes.CheckReady()
		}
		g.cfg.Tunnels.NodesChanged()
		g.revalidateAll(slices.DeleteFunc(g.leases.all(), func(l *Lease) bool { return !l.dirty.Load() }))
	}
}

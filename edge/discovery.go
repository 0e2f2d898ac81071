package edge

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/acme"
	"github.com/sandmesh/sandmesh/edge/internal/anycast"
	"github.com/sandmesh/sandmesh/edge/internal/dnsserver"
	"github.com/sandmesh/sandmesh/edge/internal/health"
)

// routesSettle is how long routers get to act on a withdrawn anycast address.
const routesSettle = time.Second

// discovery is what brings clients to an edge while it is healthy: its anycast
// addresses and its place in DNS. A part that is not configured is nil.
type discovery struct {
	cfg     *Config
	health  *health.Monitor
	anycast *anycast.Lease
	dns     *dnsserver.Server

	// The two halves of the DNS server's view, which change apart.
	zones atomic.Pointer[dnsserver.View]
	edges atomic.Pointer[[]dnsserver.Edge]

	trouble error         // at the last look; owned by the health monitor's goroutine
	looked  chan struct{} // closed after the first look
}

// newDiscovery takes a Config whose defaults are filled in, what says why the
// edge cannot take a client, and a way to try a worker.
func newDiscovery(cfg *Config, serving func() error, reaches func(context.Context, catalog.Node) bool) (d *discovery, err error) {
	d = &discovery{cfg: cfg, trouble: health.ErrNotSynced, looked: make(chan struct{})}
	d.health = health.New(health.Config{
		Self: cfg.Self.Name, Catalog: cfg.Reader, Live: cfg.Node.Live, Reaches: reaches, Serving: serving, Changed: d.healthChanged,
	})
	if len(cfg.AnycastIPs) > 0 {
		if d.anycast, err = anycast.New(cfg.AnycastIPs, cfg.Log); err != nil {
			return nil, err
		}
	}
	if cfg.DNS != nil || cfg.DNSPacket != nil {
		d.dns = dnsserver.New(dnsserver.Config{Listener: cfg.DNS, Packets: cfg.DNSPacket, View: d.dnsView, Metrics: cfg.Metrics})
	}
	return d, nil
}

// run returns when ctx ends, and leaves things as they are: a successor may be carrying on.
func (d *discovery) run(ctx context.Context) error {
	parts, ctx := errgroup.WithContext(ctx)
	parts.Go(func() error { d.health.Run(ctx); return nil })
	if d.anycast != nil {
		parts.Go(func() error { d.anycast.Run(ctx); return nil })
	}
	if d.dns != nil {
		parts.Go(func() error { return d.serveDNS(ctx) })
	}
	return parts.Wait()
}

// serveDNS reads no query before it knows what to answer. In a handover the
// sockets are shared, and it would fail queries that the old process can answer.
func (d *discovery) serveDNS(ctx context.Context) error {
	if zones, _ := d.readZones(); zones != nil { // else apply tries again, and logs why
		d.zones.CompareAndSwap(nil, zones)
	}
	select {
	case <-d.looked:
	case <-ctx.Done():
	}
	return d.dns.Run(ctx)
}

// withdraw stops attracting clients, and waits until those on their way have arrived.
func (d *discovery) withdraw(ctx context.Context) {
	before := d.health.State()
	d.health.Withdraw()
	var wait time.Duration
	switch {
	case before.Trouble != nil:
	case d.dns != nil && len(before.Healthy()) > 1: // the last edge stays in DNS anyway
		wait = dnsserver.AddressTTL * time.Second
	case d.anycast != nil:
		wait = routesSettle
	}
	select {
	case <-time.After(wait):
	case <-ctx.Done():
	}
}

func (d *discovery) apply(changes []catalog.Change) {
	touches := func(tables ...catalog.Table) bool {
		return slices.ContainsFunc(changes, func(c catalog.Change) bool {
			return c.Table == catalog.Everything || slices.Contains(tables, c.Table)
		})
	}
	if touches(catalog.Nodes, catalog.Records) || errors.Is(d.health.State().Trouble, health.ErrNotSynced) {
		d.health.Reread()
	}
	if d.dns != nil && (touches(catalog.Domains, catalog.Records) || d.zones.Load() == nil) {
		if zones, err := d.readZones(); err != nil {
			d.cfg.Log.Warn("DNS keeps its last view of the domains", "err", err)
		} else if zones != nil {
			d.zones.Store(zones)
		}
	}
}

// unfit returns why clients are not being sent here, or nil.
func (d *discovery) unfit() error {
	if err := d.health.State().Trouble; err != nil || d.anycast == nil {
		return err
	}
	return d.anycast.Err()
}

func (d *discovery) healthChanged(state *health.State) {
	healthy := state.Trouble == nil
	if healthy != (d.trouble == nil) {
		d.cfg.Node.SetServing(healthy)
	}
	switch {
	case healthy && d.trouble != nil:
		d.cfg.Log.Info("the edge is healthy")
	case !healthy && d.trouble == nil && !errors.Is(state.Trouble, health.ErrStopping):
		d.cfg.Log.Warn("the edge is no longer healthy", "reason", state.Trouble)
	case !healthy && !errors.Is(state.Trouble, d.trouble):
		d.cfg.Log.Debug("the edge is not healthy", "reason", state.Trouble)
	}
	d.trouble = state.Trouble
	if d.anycast != nil {
		d.anycast.Want(healthy)
	}
	if d.dns != nil && len(state.Edges) > 0 {
		edges := make([]dnsserver.Edge, len(state.Edges))
		for i, e := range state.Edges {
			edges[i] = dnsserver.Edge{
				Name: e.Name, Region: e.Region, IPs: e.PublicIPs, Healthy: e.Healthy, Draining: e.Draining, NoDNS: e.NoDNS, Self: e.Name == d.cfg.Self.Name,
			}
		}
		d.edges.Store(&edges)
	}
	select {
	case <-d.looked:
	default:
		close(d.looked)
	}
}

// readZones returns nil before the first sync.
func (d *discovery) readZones() (*dnsserver.View, error) {
	if ready, err := d.cfg.Reader.Ready(); !ready {
		return nil, err
	}
	domains, err := d.cfg.Reader.Domains()
	if err != nil {
		return nil, err
	}
	zones := new(dnsserver.View)
	for _, domain := range domains {
		zones.Domains = append(zones.Domains, domain.Name)
	}
	if zones.Challenges, err = acme.TXT(d.cfg.Reader); err != nil {
		return nil, err
	}
	return zones, nil
}

func (d *discovery) dnsView() *dnsserver.View {
	zones, edges := d.zones.Load(), d.edges.Load()
	if zones == nil || edges == nil {
		return nil
	}
	return &dnsserver.View{Domains: zones.Domains, Challenges: zones.Challenges, Edges: *edges}
}

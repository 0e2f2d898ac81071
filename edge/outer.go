package edge

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/pires/go-proxyproto"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/acme"
	"github.com/sandmesh/sandmesh/edge/internal/anycast"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/edge/internal/dnsserver"
	"github.com/sandmesh/sandmesh/edge/internal/health"
	"github.com/sandmesh/sandmesh/edge/internal/sshgw"
)

// routesSettle is how long routers get to act on a withdrawn anycast address.
const routesSettle = time.Second

// outer is the parts of an edge around the proxy: those that bring clients to it
// (health, anycast, DNS), its certificates, and the SSH gateway. A part that is not configured is nil.
type outer struct {
	cfg     *Config
	certs   *certs.Manager
	health  *health.Monitor
	anycast *anycast.Lease
	dns     *dnsserver.Server
	acme    *acme.Issuer
	ssh     *sshgw.Gateway

	// The two halves of the DNS server's view, which change apart.
	zones atomic.Pointer[dnsserver.View]
	edges atomic.Pointer[[]dnsserver.Edge]

	trouble  error         // at the last look; owned by the health monitor's goroutine
	looked   chan struct{} // closed after the first look
	draining context.Context
	drain    context.CancelFunc
}

// newOuter takes a Config whose defaults are filled in, the proxy's way to open an
// admitted stream, and its way to try a worker.
func newOuter(
	cfg *Config,
	open func(context.Context, *catalog.Sandbox, uint16) (net.Conn, error),
	reaches func(context.Context, catalog.Node) bool,
) (o *outer, err error) {
	o = &outer{cfg: cfg, trouble: health.ErrNotSynced, looked: make(chan struct{})}
	o.draining, o.drain = context.WithCancel(context.Background())
	o.health = health.New(health.Config{
		Self: cfg.Self.Name, Catalog: cfg.Reader, Live: cfg.Node.Live, Reaches: reaches, Serving: o.serving, Changed: o.healthChanged,
	})
	o.certs, err = certs.New(certs.Config{
		Self: cfg.Self, Catalog: cfg.Reader, IPs: slices.Concat(cfg.PublicIPs, cfg.AnycastIPs), Now: cfg.Now, Log: cfg.Log, Metrics: cfg.Metrics,
	})
	if err == nil && len(cfg.AnycastIPs) > 0 {
		o.anycast, err = anycast.New(cfg.AnycastIPs, cfg.Log)
	}
	if a := cfg.ACME; err == nil && a.Directory != "" {
		o.acme, err = acme.New(acme.Config{
			Directory: a.Directory, Email: a.Email, RootsPEM: a.RootsPEM, Dial: a.Dial, HTTP01: cfg.HTTP != nil,
			Self: cfg.Self, Catalog: cfg.Reader, Records: cfg.Node, Healthy: func() []string { return o.health.State().Healthy() },
			Now: cfg.Now, Log: cfg.Log, Metrics: cfg.Metrics,
		})
	}
	if err != nil {
		return nil, err
	}
	if cfg.DNS != nil || cfg.DNSPacket != nil {
		o.dns = dnsserver.New(dnsserver.Config{Listener: cfg.DNS, Packets: cfg.DNSPacket, View: o.dnsView, Metrics: cfg.Metrics})
	}
	if cfg.SSH != nil {
		o.ssh = sshgw.New(sshgw.Config{
			Listener: behindProxies(cfg.SSH, cfg.TrustedProxies), Vault: cfg.Self.Vault, Catalog: cfg.Reader, Open: open, Now: cfg.Now, Log: cfg.Log, Metrics: cfg.Metrics,
		})
	}
	promauto.With(cfg.Metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "sandmesh_edge_healthy",
		Help: "1 while the edge attracts clients; 0 while it is starting, drained, cut off or stopping.",
	}, func() float64 {
		if o.unfit() != nil || o.draining.Err() != nil {
			return 0
		}
		return 1
	})
	return o, nil
}

// behindProxies lets trusted peers open a connection with the PROXY protocol.
func behindProxies(l net.Listener, trusted []netip.Prefix) net.Listener {
	return &proxyproto.Listener{Listener: l, ConnPolicy: func(conn proxyproto.ConnPolicyOptions) (proxyproto.Policy, error) {
		peer, _ := netip.ParseAddrPort(conn.Upstream.String()) // no prefix holds the zero address
		if slices.ContainsFunc(trusted, func(p netip.Prefix) bool { return p.Contains(peer.Addr().Unmap()) }) {
			return proxyproto.USE, nil
		}
		return proxyproto.SKIP, nil
	}}
}

// run returns when ctx ends, or when a drain has ended every part.
func (o *outer) run(ctx context.Context) error {
	parts, ctx := errgroup.WithContext(ctx)
	if o.ssh != nil {
		parts.Go(func() error { return o.ssh.Run(ctx) })
	}
	// The rest stops with a drain, and leaves things as they are: a successor may be carrying on.
	current, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(o.draining, stop)()
	parts.Go(func() error { o.health.Run(current); return nil })
	if o.anycast != nil {
		parts.Go(func() error { o.anycast.Run(current); return nil })
	}
	if o.dns != nil {
		parts.Go(func() error { return o.serveDNS(current) })
	}
	if o.acme != nil {
		parts.Go(func() error { return o.acme.Run(current) })
	}
	return parts.Wait()
}

// serveDNS reads no query before it knows what to answer. In a handover the
// sockets are shared, and it would fail queries that the old process can answer.
func (o *outer) serveDNS(ctx context.Context) error {
	if zones, _ := o.readZones(); zones != nil { // else apply tries again, and logs why
		o.zones.CompareAndSwap(nil, zones)
	}
	select {
	case <-o.looked:
	case <-ctx.Done():
	}
	return o.dns.Run(ctx)
}

// stop begins a drain, and returns when the SSH clients have left or ctx ends.
func (o *outer) stop(ctx context.Context) {
	o.drain()
	if o.ssh != nil {
		o.ssh.Drain(ctx)
	}
}

// withdraw stops attracting clients, and waits until those on their way have arrived.
func (o *outer) withdraw(ctx context.Context) {
	before := o.health.State()
	o.health.Withdraw()
	var wait time.Duration
	switch {
	case before.Trouble != nil:
	case o.dns != nil && len(before.Healthy()) > 1: // the last edge stays in DNS anyway
		wait = dnsserver.AddressTTL * time.Second
	case o.anycast != nil:
		wait = routesSettle
	}
	select {
	case <-time.After(wait):
	case <-ctx.Done():
	}
}

func (o *outer) apply(changes []catalog.Change) {
	o.certs.Apply(changes)
	if o.ssh != nil {
		o.ssh.Apply(changes)
	}
	if o.acme != nil {
		o.acme.Apply(changes)
	}
	touches := func(tables ...catalog.Table) bool {
		return slices.ContainsFunc(changes, func(c catalog.Change) bool {
			return c.Table == catalog.Everything || slices.Contains(tables, c.Table)
		})
	}
	if touches(catalog.Nodes, catalog.Records) || errors.Is(o.health.State().Trouble, health.ErrNotSynced) {
		o.health.Reread()
	}
	if o.dns != nil && (touches(catalog.Domains, catalog.Records) || o.zones.Load() == nil) {
		if zones, err := o.readZones(); err != nil {
			o.cfg.Log.Warn("DNS keeps its last view of the domains", "err", err)
		} else if zones != nil {
			o.zones.Store(zones)
		}
	}
}

// serving returns why this edge cannot take a client.
func (o *outer) serving() error {
	if o.cfg.HTTPS == nil && (o.cfg.HTTP == nil || !o.cfg.ServeHTTP) {
		return errors.New("edge.https is off")
	}
	return o.certs.Ready()
}

// unfit returns why clients are not being sent here, or nil.
func (o *outer) unfit() error {
	if err := o.health.State().Trouble; err != nil || o.anycast == nil {
		return err
	}
	return o.anycast.Err()
}

func (o *outer) healthChanged(state *health.State) {
	healthy := state.Trouble == nil
	if healthy != (o.trouble == nil) {
		o.cfg.Node.SetServing(healthy)
	}
	switch {
	case healthy && o.trouble != nil:
		o.cfg.Log.Info("the edge is healthy")
	case !healthy && o.trouble == nil && !errors.Is(state.Trouble, health.ErrStopping):
		o.cfg.Log.Warn("the edge is no longer healthy", "reason", state.Trouble)
	case !healthy && !errors.Is(state.Trouble, o.trouble):
		o.cfg.Log.Debug("the edge is not healthy", "reason", state.Trouble)
	}
	o.trouble = state.Trouble
	if o.anycast != nil {
		o.anycast.Want(healthy)
	}
	if o.dns != nil && len(state.Edges) > 0 {
		edges := make([]dnsserver.Edge, len(state.Edges))
		for i, e := range state.Edges {
			edges[i] = dnsserver.Edge{Name: e.Name, Region: e.Region, IPs: e.PublicIPs, Healthy: e.Healthy, Draining: e.Draining, Self: e.Name == o.cfg.Self.Name}
		}
		o.edges.Store(&edges)
	}
	select {
	case <-o.looked:
	default:
		close(o.looked)
	}
}

// readZones returns nil before the first sync.
func (o *outer) readZones() (*dnsserver.View, error) {
	if ready, err := o.cfg.Reader.Ready(); !ready {
		return nil, err
	}
	domains, err := o.cfg.Reader.Domains()
	if err != nil {
		return nil, err
	}
	zones := new(dnsserver.View)
	for _, d := range domains {
		zones.Domains = append(zones.Domains, d.Name)
	}
	if zones.Challenges, err = acme.TXT(o.cfg.Reader); err != nil {
		return nil, err
	}
	return zones, nil
}

func (o *outer) dnsView() *dnsserver.View {
	zones, edges := o.zones.Load(), o.edges.Load()
	if zones == nil || edges == nil {
		return nil
	}
	return &dnsserver.View{Domains: zones.Domains, Challenges: zones.Challenges, Edges: *edges}
}

// certificate is the HTTPS listener's [tls.Config.GetCertificate].
func (o *outer) certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	if acme.IsTLSALPN01(hello) {
		return acme.TLSALPN01(o.cfg.Reader, hello.ServerName)
	}
	return o.certs.Get(hello)
}

// Package daemon is the service called node: the catalog's one writer, gossip,
// and the API, with the chores of membership around them.
package daemon

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/node/internal/activity"
	"github.com/sandmesh/sandmesh/node/internal/api"
	"github.com/sandmesh/sandmesh/node/internal/apicert"
	"github.com/sandmesh/sandmesh/node/internal/confine"
	"github.com/sandmesh/sandmesh/node/internal/enrol"
	"github.com/sandmesh/sandmesh/node/internal/explain"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
	"github.com/sandmesh/sandmesh/node/internal/logs"
	"github.com/sandmesh/sandmesh/node/internal/lookup"
	"github.com/sandmesh/sandmesh/node/internal/probe"
	"github.com/sandmesh/sandmesh/node/internal/serve"
	"github.com/sandmesh/sandmesh/node/internal/webhook"
)

// Config is what a [Daemon] needs. Its caller holds the service's lock.
type Config struct {
	Dir      datadir.Dir
	Self     *identity.Self
	Settings *config.Config

	Socket        net.Listener // api.sock
	Admin, API    net.Listener // nil is off
	APITLS        *tls.Config  // has api.pem
	Hook          string       // the path of worker.hook
	AuditLog      io.Writer    // nil is off
	WebhookSecret []byte

	// For the status.
	Listeners   map[string]string
	ReloadError func() string

	Network network.Network
	Now     func() time.Time
	Log     *slog.Logger
	Metrics *prometheus.Registry

	// These are optional, and mean what they do in node.Options.
	Pending   func() string
	PlainPort func() uint16
	Opened    func(*catalog.Store)
	Volatile  bool
	Proofs    *catalog.ProofCache

	Simulated bool // direct mode stands in for WireGuard
}

// A Daemon is one run of the node service.
type Daemon struct {
	Config
	store    *catalog.Store
	reader   *catalog.Reader
	mesh     *gossip.Node
	api      *api.Server
	lookup   *lookup.Service
	proxy    *confine.Proxy // nil unless the node is a confined worker
	apiCert  *apicert.Source
	webhook  *webhook.Sender // nil is off
	logs     *logs.Mesh
	explain  *explain.Explainer
	watch    *activity.Watch // nil unless the node is a worker
	hub      ipc.Hub
	prober   probe.Prober
	siblings []string // the other services that the roles need

	secrets   *secretKeeper
	members   *memberWatcher
	announcer *announcer
	remover   *remover

	lostCatalog string // what became of the file, if this run began without the old one
}

// New opens the catalog and binds the gossip ports.
func New(c Config) (*Daemon, error) {
	d := &Daemon{
		Config: c, prober: probe.Prober{Dir: c.Dir, Network: c.Network},
		siblings: probe.Needed(c.Self.Roles, c.Settings)[1:],
	}
	if err := d.openStore(); err != nil {
		return nil, err
	}
	if err := d.wire(); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	if c.Opened != nil {
		c.Opened(d.store)
	}
	return d, nil
}

func (d *Daemon) wire() (err error) {
	c := d.Settings
	if c.OutboundOnly && d.store.Ready() {
		if err := d.reader.RequireLevel(catalog.Level2, "outbound_only"); err != nil {
			return err
		}
	}
	gc := gossip.Config{
		Self: d.Self, Store: d.store, Dir: string(d.Dir), Network: d.Network, Log: d.Log, Metrics: d.Metrics,
		Bind: c.Bind, Advertise: c.Advertise, GossipPort: c.Gossip.Port, PeerPort: c.Gossip.PeerPort, OutboundOnly: c.OutboundOnly, Region: c.Region,
		Seeds: append(loadSeeds(d.Dir, d.Log), c.Gossip.Seeds...), Acted: d.acted, Redo: d.redo, Now: d.Now,
	}
	d.secrets = &secretKeeper{self: d.Self, dir: d.Dir, store: d.store, reader: d.reader, now: d.Now, log: d.Log}
	if d.Self.Authority != nil {
		d.secrets.vault = vault.NewRotator(d.Self, d.store, d.Log)
		gc.Enrol = enrol.NewServer(enrol.ServerConfig{
			Store: enrol.Store{Dir: d.Dir}, Self: d.Self, Members: d.reader, Extras: d.welcomeExtras, Admitted: d.secrets.giveVault,
			Live: func(name string) bool { return d.mesh.Members.Live(name) }, Remove: d.removeReplaced, DirectDialsIn: !d.Simulated,
			Answers: func(ctx context.Context, name string) bool { return d.mesh.Members.Answers(ctx, name) },
			Network: d.Network, Now: d.Now, Log: d.Log, Metrics: d.Metrics,
		}).Serve
	}
	if d.mesh, err = gossip.New(gc); err != nil {
		return err
	}
	d.members = &memberWatcher{egress: len(d.Settings.Egress.Networks) > 0, self: d.Self, store: d.store, mesh: d.mesh, hub: &d.hub, log: d.Log}
	d.announcer = &announcer{
		self: d.Self, store: d.store, reader: d.reader, mesh: d.mesh, hub: &d.hub, prober: d.prober, siblings: d.siblings, log: d.Log,
	}
	d.remover = &remover{self: d.Self, dir: d.Dir, store: d.store, reader: d.reader, mesh: d.mesh, secrets: d.secrets, log: d.Log}
	d.logs = logs.New(logs.Config{Self: d.Self, Reader: d.reader, Calls: d.mesh.Calls, Live: d.mesh.Members.Live, Prober: d.prober, Services: d.siblings})
	d.wireWrites()
	d.apiCert = apicert.New(apicert.Config{Self: d.Self, Reader: d.reader, Gossip: d.mesh, Now: d.Now})
	if err := d.wireWebhook(); err != nil {
		return err
	}
	d.explain = explain.New(explain.Config{Self: d.Self, Reader: d.reader, Calls: d.mesh.Calls, Members: d.mesh.Members, Prober: d.prober})
	if d.Self.Roles.Has(identity.Worker) {
		d.watch = activity.New(activity.Config{
			Store: d.store, Worker: d.Self.Name, Dir: string(d.Dir), Row: d.api.RowJSON,
			Hook: d.Hook, HookTimeout: c.Worker.HookTimeout, Now: d.Now, Log: d.Log, Metrics: d.Metrics,
		})
	}
	return nil
}

// Ports returns the gossip port and the peer port that were bound.
func (d *Daemon) Ports() (gossip, peer uint16) { return d.mesh.Ports() }

// Run serves until ctx ends. The node describes itself to the mesh by info.
// After [catalog.ErrDamaged], a new Daemon starts afresh.
func (d *Daemon) Run(ctx context.Context, info catalog.NodeInfo) error {
	// The store stops last, as all else may be writing to it.
	storeCtx, stopStore := context.WithCancel(context.WithoutCancel(ctx))
	defer stopStore()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return d.store.Run(storeCtx) })
	group.Go(func() error {
		defer stopStore()
		return d.runOnStore(ctx, info)
	})
	return group.Wait()
}

func (d *Daemon) runOnStore(ctx context.Context, info catalog.NodeInfo) error {
	group, ctx := errgroup.WithContext(ctx)
	serveOn := func(ln net.Listener, handler http.Handler) {
		group.Go(func() error { return serve.HTTP(ctx, ln, handler, d.Log) })
	}
	audit, flush := d.queueAuditLog()
	defer flush()
	serveOn(d.Socket, d.auditSocket(audit, d.socketRoutes()))
	if d.Admin != nil {
		serveOn(d.Admin, d.adminRoutes(d.newDashboard()))
	}
	if d.API != nil {
		config := d.APITLS.Clone()
		config.GetCertificate = d.apiCert.Certificate
		serveOn(tls.NewListener(d.API, config), d.api.Audit(audit, true, d.api.RequireKey(d.publicRoutes())))
	}
	if d.webhook != nil {
		group.Go(func() error {
			d.webhook.Run(ctx)
			return nil
		})
	}
	if d.watch != nil {
		group.Go(func() error { return d.watch.Run(ctx) })
	}
	info.GossipPort, info.PeerPort = d.mesh.Ports()
	group.Go(func() error { return d.mesh.Run(ctx) })
	for _, chore := range []func(context.Context){
		d.lookup.Run, d.signalFeed, d.signalWithheld, d.raiseLevel,
		d.members.watchMembers, d.remover.removeEphemerals, d.secrets.keepSecrets,
		func(ctx context.Context) { d.announcer.keepOwnRow(ctx, info) },
	} {
		group.Go(func() error {
			chore(ctx)
			return nil
		})
	}
	return group.Wait()
}

// Close releases the catalog and the ports, once Run has returned or if it never will be called.
func (d *Daemon) Close() error {
	if d.mesh != nil {
		_ = d.mesh.Close() // its Run may have done so
	}
	return d.store.Close()
}

// signalFeed passes the store's signal on to the other services.
func (d *Daemon) signalFeed(ctx context.Context) {
	for ctx.Err() == nil {
		head := d.store.Cursor()
		d.hub.FeedMoved()
		d.store.Wait(ctx, head)
	}
}

// acted returns once this node's edge, forwarder and egress have acted on the feed up to cursor.
func (d *Daemon) acted(ctx context.Context, cursor int64) error {
	for _, service := range d.siblings {
		if service == ipc.Backhaul {
			continue
		}
		if err := d.hub.Acted(ctx, cursor, service); err != nil {
			return err
		}
	}
	return nil
}

// Package gossip replicates a catalog among the members of a mesh, and tells
// which of them are live.
//
// A write travels three ways, each the safety net of the one before:
//
//   - Its origin signs it and pushes it at once: straight to the nodes that
//     route by it, and down a tree of relays to the rest.
//   - The origin then announces its head, and a node that sees a gap asks again.
//   - Each second every node trades a digest with a random writer, and syncs
//     over mTLS if it lacks anything.
//
// Datagrams ride on memberlist, which also encrypts them and detects failures.
package gossip

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/keyring"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/transport"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
)

// JoinProtocol is the ALPN name under which a node with no certificate reaches [Config.Enrol].
const JoinProtocol = "sandmesh-join/1"

// The files that gossip keeps in [Config.Dir].
const (
	KeyFile   = "gossip.key"
	PeersFile = "peers.json"
)

// Config is what a [Mesh] needs. Self, Store, Dir and Advertise are required.
type Config struct {
	Self    *identity.Self
	Store   *catalog.Store
	Dir     string          // for the gossip key and the known peers
	Network network.Network // nil is the host's own

	Bind       netip.Addr       // the zero address is all
	Advertise  netip.Addr       // where other members reach this node
	GossipPort uint16           // UDP and TCP; 0 takes a free one
	PeerPort   uint16           // TLS; 0 takes a free one
	Seeds      []netip.AddrPort // peer ports to try, beside those that the node remembers

	// Enrol serves a handshaken client of [JoinProtocol]. The connection is
	// closed when it returns. With nil, such clients are refused.
	Enrol func(context.Context, *tls.Conn)
	// Acted returns once this node's edge and forwarder have acted on the change
	// feed up to cursor. With nil, a write counts as acted on once it is stored.
	Acted func(ctx context.Context, cursor int64) error

	Now     func() time.Time // the wall clock, which is only reported; nil is time.Now
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// A Mesh is one node's part in replication. Its methods are safe for concurrent use.
type Mesh struct {
	cfg     Config
	log     *slog.Logger
	id      roster.ID
	started time.Time
	replica *catalog.Replica
	roster  *roster.Roster
	ring    *keyring.Ring
	metrics *metrics

	transport *transport.Transport
	listener  net.Listener                          // the peer port
	list      atomic.Pointer[memberlist.Memberlist] // nil until Run

	// These three are filled in by New, and then only read.
	handlers map[wire.Kind]func(from roster.ID, body []byte) error
	calls    map[string]callHandler
	loops    []func(context.Context)

	tasks      task.Group
	introduced chan struct{} // closed once the catalog is synced and its members are in the roster
	keyChanged task.Signal

	pushing   pushing
	receiving receiving
	comparing comparing
	pulling   pulling
	reuniting reuniting
	pinging   pinging
	awaiting  awaiting
	flooring  flooring
	paging    paging
	trouble   atomic.Pointer[error] // why the last attempt to reach a peer failed; nil after a success
	warnings  rate.Sometimes
}

// New binds the node's ports and loads its keys. Nothing is sent before [Mesh.Run].
func New(cfg Config) (*Mesh, error) {
	if cfg.Self == nil || cfg.Store == nil || cfg.Dir == "" || !cfg.Advertise.IsValid() {
		return nil, errors.New("gossip needs an identity, a store, a directory and an address to advertise")
	}
	if cfg.Network == nil {
		cfg.Network = &network.System{}
	}
	if cfg.Log == nil {
		cfg.Log = slog.New(slog.DiscardHandler)
	}
	if cfg.Now == nil {
		cfg.Now = time.Now
	}
	cfg.Advertise = cfg.Advertise.Unmap()
	ring, err := keyring.Open(filepath.Join(cfg.Dir, KeyFile), cfg.Self)
	if err != nil {
		return nil, err
	}
	m := &Mesh{
		cfg:        cfg,
		log:        cfg.Log,
		id:         roster.IDOf(cfg.Self.Key),
		started:    time.Now(),
		replica:    cfg.Store.Replica(),
		roster:     roster.New(),
		ring:       ring,
		handlers:   map[wire.Kind]func(roster.ID, []byte) error{},
		calls:      map[string]callHandler{},
		introduced: make(chan struct{}),
		keyChanged: task.NewSignal(),
		warnings:   rate.Sometimes{Interval: warnInterval},
	}
	m.loops = append(m.loops, m.followMembers, m.tendKeys, m.servePeers, m.beat)
	m.setUpPushing()
	m.setUpReceiving()
	m.setUpComparing()
	m.setUpPulling()
	m.setUpReuniting()
	m.setUpPinging()
	m.setUpAwaiting()
	m.setUpFlooring()
	m.setUpActivity()
	if err := m.loadMembers(); err != nil {
		return nil, err
	}
	if err := m.listen(); err != nil {
		return nil, err
	}
	if m.metrics, err = newMetrics(m); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

func (m *Mesh) listen() (err error) {
	cfg := m.cfg
	if m.transport, err = transport.Listen(cfg.Network, cfg.Bind, cfg.Advertise, cfg.GossipPort); err != nil {
		return fmt.Errorf("gossip.port %d: %w", cfg.GossipPort, err)
	}
	if m.listener, err = cfg.Network.Listen(context.Background(), "tcp", transport.ListenAddr(cfg.Bind, cfg.PeerPort)); err != nil {
		return errors.Join(fmt.Errorf("gossip.peer_port %d: %w", cfg.PeerPort, err), m.transport.Shutdown())
	}
	return nil
}

// Ports returns the ports that were bound. The node's row must name them.
func (m *Mesh) Ports() (gossip, peer uint16) {
	return m.transport.Addr().Port(), transport.Port(m.listener)
}

func (m *Mesh) contact() wire.Contact {
	gossip, peer := m.Ports()
	return wire.Contact{Addr: m.cfg.Advertise.AsSlice(), GossipPort: gossip, PeerPort: peer}
}

// Close releases the ports of a mesh that will not be run. Run does so by itself.
func (m *Mesh) Close() error {
	_ = m.listener.Close() // fails only when closed already
	return m.transport.Shutdown()
}

// Run replicates until ctx ends, and may be called once. The node says no
// goodbye, so that a quick restart goes unnoticed.
func (m *Mesh) Run(ctx context.Context) error {
	if err := m.foundKey(); err != nil {
		return errors.Join(err, m.Close())
	}
	list, err := memberlist.Create(m.memberlistConfig())
	if err != nil {
		return errors.Join(fmt.Errorf("start memberlist: %w", err), m.Close())
	}
	m.list.Store(list)
	m.tasks.Open(ctx)
	for _, loop := range m.loops {
		m.tasks.Go(loop)
	}
	<-ctx.Done()
	err = errors.Join(list.Shutdown(), m.Close())
	m.tasks.Wait()
	if _, native := m.cfg.Network.(*network.System); !native {
		outwait(list)
	}
	return err
}

// beatInterval is the period of all that a node does at rest.
const beatInterval = time.Second

// beat is the one timer that runs at rest.
func (m *Mesh) beat(ctx context.Context) {
	for ok := true; ok; ok = task.Sleep(ctx, task.Jitter(beatInterval)) {
		m.roster.Age()
		m.watch()
		m.sendDigest()
		m.seekLost()
		m.considerRound()
	}
}

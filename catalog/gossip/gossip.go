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
// This package only wires the parts together. Each owns its state, and imports
// only those above it:
//
//	internal/datagram   datagrams, on memberlist, which encrypts them and detects failures
//	peer                calls between members, over mTLS
//	internal/session    both of these, for workers that accept no connection
//	membership          who is a member, who is live, and how far behind
//	internal/tombstone  the collection of tombstones
//	antientropy         digests and syncs
//	broadcast           pushes, gaps, and waiting for a write
//	internal/pages      the spread of activity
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
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/antientropy"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/broadcast"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/keyring"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/pages"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/session"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/tombstone"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/transport"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// The files that gossip keeps in [Config.Dir].
const (
	KeyFile   = "gossip.key"
	PeersFile = "peers.json"
	copyFile  = "copy.json"
)

// tickInterval is the period of all that a node does at rest.
const tickInterval = time.Second

// Config is what a [Node] needs. Self, Store and Dir are required, and Advertise or OutboundOnly.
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

	// OutboundOnly makes a worker bind no port. It keeps sessions to writers instead, in its Region if it can.
	OutboundOnly bool
	Region       string

	// Enrol serves a handshaken client of [peer.JoinProtocol]. The connection is
	// closed when it returns. With nil, such clients are refused.
	Enrol func(context.Context, *tls.Conn)
	// Acted returns once this node's edge and forwarder have acted on the change
	// feed up to cursor. With nil, a write counts as acted on once it is stored.
	Acted func(ctx context.Context, cursor int64) error
	// Redo has a writer make a change that all writers have lost, and that closed
	// one of this node's sandboxes. A confined worker must have it.
	Redo func(context.Context, catalog.Edit) error

	Now     func() time.Time // the wall clock, which is only reported; nil is time.Now
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// A Node is one member's part in replication. It and its parts are safe for concurrent use.
type Node struct {
	Members   *membership.Tracker
	PortCheck *membership.PortCheck
	CopyCheck *membership.CopyCheck
	Removals  *antientropy.Removals
	Calls     *peer.Calls
	Sync      *antientropy.Syncer
	Receiver  *broadcast.Receiver
	Waiter    *broadcast.Waiter

	cfg      Config
	metrics  *metrics.Set
	tasks    task.Group
	roster   *roster.Roster
	keys     *keyring.Ring
	socket   *datagram.Socket
	listener net.Listener
	port     *peer.Port
	carrier  *session.Carrier // nil if the node is outbound-only
	worker   *session.Worker  // nil unless it is

	rejoiner  *membership.Rejoiner
	collector *tombstone.Collector
	comparer  *antientropy.Comparer
	pusher    *broadcast.Pusher
	pages     *pages.Spreader
}

// New binds the node's ports and loads its keys. Nothing is sent before [Node.Run].
func New(cfg Config) (n *Node, err error) {
	if cfg.Self == nil || cfg.Store == nil || cfg.Dir == "" || !cfg.Advertise.IsValid() && !cfg.OutboundOnly {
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
	n = &Node{cfg: cfg, metrics: metrics.New(cfg.Log), roster: roster.New()}
	if n.keys, err = keyring.Open(filepath.Join(cfg.Dir, KeyFile), cfg.Self); err != nil {
		return nil, err
	}
	if err := n.listen(); err != nil {
		return nil, err
	}
	if err := n.wire(); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

func (n *Node) listen() (err error) {
	cfg := n.cfg
	datagrams := datagram.Config{Self: cfg.Self, Keys: n.keys, Roster: n.roster, Metrics: n.metrics}
	addr := roster.SessionAddr(roster.IDOf(cfg.Self.Key))
	contact := wire.Contact{Addr: addr.Addr().AsSlice(), GossipPort: addr.Port(), PeerPort: addr.Port()}
	if !cfg.OutboundOnly {
		if datagrams.Transport, err = transport.Listen(cfg.Network, cfg.Bind, cfg.Advertise, cfg.GossipPort); err != nil {
			return fmt.Errorf("gossip.port %d: %w", cfg.GossipPort, err)
		}
		if n.listener, err = cfg.Network.Listen(context.Background(), "tcp", transport.ListenAddr(cfg.Bind, cfg.PeerPort)); err != nil {
			return errors.Join(fmt.Errorf("gossip.peer_port %d: %w", cfg.PeerPort, err), datagrams.Transport.Shutdown())
		}
		contact = wire.Contact{Addr: cfg.Advertise.AsSlice(), GossipPort: datagrams.Transport.Addr().Port(), PeerPort: network.PortOf(n.listener)}
	}
	n.socket = datagram.New(datagrams)
	n.port = peer.NewPort(peer.Config{
		Self: cfg.Self, Network: cfg.Network, Listener: n.listener, Keys: n.keys, Enrol: cfg.Enrol, Metrics: n.metrics,
		Contact: contact, Removals: cfg.Store.Replica(),
	})
	return nil
}

func (n *Node) wire() (err error) {
	self, store, history := n.cfg.Self, n.cfg.Store, new(antientropy.History)
	n.Calls = peer.NewCalls(n.port, n.roster)
	tracking := membership.Config{
		Self: self, Store: store, Network: n.cfg.Network, Roster: n.roster, Socket: n.socket, Port: n.port,
		Tasks: &n.tasks, Now: n.cfg.Now, Metrics: n.metrics, OutboundOnly: n.cfg.OutboundOnly,
		Held: func(digest [16]byte) bool { return digest == store.Replica().Digest() || history.Has(digest) },
	}
	if n.Members, err = membership.NewTracker(tracking); err != nil {
		return err
	}
	n.PortCheck, n.CopyCheck = membership.NewPortCheck(n.Members), membership.NewCopyCheck(tracking, filepath.Join(n.cfg.Dir, copyFile))
	introduced := n.wireSessions()
	n.rejoiner = membership.NewRejoiner(n.Members, filepath.Join(n.cfg.Dir, PeersFile), n.cfg.Seeds)
	n.collector = tombstone.New(tombstone.Config{
		Self: self, Store: store, Roster: n.roster, Port: n.port, Members: n.Members, Tasks: &n.tasks, Metrics: n.metrics,
	})
	syncing := antientropy.Config{
		Self: self, Store: store, Roster: n.roster, Keys: n.keys, Socket: n.socket, Port: n.port, Members: n.Members,
		Rejoiner: n.rejoiner, Collector: n.collector, History: history, Tasks: &n.tasks, Metrics: n.metrics, Redo: n.cfg.Redo,
	}
	n.Removals = antientropy.NewRemovals(syncing)
	n.Sync = antientropy.NewSyncer(syncing, n.Removals)
	n.comparer = antientropy.NewComparer(n.Sync)
	n.rejoiner.Met = n.comparer.Met
	pushing := broadcast.Config{
		Self: self, Replica: store.Replica(), Roster: n.roster, Socket: n.socket, Introduced: introduced,
		Removals: n.Removals, Syncer: n.Sync, History: history, Tasks: &n.tasks, Metrics: n.metrics,
	}
	n.pusher, n.Receiver = broadcast.NewPusher(pushing), broadcast.NewReceiver(pushing)
	n.Waiter = broadcast.NewWaiter(n.Receiver, n.cfg.Acted)
	n.pages = pages.New(pages.Config{
		Self: self, Store: store, Roster: n.roster, Socket: n.socket, Port: n.port, Introduced: introduced,
		RemovalsKnown: n.Removals.Known(), Tasks: &n.tasks, Metrics: n.metrics,
	})

	n.metrics.Gauge("members", "Members of the mesh, this node included.", func() int { return n.roster.Count(roster.Any) + 1 })
	n.metrics.Gauge("live_members", "Members that are live, this node included.", func() int { return n.roster.Count(roster.Live) + 1 })
	n.metrics.Gauge("key_epoch", "Epoch of the newest gossip key.", func() int { return int(n.keys.ID().Epoch) })
	n.metrics.Gauge("queued_bytes", "Pushed batches that wait for the disk.", n.Receiver.Queued)
	return n.metrics.Register(n.cfg.Metrics)
}

// wireSessions returns a channel that is closed once the node knows the members, and can send to them.
func (n *Node) wireSessions() <-chan struct{} {
	cfg := session.Config{
		Self: n.cfg.Self, Region: n.cfg.Region, Roster: n.roster, Socket: n.socket, Port: n.port, Tasks: &n.tasks, Metrics: n.metrics, Ready: n.cfg.Store.Ready,
	}
	const help = "Open sessions between this node and outbound-only workers, or on one of those, writers."
	if !n.cfg.OutboundOnly {
		n.carrier = session.NewCarrier(cfg)
		n.metrics.Gauge("sessions", help, n.carrier.Sessions)
		return n.Members.Introduced()
	}
	n.worker = session.NewWorker(cfg, n.Members.Introduced(), n.CopyCheck.FoundBy)
	n.metrics.Gauge("sessions", help, func() int {
		names, _ := n.worker.Carriers()
		return len(names)
	})
	return n.worker.Connected()
}

// Ports returns the ports that were bound, or zeros if the node is outbound-only. Its row must name them.
func (n *Node) Ports() (gossip, peer uint16) {
	if n.cfg.OutboundOnly {
		return 0, 0
	}
	return n.socket.Addr().Port(), network.PortOf(n.listener)
}

// Close releases the ports of a node that will not be run. Run does so by itself.
func (n *Node) Close() error {
	if n.listener != nil {
		_ = n.listener.Close() // fails only when closed already
	}
	return n.socket.Close()
}

// Run replicates until ctx ends, and may be called once. The node says no
// goodbye, so that a quick restart goes unnoticed. It fails with
// [membership.ErrCopy] if an older copy of this node is running elsewhere.
func (n *Node) Run(ctx context.Context) error {
	if err := n.foundKey(); err != nil {
		return errors.Join(err, n.Close())
	}
	if err := n.socket.Start(n.Members); err != nil {
		return errors.Join(err, n.Close())
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	n.tasks.Open(ctx)
	for _, loop := range []func(context.Context){
		n.port.Run, n.Members.Run, n.rejoiner.Run, n.pusher.Run, n.Receiver.Run, n.Waiter.Run, n.pages.Run, n.tick,
		func(ctx context.Context) { n.keys.Run(ctx, n.cfg.Log, n.Sync.SpreadNews) },
	} {
		n.tasks.Go(loop)
	}
	if n.worker != nil {
		n.tasks.Go(n.worker.Run)
	}
	err := n.CopyCheck.Run(ctx)
	stop()
	err = errors.Join(err, n.Close())
	n.tasks.Wait()
	// memberlist's last probe touches nothing any more, but a synctest bubble may
	// not end under it. On a real network the wait would only be downtime.
	if _, native := n.cfg.Network.(*network.System); !native {
		time.Sleep(n.socket.Linger())
	}
	return err
}

// tick is the one timer that runs at rest.
func (n *Node) tick(ctx context.Context) {
	for ok := true; ok; ok = wait.Sleep(ctx, wait.Jitter(tickInterval)) {
		if n.carrier != nil {
			n.carrier.Tick()
		}
		n.Members.Tick()
		n.Removals.Tick()
		n.comparer.Tick()
		n.Sync.Tick()
		n.rejoiner.Tick()
		n.collector.Tick()
		n.CopyCheck.Tick()
		n.PortCheck.Tick()
		if n.PortCheck.Blocked() != (membership.Blocked{}) || n.Members.Deaf() {
			n.Sync.Offer()
		}
	}
}

// RotateKey replaces the gossip key, on a control node. The removed members are
// never handed the new key, and within 30 s nobody accepts the old one. Other
// members notice nothing; one that is down fetches the key when it returns.
func (n *Node) RotateKey(removed ...identity.Key) error {
	if err := n.keys.Rotate(removed, time.Now()); err != nil {
		return err
	}
	return n.keys.Save()
}

// foundKey draws the mesh's first key, on a control node that has none and nobody to ask.
func (n *Node) foundKey() error {
	if n.keys.ID().Epoch > 0 || n.cfg.Self.Authority == nil || !n.cfg.Store.Ready() || n.roster.Count(roster.Any) > 0 {
		return nil
	}
	return n.RotateKey()
}

// Package membership knows who is in the mesh, and what this node has seen of each member.
//
// The [Tracker] follows the catalog's nodes and pings them. The [Rejoiner] looks
// for the members that this node has lost. Every figure that they report carries
// the time of its evidence, and is unknown without any.
package membership

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unique"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// maxSingleLookups is how many changed members are read one by one, before reading all is cheaper.
	maxSingleLookups = 128
	// followRetry is the pause after the catalog could not be read.
	followRetry = time.Second
)

// Config is what the parts of this package need.
type Config struct {
	Self    *identity.Self
	Store   *catalog.Store
	Network network.Network
	Held    func(digest [16]byte) bool // whether this node holds all that a digest stands for
	Roster  *roster.Roster
	Socket  *datagram.Socket
	Port    *peer.Port
	Tasks   *task.Group
	Now     func() time.Time // the wall clock
	Metrics *metrics.Set

	OutboundOnly bool // this node has no port to check
}

// A Member is a node of the mesh, as this node sees it.
type Member struct {
	Name     string
	Key      identity.Key
	Roles    identity.Roles
	ReadOnly bool
	Live     bool
	Since    time.Time // when Live last changed, or the member was first seen

	RTT   time.Duration // 0 until measured, and for this node
	RTTAt time.Time     // when it was measured
	Lag   uint64        // how many writes it was behind this node
	LagAt time.Time     // when it said so; zero if it never has

	// Only [Tracker.Survey] sets these two.
	Answered    bool          // it answered the survey's ping
	ClockOffset time.Duration // how far its wall clock is ahead of this node's
}

// A Tracker keeps the roster true. It is safe for concurrent use.
type Tracker struct {
	cfg        Config
	started    time.Time
	introduced chan struct{}
	edited     wait.Signal // the catalog's nodes have changed
	joins      *task.Slots[netip.AddrPort]
	hearing    hearing
	level      atomic.Int64 // the mesh's, when all members were last read

	mu      sync.Mutex // guards what follows
	surveys map[*survey]bool
	trouble error // why the last attempt to reach a peer failed; nil after a success
}

// NewTracker returns a tracker whose roster holds the catalog's current members.
func NewTracker(cfg Config) (*Tracker, error) {
	t := &Tracker{
		cfg: cfg, started: time.Now(), introduced: make(chan struct{}), edited: wait.NewSignal(),
		joins: task.NewSlots[netip.AddrPort](cfg.Tasks, 1), surveys: map[*survey]bool{},
	}
	t.hearing.heard = t.started
	datagram.HandleMember(cfg.Socket, wire.KindPing, t.onPing)
	datagram.HandleMember(cfg.Socket, wire.KindPong, t.onPong)
	return t, t.Load()
}

// List returns the current members in order of name, this node among them.
func (t *Tracker) List() []Member {
	others, self := t.cfg.Roster.Select(roster.Any), t.cfg.Self
	members := append(make([]Member, 0, len(others)+1), Member{
		Name: self.Name, Key: self.Key, Roles: self.Roles, ReadOnly: self.ReadOnly, Live: true, Since: t.started,
	})
	for _, o := range others {
		members = append(members, Member{
			Name: o.Name, Key: o.Key, Roles: o.Roles, ReadOnly: o.ReadOnly, Live: o.Live, Since: o.Since,
			RTT: o.RTT, RTTAt: o.RTTAt, Lag: o.Lag, LagAt: o.LagAt,
		})
	}
	slices.SortFunc(members, func(a, b Member) int { return cmp.Compare(a.Name, b.Name) })
	return members
}

// Live reports whether a member's node service answers. An edge notices within
// 7 s that a nearby member has stopped; see docs/internals/replication.md for the rest.
func (t *Tracker) Live(name string) bool {
	member, _ := t.cfg.Roster.Named(name)
	return member.Live || name == t.cfg.Self.Name
}

// Answers reports whether a member takes a call now. Unlike [Tracker.Live] it rests on nobody else's word.
func (t *Tracker) Answers(ctx context.Context, name string) bool {
	member, known := t.cfg.Roster.Named(name)
	if !known {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, callbackTimeout)
	defer cancel()
	conn, err := t.cfg.Port.DialMember(ctx, member.Peer)
	if err != nil {
		return false
	}
	defer conn.Close()
	_ = conn.Call(callHello, nil) // the handshake was the proof; this spares the member a broken call
	return true
}

// RTT returns the round trip to a member, and whether it has been measured.
func (t *Tracker) RTT(name string) (time.Duration, bool) {
	member, _ := t.cfg.Roster.Named(name)
	return member.RTT, member.RTT > 0 || name == t.cfg.Self.Name
}

// Changed returns a channel that is closed when the members or their liveness
// next change, or on an edge their round trips. Take it before reading them.
func (t *Tracker) Changed() <-chan struct{} { return t.cfg.Roster.Changed() }

// Introduced returns a channel that is closed once the catalog is synced and its members are in the roster.
func (t *Tracker) Introduced() <-chan struct{} { return t.introduced }

// Run keeps the roster in step with the catalog's nodes, until ctx ends.
func (t *Tracker) Run(ctx context.Context) {
	store, introduce := t.cfg.Store, sync.OnceFunc(func() { close(t.introduced) })
	for ok := true; ok; ok = wait.Sleep(ctx, followRetry) {
		following, fail := context.WithCancelCause(ctx)
		err := store.Reader().Follow(following, store.Wait, func(changes []catalog.Change) {
			if err := t.update(changes); err != nil {
				fail(err)
			} else if store.Ready() {
				introduce()
			}
		})
		fail(err)
		if ctx.Err() == nil {
			t.cfg.Metrics.Log.Error("cannot read the members from the catalog", "error", context.Cause(following))
		}
	}
}

func (t *Tracker) update(changes []catalog.Change) error {
	var names []string
	for _, change := range changes {
		if change.Table == catalog.Nodes {
			names = append(names, change.Key)
		}
		if change.Table == catalog.Everything || len(names) > maxSingleLookups {
			return t.Load()
		}
	}
	if !slices.ContainsFunc(changes, func(c catalog.Change) bool { return c.Table == catalog.Nodes || c.Table == catalog.Records }) {
		return nil
	}
	level, err := t.cfg.Store.Reader().Level()
	if err != nil || level != catalog.Level(t.level.Load()) {
		return t.Load()
	}
	for _, name := range names {
		switch node, err := t.cfg.Store.Reader().Node(name); {
		case errors.Is(err, catalog.ErrNotFound):
			t.cfg.Roster.Remove(name)
		case err != nil:
			return err
		default:
			t.put(node, level)
		}
		t.edited.Raise()
	}
	return nil
}

// Load reads all members from the catalog, for a caller that cannot wait for the change feed.
func (t *Tracker) Load() error {
	nodes, err := t.cfg.Store.Reader().Nodes()
	if err != nil {
		return fmt.Errorf("read the members: %w", err)
	}
	level, err := t.cfg.Store.Reader().Level()
	if err != nil {
		return fmt.Errorf("read the mesh's level: %w", err)
	}
	t.level.Store(int64(level))
	current := make(map[string]bool, len(nodes))
	for _, node := range nodes {
		current[node.Name] = true
		t.put(node, level)
	}
	for _, gone := range t.cfg.Roster.Select(func(p *roster.Peer, _ bool) bool { return !current[p.Name] }) {
		t.cfg.Roster.Remove(gone.Name)
	}
	t.edited.Raise()
	return nil
}

func (t *Tracker) put(node catalog.Node, level catalog.Level) {
	if node.Key == t.cfg.Self.Key {
		return
	}
	p := roster.Peer{
		Key:        node.Key,
		Name:       strings.Clone(node.Name), // or it would keep the whole row in memory
		Region:     unique.Make(node.Region).Value(),
		Addr:       node.Advertise,
		GossipPort: node.GossipPort,
		PeerPort:   node.PeerPort,
		Roles:      node.Roles,
		ReadOnly:   node.ReadOnly,
		Outdated:   node.Level < level,
	}
	// Whatever a row says, no member gets another's session address.
	if node.OutboundOnly || p.Outbound() {
		addr := roster.SessionAddr(p.ID())
		p.Addr, p.GossipPort, p.PeerPort = addr.Addr(), addr.Port(), addr.Port()
	}
	t.cfg.Roster.Put(p)
}

// NoteAttempt keeps the outcome of an attempt to reach a peer, for [Tracker.Trouble].
// Word of this node's removal stands until a peer takes a call again.
func (t *Tracker) NoteAttempt(err error) {
	t.mu.Lock()
	if err == nil || !errors.Is(t.trouble, peer.ErrRemoved) {
		t.trouble = err
	}
	t.mu.Unlock()
	switch {
	case err == nil:
	case t.cfg.Store.Ready() && !errors.Is(err, peer.ErrRemoved):
		t.cfg.Metrics.Log.Debug("cannot reach a peer", "error", err)
	default:
		t.cfg.Metrics.Warn("cannot reach the mesh", err)
	}
}

// Trouble returns why the last attempt to reach a peer failed, or nil if it did not.
func (t *Tracker) Trouble() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.trouble
}

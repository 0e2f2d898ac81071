package antientropy

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	callSigned  = "signed"
	callRemoval = "removal"

	// maxAsking bounds the members that a starting node asks at once; each may be a dead address.
	maxAsking = 16
	// findMovedAfter is how long it waits for the others at the addresses that it knows.
	findMovedAfter = 2 * peer.ConnectTimeout
	// maxSignedSends bounds the answers under way. Most are one frame, but a whole mesh may start at once.
	maxSignedSends = 64
	// maxDelivering bounds the members that are being handed a removal, and deliverPause spaces the tries of one.
	maxDelivering = 128
	deliverPause  = 300 * time.Millisecond
)

// ErrRemovalsUnknown means that the node has not yet learnt who was removed while it was down.
var ErrRemovalsUnknown = errors.New("this node takes no writes from others until it knows who was removed while it was down: " +
	"a control node, two members or all the others must answer")

// Removals sees to it that a node knows of a removal before the removed member can use its ignorance.
//
// Routes are unsigned. Once a member has taken one from a removed writer, it passes
// it on as its own word, and nobody can tell. So a node that starts takes no route
// until it has fetched the removals of enough members that one of them is honest and
// up to date. A node that runs is handed each new removal, and confirms it.
type Removals struct {
	cfg     Config
	asking  *task.Slots[netip.AddrPort]
	known   chan struct{}
	started time.Time

	mu      sync.Mutex
	sources map[netip.AddrPort]identity.Member // that have sent theirs; nil once known is closed
}

// NewRemovals returns the part, which answers calls once the port runs.
func NewRemovals(cfg Config) *Removals {
	r := &Removals{
		cfg: cfg, asking: task.NewSlots[netip.AddrPort](cfg.Tasks, maxAsking),
		started: time.Now(), known: make(chan struct{}), sources: map[netip.AddrPort]identity.Member{},
	}
	cfg.Port.Handle(callSigned, maxSignedSends, func(ctx context.Context, _ identity.Member, request []byte, s wire.Stream) error {
		return cfg.Store.Replica().SendSigned(ctx, request, s.Write)
	})
	cfg.Port.Handle(callRemoval, maxSignedSends, func(ctx context.Context, _ identity.Member, proof []byte, s wire.Stream) error {
		return s.Write(wire.Marshal(cfg.Store.Replica().TakeRemoval(ctx, proof) == nil))
	})
	r.judge()
	return r
}

// Known returns a channel that is closed once the node may take routes from others.
func (r *Removals) Known() <-chan struct{} { return r.known }

// Unknown reports whether that channel is still open.
func (r *Removals) Unknown() bool {
	select {
	case <-r.known:
		return false
	default:
		return true
	}
}

// Await gives the removals a little time to become known, and otherwise fails with [ErrRemovalsUnknown].
func (r *Removals) Await(ctx context.Context) error {
	if !r.Unknown() {
		return nil
	}
	select {
	case <-r.known:
		return nil
	case <-time.After(peer.ConnectTimeout):
	case <-ctx.Done():
	}
	return ErrRemovalsUnknown
}

// Tick asks a control node and two others, for as long as that is needed.
func (r *Removals) Tick() {
	if r.judge() {
		return
	}
	asked := map[netip.AddrPort]bool{}
	r.mu.Lock()
	for addr := range r.sources {
		asked[addr] = true
	}
	r.mu.Unlock()
	if time.Since(r.started) > findMovedAfter {
		for addr := range asked {
			r.findMoved(addr)
		}
	}
	for _, roles := range []identity.Roles{identity.Control, 0, 0} {
		member, ok := r.cfg.Roster.Pick(func(p *roster.Peer, _ bool) bool { return p.Roles&roles == roles && !asked[p.PeerAddr()] })
		if ok {
			asked[member.PeerAddr()] = true
			r.ask(member.PeerAddr())
		}
	}
}

// findMoved fetches the members' rows from one that has answered. The others may be at new addresses,
// and cannot say so to a node that accepts no connection. Each row is signed by its member, and is no route.
func (r *Removals) findMoved(addr netip.AddrPort) {
	r.asking.Go(addr, func(ctx context.Context) {
		if _, err := r.fetch(ctx, addr, catalog.OnlyMembers); err != nil {
			r.cfg.Metrics.Log.Debug("cannot sync the members", "peer", addr, "error", err)
		}
		wait.Sleep(ctx, signedPause)
	})
}

// ask fetches the removals of the member at addr in the background, if that is still needed.
func (r *Removals) ask(addr netip.AddrPort) {
	r.mu.Lock()
	_, answered := r.sources[addr]
	r.mu.Unlock()
	if answered || !r.Unknown() {
		return
	}
	r.asking.Go(addr, func(ctx context.Context) {
		from, err := r.fetch(ctx, addr, catalog.OnlyRemovals)
		// The first release has no such call, and a mesh that is being upgraded must go on.
		if err != nil && !errors.Is(err, peer.ErrUnknownCall) {
			if ctx.Err() == nil {
				r.cfg.Members.NoteAttempt(err)
			}
			return
		}
		r.mu.Lock()
		if r.sources != nil {
			r.sources[addr] = from
		}
		r.mu.Unlock()
		r.judge()
	})
}

// fetch takes the signed rows in which the member at addr differs from this node.
func (r *Removals) fetch(ctx context.Context, addr netip.AddrPort, scope catalog.Scope) (from identity.Member, err error) {
	conn, err := r.cfg.Port.Dial(ctx, addr)
	if err != nil {
		return from, err
	}
	defer conn.Close()
	replica := r.cfg.Store.Replica()
	if err := conn.Call(callSigned, replica.SignedRequest(scope)); err != nil {
		return conn.Peer, err
	}
	_, err = replica.ReceiveSigned(ctx, conn.Peer, scope, conn.Read)
	return conn.Peer, err
}

// judge closes known if enough members have answered, and reports whether it is closed.
func (r *Removals) judge() bool {
	if !r.Unknown() {
		return true
	}
	s := standing{
		self: r.cfg.Self.Member, ready: r.cfg.Store.Ready(), others: r.cfg.Roster.Select(roster.Any),
		trustsSeeds: r.cfg.Rejoiner.Newcomer() && time.Since(r.started) >= peer.ConnectTimeout,
		remembered:  r.cfg.Rejoiner.Remembered(), sources: map[netip.AddrPort]identity.Member{},
	}
	r.mu.Lock()
	maps.Copy(s.sources, r.sources)
	r.mu.Unlock()
	maps.DeleteFunc(s.sources, func(_ netip.AddrPort, source identity.Member) bool { return r.cfg.Port.Admit(source) != nil })
	if !s.enough() {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.sources != nil {
		r.sources = nil
		close(r.known)
	}
	return true
}

// standing is what a starting node has heard.
type standing struct {
	self       identity.Member
	ready      bool // its catalog is its own, and neither new, lost nor restored
	others     []roster.Member
	remembered []netip.AddrPort // all that it knows of the others, if it has no catalog
	sources    map[netip.AddrPort]identity.Member

	// trustsSeeds is for a node that has just joined, once its control node has had time to answer.
	// That node vouched for the seeds when it admitted this one.
	trustsSeeds bool
}

func (s standing) enough() bool {
	answered := map[identity.Key]bool{}
	for _, source := range s.sources {
		if source.Roles.Has(identity.Control) {
			return true
		}
		answered[source.Key] = true
	}
	otherControl := slices.ContainsFunc(s.others, func(m roster.Member) bool { return m.Roles.Has(identity.Control) })
	switch {
	case len(answered) >= 2:
		return true
	case s.ready && s.self.Roles.Has(identity.Control) && !otherControl:
		return true // nobody else can have signed one
	case !s.ready && len(answered) == 0:
		return false
	case s.ready || len(s.others) > 0:
		return !slices.ContainsFunc(s.others, func(m roster.Member) bool { return !answered[m.Key] })
	case s.trustsSeeds:
		return slices.ContainsFunc(s.remembered, func(addr netip.AddrPort) bool { return answered[s.sources[addr].Key] })
	}
	return !slices.ContainsFunc(s.remembered, func(addr netip.AddrPort) bool { return !answered[s.sources[addr].Key] })
}

// Deliver hands every member the removal of a key, until ctx ends. It names those that have not
// confirmed it, which may go on taking the removed member's writes for as long as they run cut off.
func (r *Removals) Deliver(ctx context.Context, key identity.Key) (unconfirmed []string, err error) {
	proof, write, err := r.cfg.Store.Replica().Removal(key)
	if err != nil {
		return nil, err
	}
	members := r.cfg.Roster.Select(func(p *roster.Peer, _ bool) bool { return p.Key != key })
	confirmed := make([]bool, len(members))
	var calls errgroup.Group
	calls.SetLimit(maxDelivering)
	for i, member := range members {
		if !member.Live {
			continue
		}
		calls.Go(func() error {
			for ok := true; ok && !confirmed[i]; ok = confirmed[i] || wait.Sleep(ctx, deliverPause) {
				confirmed[i], _ = r.deliver(ctx, member, proof, write) // the name is what the caller can act on
			}
			return nil
		})
	}
	_ = calls.Wait() // none fails
	for i, member := range members {
		if !confirmed[i] {
			unconfirmed = append(unconfirmed, member.Name)
		}
	}
	slices.Sort(unconfirmed)
	return unconfirmed, nil
}

func (r *Removals) deliver(ctx context.Context, to roster.Member, proof []byte, write catalog.Stamp) (stored bool, err error) {
	conn, err := r.cfg.Port.DialMember(ctx, to.Peer)
	if err != nil {
		return false, err
	}
	stored, err = peer.Ask[bool](conn, callRemoval, proof)
	if errors.Is(err, peer.ErrUnknownCall) { // the first release gets it by push, and can only show its vector
		theirs, _, err := r.cfg.Collector.VectorOf(ctx, to)
		return theirs.Has(write.Origin, write.Number), err
	}
	return stored, err
}

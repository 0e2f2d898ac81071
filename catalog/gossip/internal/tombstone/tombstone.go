// Package tombstone finds out which deletes every member has seen, so that their tombstones can go.
package tombstone

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	callVector = "vector"
	callFloor  = "floor"

	// maxAnswers bounds the vectors and the floors that are being sent at once.
	maxAnswers = 8

	// A round costs a call to every member, so larger meshes run them less often.
	roundInterval  = 20 * time.Second
	roundPerMember = 500 * time.Millisecond
	// maxGathering bounds a round's calls under way.
	maxGathering = 16
	// A node collects only once it holds all that the writers did. It waits for that so often, for so long.
	collectTries = 5
	collectPause = time.Second
)

// Config is what a [Collector] needs.
type Config struct {
	Self    *identity.Self
	Store   *catalog.Store
	Roster  *roster.Roster
	Port    *peer.Port
	Members *membership.Tracker
	Tasks   *task.Group
	Metrics *metrics.Set
}

// A Collector raises a node's floor. It is safe for concurrent use.
//
// The live writer with the lowest ID gathers every member's vector, and collects
// under their minimum. Its digests then show a higher floor, which the others
// fetch from it and from each other. Two gatherers at once do no harm.
type Collector struct {
	cfg     Config
	replica *catalog.Replica
	floors  floors
	work    *task.Slots[string] // one round and one fetch at a time
	next    time.Time           // used only by Tick

	mu    sync.Mutex
	round *round // nil unless this node is gathering
}

// A round stays open until each member has answered once, so members need not all be up at the same time.
type round struct {
	all      vector.Vector // what every member that answered holds
	writers  vector.Vector // what any writer that answered holds
	answered map[roster.ID]bool
	tried    bool // every member has been asked at least once
}

func (r *round) add(from roster.ID, readOnly bool, v vector.Vector) {
	r.all = vector.Intersect(r.all, v)
	if !readOnly {
		r.writers = vector.Union(r.writers, v)
	}
	r.answered[from] = true
}

// New returns a collector, which answers calls once the port runs.
func New(cfg Config) *Collector {
	c := &Collector{cfg: cfg, replica: cfg.Store.Replica(), work: task.NewSlots[string](cfg.Tasks, 2), next: time.Now().Add(roundInterval)}
	c.Measure()
	cfg.Port.Handle(callVector, maxAnswers, c.serveVector)
	cfg.Port.Handle(callFloor, maxAnswers, c.serveFloor)
	return c
}

// Height is how many writes lie under the floor.
func (c *Collector) Height() uint64 { return c.floors.newest().height }

// Measure brings Height up to date, after something else may have raised the floor.
func (c *Collector) Measure() { c.floors.note(c.replica.Floor) }

// Tick starts or resumes a round, if it is time and this node's job.
func (c *Collector) Tick() {
	if time.Now().Before(c.next) {
		return
	}
	c.next = time.Now().Add(roundInterval + time.Duration(c.cfg.Roster.Count(roster.Any))*roundPerMember)
	self := roster.IDOf(c.cfg.Self.Key)
	earlier := c.cfg.Roster.Count(func(p *roster.Peer, live bool) bool { return live && !p.ReadOnly && p.ID().Compare(self) < 0 })
	gatherer := earlier == 0 && !c.cfg.Self.ReadOnly && c.cfg.Store.Ready()
	c.work.Go(callVector, func(ctx context.Context) {
		if !gatherer {
			c.setRound(nil)
		} else if err := c.runRound(ctx); err != nil && ctx.Err() == nil {
			c.cfg.Metrics.Warn("cannot collect tombstones", err)
		}
	})
}

func (c *Collector) setRound(r *round) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.round = r
}

func (c *Collector) runRound(ctx context.Context) error {
	if some, err := c.replica.Tombstones(ctx); err != nil || !some {
		c.setRound(nil)
		return err
	}
	digest, own := c.ownVector()
	c.mu.Lock()
	if c.round == nil {
		c.round = &round{all: own, writers: own, answered: map[roster.ID]bool{}}
	}
	r := c.round
	c.mu.Unlock()

	var calls errgroup.Group
	calls.SetLimit(maxGathering)
	for _, member := range c.unanswered(r) {
		if member.Live {
			calls.Go(func() error { return c.gather(ctx, r, member, digest, own) })
		}
	}
	if err := calls.Wait(); err != nil {
		c.cfg.Metrics.Log.Debug("a member did not give its vector", "error", err)
	}
	c.mu.Lock()
	r.tried = true
	c.mu.Unlock()

	// The writers may know of members that this node does not, so it first catches up with them.
	if !c.catchUp(ctx, r.writers) {
		return nil
	}
	if err := c.cfg.Members.Load(); err != nil || len(c.unanswered(r)) > 0 {
		return err
	}
	c.setRound(nil)
	return c.collect(ctx, r.all, r.writers)
}

// ownVector returns the vector, with its digest if it stood still for long enough to read both.
func (c *Collector) ownVector() (digest []byte, own vector.Vector) {
	before := c.replica.Digest()
	own = c.replica.Vector()
	if before == c.replica.Digest() {
		digest = before[:]
	}
	return digest, own
}

func (c *Collector) unanswered(r *round) []roster.Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cfg.Roster.Select(func(p *roster.Peer, _ bool) bool { return !r.answered[p.ID()] })
}

func (c *Collector) gather(ctx context.Context, r *round, member roster.Member, digest []byte, own vector.Vector) error {
	conn, err := c.cfg.Port.DialMember(ctx, member.Peer)
	if err != nil {
		return fmt.Errorf("%s: %w", member.Name, err)
	}
	theirs, err := c.floors.ask(conn, callVector, digest)
	if err != nil {
		return fmt.Errorf("%s: %w", member.Name, err)
	}
	if theirs.same {
		theirs.seen = own
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	r.add(member.ID(), member.ReadOnly, theirs.seen)
	return nil
}

// VectorOf asks a member for its vector, and whether it is ready. The first release never says that it is.
func (c *Collector) VectorOf(ctx context.Context, member roster.Member) (_ vector.Vector, ready bool, _ error) {
	conn, err := c.cfg.Port.DialMember(ctx, member.Peer)
	if err != nil {
		return nil, false, err
	}
	theirs, err := c.floors.ask(conn, callVector, nil)
	return theirs.seen, theirs.ready, err
}

func (c *Collector) serveVector(_ context.Context, _ identity.Member, request []byte, s wire.Stream) error {
	held, err := parseHeld(request)
	if err != nil {
		return err
	}
	if own := c.replica.Digest(); slices.Equal(own[:], held.Digest) {
		return s.Write(vectors{same: true}.encode(nil))
	}
	ready := c.replica.Ready() // first, so that it holds for the vector
	return s.Write(vectors{seen: c.replica.Vector(), ready: ready}.encode(c.floors.find(held.Floor)))
}

// serveFloor sends the node's vector as the writers' maximum, which it had to cover before it could collect.
func (c *Collector) serveFloor(_ context.Context, _ identity.Member, request []byte, s wire.Stream) error {
	held, err := parseHeld(request)
	if err != nil {
		return err
	}
	own := c.replica.Floor() // first, so that the vector is no older
	return s.Write(vectors{floor: own, seen: c.replica.Vector()}.encode(c.floors.find(held.Floor)))
}

// Fetch adopts the floor of the writer at addr, in the background.
func (c *Collector) Fetch(addr netip.AddrPort) {
	c.work.Go(callFloor, func(ctx context.Context) {
		conn, err := c.cfg.Port.Dial(ctx, addr)
		if err != nil {
			return // the next digest tries again
		}
		theirs, err := c.floors.ask(conn, callFloor, nil)
		// A peer that is in the middle of a full copy has a floor above its vector, and vouches for neither.
		if err != nil || conn.Peer.ReadOnly || !theirs.seen.Covers(theirs.floor) || !c.catchUp(ctx, theirs.seen) {
			return
		}
		if err := c.collect(ctx, theirs.floor, theirs.seen); err != nil && ctx.Err() == nil {
			c.cfg.Metrics.Warn("cannot collect tombstones", err)
		}
	})
}

// catchUp gives pushes and syncs a little time to bring all of v, and reports whether they did.
func (c *Collector) catchUp(ctx context.Context, v vector.Vector) bool {
	for try := 1; !c.replica.Vector().Covers(v); try++ {
		if try == collectTries || !wait.Sleep(ctx, collectPause) {
			return false
		}
	}
	return true
}

func (c *Collector) collect(ctx context.Context, all, writers vector.Vector) error {
	done, err := c.replica.Collect(ctx, all, writers)
	if done {
		c.cfg.Metrics.Collections.Inc()
		c.Measure()
	}
	return err
}

// HeldUpBy names the members that keep tombstones from being collected.
func (c *Collector) HeldUpBy() []string {
	if some, _ := c.replica.Tombstones(context.Background()); !some {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var names []string
	for _, member := range c.cfg.Roster.Select(func(p *roster.Peer, live bool) bool {
		return !live || c.round != nil && c.round.tried && !c.round.answered[p.ID()]
	}) {
		names = append(names, member.Name)
	}
	slices.Sort(names)
	return names
}

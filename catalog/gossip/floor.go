package gossip

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	callVector = "vector"
	callFloor  = "floor"

	// A round costs a call to every member, so larger meshes run them less often.
	roundInterval  = 20 * time.Second
	roundPerMember = 500 * time.Millisecond
	// maxGathering bounds a round's calls under way.
	maxGathering = 16
	// A node collects only once it holds all that the writers did. It waits for that so often, for so long.
	collectTries = 5
	collectPause = time.Second
)

// flooring is the state of the collection of tombstones.
//
// The live writer with the lowest ID gathers every member's vector, and collects
// under their minimum. Its digests then show a higher floor, which the others
// fetch from it and from each other. Two gatherers at once do no harm.
type flooring struct {
	height atomic.Uint64      // how many writes lie under the floor
	work   task.Slots[string] // one round and one fetch at a time
	next   time.Time          // used only by the beat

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
	if r.all = vector.Intersect(r.all, v); !readOnly {
		r.writers = vector.Union(r.writers, v)
	}
	r.answered[from] = true
}

func (m *Mesh) setUpFlooring() {
	m.flooring.work.Limit, m.flooring.next = 2, time.Now().Add(roundInterval)
	m.measureFloor()
	m.calls[callVector] = callHandler{serve: m.serveVector}
	m.calls[callFloor] = callHandler{slots: make(chan struct{}, maxSends), serve: m.serveFloor}
}

func (m *Mesh) measureFloor() { m.flooring.height.Store(vector.Vector{}.Lacks(m.replica.Floor())) }

// considerRound starts or resumes a round, if it is time and this node's job.
func (m *Mesh) considerRound() {
	f := &m.flooring
	if time.Now().Before(f.next) {
		return
	}
	f.next = time.Now().Add(roundInterval + time.Duration(m.roster.Count(roster.Any))*roundPerMember)
	earlier := m.roster.Count(func(p *roster.Peer, live bool) bool { return live && !p.ReadOnly && p.ID().Compare(m.id) < 0 })
	gatherer := earlier == 0 && !m.cfg.Self.ReadOnly && m.cfg.Store.Ready()
	f.work.Go(&m.tasks, callVector, func(ctx context.Context) {
		if !gatherer {
			f.setRound(nil)
		} else if err := m.runRound(ctx); err != nil && ctx.Err() == nil {
			m.warn("cannot collect tombstones", err)
		}
	})
}

func (f *flooring) setRound(r *round) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.round = r
}

func (m *Mesh) runRound(ctx context.Context) error {
	f := &m.flooring
	if some, err := m.replica.Tombstones(ctx); err != nil || !some {
		f.setRound(nil)
		return err
	}
	digest, own := m.ownVector()
	f.mu.Lock()
	if f.round == nil {
		f.round = &round{all: own, writers: own, answered: map[roster.ID]bool{}}
	}
	r := f.round
	f.mu.Unlock()

	var calls errgroup.Group
	calls.SetLimit(maxGathering)
	for _, member := range m.unanswered(r) {
		if member.Live {
			calls.Go(func() error { return m.gather(ctx, r, member, digest, own) })
		}
	}
	if err := calls.Wait(); err != nil {
		m.log.Debug("a member did not give its vector", "error", err)
	}
	f.mu.Lock()
	r.tried = true
	f.mu.Unlock()

	// The writers may know of members that this node does not, so it first catches up with them.
	if !m.catchUp(ctx, r.writers) {
		return nil
	}
	if err := m.loadMembers(); err != nil || len(m.unanswered(r)) > 0 {
		return err
	}
	f.setRound(nil)
	return m.collect(ctx, r.all, r.writers)
}

// ownVector returns the vector, with its digest if it stood still for long enough to read both.
func (m *Mesh) ownVector() (digest []byte, own vector.Vector) {
	before := m.replica.Digest()
	if own = m.replica.Vector(); before == m.replica.Digest() {
		digest = before[:]
	}
	return digest, own
}

func (m *Mesh) unanswered(r *round) []roster.Member {
	m.flooring.mu.Lock()
	defer m.flooring.mu.Unlock()
	return m.roster.Select(func(p *roster.Peer, _ bool) bool { return !r.answered[p.ID()] })
}

func (m *Mesh) gather(ctx context.Context, r *round, member roster.Member, digest []byte, own vector.Vector) error {
	reply, from, err := ask[wire.Vectors](ctx, m, member.PeerAddr(), callVector, digest)
	theirs := own
	if err == nil && !reply.Same {
		theirs, err = vector.Parse(reply.Vector)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", member.Name, err)
	}
	m.flooring.mu.Lock()
	defer m.flooring.mu.Unlock()
	r.add(roster.IDOf(from.Key), from.ReadOnly, theirs)
	return nil
}

func (m *Mesh) serveVector(_ context.Context, _ identity.Member, digest []byte, s wire.Stream) error {
	if own := m.replica.Digest(); slices.Equal(own[:], digest) {
		return s.Write(wire.Marshal(wire.Vectors{Same: true}))
	}
	return s.Write(wire.Marshal(wire.Vectors{Vector: m.replica.Vector().Append(nil)}))
}

// serveFloor sends the node's vector as the writers' maximum, which it had to cover before it could collect.
func (m *Mesh) serveFloor(_ context.Context, _ identity.Member, _ []byte, s wire.Stream) error {
	floor := m.replica.Floor()
	return s.Write(wire.Marshal(wire.Vectors{Floor: floor.Append(nil), Vector: m.replica.Vector().Append(nil)}))
}

// fetchFloor adopts the floor of the writer at addr, in the background.
func (m *Mesh) fetchFloor(addr netip.AddrPort) {
	m.flooring.work.Go(&m.tasks, callFloor, func(ctx context.Context) {
		reply, from, err := ask[wire.Vectors](ctx, m, addr, callFloor, nil)
		if err != nil || from.ReadOnly {
			return // the next digest tries again
		}
		floor, errFloor := vector.Parse(reply.Floor)
		writers, errVector := vector.Parse(reply.Vector)
		// A peer that is in the middle of a full copy has a floor above its vector, and vouches for neither.
		if err = errors.Join(errFloor, errVector); err == nil && writers.Covers(floor) && m.catchUp(ctx, writers) {
			err = m.collect(ctx, floor, writers)
		}
		if err != nil && ctx.Err() == nil {
			m.warn("cannot collect tombstones", err)
		}
	})
}

// catchUp gives pushes and syncs a little time to bring all of v, and reports whether they did.
func (m *Mesh) catchUp(ctx context.Context, v vector.Vector) bool {
	for try := 1; !m.replica.Vector().Covers(v); try++ {
		if try == collectTries || !task.Sleep(ctx, collectPause) {
			return false
		}
	}
	return true
}

func (m *Mesh) collect(ctx context.Context, all, writers vector.Vector) error {
	done, err := m.replica.Collect(ctx, all, writers)
	if done {
		m.metrics.collections.Inc()
		m.measureFloor()
	}
	return err
}

// heldUpBy names the members that keep tombstones from being collected.
func (m *Mesh) heldUpBy() []string {
	if some, _ := m.replica.Tombstones(context.Background()); !some {
		return nil
	}
	f := &m.flooring
	f.mu.Lock()
	defer f.mu.Unlock()
	var names []string
	for _, member := range m.roster.Select(func(p *roster.Peer, live bool) bool {
		return !live || f.round != nil && f.round.tried && !f.round.answered[p.ID()]
	}) {
		names = append(names, member.Name)
	}
	slices.Sort(names)
	return names
}

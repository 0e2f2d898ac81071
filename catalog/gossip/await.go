package gossip

import (
	"bytes"
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// awaitRepeat is how often a member that has not answered is asked again.
	awaitRepeat = 300 * time.Millisecond
	// awaitTime is how long a member works on one question; asking again renews it.
	awaitTime = 10 * time.Second
	// maxAwaited bounds the questions that a node works on at once.
	maxAwaited = 4096
)

// awaiting is the state of both ends of [Mesh.Await].
type awaiting struct {
	answering task.Slots[questionKey]

	mu    sync.Mutex
	asked map[uint64]*question
}

type questionKey struct {
	from roster.ID
	id   uint64
}

type question struct {
	pending  map[string]bool // guarded by awaiting.mu
	answered task.Signal
}

func (m *Mesh) setUpAwaiting() {
	m.awaiting.answering.Limit, m.awaiting.asked = maxAwaited, map[uint64]*question{}
	handleMember(m, wire.KindAwait, m.onAwait)
	handleMember(m, wire.KindActed, m.onActed)
}

// Await returns once every live edge and the workers concerned act on a write,
// or ctx ends. It names those that had not yet, and those that are not live.
func (m *Mesh) Await(ctx context.Context, write catalog.Result) (pending, unreachable []string) {
	concerned := func(name string, roles identity.Roles) bool {
		return roles.Has(identity.Edge) || slices.Contains(write.Workers, name)
	}
	var here sync.WaitGroup
	late := false
	if concerned(m.cfg.Self.Name, m.cfg.Self.Roles) {
		here.Go(func() { late = m.acted(ctx, write.Cursor) != nil })
	}
	members := m.roster.Select(func(p *roster.Peer, _ bool) bool { return concerned(p.Name, p.Roles) })
	silent := map[string]bool{}
	for runs := range slices.Chunk(runsOf(write.Stamps), wire.MaxRuns) {
		maps.Copy(silent, m.askAll(ctx, members, runs))
	}
	if here.Wait(); late {
		pending = append(pending, m.cfg.Self.Name)
	}
	for name := range silent {
		if m.Live(name) {
			pending = append(pending, name)
		} else {
			unreachable = append(unreachable, name)
		}
	}
	slices.Sort(pending)
	slices.Sort(unreachable)
	return pending, unreachable
}

func runsOf(stamps []catalog.Stamp) (runs []wire.Run) {
	for _, s := range slices.SortedFunc(slices.Values(stamps), func(a, b catalog.Stamp) int {
		return cmp.Or(bytes.Compare(a.Origin[:], b.Origin[:]), cmp.Compare(a.Number, b.Number))
	}) {
		runs = extend(runs, s.Origin, s.Number)
	}
	return runs
}

// askAll asks until no live member is left to answer, and returns the names of those that did not.
func (m *Mesh) askAll(ctx context.Context, members []roster.Member, runs []wire.Run) map[string]bool {
	a, msg := &m.awaiting, wire.Await{ID: rand.Uint64(), Runs: runs}
	q := &question{pending: map[string]bool{}, answered: task.NewSignal()}
	for _, member := range members {
		q.pending[member.Name] = true
	}
	a.mu.Lock()
	a.asked[msg.ID] = q
	a.mu.Unlock()

	for askAt := time.Now(); ; {
		live := m.stillPending(q)
		if len(live) == 0 {
			break
		}
		if !askAt.After(time.Now()) {
			send(m, wire.KindAwait, msg, gossipAddrs(live)...)
			askAt = time.Now().Add(awaitRepeat)
		}
		if !q.answered.Wait(ctx, max(time.Until(askAt), 1)) {
			break
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.asked, msg.ID)
	return q.pending
}

func (m *Mesh) stillPending(q *question) (live []roster.Member) {
	m.awaiting.mu.Lock()
	defer m.awaiting.mu.Unlock()
	for name := range q.pending {
		if member, _ := m.roster.Named(name); member.Live {
			live = append(live, member)
		}
	}
	return live
}

func (m *Mesh) onActed(from roster.Member, acted wire.Acted) {
	m.awaiting.mu.Lock()
	defer m.awaiting.mu.Unlock()
	if q := m.awaiting.asked[acted.ID]; q != nil {
		delete(q.pending, from.Name)
		q.answered.Raise()
	}
}

func (m *Mesh) onAwait(from roster.Member, msg wire.Await) {
	taken := m.awaiting.answering.Go(&m.tasks, questionKey{from.ID(), msg.ID}, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, awaitTime)
		defer cancel()
		if m.waitFor(ctx, msg.Runs) && m.acted(ctx, m.replica.Cursor()) == nil {
			send(m, wire.KindActed, wire.Acted{ID: msg.ID}, from.GossipAddr())
		}
	})
	if !taken {
		m.metrics.drop(dropQueueFull)
	}
}

// waitFor reports whether this node came to hold the runs before ctx ended.
func (m *Mesh) waitFor(ctx context.Context, runs []wire.Run) bool {
	for _, run := range runs {
		for grown := m.comparing.grown.Next(); !m.holds(run); grown = m.comparing.grown.Next() {
			m.expect(run.Origin, run.Last)
			select {
			case <-grown:
			case <-ctx.Done():
				return false
			}
		}
	}
	return true
}

func (m *Mesh) acted(ctx context.Context, cursor int64) error {
	if m.cfg.Acted == nil {
		return nil
	}
	return m.cfg.Acted(ctx, cursor)
}

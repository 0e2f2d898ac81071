package broadcast

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// awaitRepeat is how often a member that has not answered is asked again.
	awaitRepeat = 300 * time.Millisecond
	// awaitTime is how long a member works on one question; asking again renews it.
	awaitTime = 10 * time.Second
	// maxAwaited bounds the questions that a node works on at once.
	maxAwaited = 4096
)

// A Waiter finds out when other members act on a write, and answers their questions in turn.
// It is safe for concurrent use.
type Waiter struct {
	cfg       Config
	receiver  *Receiver
	acted     func(ctx context.Context, cursor int64) error
	answering *task.Slots[questionKey]
	asked     wait.Signal // wakes Run

	mu     sync.Mutex
	queues map[roster.ID]*queue // only those that hold a question
}

type questionKey struct {
	from roster.ID
	id   uint64
}

// NewWaiter returns a waiter. Acted returns once this node's services have acted on
// the change feed up to a cursor; with nil, a write counts as acted on once it is stored.
func NewWaiter(receiver *Receiver, acted func(ctx context.Context, cursor int64) error) *Waiter {
	if acted == nil {
		acted = func(context.Context, int64) error { return nil }
	}
	cfg := receiver.cfg
	w := &Waiter{
		cfg: cfg, receiver: receiver, acted: acted, asked: wait.NewSignal(), queues: map[roster.ID]*queue{},
		answering: task.NewSlots[questionKey](cfg.Tasks, maxAwaited),
	}
	datagram.HandleMember(cfg.Socket, wire.KindAwait, w.onAwait)
	datagram.HandleMember(cfg.Socket, wire.KindActed, w.onActed)
	return w
}

// Await returns once every live edge and the workers concerned act on a write,
// or ctx ends. It names those that had not yet, and those that are not live.
func (w *Waiter) Await(ctx context.Context, write catalog.Result) (pending, unreachable []string) {
	return w.await(ctx, write, false)
}

// AwaitWriters is [Waiter.Await], and also waits until every live writer holds the write.
func (w *Waiter) AwaitWriters(ctx context.Context, write catalog.Result) (pending, unreachable []string) {
	return w.await(ctx, write, true)
}

func (w *Waiter) await(ctx context.Context, write catalog.Result, writers bool) (pending, unreachable []string) {
	concerned := func(name string, roles identity.Roles) bool {
		return roles.Has(identity.Edge) || slices.Contains(write.Workers, name)
	}
	members := w.cfg.Roster.Select(func(p *roster.Peer, live bool) bool {
		return concerned(p.Name, p.Roles) || writers && live && !p.ReadOnly
	})
	runs := runsOf(write.Stamps)
	asked := make([][]*question, len(members))
	for i, member := range members {
		asked[i] = w.ask(member, runs)
	}
	if self := w.cfg.Self; concerned(self.Name, self.Roles) && w.acted(ctx, write.Cursor) != nil {
		pending = append(pending, self.Name)
	}
	for i, member := range members {
		answered := w.collect(ctx, member.ID(), asked[i])
		now, _ := w.cfg.Roster.Get(member.ID())
		switch {
		case answered:
		case now.Live:
			pending = append(pending, member.Name)
		default:
			unreachable = append(unreachable, member.Name)
		}
	}
	slices.Sort(pending)
	slices.Sort(unreachable)
	return pending, unreachable
}

// ask queues the questions about some runs for one member.
func (w *Waiter) ask(member roster.Member, runs []wire.Run) (questions []*question) {
	w.mu.Lock()
	q := w.queues[member.ID()]
	if q == nil {
		q = new(queue)
		w.queues[member.ID()] = q
	}
	for some := range slices.Chunk(runs, wire.MaxRuns) {
		questions = append(questions, q.add(some, rand.Uint64()))
	}
	w.mu.Unlock()
	w.flush(member.ID())
	w.asked.Raise()
	return questions
}

// collect waits for a member's answers, and reports whether it gave them all.
func (w *Waiter) collect(ctx context.Context, id roster.ID, questions []*question) (answered bool) {
	for _, q := range questions {
		select {
		case <-q.done:
		case <-ctx.Done():
		}
	}
	w.mu.Lock()
	answered = !slices.ContainsFunc(questions, func(q *question) bool { return !q.answered })
	if queue := w.queues[id]; queue != nil {
		queue.leave(questions)
	}
	w.mu.Unlock()
	if !answered {
		w.flush(id)
	}
	return answered
}

// flush sends a member the questions that are due, or ends them all if it is not live.
func (w *Waiter) flush(id roster.ID) {
	member, _ := w.cfg.Roster.Get(id)
	var due []wire.Await
	w.mu.Lock()
	if q := w.queues[id]; q != nil {
		if !member.Live {
			q.abandon()
		}
		due = q.due(time.Now())
		if len(q.open) == 0 {
			delete(w.queues, id)
		}
	}
	w.mu.Unlock()
	for _, msg := range due {
		datagram.Send(w.cfg.Socket, wire.KindAwait, msg, member.GossipAddr())
	}
}

// Run repeats the questions that have no answer, until ctx ends.
func (w *Waiter) Run(ctx context.Context) {
	for w.asked.Wait(ctx, 0) {
		for ids := w.waitedFor(); len(ids) > 0 && wait.Sleep(ctx, awaitRepeat/repeatSteps); ids = w.waitedFor() {
			for _, id := range ids {
				w.flush(id)
			}
		}
	}
}

// repeatSteps is how often in awaitRepeat the open questions are looked at.
const repeatSteps = 6

func (w *Waiter) waitedFor() []roster.ID {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Collect(maps.Keys(w.queues))
}

func (w *Waiter) onActed(from roster.Member, acted wire.Acted) {
	w.mu.Lock()
	q := w.queues[from.ID()]
	matched := q != nil && q.answer(acted.ID)
	w.mu.Unlock()
	if matched {
		w.cfg.Roster.Answered(from.ID(), 0)
		w.flush(from.ID())
	}
}

func (w *Waiter) onAwait(from roster.Member, msg wire.Await) {
	taken := w.answering.Go(questionKey{from.ID(), msg.ID}, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, awaitTime)
		defer cancel()
		if w.receiver.waitFor(ctx, msg.Runs) && w.acted(ctx, w.cfg.Replica.Cursor()) == nil {
			datagram.Send(w.cfg.Socket, wire.KindActed, wire.Acted{ID: msg.ID}, from.GossipAddr())
		}
	})
	if !taken {
		w.cfg.Metrics.Drop(metrics.QueueFull)
	}
}

package lookup

import (
	"context"
	"sync"
)

const (
	// maxBatch bounds the questions in one call.
	maxBatch = 512
	// maxCallsPerMember bounds the calls of one kind that are under way to one member.
	maxCallsPerMember = 4
)

// A batcher lets the questions of concurrent writes share calls, each of which costs a TLS handshake.
//
// A question joins only a call that has not begun, so its answer is never older than the question.
// No timer is involved: a call begins at once unless the member has its fill of them already.
type batcher[Q, A any] struct {
	send func(ctx context.Context, member string, questions []Q) (A, error)

	// A call belongs to all who wait for it, so it runs under the batcher's context, and not under one of theirs.
	ctx     context.Context
	cancel  context.CancelFunc
	senders sync.WaitGroup

	mu     sync.Mutex
	queues map[string]*queue[Q, A] // by member, while it has a sender
}

type queue[Q, A any] struct {
	waiting []*batch[Q, A] // oldest first
	senders int
}

type batch[Q, A any] struct {
	questions []Q
	askers    int // that still wait; guarded by batcher.mu

	done   chan struct{} // closed once the rest is set
	answer A
	err    error
}

func newBatcher[Q, A any](send func(context.Context, string, []Q) (A, error)) *batcher[Q, A] {
	b := &batcher[Q, A]{send: send, queues: map[string]*queue[Q, A]{}}
	b.ctx, b.cancel = context.WithCancel(context.Background())
	return b
}

// ask returns the answer to a call that held the questions. The answer is shared, and may say more than was asked.
func (b *batcher[Q, A]) ask(ctx context.Context, member string, questions []Q) (answer A, err error) {
	joined := b.join(member, questions)
	if joined == nil {
		return answer, context.Canceled
	}
	select {
	case <-joined.done:
		return joined.answer, joined.err
	case <-ctx.Done():
		b.mu.Lock()
		defer b.mu.Unlock()
		joined.askers--
		return answer, ctx.Err()
	}
}

// join returns nil once the batcher is closed.
func (b *batcher[Q, A]) join(member string, questions []Q) *batch[Q, A] {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx.Err() != nil {
		return nil
	}
	q := b.queues[member]
	if q == nil {
		q = new(queue[Q, A])
		b.queues[member] = q
	}
	if n := len(q.waiting); n == 0 || len(q.waiting[n-1].questions)+len(questions) > maxBatch {
		q.waiting = append(q.waiting, &batch[Q, A]{done: make(chan struct{})})
		if q.senders < maxCallsPerMember {
			q.senders++
			b.senders.Go(func() { b.sendAll(member, q) })
		}
	}
	last := q.waiting[len(q.waiting)-1]
	last.questions = append(last.questions, questions...)
	last.askers++
	return last
}

func (b *batcher[Q, A]) sendAll(member string, q *queue[Q, A]) {
	for next := b.take(member, q); next != nil; next = b.take(member, q) {
		next.answer, next.err = b.send(b.ctx, member, next.questions)
		close(next.done)
	}
}

// take returns a sender's next batch, or nil when the sender is to end. It drops
// those for which nobody waits, so that a silent member's queue does not grow.
func (b *batcher[Q, A]) take(member string, q *queue[Q, A]) *batch[Q, A] {
	b.mu.Lock()
	defer b.mu.Unlock()
	for len(q.waiting) > 0 {
		next := q.waiting[0]
		q.waiting = q.waiting[1:]
		if next.askers > 0 {
			return next
		}
	}
	q.senders--
	if q.senders == 0 {
		delete(b.queues, member)
	}
	return nil
}

// close ends the calls that are under way, and waits for their senders.
func (b *batcher[Q, A]) close() {
	b.mu.Lock()
	b.cancel()
	b.mu.Unlock()
	b.senders.Wait()
}

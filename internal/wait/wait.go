// Package wait has the three ways in which the services' loops wait: for a time,
// for work, and for a change. All of them run on virtual time too.
package wait

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"
)

// Sleep waits for d, and reports whether ctx is still alive.
func Sleep(ctx context.Context, d time.Duration) bool {
	if d <= 0 {
		return ctx.Err() == nil
	}
	return Signal(nil).Wait(ctx, d)
}

// Jitter returns d give or take a tenth, so that nodes which start together drift apart.
func Jitter(d time.Duration) time.Duration { return d - d/10 + rand.N(d/5) }

// A Signal wakes one loop. Raising it never blocks, and raises that pile up count as one.
type Signal chan struct{}

// NewSignal returns a signal that is not raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise wakes the loop.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Wait returns when the signal is raised, a positive timeout passes or ctx ends.
// It reports whether ctx is still alive.
func (s Signal) Wait(ctx context.Context, timeout time.Duration) bool {
	var expired <-chan time.Time
	if timeout > 0 {
		expired = time.After(timeout)
	}
	select {
	case <-s:
	case <-expired:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// A Broadcast wakes any number of waiters. The zero value is ready.
//
// A waiter calls Next before it looks at the state that it waits for. A change
// between the look and the wait then closes the channel that it already holds.
type Broadcast struct {
	mu   sync.Mutex
	next chan struct{}
}

// Next returns a channel that the next Raise closes.
func (b *Broadcast) Next() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next == nil {
		b.next = make(chan struct{})
	}
	return b.next
}

// Raise wakes all who wait.
func (b *Broadcast) Raise() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next != nil {
		close(b.next)
		b.next = nil
	}
}

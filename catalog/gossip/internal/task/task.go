// Package task has the small pieces from which gossip's loops are built: an
// owner for goroutines, bounds on them, and ways to wait.
package task

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"
)

// A Group owns goroutines, which may be started from any other at any time.
// Those asked for before Open or after Wait are not started.
type Group struct {
	mu      sync.Mutex
	ctx     context.Context
	running sync.WaitGroup
}

// Open lets goroutines start, under ctx.
func (g *Group) Open(ctx context.Context) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.ctx = ctx
}

// Go starts f if the group is open, and reports whether it did.
func (g *Group) Go(f func(context.Context)) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	ctx := g.ctx
	if ctx != nil {
		g.running.Go(func() { f(ctx) })
	}
	return ctx != nil
}

// Wait closes the group and waits for its goroutines.
func (g *Group) Wait() {
	g.mu.Lock()
	g.ctx = nil
	g.mu.Unlock()
	g.running.Wait()
}

// Slots runs at most Limit goroutines at a time, and at most one for each key.
type Slots[K comparable] struct {
	Limit int

	mu    sync.Mutex
	taken map[K]bool
}

// Go starts f in the group unless its key is running. It reports false if there was no room.
func (s *Slots[K]) Go(g *Group, key K, f func(context.Context)) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.taken[key] || len(s.taken) >= s.Limit {
		return s.taken[key]
	}
	if s.taken == nil {
		s.taken = map[K]bool{}
	}
	started := g.Go(func(ctx context.Context) {
		f(ctx)
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.taken, key)
	})
	if started {
		s.taken[key] = true
	}
	return started
}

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

// Sleep waits for d, and reports whether ctx is still alive.
func Sleep(ctx context.Context, d time.Duration) bool {
	if d <= 0 {
		return ctx.Err() == nil
	}
	return Signal(nil).Wait(ctx, d)
}

// Jitter returns d give or take a tenth, so that nodes which start together drift apart.
func Jitter(d time.Duration) time.Duration { return d - d/10 + rand.N(d/5) }

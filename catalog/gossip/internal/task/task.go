// Package task owns and bounds the goroutines that gossip starts in answer to a packet.
package task

import (
	"context"
	"sync"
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

// Slots runs a bounded number of a group's goroutines, and at most one for each key.
type Slots[K comparable] struct {
	group *Group
	limit int

	mu    sync.Mutex
	taken map[K]bool
}

// NewSlots returns limit free slots.
func NewSlots[K comparable](group *Group, limit int) *Slots[K] {
	return &Slots[K]{group: group, limit: limit, taken: map[K]bool{}}
}

// Go starts f unless its key is running. It reports false if there was no room.
func (s *Slots[K]) Go(key K, f func(context.Context)) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.taken[key] || len(s.taken) >= s.limit {
		return s.taken[key]
	}
	started := s.group.Go(func(ctx context.Context) {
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

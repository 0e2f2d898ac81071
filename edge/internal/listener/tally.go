package listener

import (
	"context"
	"sync"
)

// A tally counts work under way. Unlike a sync.WaitGroup it may grow while it is
// waited for, and the wait can be given up. The zero value is ready.
type tally struct {
	mu   sync.Mutex
	n    int
	idle chan struct{} // closed when n falls to 0; nil while no one waits
}

// Add changes the count.
func (t *tally) Add(delta int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.n += delta
	if t.n == 0 && t.idle != nil {
		close(t.idle)
		t.idle = nil
	}
}

// Go counts a new goroutine until it ends.
func (t *tally) Go(work func()) {
	t.Add(1)
	go func() {
		defer t.Add(-1)
		work()
	}()
}

// Wait returns once the count has been 0, or ctx ends.
func (t *tally) Wait(ctx context.Context) error {
	t.mu.Lock()
	if t.n > 0 && t.idle == nil {
		t.idle = make(chan struct{})
	}
	idle := t.idle
	t.mu.Unlock()
	if idle == nil {
		return nil
	}
	select {
	case <-idle:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

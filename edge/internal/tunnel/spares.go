package tunnel

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

// takeSpare returns a handshaken connection that carries no tunnel, or nil.
func (w *worker) takeSpare(route *preamble.Route) *transport {
	for {
		c := w.popSpare(route)
		if c == nil || c.current() && c.records.Quiet() {
			return c
		}
		c.abort()
	}
}

// popSpare prefers the newest spare whose last tunnel had the same route, which needs no signature, and then the newest.
func (w *worker) popSpare(route *preamble.Route) *transport {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.spares) == 0 {
		return nil
	}
	best := len(w.spares) - 1
	for i, c := range slices.Backward(w.spares) {
		if c.preambles.Repeats(route) {
			best = i
			break
		}
	}
	c := w.spares[best]
	w.spares = slices.Delete(w.spares, best, best+1)
	return c
}

// addSpare keeps a connection, unless there are limit spares already.
func (w *worker) addSpare(c *transport, limit int) {
	c.idleSince = w.d.now()
	w.mu.Lock()
	wanted := w.warming && len(w.spares) < limit
	if wanted {
		w.spares = append(w.spares, c)
	}
	w.mu.Unlock()
	if !wanted {
		c.close()
	}
}

// keepWarm notes that the worker is in use, and has its spares topped up.
func (w *worker) keepWarm() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.used = w.d.now()
	if !w.warming {
		w.warming = w.d.spawn(w.warm)
	}
	if len(w.spares) < minSpares {
		select {
		case w.refill <- struct{}{}:
		default:
		}
	}
}

// warm owns the spares until the worker falls out of use.
func (w *worker) warm() {
	var canary *canary
	defer func() { canary.close() }()
	// A forwarder that closes every connection is not dialled again until there is a new reason.
	for generation := w.generation.Load(); w.d.ctx.Err() == nil; {
		missing, next, inUse := w.prune()
		if !inUse {
			return
		}
		if state := w.state(); (missing > 0 || canary.left() <= 0) && (state == presumed || state == vouched) && w.generation.Load() == generation {
			if c, err := w.connect(w.d.ctx, maxSilence); err == nil {
				if missing == minSpares || canary.left() > 0 {
					w.addSpare(c, maxSpares)
				} else {
					canary.close()
					canary = w.watchOver(c)
				}
				continue
			}
		}
		if left := canary.left(); left > 0 {
			next = min(next, left)
		}
		select {
		case <-w.refill:
		case <-time.After(next):
		case <-w.d.ctx.Done():
		}
		generation = w.generation.Load()
	}
}

// prune closes the spares that are too old or not needed, or all when the worker is out of use.
// It says how many are missing, and when to look again.
func (w *worker) prune() (missing int, next time.Duration, inUse bool) {
	now := w.d.now()
	var old []*transport
	w.mu.Lock()
	inUse = w.conns != nil && now-w.used < warmFor
	w.warming, next = inUse, surplusAge // an ended tunnel may leave a spare at any time
	surplus := len(w.spares) - minSpares
	w.spares = slices.DeleteFunc(w.spares, func(c *transport) bool {
		left := c.idleSince + spareAge - now
		if !inUse || left <= 0 || !c.current() || surplus > len(old) && now-c.idleSince >= surplusAge {
			old = append(old, c)
			return true
		}
		next = min(next, left)
		return false
	})
	missing = minSpares - len(w.spares)
	w.mu.Unlock()
	for _, c := range old {
		c.close()
	}
	return missing, next, inUse
}

// A canary is a spare that is never used, only watched. A forwarder that drains closes its
// spares, and waits for the edges to let go of their tunnels: it cannot see where requests end.
type canary struct {
	conn    *transport
	closed  atomic.Bool // by the edge
	watcher sync.WaitGroup
}

func (w *worker) watchOver(conn *transport) *canary {
	conn.idleSince = w.d.now()
	c := &canary{conn: conn}
	c.watcher.Go(func() {
		_ = conn.records.Wait() // a forwarder sends nothing before a preamble, so this is its end
		if !c.closed.Load() {
			w.outdate()
		}
	})
	return c
}

// left is how much longer the canary serves. A nil one does not.
func (c *canary) left() time.Duration {
	if c == nil || !c.conn.current() {
		return 0
	}
	return c.conn.idleSince + spareAge - c.conn.worker.d.now()
}

func (c *canary) close() {
	if c != nil {
		c.closed.Store(true)
		c.conn.close()
		c.watcher.Wait()
	}
}

package tunnel

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// takeSpare returns a handshaken connection that has sent no preamble, or nil.
func (w *worker) takeSpare() *Conn {
	for {
		w.mu.Lock()
		if len(w.spares) == 0 {
			w.mu.Unlock()
			return nil
		}
		c := w.spares[0]
		w.spares = slices.Delete(w.spares, 0, 1)
		w.mu.Unlock()
		if c.Quiet() {
			return c
		}
		c.Abort()
	}
}

func (w *worker) addSpare(c *Conn) {
	w.mu.Lock()
	wanted := w.warming && len(w.spares) < maxSpares
	if wanted {
		w.spares = append(w.spares, c)
	}
	w.mu.Unlock()
	if !wanted {
		c.Close()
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
	select {
	case w.refill <- struct{}{}:
	default:
	}
}

// warm owns the spares until the worker falls out of use.
func (w *worker) warm() {
	var canary *canary
	defer func() { canary.close() }()
	// A forwarder that closes every connection is not dialled again until there is a new reason.
	for era := w.era.Load(); w.d.ctx.Err() == nil; {
		missing, next, inUse := w.prune()
		if !inUse {
			return
		}
		if state := w.state(); (missing > 0 || canary.left() <= 0) && (state == presumed || state == vouched) && w.era.Load() == era {
			if c, err := w.connect(w.d.ctx, maxSilence); err == nil {
				if missing == maxSpares || canary.left() > 0 {
					w.addSpare(c)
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
		era = w.era.Load()
	}
}

// prune closes the spares that are too old, or all when the worker is out of use.
// It says how many are missing, and when to look again.
func (w *worker) prune() (missing int, next time.Duration, inUse bool) {
	now := w.d.now()
	var old []*Conn
	w.mu.Lock()
	inUse = w.conns != nil && now-w.used < warmFor
	w.warming, next = inUse, spareAge
	w.spares = slices.DeleteFunc(w.spares, func(c *Conn) bool {
		left := c.born + spareAge - now
		if !inUse || left <= 0 || c.era != w.era.Load() {
			old = append(old, c)
			return true
		}
		next = min(next, left)
		return false
	})
	missing = maxSpares - len(w.spares)
	w.mu.Unlock()
	for _, c := range old {
		c.Close()
	}
	return missing, next, inUse
}

// A canary is a spare that is never used, only watched. A forwarder that drains closes its
// spares, and waits for the edges to let go of their tunnels: it cannot see where requests end.
type canary struct {
	conn    *Conn
	closed  atomic.Bool // by the edge
	watcher sync.WaitGroup
}

func (w *worker) watchOver(conn *Conn) *canary {
	c := &canary{conn: conn}
	c.watcher.Go(func() {
		_ = conn.Wait() // a forwarder sends nothing before a preamble, so this is its end
		if !c.closed.Load() {
			w.outdate()
		}
	})
	return c
}

// left is how much longer the canary serves. A nil one does not.
func (c *canary) left() time.Duration {
	if c == nil || !c.conn.Current() {
		return 0
	}
	return c.conn.born + spareAge - c.conn.worker.d.now()
}

func (c *canary) close() {
	if c != nil {
		c.closed.Store(true)
		c.conn.Close()
		c.watcher.Wait()
	}
}

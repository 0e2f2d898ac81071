package tunnel

import (
	"slices"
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
	for w.d.ctx.Err() == nil {
		missing, next, inUse := w.prune()
		if !inUse {
			return
		}
		if state := w.state(); missing && (state == presumed || state == vouched) {
			if c, err := w.connect(w.d.ctx, maxSilence); err == nil {
				w.addSpare(c)
				continue
			}
		}
		select {
		case <-w.refill:
		case <-time.After(next):
		case <-w.d.ctx.Done():
		}
	}
}

// prune closes the spares that are too old, or all when the worker is out of use.
// It says whether one is missing, and when to look again.
func (w *worker) prune() (missing bool, next time.Duration, inUse bool) {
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
	missing = len(w.spares) < maxSpares
	w.mu.Unlock()
	for _, c := range old {
		c.Close()
	}
	return missing, next, inUse
}

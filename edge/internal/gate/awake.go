package gate

import (
	"context"
	"time"
)

const (
	// maxAnswerDue is how long a request without an answer keeps its sandbox awake.
	maxAnswerDue = time.Hour
	// touchesPerTimeout is how often in one idle_timeout that is said, which leaves time for one to be lost.
	touchesPerTimeout = 4
	// maxTouchEvery bounds that interval, since the row's timeout may be shortened meanwhile.
	maxTouchEvery = time.Minute
	// touchTimeout is how long the node may take to accept a touch.
	touchTimeout = 5 * time.Second
)

// A worker calls a sandbox idle when no byte has moved for its idle_timeout. It sees only bytes, so it cannot tell
// a silent connection from an app that is working on an answer. The edge can, and touches the sandbox meanwhile.

// expectAnswer starts the touches for a lease whose sandbox can fall idle, and reports whether it has.
func (l *Lease) expectAnswer() bool {
	if l.Backend.Row.Settings.IdleTimeout == 0 || !l.Backend.Port.KeepsAwake {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dueSince = time.Now()
	if l.touchTimer == nil {
		l.touchTimer = time.AfterFunc(l.touchEvery(), l.touch)
	} else {
		l.touchTimer.Reset(l.touchEvery())
	}
	return true
}

// answered ends the touches.
func (l *Lease) answered() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dueSince = time.Time{}
	l.touchTimer.Stop()
}

func (l *Lease) touchEvery() time.Duration {
	return min(l.Backend.Row.Settings.IdleTimeout/touchesPerTimeout, maxTouchEvery)
}

// touch speaks for all of a sandbox's requests that wait, so most of their timers find that there is nothing to do.
func (l *Lease) touch() {
	g := l.gate
	l.mu.Lock()
	if !l.held || l.dueSince.IsZero() || time.Since(l.dueSince) > maxAnswerDue {
		l.mu.Unlock()
		return
	}
	id, every := l.Backend.Row.ID, l.touchEvery()
	l.touchTimer.Reset(every)
	first := g.leases.claimTouch(l, every/2)
	l.mu.Unlock()
	if !first {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), touchTimeout)
	defer cancel()
	if err := g.cfg.Node.Touch(ctx, id); err != nil {
		g.cfg.Log.Debug("cannot keep a sandbox awake", "sandbox", id, "err", err)
	}
}

package gate

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

// An Aborter is something that a cut lease breaks off, such as a connection.
type Aborter interface {
	// Abort is called with the lease's lock held. It must not block, nor call the lease but for Err.
	Abort()
}

// A Lease is a request's slot on one backend, from before its tunnel is opened until it ends.
// It is cut when the rows stop allowing it, or the request is cancelled.
//
// It is part of its pooled request, and is held anew for each attempt. So whoever judges it
// on another goroutine notes the attempt's number, and acts only if that is still the same.
type Lease struct {
	Backend Backend
	Route   preamble.Route // to the backend

	gate    *Gate
	query   *Query
	account *budget.Holder
	news    chan struct{} // told when it is cut, or its row has changed

	err       atomic.Pointer[Error] // why it was cut
	cancelled atomic.Pointer[Error] // why its request was
	changed   atomic.Bool           // its row is no longer Backend.Row, and the holder has not acted on that
	dirty     atomic.Bool           // a check is owed, which the catalog could not answer

	entries [subjectKinds]entry // guarded by the registry's mutex

	mu         sync.Mutex // taken before the registry's
	held       bool
	generation uint64 // of the request
	attempt    uint64
	watchers   []Aborter
	ctx        context.Context // nil until asked for
	cancel     context.CancelCauseFunc
	expires    time.Time   // of its link, on the wall clock
	moveEnds   time.Time   // when the grace after a move runs out
	timer      *time.Timer // revalidates it at the earlier of those two; made once
	dueSince   time.Time   // zero unless an answer is due
	touchTimer *time.Timer // keeps the sandbox awake meanwhile; made once
}

// hold takes a slot on a backend, unless the sandbox is at its limit.
func (l *Lease) hold(b *Backend, limit int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	subjects := [subjectKinds]string{ofSandbox: b.Row.ID, ofLink: b.grant.link}
	if host := l.query.Target.Host; host != nil {
		subjects[ofHost] = host.Name
	}
	if !l.gate.leases.add(l, subjects, limit) {
		return false
	}
	l.Backend, l.held, l.expires, l.moveEnds = *b, true, b.grant.expires, time.Time{}
	l.attempt++
	l.err.Store(l.cancelled.Load())
	l.changed.Store(false)
	l.dirty.Store(false)
	l.schedule()
	return true
}

// Release gives up the slot. It may be called more than once.
func (l *Lease) Release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.held {
		return
	}
	l.held, l.expires, l.moveEnds = false, time.Time{}, time.Time{}
	l.schedule()
	clear(l.watchers)
	l.watchers = l.watchers[:0]
	if l.ctx != nil {
		l.cancel(nil)
		l.ctx, l.cancel = nil, nil
	}
	l.gate.leases.remove(l)
}

// recycle readies the lease of a closed request for the next.
func (l *Lease) recycle() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.generation++
	l.cancelled.Store(nil)
}

// Hold returns the request's account with the budget.
func (l *Lease) Hold() *budget.Holder { return l.account }

// Err returns why the lease was cut, or nil.
func (l *Lease) Err() *Error { return l.err.Load() }

// Watch has a cut abort a, at once if the lease is cut already. It holds until Unwatch or Release.
func (l *Lease) Watch(a Aborter) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.Err() != nil {
		a.Abort()
		return
	}
	l.watchers = append(l.watchers, a)
}

// Unwatch undoes Watch, and reports whether a was spared. Once it has returned, the lease never touches a again.
func (l *Lease) Unwatch(a Aborter) (spared bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.Index(l.watchers, a)
	if i >= 0 {
		l.watchers = slices.Delete(l.watchers, i, i+1)
	}
	return i >= 0
}

// Context returns a context that ends when the lease is released, or cut, with the [Error] as its
// cause. The first call makes it, so it is for what is slow anyway, such as opening a tunnel.
func (l *Lease) Context() context.Context {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx == nil {
		l.ctx, l.cancel = context.WithCancelCause(context.Background())
		if err := l.Err(); err != nil {
			l.cancel(err)
		}
	}
	return l.ctx
}

// cut is called with the lock held.
func (l *Lease) cut(reason *Error) {
	if !l.held || !l.err.CompareAndSwap(nil, reason) {
		return
	}
	if l.ctx != nil {
		l.cancel(reason)
	}
	for _, a := range l.watchers {
		a.Abort()
	}
	clear(l.watchers)
	l.watchers = l.watchers[:0]
	l.notify()
}

func (l *Lease) notify() {
	select {
	case l.news <- struct{}{}:
	default:
	}
}

// awaitNews reports whether the lease's row changed, or the lease was cut, within d.
func (l *Lease) awaitNews(d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	for !l.changed.Swap(false) && l.Err() == nil {
		select {
		case <-l.news: // which may be left from an earlier attempt
		case <-timer.C:
			return false
		}
	}
	return true
}

// schedule sets the timer for the next moment at which the lease may end by itself. The lock is held.
// A timer that fires late, for an earlier attempt, does no harm: it only has the lease checked once more.
func (l *Lease) schedule() {
	var left time.Duration
	switch {
	case l.expires.IsZero() && l.moveEnds.IsZero():
		if l.timer != nil {
			l.timer.Stop()
		}
		return
	case l.expires.IsZero():
		left = time.Until(l.moveEnds)
	case l.moveEnds.IsZero():
		left = l.expires.Sub(l.gate.cfg.Now())
	default:
		left = min(time.Until(l.moveEnds), l.expires.Sub(l.gate.cfg.Now()))
	}
	if l.timer == nil {
		l.timer = time.AfterFunc(left, func() { l.gate.revalidate(l) })
	} else {
		l.timer.Reset(left)
	}
}

package gate

import (
	"context"
	"errors"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/budget"
)

// A Request is one HTTP request, raw stream or SSH login on its way through the gate. The adapter fills
// in the Query, and leaves it alone while a lease is held. One goroutine uses it, but for Cancel.
type Request struct {
	Query
	Choice Choice
	// Hold is the client's account with the budget, if it has one. The gate tells it which sandbox has admitted the client.
	Hold *budget.Holder

	// The outcome of Authorize.
	backends   []Backend
	partial    bool             // they were drawn from among more replicas that had room
	refusal    *Error           // of the first that did not admit the request
	refuser    *catalog.Sandbox // a replica from a pool that had no member
	epoch      uint64           // of the cache, from before the rows were read
	authorized bool             // no attempt has used these backends yet

	progress
	candidates []candidate // room in which to rank the backends
	lease      Lease
	unbind     func() bool // nil without Bind
}

// progress is the state of the retry loop.
type progress struct {
	latest    Backend
	failed    []string // replicas not to try again
	retries   int
	charged   catalog.Stamp // the life whose rate_limit has counted the request
	wasReset  bool
	heldSince time.Time // zero unless it has waited for a wake
	waited    time.Duration
}

// A Choice narrows or orders an app's replicas. Empty fields ask for nothing.
type Choice struct {
	PreferRegion, ForceRegion   string
	PreferSandbox, ForceSandbox string
}

// forces reports whether the choice may rule a sandbox out, even one that is asked for by its id.
func (c *Choice) forces() bool { return c.ForceRegion != "" || c.ForceSandbox != "" }

func newRequest(g *Gate) *Request {
	r := new(Request)
	r.lease.gate, r.lease.query, r.lease.news = g, &r.Query, make(chan struct{}, 1)
	return r
}

// NewRequest returns an empty request, which must be closed. Its Credentials has room from earlier ones.
func (g *Gate) NewRequest(mode Mode) *Request {
	r := g.requests.Get().(*Request)
	r.Mode = mode
	return r
}

// Close releases the request's lease, if it holds one. Neither may be used afterwards.
func (r *Request) Close() {
	g := r.lease.gate
	if r.unbind != nil {
		r.unbind()
	}
	r.lease.Release()
	r.lease.recycle()
	clear(r.backends)
	r.Query, r.Choice, r.progress = Query{Credentials: r.Credentials[:0]}, Choice{}, progress{}
	r.backends, r.authorized, r.Hold, r.unbind = r.backends[:0], false, nil, nil
	g.requests.Put(r)
}

// Backend returns the backend that was tried last, or else one that admits the request. It is nil if none has.
func (r *Request) Backend() *Backend {
	if r.latest.Row == nil {
		return nil
	}
	return &r.latest
}

// Project returns the project that the request was meant for, even if it was refused. It is "" for a name that nothing has.
func (r *Request) Project() string {
	switch {
	case r.latest.Row != nil:
		return r.latest.Row.Project
	case r.Target.Project != "" || r.Target.Sandbox == "":
		return r.Target.Project
	}
	if row, err := r.lease.gate.routes.Sandbox(r.Target.Sandbox); err == nil {
		return row.Project
	}
	return ""
}

// Backends returns those that Authorize found. Of a large app, that is a few of the best.
func (r *Request) Backends() []Backend { return r.backends }

// Retries counts the attempts after the first, besides those of a wake.
func (r *Request) Retries() int { return r.retries }

// Waited returns how long the request was held for a wake.
func (r *Request) Waited() time.Duration { return r.waited }

func (r *Request) hasBackend(id string) bool {
	for i := range r.backends {
		if r.backends[i].Row.ID == id {
			return true
		}
	}
	return false
}

// refuse keeps the first refusal that says more than that the name is unknown.
func (r *Request) refuse(err *Error) {
	if r.refusal.Code == UnknownSandbox {
		r.refusal = err
	}
}

// Cancel ends the request because its client has gone: it cuts the lease, and no other attempt is made.
// Any goroutine may call it, but not once Close has begun. It does not block.
func (r *Request) Cancel(cause error) {
	r.lease.mu.Lock()
	defer r.lease.mu.Unlock()
	r.lease.abandon(cause)
}

// Bind has the end of ctx cancel the request. That may still be on its way when the request is closed
// and taken from the pool again, so it carries the generation that it is meant for.
func (r *Request) Bind(ctx context.Context) {
	l, generation := &r.lease, r.lease.generation
	r.unbind = context.AfterFunc(ctx, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.generation == generation {
			l.abandon(context.Cause(ctx))
		}
	})
}

// abandon cuts this attempt's lease and every later one. The lock is held.
func (l *Lease) abandon(cause error) {
	reason, named := errors.AsType[*Error](cause)
	switch {
	case errors.Is(cause, budget.ErrEvicted):
		reason = errEvicted
	case !named:
		reason = ErrClientGone
	}
	l.cancelled.CompareAndSwap(nil, reason)
	l.cut(reason)
}

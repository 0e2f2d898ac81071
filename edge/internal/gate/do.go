package gate

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

const (
	// catchUp is how long a request waits for a row that a forwarder knows and this edge does not.
	catchUp = 5 * time.Second
	// briefCatchUp is the same, where the forwarder's answer will most likely stand.
	briefCatchUp = 500 * time.Millisecond
	// maxRetries bounds the attempts after the first, besides those of a wake.
	maxRetries = 16
)

// An Attempt is an adapter's way to reach an app: it sends an HTTP request, or opens a raw stream.
type Attempt interface {
	// Try follows the lease's Route, and returns nil once the app has accepted or answered. It must
	// end when the lease is cut. It may return an [Error], for a failure that is the client's own.
	Try(l *Lease) error
	// Repeatable reports whether Try may be called again after a failure.
	Repeatable() bool
}

// Do gets a request to an app, through wakes, moves and failing replicas. It authorizes the
// request unless that was just done. The lease is held until it is released or the request closed.
func (g *Gate) Do(r *Request, a Attempt) (*Lease, *Error) {
	l := &r.lease
	var failure *Error
	for {
		last, refusal := g.acquire(r, failure)
		if refusal != nil {
			return nil, refusal
		}
		var again bool
		if l.Backend.Row.Placement.Paused {
			failure, again = g.waker.hold(r)
		} else {
			err := g.try(r, a, last)
			if err == nil {
				return l, nil
			}
			failure, again = g.shouldRetry(r, a, err, last)
		}
		l.Release()
		if reason := l.cancelled.Load(); reason != nil {
			return nil, reason
		}
		if !again {
			return nil, failure
		}
	}
}

// acquire takes the request's lease on the best backend that is under its connection limit.
// failure is that of the attempt before, which stands if no backend is left to try.
//
// last reports that no other backend could answer. The caller then waits for a starting
// app to listen, where it would otherwise fail over.
func (g *Gate) acquire(r *Request, failure *Error) (last bool, refusal *Error) {
	for range maxRetries {
		if !r.authorized {
			if refusal := g.Authorize(r); refusal != nil {
				return false, refusal
			}
		}
		r.authorized = false
		last, refusal = g.acquireBest(r, failure)
		// The replicas that were drawn from a large app had room then. Others may still have.
		if refusal == nil || refusal.Code != TooManyConnections && refusal.Code != RateLimited || !r.partial {
			break
		}
	}
	return last, refusal
}

func (g *Gate) acquireBest(r *Request, failure *Error) (last bool, _ *Error) {
	ranked := g.ranker.rankBackends(r)
	if len(ranked) == 0 && failure == nil {
		return false, UnknownSandbox.At(Edge, "no sandbox of this name is in the region, or has the id, that the request demands")
	}
	for i, c := range ranked {
		b := &r.backends[c.index]
		if !b.answers() && i > 0 {
			break
		}
		r.latest = *b
		if !b.answers() && (failure == nil || r.Target.App == "") {
			return false, ErrPaused
		}
		if !b.answers() {
			break
		}
		if !g.limiters.charge(r, b.Row) {
			failure = errRateLimited
			continue
		}
		limit := g.ranker.limitOf(b.Row)
		if !r.lease.hold(b, limit) {
			failure = TooManyConnections.At(Edge, "the sandbox has its limit of %d connections through this edge: try again, or raise max_connections", limit)
			continue
		}
		r.lease.account = r.Hold
		r.Hold.Admit(b.Row.ID)
		// A change that was applied before the lease was registered has missed it.
		if g.routes.Epoch() != r.epoch {
			g.revalidate(&r.lease)
		}
		return !slices.ContainsFunc(ranked[i+1:], func(c candidate) bool { return c.fitness != asleep }), nil
	}
	return false, failure
}

func (g *Gate) try(r *Request, a Attempt, last bool) error {
	l := &r.lease
	if err := l.Err(); err != nil {
		return err
	}
	l.Route = preamble.NewRoute(l.Backend.Row, l.Backend.Port.Port)
	l.Route.NoWait = !last && r.heldSince.IsZero()
	if worker := l.Route.Worker; !g.cfg.Node.Live(worker) {
		if err := g.cfg.Tunnels.Check(l.Context(), worker); err != nil {
			return err
		}
	}
	if r.Mode == HTTP && l.expectAnswer() {
		defer l.answered()
	}
	return a.Try(l)
}

// shouldRetry says what a failed attempt means, and whether to try again. It may wait for a reason to.
func (g *Gate) shouldRetry(r *Request, a Attempt, err error, last bool) (failure *Error, again bool) {
	l := &r.lease
	b, revoked := &l.Backend, l.Err()
	failure = cmp.Or(revoked, ErrorOf(err, b.Number()))
	g.cfg.Log.Debug("attempt failed", "sandbox", b.Row.ID, "worker", b.Row.Placement.Worker, "code", failure.Code, "err", err)
	if l.cancelled.Load() != nil || failure.Code == ClientGone || failure.Code == BadRequest || failure.Code == RequestTimeout {
		return failure, false // the client's own
	}
	if r.Target.App != "" && revoked == nil && failure.Code != AppFailed {
		g.ranker.failures.add(b)
	}
	again = a.Repeatable() && g.awaitRetry(r, failure, err, last)
	switch {
	case again:
		g.retries.WithLabelValues(string(failure.Code)).Inc()
	case failure.Code == AppFailed && errors.Is(err, ErrReset) && g.isPaused(l):
		failure = ErrPaused
	}
	return failure, again
}

// isPaused reports whether a pause is what reset a lease's tunnel. The worker
// may know of that long before this edge does, so its forwarder is asked too.
func (g *Gate) isPaused(l *Lease) bool {
	if row, err := g.routes.Sandbox(l.Route.Sandbox); err == nil && row.Placement.Paused {
		return true
	}
	status, err := g.Probe(l.Context(), &l.Backend)
	return err == nil && status == preamble.Paused
}

// Probe asks a backend's forwarder what it would say to a tunnel. No byte reaches the app, and nothing counts as activity.
func (g *Gate) Probe(ctx context.Context, b *Backend) (preamble.Status, error) {
	route := preamble.NewRoute(b.Row, b.Port.Port)
	route.Probe, route.NoWait = true, true
	conn, err := g.cfg.Tunnels.Open(ctx, route, nil, true)
	if refusal, ok := errors.AsType[tunnel.Refusal](err); ok {
		return preamble.Status(refusal), nil
	}
	if err != nil {
		return 0, err
	}
	conn.Close()
	return preamble.OK, nil
}

// awaitRetry reports whether another attempt could end differently, once it has waited for what that needs.
func (g *Gate) awaitRetry(r *Request, failure *Error, err error, last bool) bool {
	l := &r.lease
	refusal, _ := errors.AsType[tunnel.Refusal](err)
	status, reset := preamble.Status(refusal), errors.Is(err, ErrReset)
	// A machine that is resuming may drop connections rather than refuse them,
	// and a port relay in front of it accepts them and hangs up until the app listens.
	// A request that has waited for a wake also outwaits a handshake whose packets were lost.
	starting := status == preamble.PortClosed || status == preamble.TargetTimeout || reset ||
		errors.Is(err, ErrClosed) || errors.Is(err, tunnel.ErrUnreachable) && last
	if starting && !r.heldSince.IsZero() && l.Err() == nil {
		return g.waker.poll(r)
	}
	r.retries++
	switch {
	case r.retries > maxRetries:
		return false
	case l.Err() != nil, l.changed.Load() && failure.Code != AppFailed:
		return true // the new row decides
	case reset && !r.wasReset:
		r.wasReset = true // as by a pause or a move that the worker knew of first
		return true
	case !last && (failure.Code != AppFailed || reset):
		r.failed = append(r.failed, l.Backend.Row.ID)
		return true
	}
	switch status {
	case preamble.Paused:
		return l.Backend.Port.Wake && l.awaitNews(min(catchUp, g.cfg.WakeTimeout))
	case preamble.Moved, preamble.Stale:
		return l.awaitNews(catchUp)
	case preamble.Gone, preamble.PortNotPublished, preamble.TargetTaken:
		return l.awaitNews(briefCatchUp)
	}
	return false
}

// Open is Do for a raw stream. A cut of the lease aborts the tunnel, which the caller must close.
func (g *Gate) Open(r *Request) (*tunnel.Conn, *Lease, *Error) { return g.OpenWith(r, nil) }

// OpenWith is Open for an adapter that talks to the app itself. The attempt includes
// greet, such as a login, and so must be one that does no harm if it is repeated.
func (g *Gate) OpenWith(r *Request, greet func(*tunnel.Conn, *Backend) error) (*tunnel.Conn, *Lease, *Error) {
	o := &opening{tunnels: g.cfg.Tunnels, greet: greet}
	l, err := g.Do(r, o)
	return o.conn, l, err
}

// An opening passes on nothing of the client's, so it can always be repeated.
type opening struct {
	tunnels *tunnel.Dialer
	greet   func(*tunnel.Conn, *Backend) error
	conn    *tunnel.Conn
}

func (o *opening) Repeatable() bool { return true }

func (o *opening) Try(l *Lease) error {
	conn, err := o.tunnels.Open(l.Context(), l.Route, nil, true)
	if err != nil {
		return err
	}
	l.Watch(conn)
	if o.greet != nil {
		if err := o.greet(conn, &l.Backend); err != nil {
			conn.Abort()
			return err
		}
	}
	o.conn = conn
	return nil
}

// Best returns the backend that Do would try first for an authorized request, or nil if its Choice rules out all.
func (g *Gate) Best(r *Request) *Backend {
	if ranked := g.ranker.rankBackends(r); len(ranked) > 0 {
		return &r.backends[ranked[0].index]
	}
	return nil
}

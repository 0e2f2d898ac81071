package edge

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
	"github.com/sandmesh/sandmesh/edge/internal/upstream"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

const (
	// maxHeld bounds the requests that wait for a wake, on the whole edge.
	// One sandbox's may take a quarter of it.
	maxHeld = 1 << 14
	// wishEvery is how often a wish is repeated, and how long the node may take to accept one.
	wishEvery = time.Second
	// catchUp is how long a request waits for a row that a forwarder knows and this edge does not.
	catchUp = 5 * time.Second
	// briefCatchUp is the same, where the forwarder's answer will most likely stand.
	briefCatchUp = 500 * time.Millisecond
	// knockEvery is how often the port of a woken sandbox is tried until it accepts.
	knockEvery = 25 * time.Millisecond
	// maxKnockEvery is what that interval grows to.
	maxKnockEvery = 500 * time.Millisecond
	// maxRetries bounds the attempts after the first, besides those of a wake.
	maxRetries = 16
)

// A cargo is what a journey delivers: an HTTP request, or the opening of a raw stream.
type cargo interface {
	// deliver returns nil once the app has accepted or answered. The stream's context cuts it.
	deliver(s *stream, route preamble.Route) error
	// repeatable reports whether it may be delivered again after a failure.
	repeatable() bool
}

// A journey gets one visit to its app, through wakes, moves and failing replicas.
type journey struct {
	edge  *Edge
	visit *visit
	cargo cargo

	seats []seat // those that admit the visit
	epoch uint64 // of the cache, from before seats were found

	at        seat     // the latest tried
	failed    []string // replicas not to try again
	retries   int
	wasCut    bool
	heldSince time.Time // zero unless it has waited for a wake
	waited    time.Duration
}

// plan finds the seats that admit the visit.
func (j *journey) plan() (f *fault) {
	j.epoch = j.edge.routes.Epoch()
	j.seats, f = j.edge.seats(j.visit)
	return f
}

// travel delivers the cargo of a planned journey. The caller must leave the stream that it returns.
func (j *journey) travel(ctx context.Context) (*stream, *fault) {
	for last := (*fault)(nil); ; {
		s, alone, f := j.board(ctx, last)
		if f != nil {
			return nil, f
		}
		var again bool
		if s.seat.row.Placement.Paused {
			last, again = j.hold(s)
		} else if err := j.attempt(s, alone); err != nil {
			last, again = j.recover(s, err, alone)
		} else {
			return s, nil
		}
		j.edge.leave(s)
		switch {
		case ctx.Err() != nil:
			return nil, errClientGone()
		case !again:
			return nil, last
		}
		if f := j.plan(); f != nil {
			return nil, f
		}
	}
}

// board takes the best seat that has room, and says whether it is the last that could answer.
func (j *journey) board(ctx context.Context, last *fault) (s *stream, alone bool, f *fault) {
	e, seats := j.edge, j.seats
	if j.visit.app != "" || j.visit.addr.Choice.Forces() {
		seats = e.order(slices.DeleteFunc(seats, func(s seat) bool { return slices.Contains(j.failed, s.row.ID) }), j.visit.addr.Choice)
	}
	if len(seats) == 0 && last == nil {
		return nil, false, unknownSandbox.at(hopEdge, "no sandbox of this name is in the region, or has the id, that the request demands")
	}
	for i, at := range seats {
		if j.at = at; !at.answers() && i > 0 {
			break
		}
		if !at.answers() && (last == nil || j.visit.app == "") {
			return nil, false, errPaused(hopEdge)
		}
		if !at.answers() {
			return nil, false, last
		}
		if s := e.enter(ctx, j.visit, at, j.epoch); s != nil {
			return s, !slices.ContainsFunc(seats[i+1:], seat.answers), nil
		}
		last = tooManyConnections.at(hopEdge, "the sandbox has its limit of %d connections through this edge: try again, or raise max_connections", e.limitOf(at.row))
	}
	return nil, false, last
}

// answers reports whether the seat's sandbox runs, or would be woken.
func (s seat) answers() bool { return !s.row.Placement.Paused || s.port.Wake }

func (j *journey) attempt(s *stream, alone bool) error {
	if f := s.fault(); f != nil {
		return f
	}
	route := preamble.NewRoute(s.seat.row, s.seat.port.Port)
	route.NoWait = !alone && j.heldSince.IsZero()
	if err := j.edge.tunnels.Check(s.ctx, route.Worker); err != nil {
		return err
	}
	return j.cargo.deliver(s, route)
}

// recover says what a failed attempt means, and whether to try again. It may wait for a reason to.
func (j *journey) recover(s *stream, err error, alone bool) (f *fault, again bool) {
	e := j.edge
	revoked := s.fault()
	if f = revoked; f == nil {
		f = faultOf(err, s.seat.door.Port)
	}
	e.cfg.Log.Debug("attempt failed", "sandbox", s.seat.row.ID, "worker", s.seat.row.Placement.Worker, "code", f.name, "err", err)
	ownFault := f.code == clientGone || f.code == badRequest
	if j.visit.app != "" && revoked == nil && !ownFault && f.code != appFailed {
		e.failures.add(s.seat)
	}
	if ownFault || !j.cargo.repeatable() {
		return f, false
	}
	defer func() {
		if again {
			e.metrics.retries.WithLabelValues(f.name).Inc()
		}
	}()

	refusal, _ := errors.AsType[tunnel.Refusal](err)
	status := preamble.Status(refusal)
	// A machine that is resuming may drop connections, rather than refuse them.
	if (status == preamble.PortClosed || status == preamble.TargetTimeout) && !j.heldSince.IsZero() {
		return f, j.knock(s)
	}
	if j.retries++; j.retries > maxRetries {
		return f, false
	}
	switch {
	case revoked != nil, len(s.news) > 0 && f.code != appFailed:
		return f, true // the new row decides
	case errors.Is(err, upstream.ErrCut) && !j.wasCut:
		j.wasCut = true // as by a pause or a move that the worker knew of first
		return f, true
	case !alone && (f.code != appFailed || errors.Is(err, upstream.ErrCut)):
		j.failed = append(j.failed, s.seat.row.ID)
		return f, true
	}
	switch status {
	case preamble.Paused:
		if s.seat.port.Wake {
			return f, s.awaitNews(min(catchUp, e.cfg.WakeTimeout))
		}
	case preamble.Moved, preamble.Stale:
		return f, s.awaitNews(catchUp)
	case preamble.Gone, preamble.PortNotPublished, preamble.TargetTaken:
		return f, s.awaitNews(briefCatchUp)
	}
	return f, false
}

// awaitNews reports whether the stream's row changed, or the stream was cut, within d.
func (s *stream) awaitNews(d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-s.news:
	case <-s.ctx.Done():
	case <-timer.C:
		return false
	}
	return true
}

// hold keeps a visit to a paused sandbox waiting, and asks for a wake, until there is news.
func (j *journey) hold(s *stream) (f *fault, again bool) {
	e, row := j.edge, s.seat.row
	defer e.held.Add(-1)
	if e.held.Add(1) > maxHeld || e.streams.count(row.ID) > maxHeld/4 {
		return tooManyConnections.at(hopEdge, "too many requests are waiting for a wake: try again"), false
	}
	began := time.Now()
	defer func() { j.waited += time.Since(began) }()
	if j.heldSince.IsZero() {
		j.heldSince = began
	}
	for left := j.wakeLeft(); left > 0; left = j.wakeLeft() {
		if wish := (catalog.Wish{Sandbox: row.ID, Life: row.Life, Placement: row.Placement.Version}); s.ctx.Err() == nil && e.streams.claimWish(wish) {
			e.wish(s.ctx, wish)
		}
		// Of an app, another replica may have come up meanwhile.
		if s.awaitNews(min(left, wishEvery)) || j.visit.app != "" {
			return nil, true
		}
	}
	return wakeTimeout.at(hopEdge, "the sandbox did not wake within %s: try again, or check the orchestrator", e.cfg.WakeTimeout), false
}

func (j *journey) wakeLeft() time.Duration { return j.edge.cfg.WakeTimeout - time.Since(j.heldSince) }

// wish outlasts the request that sends it, as it speaks for all that wait.
func (e *Edge) wish(ctx context.Context, wish catalog.Wish) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), wishEvery)
	defer cancel()
	if err := e.cfg.Node.Wake(ctx, wish); err != nil {
		e.metrics.wishes.WithLabelValues("failed").Inc()
		e.cfg.Log.Warn("cannot ask for a wake", "sandbox", wish.Sandbox, "err", err)
		return
	}
	e.metrics.wishes.WithLabelValues("sent").Inc()
}

// knock waits before a woken sandbox's port is tried again, the longer the longer it has taken.
func (j *journey) knock(s *stream) (again bool) {
	left := j.wakeLeft()
	if left > 0 {
		s.awaitNews(min(left, maxKnockEvery, max(knockEvery, (time.Since(j.heldSince)-j.waited)/8)))
	}
	return left > 0
}

package edge

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/access"
	"github.com/sandmesh/sandmesh/edge/internal/front"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

// A stream is a visit that has taken a seat: a request or a raw stream, from
// before its tunnel is opened until it ends. It lasts only while the rows allow it.
type stream struct {
	visit *visit
	seat  seat
	ctx   context.Context // its cause is the *fault that cut the stream
	cut   context.CancelCauseFunc
	news  chan struct{} // told when its row may have changed

	mu     sync.Mutex
	expiry *time.Timer // reviews it when its link expires
	grace  *time.Timer // cuts it some time after a move
	left   bool
}

// A subject is a row that streams depend on.
type subject struct {
	table catalog.Table
	key   string
}

// A registry finds the streams that a change may concern.
type registry struct {
	open front.Tally

	mu     sync.Mutex
	groups map[subject]*group
}

type group struct {
	streams map[*stream]struct{}
	wish    catalog.Wish // the latest sent for the sandbox
	wished  time.Time
}

// subjects lists what a stream depends on, its sandbox first. A link matters even
// on a public port, which may turn private; so any token counts but the sandbox's own.
func (s *stream) subjects(yield func(subject) bool) {
	yield(subject{catalog.Sandboxes, s.seat.row.ID})
	if host := s.visit.host; host != nil {
		yield(subject{catalog.Hosts, host.Name})
	}
	for _, c := range s.visit.creds {
		if c.Source == access.Host || c.Hash != s.seat.row.Access.TokenSHA256 {
			yield(subject{catalog.Links, c.Hash})
		}
	}
}

// add registers a stream, unless its sandbox has reached the limit.
func (r *registry) add(s *stream, limit int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if g := r.groups[subject{catalog.Sandboxes, s.seat.row.ID}]; g != nil && len(g.streams) >= limit {
		return false
	}
	if r.groups == nil {
		r.groups = make(map[subject]*group)
	}
	for on := range s.subjects {
		g := r.groups[on]
		if g == nil {
			g = &group{streams: make(map[*stream]struct{})}
			r.groups[on] = g
		}
		g.streams[s] = struct{}{}
	}
	r.open.Add(1)
	return true
}

func (r *registry) remove(s *stream) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for on := range s.subjects {
		if g := r.groups[on]; g != nil {
			if delete(g.streams, s); len(g.streams) == 0 {
				delete(r.groups, on)
			}
		}
	}
	r.open.Add(-1)
}

func (r *registry) relyingOn(table catalog.Table, key string) []*stream {
	r.mu.Lock()
	defer r.mu.Unlock()
	if g := r.groups[subject{table, key}]; g != nil {
		return slices.Collect(maps.Keys(g.streams))
	}
	return nil
}

func (r *registry) all() (streams []*stream) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for on, g := range r.groups {
		if on.table == catalog.Sandboxes {
			streams = slices.AppendSeq(streams, maps.Keys(g.streams))
		}
	}
	return streams
}

func (r *registry) count(id string) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if g := r.groups[subject{catalog.Sandboxes, id}]; g != nil {
		return len(g.streams)
	}
	return 0
}

// claimWish lets one of a sandbox's waiting streams send a wish in each interval.
func (r *registry) claimWish(wish catalog.Wish) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	g := r.groups[subject{catalog.Sandboxes, wish.Sandbox}]
	if g.wish == wish && time.Since(g.wished) < wishEvery {
		return false
	}
	g.wish, g.wished = wish, time.Now()
	return true
}

// enter takes a seat that was granted in the given epoch of the cache, or returns nil if the sandbox is full.
func (e *Edge) enter(ctx context.Context, v *visit, at seat, epoch uint64) *stream {
	s := &stream{visit: v, seat: at, news: make(chan struct{}, 1)}
	s.ctx, s.cut = context.WithCancelCause(ctx)
	if !e.streams.add(s, e.limitOf(at.row)) {
		s.cut(nil)
		return nil
	}
	// A change that was applied before the stream was registered has missed it.
	if e.routes.Epoch() != epoch || !at.until.IsZero() {
		e.review(s)
	}
	return s
}

func (e *Edge) limitOf(row *catalog.Sandbox) int {
	return cmp.Or(row.Settings.MaxConnections, e.cfg.MaxSandboxConnections)
}

// leave gives up a stream's seat. It may be called more than once.
func (e *Edge) leave(s *stream) {
	s.mu.Lock()
	again := s.left
	s.left = true
	stopTimer(s.expiry)
	stopTimer(s.grace)
	s.mu.Unlock()
	if !again {
		e.streams.remove(s)
		s.cut(nil)
	}
}

func stopTimer(t *time.Timer) {
	if t != nil {
		t.Stop()
	}
}

func (e *Edge) reviewAll(streams []*stream) {
	for _, s := range streams {
		e.review(s)
	}
}

// review judges a stream again by the current rows, and leaves it alone if it is still allowed.
func (e *Edge) review(s *stream) {
	now, f := e.readmit(s)
	if f != nil {
		if f.code != notReady { // an unreadable catalog revokes nothing
			s.cut(f)
		}
		return
	}
	if now.row != s.seat.row {
		select {
		case s.news <- struct{}{}:
		default:
		}
	}
	fate := fateOf(s.seat, now)
	if fate == endsNow {
		s.cut(errPaused(hopEdge))
		return
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.left {
		return
	}
	if stopTimer(s.expiry); !now.until.IsZero() {
		s.expiry = time.AfterFunc(now.until.Sub(e.cfg.Now()), func() { e.review(s) })
	}
	if fate == endsSoon && s.grace == nil {
		s.grace = time.AfterFunc(preamble.MoveGrace, func() { s.cut(moved.at(hopEdge, "the sandbox has moved: try again")) })
	}
}

func (e *Edge) readmit(s *stream) (seat, *fault) {
	was := s.seat
	if host := s.visit.host; host != nil {
		if now, err := e.routes.Host(host.Name); err != nil {
			return seat{}, e.lookupFault(err)
		} else if now != *host {
			return seat{}, errUnknown()
		}
	}
	row, err := e.routes.Sandbox(was.row.ID)
	if err != nil {
		return seat{}, e.lookupFault(err)
	}
	if row.Life != was.row.Life {
		return seat{}, errUnknown()
	}
	// The port stays the one it reached, also where the address left that to the row.
	v := *s.visit
	v.addr.Port = was.door.Port
	return e.admit(&v, row)
}

// A fate is what a new placement means for a stream.
type fate int

const (
	goesOn fate = iota
	endsSoon
	endsNow
)

func fateOf(was, now seat) fate {
	before, after := was.row.Placement, now.row.Placement
	elsewhere := before.Worker != after.Worker || before.Target != after.Target || was.port.TargetPort != now.port.TargetPort
	switch {
	case before.Paused:
		return goesOn // it has no tunnel, and waits for just such news
	case after.Paused && !now.port.Wake:
		// With wake the forwarder cuts: only it knows whether this tunnel is the one that raced the pause.
		return endsNow
	case elsewhere:
		return endsSoon
	}
	return goesOn
}

// fault returns why the stream was cut, or nil.
func (s *stream) fault() *fault {
	if s.ctx.Err() == nil {
		return nil
	}
	if f, ok := errors.AsType[*fault](context.Cause(s.ctx)); ok {
		return f
	}
	return errClientGone()
}

package session

import (
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
)

const (
	// vouchTicks is how many of the node's ticks pass between a carrier's vouches.
	vouchTicks = 2
	// vouchLife is how long one stands. It outlasts three that are lost, and bounds how
	// long a worker that dies together with its carriers still counts as live.
	vouchLife = 9 * time.Second
	// maxRoutes bounds the carriers that are kept for one worker, which has more than two only while it changes them.
	maxRoutes = 4
	// maxVouchedFor bounds the workers that the roster does not know. A vouch may arrive before its worker's row.
	maxVouchedFor = 1 << 14
)

// Routes is what a reachable member knows of outbound-only workers: who vouches
// for each. A worker is live while anybody does. It is safe for concurrent use.
type Routes struct {
	cfg  Config
	self roster.ID

	mu      sync.Mutex            // guards workers, and keeps the roster's verdicts in their order
	workers map[roster.ID][]route // never empty; the latest vouch last
}

type route struct {
	carrier roster.ID
	until   time.Time
}

func newRoutes(cfg Config) *Routes {
	r := &Routes{cfg: cfg, self: roster.IDOf(cfg.Self.Key), workers: map[roster.ID][]route{}}
	datagram.Handle(cfg.Socket, wire.KindVouch, func(_ roster.ID, vouch wire.Vouch) {
		if carrier, ok := cfg.Roster.Get(vouch.Carrier); !ok || carrier.ReadOnly {
			cfg.Metrics.Drop(metrics.UnknownSender)
			return
		}
		r.spread(vouch)
	})
	return r
}

// vouch gives this node's own word on some workers.
func (r *Routes) vouch(workers []roster.ID, gone bool) {
	for some := range slices.Chunk(workers, wire.MaxVouched) {
		r.spread(wire.Vouch{Carrier: r.self, Route: wire.Route{Span: roster.Everyone(), Salt: rand.Uint32()}, Gone: gone, Workers: wire.JoinIDs(some)})
	}
}

// spread passes a vouch down the tree, but not into sessions, and notes it.
func (r *Routes) spread(vouch wire.Vouch) {
	for _, hop := range r.cfg.Roster.Relay(vouch.Route.Span, vouch.Carrier, uint64(vouch.Route.Salt)) {
		if _, session := roster.SessionID(hop.To); !session {
			vouch.Route.Span = hop.Span
			datagram.Send(r.cfg.Socket, wire.KindVouch, vouch, hop.To)
		}
	}
	until := time.Now().Add(vouchLife)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, worker := range vouch.Workers.List() {
		routes := slices.DeleteFunc(r.workers[worker], func(old route) bool { return old.carrier == vouch.Carrier })
		if !vouch.Gone {
			routes = append(routes, route{vouch.Carrier, until})
		}
		r.set(worker, routes[max(0, len(routes)-maxRoutes):])
	}
}

func (r *Routes) set(worker roster.ID, routes []route) {
	_, was := r.workers[worker]
	switch is := len(routes) > 0; {
	case is && was:
		r.workers[worker] = routes
	case is && (len(r.workers) < maxVouchedFor || r.isMember(worker)):
		r.workers[worker] = routes
		r.cfg.Roster.List(worker, true)
	case was:
		delete(r.workers, worker)
		r.cfg.Roster.List(worker, false)
	}
}

func (r *Routes) isMember(id roster.ID) bool {
	_, known := r.cfg.Roster.Get(id)
	return known
}

func (r *Routes) expire(now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for worker, routes := range r.workers {
		if routes[0].until.Before(now) {
			r.set(worker, slices.DeleteFunc(routes, func(old route) bool { return old.until.Before(now) }))
		}
	}
}

// carriers returns the other members that vouch for a worker.
func (r *Routes) carriers(worker roster.ID) (ids []roster.ID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, route := range r.workers[worker] {
		if route.carrier != r.self {
			ids = append(ids, route.carrier)
		}
	}
	return ids
}

// forward sends a datagram to each of its worker's carriers. The worker
// takes a repeat as it takes the network's, and a dead carrier costs nothing.
func (r *Routes) forward(a wire.Addressed) {
	carriers := r.carriers(a.To)
	if len(carriers) == 0 {
		r.cfg.Metrics.Drop(metrics.NoSession)
	}
	for _, id := range carriers {
		if carrier, ok := r.cfg.Roster.Get(id); ok && !carrier.Outbound() {
			r.cfg.Socket.SendUDP(a.Forward(), carrier.GossipAddr())
		}
	}
}

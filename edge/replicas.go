package edge

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/dialect"
)

const (
	// Replicas are equally near when their round trips differ by less than
	// sameDistance, or by less than a fifth of the shorter one.
	sameDistance = 5 * time.Millisecond
	// unmeasured stands for the round trip to another region until gossip has one.
	unmeasured = time.Second
	// shunFor is how long a replica whose port has failed comes after the others.
	shunFor = 3 * time.Second
	// maxShunned bounds the ports that are remembered so.
	maxShunned = 4096
)

// A fitness says how soon a replica could answer. Lower is better.
type fitness int

const (
	running  fitness = iota
	wakeable         // paused, and would be woken
	doubtful         // its worker or port has lately failed
	asleep           // paused for good
)

// A candidate is what the choice among replicas knows of one.
type candidate struct {
	seat    seat
	region  string
	fitness fitness
	rtt     time.Duration
	load    int    // streams from this edge
	lot     uint32 // random, to part equals
}

// rank orders replicas from best to worst, and drops those that the choice rules out.
func rank(cs []candidate, choice dialect.Choice) []candidate {
	cs = slices.DeleteFunc(cs, func(c candidate) bool {
		return choice.ForceRegion != "" && c.region != choice.ForceRegion || choice.ForceSandbox != "" && c.seat.row.ID != choice.ForceSandbox
	})
	unless := func(met bool) int {
		if met {
			return 0
		}
		return 1
	}
	merit := func(a, b candidate) int {
		return cmp.Or(
			cmp.Compare(a.fitness, b.fitness),
			unless(a.seat.row.ID == choice.PreferSandbox)-unless(b.seat.row.ID == choice.PreferSandbox),
			unless(a.region == choice.PreferRegion)-unless(b.region == choice.PreferRegion),
		)
	}
	slices.SortFunc(cs, func(a, b candidate) int { return cmp.Or(merit(a, b), cmp.Compare(a.rtt, b.rtt)) })
	// Round each distance down to that of the nearest equal, so that load decides among them.
	for i := 1; i < len(cs); i++ {
		if near := cs[i-1].rtt; merit(cs[i-1], cs[i]) == 0 && cs[i].rtt-near < max(sameDistance, near/5) {
			cs[i].rtt = near
		}
	}
	slices.SortFunc(cs, func(a, b candidate) int {
		order := cmp.Or(merit(a, b), cmp.Compare(a.rtt, b.rtt))
		if a.fitness == wakeable { // all who wait should wake the same one
			return cmp.Or(order, cmp.Compare(a.seat.row.ID, b.seat.row.ID))
		}
		return cmp.Or(order, cmp.Compare(a.load, b.load), cmp.Compare(a.lot, b.lot))
	})
	return cs
}

// order puts an app's replicas in the order in which to try them.
func (e *Edge) order(seats []seat, choice dialect.Choice) []seat {
	cs := make([]candidate, len(seats))
	for i, s := range seats {
		cs[i] = e.describe(s)
	}
	seats = seats[:0]
	for _, c := range rank(cs, choice) {
		seats = append(seats, c.seat)
	}
	return seats
}

func (e *Edge) describe(s seat) candidate {
	name := s.row.Placement.Worker
	worker, _ := e.routes.Node(name) // one that is unknown has no region, and is suspect
	c := candidate{seat: s, region: worker.Region, load: e.streams.count(s.row.ID), lot: rand.Uint32()}
	var measured bool
	if c.rtt, measured = e.cfg.Node.RTT(name); !measured && (worker.Region == "" || worker.Region != e.region()) {
		c.rtt = unmeasured
	}
	switch {
	case s.row.Placement.Paused && s.port.Wake:
		c.fitness = wakeable
	case s.row.Placement.Paused:
		c.fitness = asleep
	case e.failures.has(s) || e.tunnels.Suspect(name):
		c.fitness = doubtful
	}
	return c
}

func (e *Edge) region() string {
	self, _ := e.routes.Node(e.cfg.Self.Name) // empty until its own row is written
	return self.Region
}

// failures remembers the replicas' ports that have lately failed.
type failures struct {
	mu    sync.Mutex
	until map[failedPort]time.Time
}

type failedPort struct {
	sandbox string
	port    uint16
}

func (f *failures) add(s seat) {
	f.mu.Lock()
	defer f.mu.Unlock()
	now := time.Now()
	if f.until == nil {
		f.until = make(map[failedPort]time.Time)
	}
	if len(f.until) >= maxShunned {
		maps.DeleteFunc(f.until, func(_ failedPort, until time.Time) bool { return now.After(until) })
	}
	if len(f.until) < maxShunned {
		f.until[failedPort{s.row.ID, s.door.Port}] = now.Add(shunFor)
	}
}

func (f *failures) has(s seat) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	until, ok := f.until[failedPort{s.row.ID, s.door.Port}]
	return ok && time.Now().Before(until)
}

package gate

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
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
type fitness uint8

const (
	running  fitness = iota
	wakeable         // paused, and would be woken
	doubtful         // its worker or port has lately failed
	asleep           // paused for good
)

// A replica is a port of one of an app's rows.
type replica struct {
	row  *catalog.Sandbox
	port uint16
	wake bool
}

func replicaOf(b *Backend) replica { return replica{b.Row, b.Number(), b.Port.Wake} }

// A candidate is what the choice among replicas knows of one.
type candidate struct {
	replica
	index   int // among the request's backends
	region  string
	fitness fitness
	rtt     time.Duration
	load    int    // leases on this edge
	lot     uint32 // random, to part equals
}

// rank orders replicas from best to worst, and drops those that the choice rules out.
func rank(cs []candidate, choice *Choice) []candidate {
	cs = slices.DeleteFunc(cs, func(c candidate) bool {
		return choice.ForceRegion != "" && c.region != choice.ForceRegion || choice.ForceSandbox != "" && c.row.ID != choice.ForceSandbox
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
			unless(a.row.ID == choice.PreferSandbox)-unless(b.row.ID == choice.PreferSandbox),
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
			return cmp.Or(order, cmp.Compare(a.row.ID, b.row.ID))
		}
		return cmp.Or(order, cmp.Compare(a.load, b.load), cmp.Compare(a.lot, b.lot))
	})
	return cs
}

// A ranker gathers what rank needs to know.
type ranker struct {
	cfg      *Config
	leases   *registry
	failures failures
}

// rankBackends returns the request's backends in the order in which to try them, without those that have failed it.
func (k *ranker) rankBackends(r *Request) []candidate {
	r.candidates = r.candidates[:0]
	if r.Target.App == "" && !r.Choice.forces() {
		r.candidates = append(r.candidates, candidate{})
		return r.candidates
	}
	for i := range r.backends {
		if b := &r.backends[i]; !slices.Contains(r.failed, b.Row.ID) {
			c := k.describe(replicaOf(b))
			c.index = i
			r.candidates = append(r.candidates, c)
		}
	}
	return rank(r.candidates, &r.Choice)
}

func (k *ranker) describe(r replica) candidate {
	worker := r.row.Placement.Worker
	c := candidate{replica: r, region: k.regionOf(worker), fitness: k.fitnessOf(r), load: k.leases.count(r.row.ID), lot: rand.Uint32()}
	rtt, measured := k.cfg.Node.RTT(worker)
	c.rtt = rtt
	if !measured && (c.region == "" || c.region != k.regionOf(k.cfg.Self)) {
		c.rtt = unmeasured
	}
	return c
}

func (k *ranker) fitnessOf(r replica) fitness {
	switch placement := &r.row.Placement; {
	case placement.Paused && r.wake:
		return wakeable
	case placement.Paused:
		return asleep
	case k.failures.has(r) || k.cfg.Tunnels.Suspect(placement.Worker):
		return doubtful
	}
	return running
}

// regionOf returns a member's region, which is empty while its row is unknown.
func (k *ranker) regionOf(name string) string {
	node, _ := k.cfg.Routes.Node(name)
	return node.Region
}

// failures remembers the replicas' ports that have lately failed. The zero value is ready.
type failures struct {
	mu    sync.Mutex
	until map[failedPort]time.Time
}

type failedPort struct {
	sandbox string
	port    uint16
}

func (f *failures) add(b *Backend) {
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
		f.until[failedPort{b.Row.ID, b.Number()}] = now.Add(shunFor)
	}
}

func (f *failures) has(r replica) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	until, ok := f.until[failedPort{r.row.ID, r.port}]
	return ok && time.Now().Before(until)
}

// limitOf returns how many leases a sandbox may hold on this edge.
func (k *ranker) limitOf(row *catalog.Sandbox) int {
	return cmp.Or(row.Settings.MaxConnections, k.cfg.MaxSandboxConnections)
}

package viaedge

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// shunFor is how long an edge that has failed comes after the others.
	shunFor = 10 * time.Second
	// sameDistance is the step in which round trips are compared, so that near edges share the load.
	sameDistance = 5 * time.Millisecond
	// unmeasured stands for the round trip to another region until gossip has one.
	unmeasured = time.Second
)

// A candidate is what the choice among edges knows of one.
type candidate struct {
	catalog.Node
	doubtful bool // it has lately failed, or gossip has lost it
	rtt      time.Duration
}

// rank orders edges from best to worst, and keeps the order of equals. None is ruled out: gossip
// also loses an edge whose node service alone has stopped, and a drained one is better than none.
func rank(cs []candidate) {
	last := func(is bool) int {
		if is {
			return 1
		}
		return 0
	}
	slices.SortStableFunc(cs, func(a, b candidate) int {
		return cmp.Or(last(a.doubtful)-last(b.doubtful), last(a.Draining)-last(b.Draining), cmp.Compare(a.rtt/sameDistance, b.rtt/sameDistance))
	})
}

// An edgeList is the mesh's edges at one moment. It is never changed.
type edgeList struct {
	edges  []catalog.Node
	region string // this worker's
	whole  bool   // the catalog had synced, so an edge that is missing is no member
}

// edges remembers the list, and the edges that have failed.
type edges struct {
	cfg *Config

	mu      sync.Mutex // never held across I/O
	list    *edgeList  // nil until it is read again
	epoch   int        // rises with forget, so that a read that it overtook is not kept
	shunned map[identity.Key]time.Time
}

func (e *edges) forget() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.list = nil
	e.epoch++
}

func (e *edges) current() (*edgeList, error) {
	e.mu.Lock()
	known, epoch := e.list, e.epoch
	e.mu.Unlock()
	if known != nil {
		return known, nil
	}
	ready, err := e.cfg.Reader.Ready()
	if err != nil {
		return nil, err
	}
	nodes, err := e.cfg.Reader.Nodes()
	if err != nil {
		return nil, err
	}
	r := &edgeList{whole: ready}
	for _, n := range nodes {
		if n.Key == e.cfg.Self.Key {
			r.region = n.Region
		}
		if n.Roles.Has(identity.Edge) {
			r.edges = append(r.edges, n)
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.epoch == epoch && r.whole {
		e.list = r
	}
	return r, nil
}

// removed reports whether an edge is known to have left the mesh.
func (e *edges) removed(edge catalog.Node) bool {
	r, err := e.current()
	return err == nil && r.whole && !slices.ContainsFunc(r.edges, func(n catalog.Node) bool { return n.Key == edge.Key })
}

// ranked returns the edges that take outbound tunnels, the best first.
func (e *edges) ranked() ([]candidate, error) {
	r, err := e.current()
	if err != nil {
		return nil, err
	}
	var cs []candidate
	for _, n := range r.edges {
		if n.EgressPort == 0 {
			continue
		}
		rtt, measured := e.cfg.RTT(n.Name)
		if !measured && n.Region != r.region {
			rtt = unmeasured
		}
		cs = append(cs, candidate{Node: n, rtt: rtt, doubtful: !e.cfg.Live(n.Name) || e.shuns(n)})
	}
	rand.Shuffle(len(cs), func(i, j int) { cs[i], cs[j] = cs[j], cs[i] })
	rank(cs)
	return cs, nil
}

func (e *edges) shuns(edge catalog.Node) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return time.Now().Before(e.shunned[edge.Key])
}

// shun puts an edge behind the others for a while, and logs that once in that time.
func (e *edges) shun(edge catalog.Node, cause error) {
	e.mu.Lock()
	if e.shunned == nil {
		e.shunned = make(map[identity.Key]time.Time)
	}
	now := time.Now()
	maps.DeleteFunc(e.shunned, func(_ identity.Key, until time.Time) bool { return !now.Before(until) })
	_, already := e.shunned[edge.Key]
	if !already {
		e.shunned[edge.Key] = now.Add(shunFor)
	}
	e.mu.Unlock()
	if !already {
		e.cfg.Log.Warn("an edge does not take this worker's tunnels", "edge", edge.Name, "port", edge.EgressPort, "err", cause)
	}
}

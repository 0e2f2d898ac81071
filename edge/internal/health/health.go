// Package health decides whether this edge should attract traffic, and what it
// believes of the other edges. Anycast, DNS and certificate orders all follow it.
package health

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// Gossip calls a worker dead when only its node service is, while its forwarder
	// still serves. So before an edge calls itself cut off it tries a few itself.
	maxProbes    = 4
	probeTimeout = 2 * time.Second
	// retryEvery paces the looks that no change would prompt: probes, and reads that failed.
	retryEvery = 2 * time.Second
	// minGap gathers a burst of membership changes into one look.
	minGap = 50 * time.Millisecond
)

// Why an edge is not healthy.
var (
	ErrNotSynced = errors.New("the catalog has not finished its first sync")
	ErrRemoved   = errors.New("the catalog does not list this node: it is still starting, or was removed")
	ErrDraining  = errors.New("the edge is drained; `sandmesh undrain` takes it back")
	ErrCutOff    = errors.New("the edge is cut off: it reaches no worker and no majority of the edges")
	ErrStopping  = errors.New("the edge is stopping")
)

// Catalog is the part of [catalog.Reader] that health depends on.
type Catalog interface {
	Ready() (bool, error)
	Nodes() ([]catalog.Node, error)
}

// Config is what a Monitor needs.
type Config struct {
	Self    string
	Catalog Catalog
	Live    func(name string) bool                   // gossip's view
	Reaches func(context.Context, catalog.Node) bool // a handshake with a worker's forwarder
	Serving func() error                             // why this edge cannot serve TLS
	Changed func(*State)                             // called after each look, from Run
}

// A State is the result of one look. It is never changed.
type State struct {
	Trouble error  // why this edge is not healthy; nil when it is
	Edges   []Edge // by name, this one included; nil before the first sync
}

// An Edge is a member with the edge role.
type Edge struct {
	catalog.Node
	Healthy bool
}

// Healthy lists the healthy edges by name, in order.
func (s *State) Healthy() (names []string) {
	for _, e := range s.Edges {
		if e.Healthy {
			names = append(names, e.Name)
		}
	}
	return names
}

// A Monitor keeps the State current. At rest it does nothing.
type Monitor struct {
	cfg      Config
	state    atomic.Pointer[State]
	stopping atomic.Bool
	outdated atomic.Bool // nodes is
	wake     chan struct{}

	// Owned by Run.
	nodes   []catalog.Node // nil until read; kept, since a partition changes liveness hundreds of times
	reached string         // the worker that answered the last probe
}

// New returns a Monitor whose edge is not yet healthy.
func New(cfg Config) *Monitor {
	m := &Monitor{cfg: cfg, wake: make(chan struct{}, 1)}
	m.state.Store(&State{Trouble: ErrNotSynced})
	return m
}

// State returns the result of the latest look.
func (m *Monitor) State() *State { return m.state.Load() }

// Reread is Look after a change of the catalog.
func (m *Monitor) Reread() {
	m.outdated.Store(true)
	m.Look()
}

// Look asks for a new look, after the members' liveness has changed. It does not block.
func (m *Monitor) Look() {
	select {
	case m.wake <- struct{}{}:
	default:
	}
}

// Withdraw makes this edge unhealthy for good.
func (m *Monitor) Withdraw() {
	m.stopping.Store(true)
	m.Look()
}

// Run looks whenever it is asked to, until ctx ends.
func (m *Monitor) Run(ctx context.Context) {
	for {
		state, settled := m.look(ctx)
		if ctx.Err() != nil {
			return // a probe that was cut short proves nothing
		}
		m.state.Store(state)
		m.cfg.Changed(state)
		var retry <-chan time.Time
		if !settled {
			retry = time.After(retryEvery)
		}
		select {
		case <-time.After(minGap):
		case <-ctx.Done():
		}
		select {
		case <-m.wake:
		case <-retry:
		case <-ctx.Done():
			return
		}
	}
}

// look works out the state. It is settled unless it may change without a call to Look.
func (m *Monitor) look(ctx context.Context) (state *State, settled bool) {
	ready, err := m.cfg.Catalog.Ready()
	if err == nil && !ready {
		m.nodes = nil
		return &State{Trouble: ErrNotSynced}, true
	}
	if err == nil && (m.outdated.Swap(false) || m.nodes == nil) {
		m.nodes, err = m.cfg.Catalog.Nodes()
	}
	if err != nil {
		m.nodes = nil
		return &State{Trouble: fmt.Errorf("read the members: %w", err), Edges: m.State().Edges}, false
	}
	nodes := m.nodes
	live := func(name string) bool { return name == m.cfg.Self || m.cfg.Live(name) }
	state, settled = new(State), true
	switch self := slices.IndexFunc(nodes, func(n catalog.Node) bool { return n.Name == m.cfg.Self }); {
	case m.stopping.Load():
		state.Trouble = ErrStopping
	case self < 0:
		state.Trouble = ErrRemoved
	case nodes[self].Draining:
		state.Trouble = ErrDraining
	default:
		state.Trouble = m.cfg.Serving()
		if state.Trouble == nil && cutOff(nodes, live) {
			settled = false
			if !m.probe(ctx, nodes) {
				state.Trouble = ErrCutOff
			}
		}
	}
	for _, n := range nodes {
		if !n.Roles.Has(identity.Edge) {
			continue
		}
		healthy := n.Serving && !n.Draining && live(n.Name)
		if n.Name == m.cfg.Self {
			healthy = state.Trouble == nil
		}
		state.Edges = append(state.Edges, Edge{Node: n, Healthy: healthy})
	}
	slices.SortFunc(state.Edges, func(a, b Edge) int { return strings.Compare(a.Name, b.Name) })
	return state, settled
}

// cutOff reports whether no worker is live and at most half of the edges are. So
// an isolated edge withdraws, while a fleet that has lost its workers stays up to say so.
func cutOff(nodes []catalog.Node, live func(name string) bool) bool {
	var edges, liveEdges int
	for _, n := range nodes {
		isLive := live(n.Name)
		if isLive && n.Roles.Has(identity.Worker) {
			return false
		}
		if n.Roles.Has(identity.Edge) {
			edges++
			if isLive {
				liveEdges++
			}
		}
	}
	return 2*liveEdges <= edges
}

// probe reports whether any of a few workers answers, the one that last did among them.
func (m *Monitor) probe(ctx context.Context, nodes []catalog.Node) bool {
	workers := slices.DeleteFunc(slices.Clone(nodes), func(n catalog.Node) bool { return !n.Roles.Has(identity.Worker) })
	rand.Shuffle(len(workers), func(i, j int) { workers[i], workers[j] = workers[j], workers[i] })
	if i := slices.IndexFunc(workers, func(n catalog.Node) bool { return n.Name == m.reached }); i > 0 {
		workers[0], workers[i] = workers[i], workers[0]
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	answered := make(chan string, maxProbes)
	var probes sync.WaitGroup
	for _, worker := range workers[:min(len(workers), maxProbes)] {
		probes.Go(func() {
			if m.cfg.Reaches(ctx, worker) {
				answered <- worker.Name
				cancel()
			}
		})
	}
	probes.Wait()
	close(answered)
	m.reached = <-answered
	return m.reached != ""
}

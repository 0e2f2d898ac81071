package edge_test

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
)

// A fakeNode stands in for the node service: the test plays gossip and the orchestrator.
type fakeNode struct {
	store   *catalog.Store
	changed chan struct{}
	serving atomic.Bool

	mu      sync.Mutex
	dead    map[string]bool
	rtt     map[string]time.Duration
	wakes   []catalog.WakeRequest
	touches []time.Time
}

func (n *fakeNode) Live(name string) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return !n.dead[name]
}

func (n *fakeNode) setLive(name string, live bool) {
	n.mu.Lock()
	n.dead[name] = !live
	n.mu.Unlock()
	select {
	case n.changed <- struct{}{}:
	default:
	}
}

func (n *fakeNode) RTT(name string) (time.Duration, bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	rtt, ok := n.rtt[name]
	return rtt, ok
}

func (n *fakeNode) setRTT(name string, rtt time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.rtt[name] = rtt
}

func (n *fakeNode) Wake(_ context.Context, wake catalog.WakeRequest) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.wakes = append(n.wakes, wake)
	return nil
}

func (n *fakeNode) wakeRequests() []catalog.WakeRequest {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.wakes)
}

func (n *fakeNode) Touch(context.Context, string) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.touches = append(n.touches, time.Now())
	return nil
}

func (n *fakeNode) touched() []time.Time {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.touches)
}

func (n *fakeNode) Changed() <-chan struct{} { return n.changed }
func (n *fakeNode) SetServing(serving bool)  { n.serving.Store(serving) }

func (n *fakeNode) PutRecord(ctx context.Context, r catalog.Record) error {
	return n.store.PutRecord(ctx, r)
}

func (n *fakeNode) DeleteRecord(ctx context.Context, kind catalog.RecordKind, key string) error {
	return n.store.DeleteRecord(ctx, kind, key)
}

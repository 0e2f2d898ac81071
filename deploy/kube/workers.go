package kube

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/kubename"
)

// workersInterval is between two listings of the mesh's nodes, and bounds each. One can take a second, so no survey waits for it.
const workersInterval = 10 * time.Second

// workers knows which addresses each worker's egress service governs.
//
// The node refuses to place a policy where nothing would enforce it. But it keeps a row
// whose worker has ceased to govern it, and tells nobody. So the controller looks too.
type workers struct {
	mu       sync.Mutex
	governed map[string][]netip.Prefix // by name
}

func (w *workers) follow(ctx context.Context, mesh *client.Client, changed func()) {
	_ = wait.PollUntilContextCancel(ctx, workersInterval, false, func(ctx context.Context) (bool, error) { // it fails when ctx ends
		if w.read(ctx, mesh) {
			changed()
		}
		return false, nil
	})
}

// read reports whether it has learnt anything new.
func (w *workers) read(ctx context.Context, mesh *client.Client) bool {
	ctx, cancel := context.WithTimeout(ctx, workersInterval)
	defer cancel()
	nodes, err := mesh.Nodes(ctx)
	if err != nil {
		return false // the reconciler logs that the node is away
	}
	governed := map[string][]netip.Prefix{}
	for _, node := range nodes {
		governed[node.Name] = node.EgressNetworks
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	before := w.governed
	w.governed = governed
	return !maps.EqualFunc(before, governed, slices.Equal)
}

// ungoverned reports whether the pod's worker is known to leave its traffic alone.
func (w *workers) ungoverned(pod podState) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	networks, known := w.governed[kubename.Worker(pod.node)]
	ip, _ := netip.ParseAddr(pod.ip) // no network holds an invalid one
	return known && !slices.ContainsFunc(networks, func(network netip.Prefix) bool { return network.Contains(ip) })
}

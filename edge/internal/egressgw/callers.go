package egressgw

import (
	"maps"
	"slices"
	"sync"
)

// callers lists the admitted tunnels by their sandbox. The zero value is ready.
type callers struct {
	mu      sync.Mutex
	tunnels map[string]map[*tunnel]struct{}
}

// add lists a tunnel, unless its sandbox has reached the limit.
func (cs *callers) add(t *tunnel, limit int) bool {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if len(cs.tunnels[t.Sandbox]) >= limit {
		return false
	}
	if cs.tunnels == nil {
		cs.tunnels = make(map[string]map[*tunnel]struct{})
	}
	if cs.tunnels[t.Sandbox] == nil {
		cs.tunnels[t.Sandbox] = make(map[*tunnel]struct{})
	}
	cs.tunnels[t.Sandbox][t] = struct{}{}
	return true
}

func (cs *callers) remove(t *tunnel) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	delete(cs.tunnels[t.Sandbox], t)
	if len(cs.tunnels[t.Sandbox]) == 0 {
		delete(cs.tunnels, t.Sandbox)
	}
}

func (cs *callers) of(id string) []*tunnel {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	return slices.Collect(maps.Keys(cs.tunnels[id]))
}

func (cs *callers) all() (tunnels []*tunnel) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	for _, set := range cs.tunnels {
		tunnels = slices.AppendSeq(tunnels, maps.Keys(set))
	}
	return tunnels
}

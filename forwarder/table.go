package forwarder

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
)

// A table holds the tunnels that are open or opening, by what a changed row can say about them.
type table struct {
	mu        sync.Mutex // guards the fields below; never held across I/O
	bySandbox index[string]
	byTarget  index[netip.Addr]
	count     int
}

type index[K comparable] map[K]map[*tunnel]struct{}

func (i *index[K]) add(key K, t *tunnel) {
	if *i == nil {
		*i = index[K]{}
	}
	if (*i)[key] == nil {
		(*i)[key] = map[*tunnel]struct{}{}
	}
	(*i)[key][t] = struct{}{}
}

func (i index[K]) remove(key K, t *tunnel) {
	delete(i[key], t)
	if len(i[key]) == 0 {
		delete(i, key)
	}
}

func (tb *table) add(t *tunnel) {
	tb.mu.Lock()
	defer tb.mu.Unlock()
	tb.bySandbox.add(t.route.Sandbox, t)
	tb.byTarget.add(t.route.Target, t)
	tb.count++
}

func (tb *table) remove(t *tunnel) {
	tb.mu.Lock()
	defer tb.mu.Unlock()
	tb.bySandbox.remove(t.route.Sandbox, t)
	tb.byTarget.remove(t.route.Target, t)
	tb.count--
}

func (tb *table) size() int {
	tb.mu.Lock()
	defer tb.mu.Unlock()
	return tb.count
}

func (tb *table) ofSandbox(id string) []*tunnel {
	tb.mu.Lock()
	defer tb.mu.Unlock()
	return slices.Collect(maps.Keys(tb.bySandbox[id]))
}

func (tb *table) toTarget(addr netip.Addr) []*tunnel {
	tb.mu.Lock()
	defer tb.mu.Unlock()
	return slices.Collect(maps.Keys(tb.byTarget[addr]))
}

func (tb *table) all() []*tunnel {
	tb.mu.Lock()
	defer tb.mu.Unlock()
	all := make([]*tunnel, 0, tb.count)
	for _, tunnels := range tb.bySandbox {
		all = slices.AppendSeq(all, maps.Keys(tunnels))
	}
	return all
}

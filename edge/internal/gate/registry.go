package gate

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
)

// minSweep is the number of groups below which empty ones are left for their next lease.
const minSweep = 1024

// A lease relies on its sandbox's row, and on at most one custom host and one link.
// If that link goes, the lease is judged again, and may come to rely on another.
const (
	ofSandbox = iota
	ofHost
	ofLink
	subjectKinds
)

var subjectTables = [subjectKinds]catalog.Table{ofSandbox: catalog.Sandboxes, ofHost: catalog.Hosts, ofLink: catalog.Links}

// A subject is a row that leases rely on.
type subject struct {
	table catalog.Table
	key   string
}

// A group is the leases that rely on one subject, in a list that runs through the leases themselves.
type group struct {
	first *entry
	size  int

	// Of a sandbox, the latest wake request and touch that were sent for it.
	wake              catalog.WakeRequest
	wakeSent, touched time.Time
}

// An entry is a lease's place in one group.
type entry struct {
	lease      *Lease
	group      *group // nil if it is in none
	prev, next *entry
}

// A registry counts the leases, and finds those that a change may concern. The zero value is ready.
type registry struct {
	mu      sync.Mutex
	groups  map[subject]*group
	sweepAt int
	held    int
	empty   chan struct{} // closed when held falls to 0; nil while nobody waits
}

// add registers a lease under the keys that are not empty, unless its sandbox has reached the limit.
func (r *registry) add(l *Lease, keys [subjectKinds]string, limit int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	sandbox := r.group(ofSandbox, keys[ofSandbox])
	if sandbox.size >= limit {
		return false
	}
	l.entries[ofSandbox].join(l, sandbox)
	for kind := ofSandbox + 1; kind < subjectKinds; kind++ {
		if keys[kind] != "" {
			l.entries[kind].join(l, r.group(kind, keys[kind]))
		}
	}
	r.held++
	return true
}

func (r *registry) remove(l *Lease) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for kind := range l.entries {
		l.entries[kind].leave()
	}
	r.held--
	if r.held == 0 && r.empty != nil {
		close(r.empty)
		r.empty = nil
	}
}

// relink makes a lease rely on another link, or on none.
func (r *registry) relink(l *Lease, link string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	l.entries[ofLink].leave()
	if link != "" {
		l.entries[ofLink].join(l, r.group(ofLink, link))
	}
}

// group finds or makes a group. Empty ones are swept out each time that their number may have doubled.
func (r *registry) group(kind int, key string) *group {
	s := subject{subjectTables[kind], key}
	if g := r.groups[s]; g != nil {
		return g
	}
	if r.groups == nil {
		r.groups = make(map[subject]*group)
	}
	if len(r.groups) >= r.sweepAt {
		maps.DeleteFunc(r.groups, func(_ subject, g *group) bool { return g.size == 0 })
		r.sweepAt = max(minSweep, 2*len(r.groups))
	}
	g := new(group)
	r.groups[s] = g
	return g
}

func (e *entry) join(l *Lease, g *group) {
	*e = entry{lease: l, group: g, next: g.first}
	if g.first != nil {
		g.first.prev = e
	}
	g.first = e
	g.size++
}

func (e *entry) leave() {
	if e.group == nil {
		return
	}
	if e.prev != nil {
		e.prev.next = e.next
	} else {
		e.group.first = e.next
	}
	if e.next != nil {
		e.next.prev = e.prev
	}
	e.group.size--
	*e = entry{}
}

func (g *group) appendTo(leases []*Lease) []*Lease {
	for e := g.first; e != nil; e = e.next {
		leases = append(leases, e.lease)
	}
	return leases
}

func (r *registry) relyingOn(s subject) []*Lease {
	r.mu.Lock()
	defer r.mu.Unlock()
	if g := r.groups[s]; g != nil {
		return g.appendTo(nil)
	}
	return nil
}

func (r *registry) all() []*Lease {
	r.mu.Lock()
	defer r.mu.Unlock()
	leases := make([]*Lease, 0, r.held)
	for s, g := range r.groups {
		if s.table == catalog.Sandboxes {
			leases = g.appendTo(leases)
		}
	}
	return leases
}

// count returns the number of a sandbox's leases.
func (r *registry) count(id string) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if g := r.groups[subject{catalog.Sandboxes, id}]; g != nil {
		return g.size
	}
	return 0
}

func (r *registry) total() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.held
}

func (r *registry) waitEmpty(ctx context.Context) error {
	r.mu.Lock()
	if r.held > 0 && r.empty == nil {
		r.empty = make(chan struct{})
	}
	empty := r.empty
	r.mu.Unlock()
	if empty == nil {
		return nil
	}
	select {
	case <-empty:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// claimWake lets one of a sandbox's held leases send a wake request in each interval.
func (r *registry) claimWake(l *Lease, wake catalog.WakeRequest, interval time.Duration) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	g := l.entries[ofSandbox].group
	if g.wake == wake && time.Since(g.wakeSent) < interval {
		return false
	}
	g.wake, g.wakeSent = wake, time.Now()
	return true
}

// claimTouch lets one of a sandbox's held leases send a touch in each interval.
func (r *registry) claimTouch(l *Lease, interval time.Duration) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	g := l.entries[ofSandbox].group
	if time.Since(g.touched) < interval {
		return false
	}
	g.touched = time.Now()
	return true
}

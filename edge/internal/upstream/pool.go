package upstream

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
)

const (
	// idleTimeout is how long a tunnel stays in the pool.
	idleTimeout = time.Minute
	// surelyOpen is shorter than any usual server's keep-alive timeout, and than the shortest idle_timeout.
	surelyOpen = 750 * time.Millisecond
	// sweepEvery is how often the pool is cleared of tunnels that have expired or been closed.
	sweepEvery = 5 * time.Second

	maxIdlePerSandbox = 512
	maxIdle           = 16384
)

// A key says where one sandbox's tunnel leads. A tunnel serves no request with another.
type key struct {
	life             catalog.Stamp
	placement        catalog.Version
	port, targetPort uint16
	protocol         catalog.Protocol
	keepsAwake       bool
}

func keyOf(d *Dest) key {
	r := &d.Route
	return key{r.Life, r.Placement, r.Port, r.TargetPort, d.Protocol, r.KeepsAwake}
}

// leadsTo reports whether a row still routes by the key.
func (k key) leadsTo(row *catalog.Sandbox) bool {
	if row == nil {
		return false
	}
	p, ok := row.Port(k.port)
	return ok && k == key{row.Life, row.Placement.Version, p.Port, p.TargetPort, p.Protocol, p.KeepsAwake}
}

// A shelf holds one sandbox's tunnels.
type shelf struct {
	links    []*link // idle; newest last, so that cold ones age out
	sessions []*session
}

type pool struct {
	done    chan struct{}
	sweeper sync.WaitGroup

	mu       sync.Mutex // never held across I/O
	shelves  map[string]*shelf
	idle     int
	serial   uint64 // of the latest session
	sweeping bool
	closed   bool
}

func newPool() *pool { return &pool{done: make(chan struct{}), shelves: make(map[string]*shelf)} }

// take returns a tunnel that is fit for use and has been idle for less than limit, or nil.
func (p *pool) take(id string, k key, limit time.Duration) *link {
	for {
		l := p.pop(id, k)
		if l == nil {
			return nil
		}
		idle := time.Since(l.idleSince)
		if idle < min(limit, l.idleLimit) && l.quiet() {
			return l
		}
		// A new tunnel takes the place of one that is too old, or they would pile up at the app.
		if l.tunnel.Close(); idle >= limit {
			return nil
		}
	}
}

func (p *pool) pop(id string, k key) *link {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.shelves[id]
	if s == nil {
		return nil
	}
	for i, l := range slices.Backward(s.links) {
		if l.key == k {
			s.links = slices.Delete(s.links, i, i+1)
			p.idle--
			return l
		}
	}
	return nil
}

func (p *pool) put(l *link) {
	l.idleSince = time.Now()
	p.mu.Lock()
	s := p.shelf(l.sandbox)
	kept := !p.closed && l.tunnel.Current() && p.idle < maxIdle && len(s.links) < maxIdlePerSandbox
	if kept {
		s.links = append(s.links, l)
		p.idle++
	}
	p.mu.Unlock()
	if !kept {
		l.conn.Close()
	}
}

// shelf returns a sandbox's shelf, and sees to it that it is swept. The caller holds mu.
func (p *pool) shelf(id string) *shelf {
	s := p.shelves[id]
	if s == nil {
		s = new(shelf)
		p.shelves[id] = s
	}
	if !p.sweeping && !p.closed {
		p.sweeping = true
		p.sweeper.Go(p.sweep)
	}
	return s
}

// sweep runs for as long as the pool holds anything.
func (p *pool) sweep() {
	for more := true; more; {
		select {
		case <-p.done:
			return
		case <-time.After(sweepEvery):
		}
		for _, id := range p.sandboxes() {
			p.tidy(id)
		}
		p.mu.Lock()
		maps.DeleteFunc(p.shelves, func(_ string, s *shelf) bool { return len(s.links)+len(s.sessions) == 0 })
		more = len(p.shelves) > 0
		p.sweeping = more
		p.mu.Unlock()
	}
}

// tidy closes what has expired or been closed by the other end. A tunnel is off its shelf while it is checked.
func (p *pool) tidy(id string) {
	links, sessions := p.remove(id,
		func(l *link) bool { return time.Since(l.idleSince) > sweepEvery },
		func(s *session) bool { return s.unused(idleTimeout) || s.spent() })
	links = slices.DeleteFunc(links, func(l *link) bool {
		stale := time.Since(l.idleSince) >= l.idleLimit || !l.quiet()
		if stale {
			l.tunnel.Close()
		}
		return stale
	})
	p.mu.Lock()
	s := p.shelf(id)
	s.links = slices.Insert(s.links, 0, links...)
	p.idle += len(links)
	p.mu.Unlock()
	closeAll(nil, sessions)
}

func (p *pool) retire(id string, row *catalog.Sandbox) {
	closeAll(p.remove(id,
		func(l *link) bool { return !l.key.leadsTo(row) },
		func(s *session) bool { return !s.key.leadsTo(row) && s.unused(0) }))
}

// remove takes the tunnels that match off a sandbox's shelf.
func (p *pool) remove(id string, isLink func(*link) bool, isSession func(*session) bool) (links []*link, sessions []*session) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if s := p.shelves[id]; s != nil {
		s.links, links = split(s.links, isLink)
		s.sessions, sessions = split(s.sessions, isSession)
		p.idle -= len(links)
	}
	return links, sessions
}

func split[T any](all []T, match func(T) bool) (rest, matched []T) {
	rest = slices.DeleteFunc(all, func(v T) bool {
		if !match(v) {
			return false
		}
		matched = append(matched, v)
		return true
	})
	return rest, matched
}

func closeAll(links []*link, sessions []*session) {
	for _, l := range links {
		l.tunnel.Close()
	}
	for _, s := range sessions {
		s.close()
	}
}

func (p *pool) sandboxes() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Keys(p.shelves))
}

func (p *pool) holds(id string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.shelves[id] != nil
}

func (p *pool) count() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.idle
}

func (p *pool) close() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	close(p.done)
	p.sweeper.Wait()
	for _, id := range p.sandboxes() {
		p.retire(id, nil)
	}
}

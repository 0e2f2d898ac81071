package upstream

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
)

const (
	// sweepEvery is how often the pool is cleared of tunnels that have expired or been closed.
	sweepEvery = 5 * time.Second

	maxIdlePerSandbox = 512
	maxIdle           = 16384
	// maxKeptSessions is how many of a sandbox's sessions may stay when they have no request. An app decides how
	// many it takes and what they hold, and an idle one is charged to nobody.
	maxKeptSessions = 32
	// maxKnownPorts bounds the ports of one sandbox whose keep-alive is remembered.
	maxKnownPorts = 16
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

// An entry holds one sandbox's tunnels.
type entry struct {
	links    []*link // idle; newest last, so that cold ones age out
	sessions []*session
	ports    []portKeepAlive
}

type portKeepAlive struct {
	key key
	keepAlive
}

// keepAlive returns what is known of a port's app.
func (e *entry) keepAlive(k key) *keepAlive {
	for i := range e.ports {
		if e.ports[i].key == k {
			return &e.ports[i].keepAlive
		}
	}
	if len(e.ports) >= maxKnownPorts {
		e.ports = slices.Delete(e.ports, 0, 1)
	}
	e.ports = append(e.ports, portKeepAlive{key: k})
	return &e.ports[len(e.ports)-1].keepAlive
}

type pool struct {
	done    chan struct{}
	sweeper sync.WaitGroup
	pumps   sync.WaitGroup // the sessions' readers and writers

	mu       sync.Mutex // never held across I/O
	entries  map[string]*entry
	idle     int
	serial   uint64 // of the latest session
	sweeping bool
	closed   bool
}

func newPool() *pool { return &pool{done: make(chan struct{}), entries: make(map[string]*entry)} }

// take returns a link that is fit for a request, or nil. See [keepAlive] for one that is not repeatable.
func (p *pool) take(id string, k key, repeatable bool) *link {
	for {
		l, known := p.pop(id, k, newest)
		switch {
		case l == nil:
			return nil
		case !p.check(l):
			continue
		case repeatable, known.covers(time.Since(l.answeredAt)):
			return l
		}
		return p.prove(l)
	}
}

// prove returns the link if the witness shows that it will stay open for a request.
// If not, a new tunnel will take its place, so it is closed unless it is the only witness.
func (p *pool) prove(l *link) *link {
	witness, _ := p.pop(l.sandbox, l.key, oldest)
	if witness == nil || !p.check(witness) {
		witness = l
	}
	p.mu.Lock()
	known := p.entry(l.sandbox).keepAlive(l.key)
	known.proven = max(known.proven, time.Since(witness.pooledAt))
	covered := known.covers(time.Since(l.answeredAt))
	p.mu.Unlock()
	switch {
	case witness != l:
		p.putBack(l.sandbox, witness)
	case time.Since(l.pooledAt) < maxIdleForOnce:
		p.putBack(l.sandbox, l)
		return nil
	}
	if covered {
		return l
	}
	l.conn.Close()
	return nil
}

// check reports whether a link that was taken from the pool is still fit for use, and closes it if not.
func (p *pool) check(l *link) bool {
	expired := time.Since(l.pooledAt) >= l.idleLimit() || !l.tunnel.Current()
	if !expired && l.quiet() {
		return true
	}
	if !expired {
		p.closedEarly(l)
	}
	l.tunnel.Close()
	return false
}

// closedEarly notes that the app has closed a link that was in the pool.
func (p *pool) closedEarly(l *link) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.entry(l.sandbox).keepAlive(l.key).sawClosed(time.Since(l.pooledAt))
}

// The ends from which a sandbox's idle links are searched.
const oldest, newest = false, true

func (p *pool) pop(id string, k key, fromNewest bool) (*link, keepAlive) {
	p.mu.Lock()
	defer p.mu.Unlock()
	e := p.entries[id]
	if e == nil {
		return nil, keepAlive{}
	}
	for i := range e.links {
		if fromNewest {
			i = len(e.links) - 1 - i
		}
		if l := e.links[i]; l.key == k {
			e.links = slices.Delete(e.links, i, i+1)
			p.idle--
			return l, *e.keepAlive(k)
		}
	}
	return nil, keepAlive{}
}

func (p *pool) put(l *link) {
	l.pooledAt = time.Now()
	p.mu.Lock()
	e := p.entry(l.sandbox)
	kept := !p.closed && l.tunnel.Current() && p.idle < maxIdle && len(e.links) < maxIdlePerSandbox
	if kept {
		e.keepAlive(l.key).learnFrom(l)
		e.links = append(e.links, l)
		p.idle++
	}
	p.mu.Unlock()
	if !kept {
		l.conn.Close()
	}
}

// putBack returns links that were taken out only to be checked. They are the sandbox's oldest.
func (p *pool) putBack(id string, links ...*link) {
	p.mu.Lock()
	defer p.mu.Unlock()
	e := p.entry(id)
	e.links = slices.Insert(e.links, 0, links...)
	p.idle += len(links)
}

// entry returns a sandbox's entry, and sees to it that it is swept. The caller holds mu.
func (p *pool) entry(id string) *entry {
	e := p.entries[id]
	if e == nil {
		e = new(entry)
		p.entries[id] = e
	}
	if !p.sweeping && !p.closed {
		p.sweeping = true
		p.sweeper.Go(p.sweep)
	}
	return e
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
		maps.DeleteFunc(p.entries, func(_ string, e *entry) bool { return len(e.links)+len(e.sessions) == 0 })
		more = len(p.entries) > 0
		p.sweeping = more
		p.mu.Unlock()
	}
}

// tidy closes what has expired or been closed by the other end. A tunnel is out of the pool while it is checked.
func (p *pool) tidy(id string) {
	links, sessions := p.remove(id,
		func(l *link) bool { return time.Since(l.pooledAt) > sweepEvery },
		func(s *session) bool { return s.unused(idleTimeout) || s.spent() })
	p.putBack(id, slices.DeleteFunc(links, func(l *link) bool { return !p.check(l) })...)
	closeAll(nil, sessions)
}

func (p *pool) retire(id string, row *catalog.Sandbox) {
	closeAll(p.remove(id,
		func(l *link) bool { return !l.key.leadsTo(row) },
		func(s *session) bool { return !s.key.leadsTo(row) && s.unused(0) }))
}

// remove takes a sandbox's tunnels that match out of the pool.
func (p *pool) remove(id string, isLink func(*link) bool, isSession func(*session) bool) (links []*link, sessions []*session) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if e := p.entries[id]; e != nil {
		e.links, links = split(e.links, isLink)
		e.sessions, sessions = split(e.sessions, isSession)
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
	return slices.Collect(maps.Keys(p.entries))
}

func (p *pool) holds(id string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.entries[id] != nil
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
	p.pumps.Wait()
}

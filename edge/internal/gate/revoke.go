package gate

import (
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

func (g *Gate) revalidateAll(leases []*Lease) {
	for _, l := range leases {
		g.revalidate(l)
	}
}

// revalidate judges a lease again by the current rows, and leaves it alone if it is still allowed.
//
// The rows are read with no lock held, so a change may be applied meanwhile. That change cannot
// find the lease under a link that it is only about to rely on, and its verdict could be overwritten
// by this older one. Both are mended by judging once more whenever the cache's epoch has moved.
func (g *Gate) revalidate(l *Lease) {
	for {
		epoch := g.routes.Epoch()
		l.mu.Lock()
		if !l.held || l.Err() != nil {
			l.mu.Unlock()
			return
		}
		attempt, was, q := l.attempt, l.Backend, *l.query
		q.Credentials = slices.Clone(q.Credentials)
		l.mu.Unlock()

		now, refusal := g.authorizer.readmit(&q, &was)

		l.mu.Lock()
		current := l.held && l.attempt == attempt
		if current {
			l.enforce(&now, refusal)
		}
		l.mu.Unlock()
		if !current || g.routes.Epoch() == epoch {
			return
		}
	}
}

// readmit judges a query against the current version of the backend that it has reached.
func (a *authorizer) readmit(q *Query, was *Backend) (Backend, *Error) {
	if refusal := a.checkHost(&q.Target); refusal != nil {
		return Backend{}, refusal
	}
	row, err := a.routes.Sandbox(was.Row.ID)
	if err != nil {
		return Backend{}, lookupError(err)
	}
	if row.Life != was.Row.Life {
		return Backend{}, errUnknown
	}
	q.Target.Port = was.Number() // also where the address left the port to the row
	return a.admit(q, row)
}

// enforce acts on the outcome of readmit. The lock is held.
func (l *Lease) enforce(now *Backend, refusal *Error) {
	unknown := refusal != nil && refusal.Code == NotReady
	l.dirty.Store(unknown)
	switch {
	case unknown:
		// Nothing is revoked, but what was already known to end still does.
		if !l.expires.IsZero() && !l.gate.cfg.Now().Before(l.expires) {
			l.cut(errLinkExpired)
		}
	case refusal != nil:
		l.cut(refusal)
	default:
		l.follow(now)
	}
	if !l.moveEnds.IsZero() && time.Until(l.moveEnds) <= 0 {
		l.cut(errMoved)
	}
	if l.Err() == nil {
		l.schedule()
	}
}

// follow brings a lease that is still admitted up to date with its row. The lock is held.
func (l *Lease) follow(now *Backend) {
	l.expires = now.grant.expires
	l.gate.leases.relink(l, now.grant.link)
	if now.Row != l.Backend.Row {
		l.changed.Store(true)
		l.notify()
	}
	switch fateOf(&l.Backend, now) {
	case endsNow:
		l.cut(ErrPaused)
	case endsSoon:
		if l.moveEnds.IsZero() {
			l.moveEnds = time.Now().Add(preamble.MoveGrace)
		}
	}
}

// A fate is what a new placement means for a lease.
type fate int

const (
	goesOn fate = iota
	endsSoon
	endsNow
)

func fateOf(was, now *Backend) fate {
	before, after := was.Row.Placement, now.Row.Placement
	elsewhere := before.Worker != after.Worker || before.Target != after.Target || was.Port.TargetPort != now.Port.TargetPort
	switch {
	case before.Paused:
		return goesOn // it has no tunnel, and waits for just such news
	case after.Paused && !now.Port.Wake:
		// With wake the forwarder cuts: only it knows whether this tunnel is the one that raced the pause.
		return endsNow
	case elsewhere:
		return endsSoon
	}
	return goesOn
}

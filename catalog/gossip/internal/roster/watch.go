package roster

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// watchedEdges and watchedWorkers bound the nearest members of each role that an edge watches.
	watchedEdges   = 48
	watchedWorkers = 8
	// pingAfter is how long a watched member may be quiet before it is pinged each round.
	pingAfter = 2500 * time.Millisecond
	// remeasure is the age at which a round trip is measured again, as far as the sweep allows.
	remeasure = 30 * time.Second
	// sweepRate is how many unwatched workers are pinged in a round. searchRate
	// takes its place for those never measured, and while no worker answers.
	sweepRate  = 2
	searchRate = 64
)

// watch is what an edge keeps in order to notice within seconds that another
// edge has died, or that it is cut off itself.
type watch struct {
	on       bool
	stale    bool // the watched members must be chosen again
	chosen   time.Duration
	sweep    int // index of the next entry to sweep
	worker   ID  // the worker that answered last
	workerAt time.Duration
	noWorker bool
}

// Due returns the members that an edge should ping in this round. It is called
// once a second. A member that is not Live in the result has not answered lately.
func (r *Roster) Due() []Member {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := r.now()
	r.watch.on = true
	if r.watch.stale || now-r.watch.chosen > remeasure {
		r.chooseWatched(now)
	}
	quiet := now - r.watch.workerAt
	if noWorker := quiet > Silence; noWorker != r.watch.noWorker {
		r.watch.noWorker = noWorker
		r.judgeAll(now)
	}
	var due []Member
	for _, e := range r.entries {
		unheard := now-(e.trusted-Silence) >= pingAfter
		if e.watched && (unheard || e.unmeasured(now)) || unheard && e.ID() == r.watch.worker {
			due = append(due, r.pinged(e, now))
		}
	}
	return r.sweep(due, quiet > pingAfter, now)
}

func (e *entry) unmeasured(now time.Duration) bool { return e.rtt == 0 || now-e.timed > remeasure }

func (r *Roster) pinged(e *entry, now time.Duration) Member {
	m := r.view(e)
	m.Live = e.rtt > 0 && now < e.trusted
	return m
}

// sweep adds the next few unwatched workers to due.
func (r *Roster) sweep(due []Member, searching bool, now time.Duration) []Member {
	const step = searchRate / sweepRate
	budget := searchRate
	for range r.entries {
		r.watch.sweep = (r.watch.sweep + 1) % len(r.entries)
		e := r.entries[r.watch.sweep]
		switch {
		case e.watched || !e.Roles.Has(identity.Worker):
			continue
		case searching, e.rtt == 0 && e.live:
			budget--
		case e.unmeasured(now):
			budget -= step
		default:
			continue
		}
		due = append(due, r.pinged(e, now))
		if budget <= 0 {
			break
		}
	}
	return due
}

// chooseWatched watches the nearest edges and the nearest workers.
func (r *Roster) chooseWatched(now time.Duration) {
	r.watch.stale, r.watch.chosen = false, now
	nearest := slices.Clone(r.entries)
	slices.SortStableFunc(nearest, func(a, b *entry) int { return cmp.Compare(r.distance(a), r.distance(b)) })
	edges, workers := watchedEdges, watchedWorkers
	for _, e := range nearest {
		was := e.watched
		isEdge, isWorker := e.Roles.Has(identity.Edge), e.Roles.Has(identity.Worker)
		e.watched = isEdge && edges > 0 || isWorker && workers > 0
		if !e.watched {
			r.judge(e, now)
			continue
		}
		if isEdge {
			edges--
		}
		if isWorker {
			workers--
		}
		if !was && e.live {
			r.trust(e, now) // it has not been asked yet
		}
	}
}

func (r *Roster) distance(e *entry) time.Duration {
	if e.rtt == 0 || r.listed[e.ID()] == 0 {
		return math.MaxInt64
	}
	return e.rtt
}

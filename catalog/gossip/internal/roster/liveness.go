package roster

import (
	"math"
	"math/rand/v2"
	"time"

	"github.com/sandmesh/sandmesh/internal/identity"
)

// maxFinding bounds the time after a node's start in which memberlist may still be
// finding members. It needs that long only when a large mesh starts all at once.
const maxFinding = time.Minute

// evidence is all that is known about one member's health.
type evidence struct {
	answered bool // within Silence
	watched  bool // it was asked throughout
	cutOff   bool // no member of its kind answers, though many were asked
	listed   bool // memberlist holds it alive
	expected bool // memberlist is still finding members, and has not come to this one
}

// live puts first-hand evidence before memberlist's, which takes tens of
// seconds to give up a member of a large mesh.
func (e evidence) live() bool {
	switch {
	case e.answered:
		return true
	case e.watched, e.cutOff:
		return false
	}
	return e.listed || e.expected
}

func (r *Roster) judge(e *entry, now time.Duration) {
	if now < e.trusted {
		r.recheck = min(r.recheck, e.trusted)
	}
	listed := r.listed[e.ID()] > 0
	e.found = e.found || listed
	expected := e.live && !e.found && now < r.finding
	if expected {
		r.recheck = min(r.recheck, r.finding)
	}
	live := evidence{
		answered: now < e.trusted,
		watched:  e.watched && !r.deaf,
		cutOff:   r.watch.noWorker && e.Roles.Has(identity.Worker) && !r.deaf,
		listed:   listed,
		expected: expected,
	}.live()
	if live != e.live {
		e.live, e.since = live, now
		r.changed.Raise()
	}
}

func (r *Roster) trust(e *entry, now time.Duration) {
	e.trusted = now + Silence
	r.judge(e, now)
}

func (r *Roster) judgeAll(now time.Duration) {
	r.recheck = math.MaxInt64
	for _, e := range r.entries {
		r.judge(e, now)
	}
}

// Age lets old evidence lapse. The owner calls it about once a second.
func (r *Roster) Age() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if now := r.now(); now >= r.recheck {
		r.judgeAll(now)
	}
}

// SetDeaf records whether datagrams fail to reach this node while its own connections
// work. Members are then judged by memberlist alone, whose probes fall back on TCP.
func (r *Roster) SetDeaf(deaf bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if deaf != r.deaf {
		r.deaf = deaf
		r.judgeAll(r.now())
	}
}

// List records that memberlist found one of a member's addresses alive, or gave it up.
func (r *Roster) List(id ID, alive bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case alive:
		r.listed[id]++
	case r.listed[id] > 1:
		r.listed[id]--
	default:
		delete(r.listed, id)
	}
	e := r.find(id)
	if e == nil {
		return
	}
	if alive && !e.found {
		r.finding = min(r.now()+Silence, maxFinding)
	}
	if !alive {
		e.asks, r.asking = secondOpinions, true
	} else if !e.live {
		r.healing = true
	}
	r.judge(e, r.now())
}

// Lost draws one member that can be dialled, and returns it if memberlist does not hold it alive.
func (r *Roster) Lost() (Member, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	e := pick(r.reachable(), rand.Uint64(), Any)
	if e == nil || r.listed[e.ID()] > 0 {
		return Member{}, false
	}
	return r.view(e), true
}

const (
	// secondOpinions is how often a member is pinged after memberlist has lost it, or not yet found it.
	secondOpinions = 3
	// maxDoubtful bounds the pings of one round.
	maxDoubtful = 4
)

// Doubtful returns a few members to ping, of whom memberlist may be wrong to
// know nothing: its rumours miss a node now and then, and it mends that only
// after minutes. When one lost member returns, all the others are in doubt again.
func (r *Roster) Doubtful() (doubtful []Member) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.asking && !r.healing || len(r.entries) == 0 {
		return nil
	}
	r.asking = false
	start := rand.N(len(r.entries))
	for i := range r.entries {
		e := r.entries[(start+i)%len(r.entries)]
		if e.asks == 0 && !r.healing {
			continue
		}
		e.asks = max(e.asks, 1)
		if r.listed[e.ID()] > 0 {
			e.asks = 0
		} else if len(doubtful) < maxDoubtful {
			e.asks--
			doubtful = append(doubtful, r.view(e))
		}
		r.asking = r.asking || e.asks > 0
	}
	r.healing = false
	return doubtful
}

// Listed reports whether memberlist holds a member alive.
func (r *Roster) Listed(id ID) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.listed[id] > 0
}

// Answered records that packets pass both ways between this node and a member.
// A positive rtt is a measured round trip.
func (r *Roster) Answered(id ID, rtt time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	e, now := r.find(id), r.now()
	if e == nil {
		return
	}
	r.contact = now
	if r.listed[id] == 0 {
		e.asks, r.asking = secondOpinions, true // it is there, so it is asked until memberlist knows
	}
	r.trust(e, now)
	if e.Roles.Has(identity.Worker) {
		r.watch.worker, r.watch.workerAt = id, now
	}
	if rtt > 0 {
		r.measured(e, rtt, now)
	}
}

// measured follows a shorter round trip at once and a longer one slowly: queues only ever add.
func (r *Roster) measured(e *entry, rtt, now time.Duration) {
	was := e.rtt
	if was > 0 && rtt > was {
		rtt = was + (rtt-was)/4
	}
	e.rtt, e.timed = rtt, now
	// Only an edge acts on distance. Elsewhere each probe of a large mesh would be news.
	if r.watch.on && (was == 0 || (rtt-was).Abs() > was/5+time.Millisecond) {
		r.changed.Raise()
	}
}

// SetLag records how many writes a member lacks.
func (r *Roster) SetLag(id ID, lag uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e := r.find(id); e != nil {
		e.lag, e.said = lag, max(r.now(), 1)
	}
}

// Lonely reports whether no member has answered lately.
func (r *Roster) Lonely() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.contact == 0 || r.now()-r.contact > Silence
}

package membership

import (
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
)

const (
	// askAfter is how long a node may go without a writer's datagram, or without proof that it is current, before it pings one.
	askAfter = 1500 * time.Millisecond
	// pollAfter is how long before it stops relying on datagrams, and syncs by calls of its own.
	pollAfter = 3300 * time.Millisecond
	// deafAfter is how long before it concludes, if those calls succeed, that no datagram can reach it.
	deafAfter = 4 * time.Second
	// lagKnownFor is how long a writer's word says anything about the present.
	lagKnownFor = 10 * time.Second
	// lagMemory is how long the highest count stands against lower ones. Its writes may have died with their writer.
	lagMemory = 30 * time.Second
)

// hearing is what this node has lately heard from writers. Only they can bring
// it a route, so only their word says whether it is behind.
//
// A count can show that a node is behind, but never that it is not: after a partition each side
// holds writes that the other lacks. That takes a sync, or a pong with a digest that the node
// has had. Any other datagram may have lain in the socket for as long as the node was stopped.
type hearing struct {
	mu     sync.Mutex
	heard  time.Time // a writer's datagram last arrived, or the node started
	said   time.Time // a writer last told how many writes it holds
	proved time.Time // this node holds all that a writer did then
	synced time.Time // the last sync with a writer began
	most   uint64    // the most writes that a writer said it holds
	mostAt time.Time
}

func (h *hearing) noteCount(count uint64, now time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.heard, h.said = now, now
	if count >= h.most || now.Sub(h.mostAt) > lagMemory {
		h.most, h.mostAt = count, now
	}
}

func (h *hearing) noteSync(began time.Time, ready bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.synced = began
	if ready && began.After(h.proved) {
		h.proved = began
	}
}

func (h *hearing) noteProof(at time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if at.After(h.proved) {
		h.proved = at
	}
}

func (h *hearing) silence(now time.Time) time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	return now.Sub(h.heard)
}

func (h *hearing) unproved(now time.Time) time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	return max(now.Sub(h.heard), now.Sub(h.proved))
}

// deaf tells a node that datagrams do not reach from one that is cut off: its own calls still get through.
func (h *hearing) deaf(now time.Time) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return now.Sub(h.heard) >= deafAfter && h.synced.Sub(h.heard) >= pollAfter && now.Sub(h.synced) < roster.Silence
}

func (h *hearing) lag(own uint64, now time.Time) Lag {
	h.mu.Lock()
	defer h.mu.Unlock()
	lag := Lag{At: h.proved}
	if now.Sub(h.mostAt) <= lagMemory && h.most > own {
		lag = Lag{Writes: h.most - own, At: h.said}
	}
	lag.Known = !lag.At.IsZero() && now.Sub(lag.At) <= lagKnownFor
	return lag
}

// Lag is how far a node is behind the writer that was furthest ahead lately.
type Lag struct {
	Known  bool      // the evidence is recent
	Writes uint64    // that the node is known to lack; without Known there may be any number more
	At     time.Time // of the evidence; zero if there is none
}

// Lag returns this node's lag. A mesh's only writer has nobody to be behind.
func (t *Tracker) Lag() Lag {
	now := time.Now()
	if t.cfg.Store.Ready() && !t.cfg.Self.ReadOnly && t.cfg.Roster.Count(roster.Writers) == 0 {
		return Lag{Known: true, At: now}
	}
	return t.hearing.lag(t.count(), now)
}

// Heard records a datagram in which a member says how many writes it holds.
func (t *Tracker) Heard(id roster.ID, count uint64) {
	t.cfg.Roster.SetLag(id, max(t.count(), count)-count)
	if member, ok := t.cfg.Roster.Get(id); ok && !member.ReadOnly {
		t.hearing.noteCount(count, time.Now())
	}
}

// Synced records that this node holds all that a writer did at the given time.
// If that writer is not ready, it is itself refilling, and this says nothing about the lag.
func (t *Tracker) Synced(began time.Time, ready bool) { t.hearing.noteSync(began, ready) }

// OutOfTouch reports whether no writer's datagram has arrived lately, so that pushes and digests may not either.
func (t *Tracker) OutOfTouch() bool { return t.hearing.silence(time.Now()) >= pollAfter }

// Deaf reports whether this node's calls reach writers while their datagrams do not reach it.
func (t *Tracker) Deaf() bool { return t.hearing.deaf(time.Now()) }

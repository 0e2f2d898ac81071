// Package logring keeps the recent log entries of an edge or an egress service, in a fixed amount of memory.
//
// Faults, refusals and successes have a pool each. So no amount of good traffic pushes out a failure, and no stranger,
// who can have any sandbox refuse them, pushes out a fault. Within a pool the sandbox with the most entries
// gives way first. Adding an entry copies it into a slot, and allocates nothing.
package logring

import (
	"cmp"
	"hash/maphash"
	"slices"
	"sync"
	"time"
)

const (
	// The size of each pool, in entries, and how long an entry is safe from a busier sandbox.
	poolSize           = 4096
	protectedFailures  = 24 * time.Hour
	protectedSuccesses = 10 * time.Minute

	// MaxLimit bounds the entries of one answer.
	MaxLimit = 1000

	// scanStep is how many slots a query looks at before it lets requests have the lock.
	scanStep = 128
)

// A Ring is safe for concurrent use. A nil Ring keeps nothing.
type Ring struct {
	now  func() time.Time
	seed maphash.Seed

	mu sync.Mutex // guards the rest
	// seq numbers the latest entry. It is that entry's time in nanoseconds, or more where the clock has not advanced.
	// So a successor's numbers follow these, and no cursor tells a project how many requests the others had.
	seq                         uint64
	faults, refusals, successes *pool
}

// New returns an empty ring, which takes 7 MiB.
func New(now func() time.Time) *Ring {
	return &Ring{
		now: now, seed: maphash.MakeSeed(), seq: uint64(now().UnixNano()),
		faults: newPool(poolSize, protectedFailures), refusals: newPool(poolSize, protectedFailures), successes: newPool(poolSize, protectedSuccesses),
	}
}

// Add stores a copy of an entry, with the present time. Strings that are too long are cut.
func (r *Ring) Add(e *Entry) {
	if r == nil {
		return
	}
	p := r.successes
	if e.Failed() {
		p = r.refusals
		if e.isFault() {
			p = r.faults
		}
	}
	// Entries that name no sandbox, which any stranger can cause, are together one holder.
	key := maphash.String(r.seed, cmp.Or(e.Sandbox, e.App))
	packed := record{time: r.now().UnixNano()}
	packed.pack(e)

	r.mu.Lock()
	r.seq = max(r.seq+1, uint64(packed.time))
	*p.add(key, r.seq, packed.time) = packed
	r.mu.Unlock()
}

// A Query selects entries. Empty fields select all.
type Query struct {
	Kind      string `json:"kind,omitempty"`
	Project   string `json:"project,omitempty"`
	Sandbox   string `json:"sandbox,omitempty"`    // an id, or an app
	RequestID string `json:"request_id,omitempty"` // or a trace id
	Errors    bool   `json:"errors,omitempty"`     // only those that failed
	Since     int64  `json:"since,omitempty"`      // only those that began then or later, in Unix milliseconds
	Limit     int    `json:"limit"`                // at most MaxLimit
}

// Matches reports whether the query selects an entry.
func (q *Query) Matches(e *Entry) bool {
	r := record{time: e.Time.UnixNano()}
	r.pack(e)
	return r.matches(q) && (!q.Errors || e.Failed())
}

// A Page is a ring's answer to a query.
type Page struct {
	Entries []Entry `json:"entries"`        // newest first
	More    bool    `json:"more,omitempty"` // older ones matched too, though they may be gone
	Cursor  uint64  `json:"cursor"`         // the number of the newest match, or 0
}

// Read returns the newest entries that match, of those added since the page with the cursor after. 0 means all.
//
// It never holds the lock for long, so entries may be overwritten meanwhile. Their numbers tell.
func (r *Ring) Read(q Query, after uint64) Page {
	r.mu.Lock()
	latest := r.seq
	r.mu.Unlock()
	if after > latest { // from a predecessor, whose clock was ahead
		after = 0
	}

	type match struct {
		seq  uint64
		slot *slot
	}
	var matches []match
	var page Page
	pools := []*pool{r.faults, r.refusals, r.successes}
	if q.Errors {
		pools = pools[:2]
	}
	for _, p := range pools {
		for step := range slices.Chunk(p.slots, scanStep) {
			matches = slices.Grow(matches, scanStep)
			r.mu.Lock()
			for i := range step {
				if s := &step[i]; after < s.seq && s.seq <= latest && s.matches(&q) {
					matches = append(matches, match{s.seq, s})
					page.Cursor = max(page.Cursor, s.seq)
					// A follower is told if the sandbox has overwritten entries that it never saw.
					page.More = page.More || after != 0 && q.RequestID == "" && p.holders[s.holder].evictedSeq > after
				}
			}
			r.mu.Unlock()
		}
	}
	slices.SortFunc(matches, func(a, b match) int { return cmp.Compare(b.seq, a.seq) })

	limit := max(0, min(q.Limit, MaxLimit, len(matches)))
	page.More = page.More || limit < len(matches)
	for _, m := range matches[:limit] {
		r.mu.Lock()
		s := *m.slot
		r.mu.Unlock()
		if s.seq == m.seq {
			page.Entries = append(page.Entries, s.unpack())
		}
	}
	return page
}

// Package logring keeps the recent log entries of an edge or an egress service, in a fixed amount of memory.
//
// Failures and successes have a pool each, so no amount of good traffic pushes out a failure. Within a
// pool the sandbox with the most entries gives way first. Adding an entry copies it into a slot, and allocates nothing.
package logring

import (
	"cmp"
	"hash/maphash"
	"slices"
	"sync"
	"time"
)

const (
	// The sizes of the two pools, in entries, and how long an entry is safe from a busier sandbox.
	maxFailures        = 8192
	maxSuccesses       = 4096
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

	mu                  sync.Mutex // guards the rest
	seq                 uint64     // of the latest entry
	failures, successes *pool
}

// New returns an empty ring, which takes 7 MiB.
func New(now func() time.Time) *Ring {
	return &Ring{
		now: now, seed: maphash.MakeSeed(),
		seq:      uint64(now().UnixNano()), // so that a successor's numbers follow these, and a cursor outlasts a restart
		failures: newPool(maxFailures, protectedFailures), successes: newPool(maxSuccesses, protectedSuccesses),
	}
}

// Add stores a copy of an entry, with the present time. Strings that are too long are cut.
func (r *Ring) Add(e *Entry) {
	if r == nil {
		return
	}
	p := r.successes
	if e.Failed() {
		p = r.failures
	}
	// Entries that name no sandbox, which any stranger can cause, are together one holder.
	key := maphash.String(r.seed, cmp.Or(e.Sandbox, e.App))
	packed := record{time: r.now().UnixNano()}
	packed.pack(e)

	r.mu.Lock()
	r.seq++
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
	Limit     int    `json:"limit"`                // at most MaxLimit
}

// Matches reports whether the query selects an entry.
func (q *Query) Matches(e *Entry) bool {
	var r record
	r.pack(e)
	return r.matches(q) && (!q.Errors || e.Failed())
}

// A Page is a ring's answer to a query.
type Page struct {
	Entries []Entry `json:"entries"`        // newest first
	More    bool    `json:"more,omitempty"` // older ones matched too
	Cursor  uint64  `json:"cursor"`         // the ring's latest entry, whether it matched or not
}

// Read returns the newest entries that match, of those added since the page with the cursor after. 0 means all.
//
// It never holds the lock for long, so entries may be overwritten meanwhile. Their numbers tell.
func (r *Ring) Read(q Query, after uint64) Page {
	r.mu.Lock()
	page := Page{Cursor: r.seq}
	r.mu.Unlock()
	if after > page.Cursor { // from a predecessor, whose clock was ahead
		after = 0
	}

	type match struct {
		seq  uint64
		slot *slot
	}
	var matches []match
	pools := []*pool{r.failures, r.successes}
	if q.Errors {
		pools = pools[:1]
	}
	for _, p := range pools {
		for step := range slices.Chunk(p.slots, scanStep) {
			matches = slices.Grow(matches, scanStep)
			r.mu.Lock()
			for i := range step {
				if s := &step[i]; after < s.seq && s.seq <= page.Cursor && s.matches(&q) {
					matches = append(matches, match{s.seq, s})
				}
			}
			r.mu.Unlock()
		}
	}
	slices.SortFunc(matches, func(a, b match) int { return cmp.Compare(b.seq, a.seq) })

	limit := max(0, min(q.Limit, MaxLimit, len(matches)))
	page.More = limit < len(matches)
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

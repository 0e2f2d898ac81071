package catalog

import (
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A vector must fit a frame, and it never shrinks. So the spans of one key are
// bounded, over all its origins. An honest node uses one for each boot in which it writes.
//
// If two nodes took different spans up to the same bound, neither could take the
// other's, and they would differ for good. A read-only member must not be able to
// bring that about. So on its own word a key gets far fewer spans than writers pass
// on, and gets them so slowly that all nodes see the bound reached at about the same time.
const (
	// maxSpans bounds the gaps that pushes can leave in one origin's numbers.
	// Beyond it a write is merged but not noted, until a sync fills the gaps.
	maxSpans = 256
	// maxKeySpans bounds a key's spans on a writer's word, and maxOwnSpans on its own if it is read-only.
	maxKeySpans = 16_384
	maxOwnSpans = 4096
	// A read-only member may add ownSpanBurst spans at once, and then one in each ownSpanInterval.
	ownSpanBurst    = 8
	ownSpanInterval = 10 * time.Second
)

type keyPrefix [engine.OriginKeyBytes]byte

// spanBudget is what read-only members may still add to the vector. The zero value is ready.
type spanBudget struct {
	mu       sync.Mutex
	limiters map[identity.Key]*rate.Limiter // one for each read-only member that has added a span
}

func (b *spanBudget) allow(key identity.Key, spans int) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.limiters == nil {
		b.limiters = map[identity.Key]*rate.Limiter{}
	}
	if b.limiters[key] == nil {
		b.limiters[key] = rate.NewLimiter(rate.Every(ownSpanInterval), ownSpanBurst)
	}
	return b.limiters[key].AllowN(time.Now(), spans)
}

// bound deletes from a sender's claims the entries that held has no room for, and returns how many.
func (b *spanBudget) bound(sender identity.Member, held, claims vector.Vector) (refused int) {
	limit := maxKeySpans
	if sender.ReadOnly {
		limit = maxOwnSpans
	}
	used := map[keyPrefix]int{}
	for o, spans := range held {
		used[keyPrefix(o[:])] += len(spans)
	}
	for o, spans := range claims {
		key, more := keyPrefix(o[:]), len(held[o].Union(spans))-len(held[o])
		if more > 0 && (used[key]+more > limit || sender.ReadOnly && !b.allow(sender.Key, more)) {
			delete(claims, o)
			refused++
		} else {
			used[key] += more
		}
	}
	return refused
}

// bound is [spanBudget.bound] against one of this node's own vectors, and counts a refusal.
func (m *merger) bound(sender identity.Member, held func() vector.Vector, claims vector.Vector) {
	if len(claims) > 0 && m.budget.bound(sender, held(), claims) > 0 {
		m.engine.Metrics.Refused("too_many_origins")
	}
}

// note adds a pushed write to the vector, if there is room for it.
func (m *merger) note(t txn, sender identity.Member, s Stamp) {
	claim, held := vector.Vector{s.Origin: vector.One(s.Number)}, t.Vector.Spans(s.Origin)
	switch spans := len(held.Union(claim[s.Origin])); {
	case spans > maxSpans:
		return
	case spans > len(held) && (len(held) == 0 || sender.ReadOnly):
		m.bound(sender, m.engine.Vector, claim)
	}
	t.Vector.See(s.Origin, claim[s.Origin])
}

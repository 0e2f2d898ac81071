package gate

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/time/rate"

	"github.com/sandmesh/sandmesh/catalog"
)

// maxLimiters bounds the sandboxes whose rates are remembered. One that is forgotten has long been quiet.
const maxLimiters = 1 << 16

// comesFromAllowed reports whether a row's allow_from admits the query's client. An unknown address is in no network.
func (q *Query) comesFromAllowed(row *catalog.Sandbox) bool {
	networks := row.Access.AllowFrom
	if len(networks) == 0 || q.Mode == Probe || q.FromAnywhere || q.fromPeer() {
		return true
	}
	client := q.Client.Unmap().WithZone("")
	return slices.ContainsFunc(networks, func(n netip.Prefix) bool { return n.Contains(client) })
}

// limiters holds a token bucket for each life with a rate_limit, as deep as one second's requests. The zero value is ready.
type limiters struct {
	mu      sync.Mutex
	buckets *simplelru.LRU[catalog.Stamp, *rate.Limiter]
}

// charge counts a request against a row's limit, and reports whether it is within it. Retries are free.
func (ls *limiters) charge(r *Request, row *catalog.Sandbox) bool {
	limit := row.Settings.RateLimit
	if limit == 0 || r.charged == row.Life {
		return true
	}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.buckets == nil {
		ls.buckets, _ = simplelru.NewLRU[catalog.Stamp, *rate.Limiter](maxLimiters, nil) // fails only for a size below 1
	}
	bucket, ok := ls.buckets.Get(row.Life)
	if !ok || bucket.Burst() != limit {
		bucket = rate.NewLimiter(rate.Limit(limit), limit)
		ls.buckets.Add(row.Life, bucket)
	}
	if !bucket.AllowN(time.Now(), 1) {
		return false
	}
	r.charged = row.Life
	return true
}

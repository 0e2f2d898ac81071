// Package budget shares an edge's memory and connection slots among all that it serves.
//
// Each connection, and each request on one, is a [Holder] that says how much it holds.
// Nothing is refused: many honest clients may share one address, so no
// limit applies to anyone while there is room. When memory or slots run short, the budget
// evicts holders until there is room again. victims.go has the rule by which it picks them.
//
// Charging costs one uncontended lock and one atomic addition. The totals for each
// client and sandbox are not kept up to date, but summed when room has run out.
package budget

import (
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// shardCount spreads the connections over enough locks that cores seldom meet.
	shardCount = 64
	// memoryBatch and slotBatch are the fractions of a limit that one round of evictions
	// frees beyond what is needed, so that the walk over all holders is seldom made.
	memoryBatch = 32
	slotBatch   = 128
)

// A Resource is what can run short.
type Resource uint8

// The resources.
const (
	Memory Resource = iota
	Slots
)

func (r Resource) String() string { return [...]string{"memory", "slots"}[r] }

// Config is what a Budget needs. A limit of 0 is none.
type Config struct {
	Memory  int64          // bytes that holders may have between them; see [Share]
	Slots   int            // holders that [Budget.Open] may have open
	Evicted func(Resource) // counts an eviction, if not nil
}

// Share returns how much of a process's memory its holders may have. The rest is for the
// caches, and for the garbage that gathers between two collections.
func Share(processMemory int64) int64 { return processMemory / 4 * 3 }

// A Budget is safe for concurrent use.
type Budget struct {
	limit   [2]int64 // by Resource
	evicted func(Resource)
	born    time.Time

	used    [2]atomic.Int64 // by Resource; an evicted holder counts as gone
	leaving atomic.Int64    // bytes of evicted holders that are not yet closed
	opened  atomic.Uint32
	shards  [shardCount]shard

	reclaiming sync.Mutex // makes those who overdraw wait for one round of evictions
}

// A shard lists some of the holders, and guards their fields.
type shard struct {
	mu     sync.Mutex
	first  *Holder
	serial uint64
	_      [40]byte // fills the cache line
}

// New returns an empty Budget.
func New(cfg Config) *Budget {
	if cfg.Evicted == nil {
		cfg.Evicted = func(Resource) {}
	}
	return &Budget{limit: [2]int64{cfg.Memory, int64(cfg.Slots)}, evicted: cfg.Evicted, born: time.Now()}
}

// Used returns how much of a resource is held.
func (b *Budget) Used(r Resource) int64 { return b.used[r].Load() }

// Open makes h the holder of a connection, which takes a slot and base bytes: what the
// connection costs when it is silent. If there is no room, others are evicted, never h.
func (b *Budget) Open(h *Holder, client netip.Addr, base int, owner Evicter) {
	s := &b.shards[b.opened.Add(1)%shardCount]
	s.mu.Lock()
	*h = Holder{budget: b, shard: s, owner: owner, client: client, base: int64(base)}
	h.link()
	s.mu.Unlock()
	b.take(Slots, 1, h)
	b.take(Memory, int64(base), h)
}

// take adds to what is used, and makes room if that is too much.
func (b *Budget) take(r Resource, n int64, newcomer *Holder) {
	used := b.used[r].Add(n)
	if b.limit[r] > 0 && used > b.limit[r] {
		b.reclaim(r, newcomer)
	}
}

// roomy reports whether n more bytes would leave half of the memory free.
func (b *Budget) roomy(n int64) bool {
	return b.limit[Memory] == 0 || b.used[Memory].Load()+n <= b.limit[Memory]/2
}

func (b *Budget) reclaim(r Resource, newcomer *Holder) {
	b.reclaiming.Lock()
	defer b.reclaiming.Unlock()
	excess := b.used[r].Load() - b.limit[r]
	if excess <= 0 {
		return
	}
	excess += b.limit[r] / [...]int64{memoryBatch, slotBatch}[r]
	var serials [shardCount][]uint64
	for _, c := range victims(b.candidates(r, newcomer), excess, b.limit[r]) {
		serials[c.shard] = append(serials[c.shard], c.serial)
	}
	for i := range b.shards {
		for range b.shards[i].evict(serials[i]) {
			b.evicted(r)
		}
	}
}

// evict evicts the holders with the given serials, and counts them. They are looked up and not
// pointed to, because one may have been closed and opened again, for another client, since it was chosen.
func (s *shard) evict(serials []uint64) (n int) {
	if len(serials) == 0 {
		return 0
	}
	slices.Sort(serials)
	s.mu.Lock()
	defer s.mu.Unlock()
	for h := s.first; h != nil; {
		next := h.next
		if _, chosen := slices.BinarySearch(serials, h.serial); chosen {
			h.evict()
			n++
		}
		h = next
	}
	return n
}

// candidates lists the holders of a resource.
func (b *Budget) candidates(r Resource, newcomer *Holder) []candidate {
	all := make([]candidate, 0, b.used[Slots].Load())
	now := time.Since(b.born)
	for i := range b.shards {
		s := &b.shards[i]
		s.mu.Lock()
		for h := s.first; h != nil; h = h.next {
			if h == newcomer || newcomer != nil && h == newcomer.parent || r == Slots && h.parent != nil {
				continue
			}
			c := candidate{
				shard: i, serial: h.serial, client: addressOf(h.client), worker: h.worker, sandbox: h.sandbox,
				admitted: h.admitted, parent: h.children > 0, idle: h.parent == nil && h.children == 0 && !h.streaming,
				age: now - h.opened, size: 1, weight: 1,
			}
			if r == Memory {
				c.size, c.weight = h.base+h.grown, h.base+h.grown
				if c.admitted && !c.idle {
					c.weight = h.base/baseDiscount + h.grown
				}
			}
			all = append(all, c)
		}
		s.mu.Unlock()
	}
	return all
}

// addressOf returns the address that a client is judged by. An IPv6 host has a whole /64 to choose from.
func addressOf(client netip.Addr) netip.Addr {
	client = client.Unmap()
	if client.Is6() {
		return netip.PrefixFrom(client, 64).Masked().Addr()
	}
	return client
}

package logring

import (
	"container/heap"
	"time"
)

// fairShare is how many entries a sandbox may keep in a pool however many other sandboxes there are.
const fairShare = 32

// A place is the index of a slot. The first slot holds no entry: it joins the two ends of the list by age.
type place uint16

// A slot is an entry's place in two lists: the pool's, and its holder's. Both are oldest first.
type slot struct {
	seq          uint64 // 0 while it is unused
	older, newer place
	next         place // the holder's next
	holder       uint16
	record
}

// A holder is a sandbox that has entries in a pool.
type holder struct {
	key            uint64
	oldestSeq      uint64
	evictedSeq     uint64 // of the last entry that it lost
	count, rank    int    // rank is its index in the heap
	oldest, newest place
	index          uint16
}

// A pool holds a fixed number of entries, and decides which gives way to a new one:
//
//  1. The oldest of all, if it is older than protected. Otherwise sandboxes that are long
//     gone would keep the room of those that run now.
//  2. Else the oldest of the sandbox that has the most, if that is more than fairShare. So
//     a busy sandbox soon overwrites only its own entries, at whatever rate it makes them.
//  3. Else the oldest of all, as there are then more sandboxes than shares.
//
// All of its memory is taken at the start.
type pool struct {
	protected time.Duration
	slots     []slot
	used      int // of slots, with the first

	holders []holder
	spare   []*holder
	byKey   map[uint64]*holder
	largest holderHeap
}

func newPool(size int, protected time.Duration) *pool {
	p := &pool{
		protected: protected, slots: make([]slot, size+1), used: 1,
		holders: make([]holder, size), spare: make([]*holder, size), byKey: make(map[uint64]*holder, size), largest: make(holderHeap, 0, size),
	}
	for i := range p.holders {
		p.holders[i].index = uint16(i)
		p.spare[i] = &p.holders[i]
	}
	return p
}

// add returns the record to fill in for a new entry of the sandbox with that key.
func (p *pool) add(key, seq uint64, now int64) *record {
	at := place(p.used)
	if p.used < len(p.slots) {
		p.used++
	} else {
		at = p.evict(p.victim(now))
	}
	s, ends := &p.slots[at], &p.slots[0]
	s.seq, s.older, s.newer = seq, ends.older, 0
	p.slots[ends.older].newer, ends.older = at, at

	if h := p.byKey[key]; h != nil {
		p.slots[h.newest].next, h.newest, s.holder = at, at, h.index
		h.count++
		heap.Fix(&p.largest, h.rank)
		return &s.record
	}
	h := p.spare[len(p.spare)-1]
	p.spare = p.spare[:len(p.spare)-1]
	*h = holder{key: key, oldestSeq: seq, count: 1, oldest: at, newest: at, index: h.index}
	p.byKey[key], s.holder = h, h.index
	heap.Push(&p.largest, h)
	return &s.record
}

// victim returns the holder whose oldest entry gives way. The oldest of all is always its holder's oldest too.
func (p *pool) victim(now int64) *holder {
	oldest := &p.slots[p.slots[0].newer]
	if largest := p.largest[0]; largest.count > fairShare && time.Duration(now-oldest.time) < p.protected {
		return largest
	}
	return &p.holders[oldest.holder]
}

// evict frees the slot of a holder's oldest entry.
func (p *pool) evict(h *holder) place {
	at := h.oldest
	s := &p.slots[at]
	p.slots[s.older].newer, p.slots[s.newer].older = s.newer, s.older
	h.count--
	if h.count == 0 {
		heap.Remove(&p.largest, h.rank)
		delete(p.byKey, h.key)
		p.spare = append(p.spare, h)
		return at
	}
	h.oldest, h.oldestSeq, h.evictedSeq = s.next, p.slots[s.next].seq, s.seq
	heap.Fix(&p.largest, h.rank)
	return at
}

// A holderHeap has the holder with the most entries on top, and of those the one with the oldest.
type holderHeap []*holder

func (hs holderHeap) Len() int { return len(hs) }

func (hs holderHeap) Less(i, j int) bool {
	a, b := hs[i], hs[j]
	return a.count > b.count || a.count == b.count && a.oldestSeq < b.oldestSeq
}

func (hs holderHeap) Swap(i, j int) {
	hs[i], hs[j] = hs[j], hs[i]
	hs[i].rank, hs[j].rank = i, j
}

func (hs *holderHeap) Push(x any) {
	h := x.(*holder)
	h.rank, *hs = len(*hs), append(*hs, h)
}

func (hs *holderHeap) Pop() any {
	last := (*hs)[len(*hs)-1]
	*hs = (*hs)[:len(*hs)-1]
	return last
}

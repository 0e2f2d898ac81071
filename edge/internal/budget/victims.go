package budget

import (
	"cmp"
	"container/heap"
	"net/netip"
	"slices"
	"time"
)

const (
	// newcomerTime is how long a holder may take to be admitted before that counts against it. It covers
	// the deadlines of a handshake and a first head, since a flood is just when an honest one is slow.
	newcomerTime = 20 * time.Second
	// newcomerShare is the fraction of a limit that such newcomers may have between them.
	newcomerShare = 16
	// baseDiscount is how much less the base of a connection that is in use weighs than buffers
	// and idle connections do. An office with thousands of quiet WebSockets holds much, but it is
	// not what makes an edge run short, and it has the most to lose.
	baseDiscount = 32
)

// A candidate is a holder as it was when room ran out.
type candidate struct {
	shard    int
	serial   uint64
	client   netip.Addr
	worker   string // empty for a visitor
	sandbox  string // empty unless admitted
	admitted bool
	idle     bool // a connection with no request under way
	parent   bool // a connection with requests, which would all end with it
	age      time.Duration
	size     int64 // what its eviction frees
	weight   int64 // what counts against its client and its sandbox

	chosen bool
	groups [2]*group // its client's and its sandbox's, in the current round
}

// victims chooses holders whose eviction frees at least need.
//
// Those that were never admitted go first: of the client that has the most of them, the
// largest and then the oldest. Every honest visitor is one of them for the length of a
// handshake, though, so the young ones keep a small share that this round leaves alone.
//
// Then a worker whose tunnels have over half of the limit goes down to that half, by the next rule. Each of its
// sandboxes counts as a client, and it can write as many rows as it likes, so none of them need be the heaviest.
//
// Then the client or sandbox that holds the most gives up one holder, and so on. It loses
// its largest first, so that its small streams outlive a few stalled downloads. Of equals
// it loses an idle connection, or else its youngest, which has the least to lose. A
// connection that carries requests goes only after those.
func victims(all []candidate, need, limit int64) (chosen []*candidate) {
	var overdue, young, everyone []*candidate
	var youngSize int64
	totals := make(map[netip.Addr]int64)
	for i := range all {
		c := &all[i]
		totals[c.client] += c.weight
		everyone = append(everyone, c)
		switch {
		case c.admitted:
		case c.age >= newcomerTime:
			overdue = append(overdue, c)
		default:
			young, youngSize = append(young, c), youngSize+c.size
		}
	}
	round := func(among []*candidate, most int64, first func(a, b *candidate) int) {
		if most <= 0 {
			return
		}
		for ranks := rank(among, totals, first); most > 0 && len(*ranks) > 0; {
			if c := ranks.take(); c != nil {
				chosen, most, need = append(chosen, c), most-c.size, need-c.size
			}
		}
	}
	round(overdue, need, largestThenOldest)
	round(young, min(need, youngSize-max(1, limit/newcomerShare)), largestThenOldest)
	tunnels, excess := beyondHalf(everyone, limit)
	round(tunnels, min(need, excess), largestThenYoungest)
	round(everyone, need, largestThenYoungest)
	return chosen
}

// beyondHalf returns what is left of the tunnels of the worker that holds the most, and by how much that is over half of the limit.
func beyondHalf(all []*candidate, limit int64) (tunnels []*candidate, excess int64) {
	sizes, heaviest := map[string]int64{}, ""
	for _, c := range all {
		if c.worker == "" || c.chosen {
			continue
		}
		sizes[c.worker] += c.size
		if sizes[c.worker] > sizes[heaviest] {
			heaviest = c.worker
		}
	}
	excess = sizes[heaviest] - limit/2
	if excess <= 0 {
		return nil, 0
	}
	return slices.DeleteFunc(slices.Clone(all), func(c *candidate) bool { return c.worker != heaviest }), excess
}

func largestThenOldest(a, b *candidate) int {
	return cmp.Or(cmp.Compare(b.weight, a.weight), cmp.Compare(b.age, a.age))
}

func largestThenYoungest(a, b *candidate) int {
	switch {
	case a.parent && !b.parent:
		return 1
	case b.parent && !a.parent:
		return -1
	case a.weight != b.weight:
		return cmp.Compare(b.weight, a.weight)
	case a.idle && !b.idle:
		return -1
	case b.idle && !a.idle:
		return 1
	case a.idle:
		return cmp.Compare(b.age, a.age) // a young one may be about to send its next request
	}
	return cmp.Compare(a.age, b.age)
}

// A group is the candidates of one client or one sandbox.
type group struct {
	members []*candidate // in the order in which they go
	weight  int64        // of the members that are not yet chosen
	total   int64        // all that the client holds, which settles ties
	index   int          // in the ranking
}

// A ranking is a heap of groups, the heaviest on top.
type ranking []*group

func rank(among []*candidate, totals map[netip.Addr]int64, first func(a, b *candidate) int) *ranking {
	type key struct {
		client  netip.Addr
		sandbox string
	}
	var ranks ranking
	groups := make(map[key]*group)
	join := func(k key, c *candidate) *group {
		g := groups[k]
		if g == nil {
			g = &group{total: totals[k.client], index: len(ranks)}
			groups[k], ranks = g, append(ranks, g)
		}
		g.members, g.weight = append(g.members, c), g.weight+c.weight
		return g
	}
	slices.SortFunc(among, first)
	for _, c := range among {
		if c.chosen {
			continue
		}
		c.groups = [2]*group{join(key{client: c.client}, c)}
		if c.sandbox != "" {
			c.groups[1] = join(key{sandbox: c.sandbox}, c)
		}
	}
	heap.Init(&ranks)
	return &ranks
}

// take chooses the next member of the heaviest group. It returns nil if that has none left.
func (r *ranking) take() *candidate {
	top := (*r)[0]
	for len(top.members) > 0 && top.members[0].chosen {
		top.members = top.members[1:]
	}
	if len(top.members) == 0 {
		heap.Pop(r)
		return nil
	}
	c := top.members[0]
	c.chosen = true
	for _, g := range c.groups {
		if g != nil {
			g.weight -= c.weight
			heap.Fix(r, g.index)
		}
	}
	return c
}

func (r ranking) Len() int { return len(r) }

func (r ranking) Less(i, j int) bool {
	return cmp.Or(cmp.Compare(r[i].weight, r[j].weight), cmp.Compare(r[i].total, r[j].total)) > 0
}

func (r ranking) Swap(i, j int) {
	r[i], r[j] = r[j], r[i]
	r[i].index, r[j].index = i, j
}

func (r *ranking) Push(g any) { *r = append(*r, g.(*group)) }

func (r *ranking) Pop() any {
	last := (*r)[len(*r)-1]
	*r = (*r)[:len(*r)-1]
	return last
}

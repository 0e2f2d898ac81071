package gossip

import (
	"sort"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// A missing write may only have been overtaken, so a gap is left alone at
	// first: briefly on an edge, which is pushed to directly, and longer down the tree.
	edgePatience  = 20 * time.Millisecond
	relayPatience = 100 * time.Millisecond
	// wantTimeout is how long an origin has to send writes again, and maxWants how often it is asked before a sync.
	wantTimeout = 300 * time.Millisecond
	maxWants    = 3
	// maxGaps bounds the origins with gaps. Digests find the rest.
	maxGaps = 1024
)

// A gap is an origin of which this node knows it lacks writes.
type gap struct {
	head    uint64 // the highest number heard of
	asking  uint64 // the head when the timer was set; what came since has not had its time
	covered uint64 // how far the writes ran unbroken at the last want
	wants   int    // sent since covered last rose
	due     time.Time
}

func (m *Mesh) onHead(_ roster.ID, head wire.Head) {
	author := wire.Run{Origin: head.Origin}.Author()
	for _, hop := range m.relays(head.Route, author) {
		head.Route.Span = hop.Span
		send(m, wire.KindHead, head, hop.To)
	}
	if head.Pull {
		m.pullOrigin(head.Origin, head.Number)
	} else {
		m.expect(head.Origin, head.Number)
	}
}

// expect notes that an origin has written up to a number.
func (m *Mesh) expect(origin [16]byte, number uint64) {
	if m.replica.Covers(origin, number) {
		return
	}
	patience := relayPatience
	if m.cfg.Self.Roles.Has(identity.Edge) {
		patience = edgePatience
	}
	r := &m.receiving
	r.mu.Lock()
	defer r.mu.Unlock()
	if g := r.gaps[origin]; g != nil {
		g.head = max(g.head, number)
	} else if len(r.gaps) < maxGaps {
		r.gaps[origin] = &gap{head: number, asking: number, due: time.Now().Add(patience)}
		r.work.Raise()
	}
}

// A remedy is what to do about a gap that is due.
type remedy int

const (
	remedyNone remedy = iota // it has closed
	remedyWant
	remedyPull
)

// remedy judges a gap by how far the origin's writes now run unbroken.
func (g *gap) remedy(covered uint64) remedy {
	if covered > g.covered {
		g.covered, g.wants = covered, 0
	}
	switch {
	case covered >= g.head:
		return remedyNone
	case g.wants == maxWants, g.head-covered > maxScan:
		return remedyPull
	}
	return remedyWant
}

// repairGaps acts on the gaps that are due. It returns when the next one is, or 0 if there is none.
func (m *Mesh) repairGaps() (next time.Duration) {
	r, now := &m.receiving, time.Now()
	var wants, pulls []wire.Run
	r.mu.Lock()
	for origin, g := range r.gaps {
		if !g.due.After(now) {
			switch g.remedy(m.covered(origin, g.head)) {
			case remedyPull:
				pulls = append(pulls, wire.Run{Origin: origin, Last: g.head})
				fallthrough
			case remedyNone:
				delete(r.gaps, origin)
				continue
			case remedyWant:
				wants = append(wants, wire.Run{Origin: origin, First: g.covered + 1, Last: g.asking})
				g.asking, g.wants, g.due = g.head, g.wants+1, now.Add(wantTimeout)
			}
		}
		if wait := g.due.Sub(now); next == 0 || wait < next {
			next = wait
		}
	}
	r.mu.Unlock()
	for _, run := range wants {
		m.want(run)
	}
	for _, run := range pulls {
		m.pullOrigin(run.Origin, run.Last)
	}
	return next
}

// covered returns how far an origin's writes run unbroken on this node, up to head.
func (m *Mesh) covered(origin [16]byte, head uint64) uint64 {
	const highest = 1 << 62 // no origin gets there, and it fits an int
	return uint64(sort.Search(int(min(head, highest)), func(n int) bool { return !m.replica.Covers(origin, uint64(n)+1) }))
}

// want asks an origin for those writes of a run that this node lacks.
func (m *Mesh) want(within wire.Run) {
	author, ok := m.roster.Get(within.Author())
	if !ok {
		return
	}
	var runs []wire.Run
	for n := within.First; n <= within.Last; n++ {
		if !m.replica.Has(within.Origin, n) {
			runs = extend(runs, within.Origin, n)
		}
	}
	if len(runs) > 0 {
		send(m, wire.KindWant, wire.Want{Runs: runs[:min(len(runs), wire.MaxRuns)]}, author.GossipAddr())
	}
}

// extend adds a write to runs, as part of the last one if it follows on.
func extend(runs []wire.Run, origin [16]byte, number uint64) []wire.Run {
	if last := len(runs) - 1; last >= 0 && runs[last].Origin == origin && runs[last].Last+1 >= number {
		runs[last].Last = number
		return runs
	}
	return append(runs, wire.Run{Origin: origin, First: number, Last: number})
}

// pullOrigin syncs with an origin's node, unless its writes up to number arrive first.
func (m *Mesh) pullOrigin(origin [16]byte, number uint64) {
	needed := func() bool { return !m.replica.Covers(origin, number) }
	if author, ok := m.roster.Get(wire.Run{Origin: origin}.Author()); ok && needed() {
		m.pullFrom(author.PeerAddr(), needed)
	}
}

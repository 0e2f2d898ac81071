package broadcast

import (
	"sort"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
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
	// A burst that is only announced would have every member sync it from its origin. In a mesh of more than
	// maxPullers, those that do not route by it give the edges edgeHeadStart, and then take it from any of those.
	maxPullers    = 16
	edgeHeadStart = time.Second
	// maxGaps bounds the origins with gaps. Digests find the rest.
	maxGaps = 1024
)

// A gap is an origin of which this node knows it lacks writes.
type gap struct {
	head    uint64 // the highest number heard of
	asking  uint64 // the head when the timer was set; what came since has not had its time
	covered uint64 // how far the writes ran unbroken at the last want
	wants   int    // sent since covered last rose
	burst   bool   // the writes were not pushed, and are to be synced from an edge
	due     time.Time
}

func (r *Receiver) onHead(_ roster.ID, head wire.Head) {
	author := wire.Run{Origin: head.Origin}.Author()
	for _, hop := range r.cfg.Roster.Relay(head.Route.Span, author, uint64(head.Route.Salt)) {
		head.Route.Span = hop.Span
		datagram.Send(r.cfg.Socket, wire.KindHead, head, hop.To)
	}
	switch relayed := head.Route != (wire.Route{}); {
	case !head.Pull:
		r.expect(head.Origin, head.Number)
	case relayed && !r.cfg.Self.Roles.Has(identity.Edge) && r.cfg.Roster.Count(roster.Any) > maxPullers:
		r.expectBurst(head.Origin, head.Number)
	default:
		r.pullOrigin(head.Origin, head.Number)
	}
}

// expectBurst notes that an origin has written up to a number, and has not pushed it all.
func (r *Receiver) expectBurst(origin [16]byte, number uint64) {
	r.expect(origin, number)
	r.mu.Lock()
	defer r.mu.Unlock()
	if g := r.gaps[origin]; g != nil && !g.burst {
		g.burst, g.due = true, time.Now().Add(edgeHeadStart)
	}
}

// expect notes that an origin has written up to a number.
func (r *Receiver) expect(origin [16]byte, number uint64) {
	if r.cfg.Replica.Covers(origin, number) {
		return
	}
	patience := relayPatience
	if r.cfg.Self.Roles.Has(identity.Edge) {
		patience = edgePatience
	}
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
	remedyPullEdge
)

// remedy judges a gap by how far the origin's writes now run unbroken.
func (g *gap) remedy(covered uint64) remedy {
	if covered > g.covered {
		g.covered, g.wants = covered, 0
	}
	switch {
	case covered >= g.head:
		return remedyNone
	case g.burst:
		return remedyPullEdge
	case g.wants == maxWants, g.head-covered > maxScan:
		return remedyPull
	}
	return remedyWant
}

// repairGaps acts on the gaps that are due. It returns when the next one is, or 0 if there is none.
func (r *Receiver) repairGaps() (next time.Duration) {
	now := time.Now()
	var wants, pulls, bursts []wire.Run
	r.mu.Lock()
	for origin, g := range r.gaps {
		if !g.due.After(now) {
			switch g.remedy(r.covered(origin, g.head)) {
			case remedyPullEdge:
				bursts = append(bursts, wire.Run{Origin: origin, Last: g.head})
				delete(r.gaps, origin)
				continue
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
		r.want(run)
	}
	for _, run := range pulls {
		r.pullOrigin(run.Origin, run.Last)
	}
	for _, run := range bursts {
		r.pullEdge(run.Origin, run.Last)
	}
	return next
}

// covered returns how far an origin's writes run unbroken on this node, up to head.
func (r *Receiver) covered(origin [16]byte, head uint64) uint64 {
	const highest = 1 << 62 // no origin gets there, and it fits an int
	return uint64(sort.Search(int(min(head, highest)), func(n int) bool { return !r.cfg.Replica.Covers(origin, uint64(n)+1) }))
}

// want asks an origin for those writes of a run that this node lacks.
func (r *Receiver) want(within wire.Run) {
	author, ok := r.cfg.Roster.Get(within.Author())
	if !ok {
		return
	}
	var runs []wire.Run
	for n := within.First; n <= within.Last; n++ {
		if !r.cfg.Replica.Has(within.Origin, n) {
			runs = extend(runs, wire.Run{Origin: within.Origin, First: n, Last: n})
		}
	}
	if len(runs) > 0 {
		datagram.Send(r.cfg.Socket, wire.KindWant, wire.Want{Runs: runs[:min(len(runs), wire.MaxRuns)]}, author.GossipAddr())
	}
}

// pullOrigin syncs with an origin's node, unless its writes up to number arrive first.
func (r *Receiver) pullOrigin(origin [16]byte, number uint64) {
	needed := func() bool { return !r.cfg.Replica.Covers(origin, number) }
	if author, ok := r.cfg.Roster.Get(wire.Run{Origin: origin}.Author()); ok && needed() {
		r.cfg.Syncer.Pull(author.PeerAddr(), needed)
	}
}

// pullEdge is like pullOrigin, but syncs with a random edge if there is one. What that still lacks is left to the digests.
func (r *Receiver) pullEdge(origin [16]byte, number uint64) {
	edge, ok := r.cfg.Roster.Pick(func(p *roster.Peer, live bool) bool { return roster.Edges(p, live) && roster.LiveWriters(p, live) })
	if !ok {
		r.pullOrigin(origin, number)
		return
	}
	r.cfg.Syncer.Pull(edge.PeerAddr(), func() bool { return !r.cfg.Replica.Covers(origin, number) })
}

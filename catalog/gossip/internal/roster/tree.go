package roster

import (
	"net/netip"
	"sort"
)

// fanout is how many members one relay hands a message to: 16 reaches 4,000 in three hops.
const fanout = 16

// A Span is the members whose position is at least From and below To. A message
// that carries one asks its receiver to pass it on to all of them. Each relay
// cuts its span by its own roster, so relays need not agree on who is a member.
// The zero Span is empty.
type Span struct{ From, To uint64 }

// Everyone is the span that holds every member.
func Everyone() Span { return Span{To: 1 << 63} }

// subscribersOnly holds no member, but is not the zero Span, so its receiver still tells its subscribers.
func subscribersOnly() Span { return Span{From: 1, To: 1} }

// A Hop is one member to send a message to, and the span that it is to cover.
type Hop struct {
	To   netip.AddrPort
	Span Span
}

// Relay returns the hops that cover a span. The salt chooses the relays, which
// spreads the work. The message's origin is left out.
//
// Outbound-only workers are not in the tree. Each subscribes to one of its carriers,
// and is among the hops whenever that carrier is asked to cover a span.
func (r *Roster) Relay(span Span, origin ID, salt uint64) []Hop {
	if span == (Span{}) {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	tree := r.reachable()
	index := func(position uint64) int {
		return sort.Search(len(tree), func(i int) bool { return tree[i].ID().position() >= position })
	}
	first := index(span.From)
	members := tree[first:max(first, index(span.To))]
	parts := min(fanout, len(members))
	hops := make([]Hop, 0, parts)
	for i := range parts {
		lo, hi := i*len(members)/parts, (i+1)*len(members)/parts
		part := Span{From: span.From, To: span.To}
		if hi < len(members) {
			part.To = members[hi].ID().position()
		}
		span.From = part.To
		// A member that seems dead relays nothing, but is still sent its own copy.
		relay := pick(members[lo:hi], salt, func(p *Peer, live bool) bool {
			return p.ID() != origin && !p.Outdated && (live || hi-lo == 1)
		})
		if relay == nil {
			continue
		}
		if hi-lo == 1 {
			part = Span{}
			if !relay.ReadOnly && len(tree) < len(r.entries) {
				part = subscribersOnly()
			}
		}
		hops = append(hops, Hop{relay.GossipAddr(), part})
	}
	for id := range r.subscribers {
		if id != origin && r.find(id) != nil {
			hops = append(hops, Hop{To: SessionAddr(id)})
		}
	}
	return hops
}

// Package roster is a node's view of the other members: where they are, which
// of them are live, how far away, and how far behind.
//
// Who is a member is the catalog's to say. Whether one is live is memberlist's,
// unless this node has fresher evidence of its own. Where an outbound-only worker
// is the judge or the judged, its carriers' word takes the place of memberlist's.
package roster

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// Silence is how long an answer proves a member live, and so how long a watched
// one may go without answering.
const Silence = 6 * time.Second

// An ID is the start of a member's key, which is also the start of each of its origins.
type ID [10]byte

// IDOf returns the ID of the member with the given key.
func IDOf(key identity.Key) ID { return ID(key[:len(ID{})]) }

// Compare orders members.
func (id ID) Compare(other ID) int { return bytes.Compare(id[:], other[:]) }

// position is the member's place on the line that a [Span] cuts.
func (id ID) position() uint64 { return binary.BigEndian.Uint64(id[:]) >> 1 }

// A Peer is what the catalog says of a member.
type Peer struct {
	Key        identity.Key
	Name       string
	Region     string
	Addr       netip.Addr // with the ports, a [SessionAddr] if it is outbound-only
	GossipPort uint16
	PeerPort   uint16
	Roles      identity.Roles
	ReadOnly   bool
	Outdated   bool // it announces a level below the mesh's, so it would misread what is pushed
}

// ID returns the peer's ID.
func (p Peer) ID() ID { return IDOf(p.Key) }

// GossipAddr is where the peer takes datagrams.
func (p Peer) GossipAddr() netip.AddrPort { return netip.AddrPortFrom(p.Addr, p.GossipPort) }

// PeerAddr is where the peer takes calls.
func (p Peer) PeerAddr() netip.AddrPort { return netip.AddrPortFrom(p.Addr, p.PeerPort) }

// A Member is a peer and what this node has seen of it.
type Member struct {
	Peer
	Live  bool
	Since time.Time     // when Live last changed
	RTT   time.Duration // 0 until measured
	RTTAt time.Time     // when it was
	Lag   uint64        // writes that it lacked when it last said
	LagAt time.Time     // when that was; zero if it never has
}

// entry is kept small, since a simulated fleet holds a million of them. Its
// times count from the roster's start.
type entry struct {
	Peer
	live    bool
	asks    uint8 // pings left to send it while memberlist has lost it
	found   bool  // memberlist has held it alive at some time
	watched bool  // pinged until it answers, so its silence is evidence
	since   time.Duration
	trusted time.Duration // live until then, whatever memberlist says
	timed   time.Duration // when rtt was measured
	rtt     time.Duration
	lag     uint64
	said    time.Duration // when lag was reported; 0 is never
}

// A Roster is safe for concurrent use. It does not hold the node itself.
type Roster struct {
	start time.Time

	mu      sync.Mutex // guards what follows; never held across I/O
	entries []*entry   // by ID
	tree    []*entry   // those that are reachable; nil after a change
	names   map[string]*entry
	listed  map[ID]uint8 // how many of a member's addresses memberlist holds alive
	changed wait.Broadcast
	recheck time.Duration // no verdict changes by time alone before this
	contact time.Duration // when any member last answered
	finding time.Duration // until then memberlist is taken to be still finding members
	watch   watch
	deaf    bool // no datagram reaches this node, so a missing pong proves nothing
	asking  bool // some entry may have asks left
	healing bool // memberlist has found a member again since Doubtful last ran

	subscribers map[ID]bool // see Subscribe
}

// New returns an empty roster.
func New() *Roster {
	return &Roster{start: time.Now(), names: map[string]*entry{}, listed: map[ID]uint8{}, subscribers: map[ID]bool{}}
}

func (r *Roster) now() time.Duration { return time.Since(r.start) }

func (r *Roster) search(id ID) (int, bool) {
	return slices.BinarySearchFunc(r.entries, id, func(e *entry, id ID) int { return bytes.Compare(e.Key[:len(id)], id[:]) })
}

func (r *Roster) find(id ID) *entry {
	if i, ok := r.search(id); ok {
		return r.entries[i]
	}
	return nil
}

func (r *Roster) view(e *entry) Member {
	m := Member{Peer: e.Peer, Live: e.live, Since: r.start.Add(e.since), RTT: e.rtt, Lag: e.lag}
	if e.rtt > 0 {
		m.RTTAt = r.start.Add(e.timed)
	}
	if e.said > 0 {
		m.LagAt = r.start.Add(e.said)
	}
	return m
}

// Changed returns a channel that is closed when members, their liveness or their distance next change.
func (r *Roster) Changed() <-chan struct{} { return r.changed.Next() }

// Put adds or updates a member. One that is new, or at a new address, counts
// as live until memberlist has had time to hear of it.
func (r *Roster) Put(p Peer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e := r.names[p.Name]; e != nil && e.Key != p.Key {
		r.remove(e)
	}
	i, known := r.search(p.ID())
	if !known {
		r.entries = slices.Insert(r.entries, i, &entry{})
	}
	e := r.entries[i]
	if e.Peer == p {
		return
	}
	moved := e.GossipAddr() != p.GossipAddr()
	delete(r.names, e.Name)
	e.Peer, r.names[p.Name] = p, e
	if moved {
		r.trust(e, r.now())
		e.asks, r.asking = secondOpinions, true
	}
	r.watch.stale, r.tree = true, nil
	r.changed.Raise()
}

// Remove forgets the member with the given name.
func (r *Roster) Remove(name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e := r.names[name]; e != nil {
		r.remove(e)
		r.changed.Raise()
	}
}

func (r *Roster) remove(e *entry) {
	i, _ := r.search(e.ID())
	r.entries = slices.Delete(r.entries, i, i+1)
	delete(r.names, e.Name)
	r.watch.stale, r.tree = true, nil
}

// Get returns the member with the given ID.
func (r *Roster) Get(id ID) (Member, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e := r.find(id); e != nil {
		return r.view(e), true
	}
	return Member{}, false
}

// Named returns the member with the given name.
func (r *Roster) Named(name string) (Member, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e := r.names[name]; e != nil {
		return r.view(e), true
	}
	return Member{}, false
}

// A Filter selects members. It must not call the roster.
type Filter func(p *Peer, live bool) bool

// Any accepts every member.
func Any(*Peer, bool) bool { return true }

// Live accepts the live members.
func Live(_ *Peer, live bool) bool { return live }

// Writers accepts the members that may write routes.
func Writers(p *Peer, _ bool) bool { return !p.ReadOnly }

// LiveWriters accepts the writers that are live.
func LiveWriters(p *Peer, live bool) bool { return live && !p.ReadOnly }

// Edges accepts the members with the edge role.
func Edges(p *Peer, _ bool) bool { return p.Roles.Has(identity.Edge) }

// Select returns the members that keep accepts, in the order of their IDs.
func (r *Roster) Select(keep Filter) []Member {
	r.mu.Lock()
	defer r.mu.Unlock()
	kept := slices.DeleteFunc(slices.Clone(r.entries), func(e *entry) bool { return !keep(&e.Peer, e.live) })
	members := make([]Member, len(kept))
	for i, e := range kept {
		members[i] = r.view(e)
	}
	return members
}

// Count returns how many members keep accepts.
func (r *Roster) Count(keep Filter) (n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, e := range r.entries {
		if keep(&e.Peer, e.live) {
			n++
		}
	}
	return n
}

// Pick returns a random one of the members that keep accepts.
func (r *Roster) Pick(keep Filter) (Member, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e := pick(r.entries, rand.Uint64(), keep); e != nil {
		return r.view(e), true
	}
	return Member{}, false
}

// pick returns the first accepted entry at or after the place that salt names.
func pick(entries []*entry, salt uint64, keep Filter) *entry {
	n := uint64(len(entries))
	for i := range n {
		if e := entries[(salt%n+i)%n]; keep(&e.Peer, e.live) {
			return e
		}
	}
	return nil
}

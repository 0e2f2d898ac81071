// Package vnet is an in-memory network with the faults of a real one. It starts
// no goroutine and waits only on channels and timers, so under testing/synctest
// it runs on virtual time. Create the [Net] inside the bubble.
//
// Streams behave as TCP does on Linux: loss delays them, a cut path stalls them
// until a retransmission gets through, and keepalives end them in the end.
// Write waits for a slow reader only after [Net.SetWindow].
package vnet

import (
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"
)

// A Link describes one direction between two hosts. The zero Link is perfect.
type Link struct {
	Delay   time.Duration // one way
	Jitter  time.Duration // up to this much is added to each packet or write
	Loss    float64       // chance that a packet is dropped, or a write must be sent again
	Repeat  float64       // chance that a packet arrives twice
	Reorder float64       // chance that a packet is held back behind later ones
}

// A Filter reports whether traffic of a kind, "tcp" or "udp", may pass. It runs
// under the network's lock, so it must not call the network.
type Filter func(kind string, from, to netip.AddrPort) bool

// Traffic counts a host's bytes on the wire: with IP, UDP and TCP headers, and
// without what it sends to itself.
type Traffic struct {
	Sent, Received int64
}

// A Net connects hosts. It is safe for concurrent use.
type Net struct {
	mu      sync.Mutex // guards everything in this package; never held while waiting
	rand    *rand.Rand
	hosts   map[netip.Addr]*Host // the latest boot at each address
	links   func(from, to netip.Addr) Link
	filter  Filter
	window  int                // see SetWindow
	side    map[netip.Addr]int // of the partition, from 1
	cuts    map[[2]netip.Addr]bool
	traffic map[netip.Addr]*Traffic  // outlives a boot
	byPort  map[netip.AddrPort]int64 // see PortTraffic
}

// New returns a network of perfect links. The seed fixes the draws of loss and
// jitter, though not which goroutine gets which.
func New(seed uint64) *Net {
	return &Net{
		rand:    rand.New(rand.NewPCG(seed, 0)),
		hosts:   map[netip.Addr]*Host{},
		links:   func(_, _ netip.Addr) Link { return Link{} },
		cuts:    map[[2]netip.Addr]bool{},
		traffic: map[netip.Addr]*Traffic{},
		byPort:  map[netip.AddrPort]int64{},
	}
}

// SetLink gives every pair of hosts the same link.
func (n *Net) SetLink(l Link) {
	n.SetLinks(func(_, _ netip.Addr) Link { return l })
}

// SetLinks chooses the link for each pair of hosts. The function runs under the
// network's lock, so it must not call the network.
func (n *Net) SetLinks(links func(from, to netip.Addr) Link) {
	n.change(func() { n.links = links })
}

// SetWindow gives streams flow control: Write waits while that many bytes are on their way
// or unread. Virtual time stands still while a goroutine waits for a mutex, so it also shows
// up code that takes a lock which a blocked writer holds.
func (n *Net) SetWindow(bytes int) {
	n.change(func() { n.window = bytes })
}

// SetFilter cuts whatever f refuses, on top of the other faults. Nil removes it.
func (n *Net) SetFilter(f Filter) {
	n.change(func() { n.filter = f })
}

// Partition separates the groups from each other, and replaces any earlier
// partition. A host in no group still reaches everyone.
func (n *Net) Partition(groups ...[]netip.Addr) {
	n.change(func() {
		n.side = map[netip.Addr]int{}
		for i, group := range groups {
			for _, addr := range group {
				n.side[addr] = i + 1
			}
		}
	})
}

// Cut drops all that the hosts in from send to the hosts in to. The way back stays open.
func (n *Net) Cut(from, to []netip.Addr) {
	n.change(func() {
		for _, f := range from {
			for _, t := range to {
				n.cuts[[2]netip.Addr{f, t}] = true
			}
		}
	})
}

// Heal ends the partition and all cuts.
func (n *Net) Heal() {
	n.change(func() {
		n.side = nil
		clear(n.cuts)
	})
}

// Traffic returns the totals of an address, over all its boots.
func (n *Net) Traffic(addr netip.Addr) Traffic {
	n.mu.Lock()
	defer n.mu.Unlock()
	if t := n.traffic[addr]; t != nil {
		return *t
	}
	return Traffic{}
}

// PortTraffic returns how much of an address's traffic, sent and received, was
// in streams to a port, on whichever side that port was.
func (n *Net) PortTraffic(addr netip.Addr, port uint16) int64 {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.byPort[netip.AddrPortFrom(addr, port)]
}

// change alters the topology, and lets every stream find out what that means for it.
func (n *Net) change(alter func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	alter()
	for _, h := range n.hosts {
		for c := range h.conns {
			c.reviewPath()
		}
	}
}

// passes reports whether anything that from sends now reaches to.
func (n *Net) passes(kind string, from, to endpoint) bool {
	if to.host == nil || to.host.dead || from.host.dead {
		return false
	}
	if from.host == to.host {
		return true
	}
	a, b := from.host.addr, to.host.addr
	if sa, sb := n.side[a], n.side[b]; sa != sb && sa != 0 && sb != 0 {
		return false
	}
	return !n.cuts[[2]netip.Addr{a, b}] && (n.filter == nil || n.filter(kind, from.addr, to.addr))
}

func (n *Net) link(from, to *Host) Link {
	if from == to {
		return Link{}
	}
	return n.links(from.addr, to.addr)
}

// latency draws the time of one crossing.
func (n *Net) latency(l Link) time.Duration {
	if l.Jitter <= 0 {
		return l.Delay
	}
	return l.Delay + time.Duration(n.rand.Int64N(int64(l.Jitter)))
}

func (n *Net) chance(p float64) bool { return p > 0 && n.rand.Float64() < p }

// An endpoint is one end of a conversation. Its host is nil when nobody has the address.
type endpoint struct {
	host *Host
	addr netip.AddrPort
}

// A bell wakes the goroutines that wait for a socket to change.
type bell struct{ rung chan struct{} }

func (b *bell) ring() {
	if b.rung != nil {
		close(b.rung)
		b.rung = nil
	}
}

// wait releases mu until the bell rings or the time comes. The zero time never comes.
func (b *bell) wait(mu *sync.Mutex, until time.Time) {
	if b.rung == nil {
		b.rung = make(chan struct{})
	}
	rung := b.rung
	mu.Unlock()
	defer mu.Lock()
	if until.IsZero() {
		<-rung
		return
	}
	timer := time.NewTimer(time.Until(until))
	defer timer.Stop()
	select {
	case <-rung:
	case <-timer.C:
	}
}

// reached reports whether t is set and has come.
func reached(t, now time.Time) bool { return !t.IsZero() && !now.Before(t) }

// earliest returns the first of two times, where zero means never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

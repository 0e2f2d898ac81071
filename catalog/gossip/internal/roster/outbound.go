package roster

import "net/netip"

// An outbound-only worker has no address, but every part of gossip names its peers by one. So
// it is given one that spells its ID, under a prefix that the IETF has reserved. Such an
// address never reaches a socket: the datagram socket and the peer port hand it to the sessions.
var sessionPrefix = [6]byte{0x01, 0x00}

// SessionAddr stands for both ports of the outbound-only worker with the given ID.
func SessionAddr(id ID) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(append(sessionPrefix[:], id[:]...))), 1)
}

// SessionID returns the worker that an address stands for, if it is a [SessionAddr].
func SessionID(addr netip.AddrPort) (ID, bool) {
	raw := addr.Addr().As16()
	return ID(raw[len(sessionPrefix):]), [6]byte(raw[:]) == sessionPrefix
}

// Outbound reports whether the peer is reached only through its sessions.
func (p Peer) Outbound() bool {
	_, outbound := SessionID(p.PeerAddr())
	return outbound
}

// ReachableWriters accepts the writers that can be dialled, live or not.
func ReachableWriters(p *Peer, _ bool) bool { return !p.ReadOnly && !p.Outbound() }

// At returns the ID of the member that takes datagrams at an address.
func (r *Roster) At(addr netip.AddrPort) (ID, bool) {
	if id, ok := SessionID(addr); ok {
		return id, true
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, e := range r.reachable() {
		if e.GossipAddr() == addr {
			return e.ID(), true
		}
	}
	return ID{}, false
}

// Subscribe records whether an outbound-only worker takes what is sent to everyone from this node.
func (r *Roster) Subscribe(id ID, on bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if on {
		r.subscribers[id] = true
	} else {
		delete(r.subscribers, id)
	}
}

// reachable returns the entries that have an address of their own, by ID.
func (r *Roster) reachable() []*entry {
	if r.tree == nil {
		r.tree = make([]*entry, 0, len(r.entries))
		for _, e := range r.entries {
			if !e.Outbound() {
				r.tree = append(r.tree, e)
			}
		}
	}
	return r.tree
}

package viaedge

import (
	"net/netip"

	"github.com/sandmesh/sandmesh/internal/privateaddr"
)

// A network says which names of one private network may have each address.
//
// Two names may hash to one address, and a sandbox may have kept it for either. No rule over the rows
// can tell which, since they come and go. So the network gives such an address to neither, and both
// take their other choice. A sandbox that was given it earlier goes by its own answers; see [Given].
type network struct {
	claims map[netip.Addr]map[string]int // for each name, how many rows have it as their id or app
}

func (m member) names() []string {
	if m.app == "" {
		return []string{m.id}
	}
	return []string{m.id, m.app}
}

func (nw *network) add(m member)    { nw.count(m, 1) }
func (nw *network) remove(m member) { nw.count(m, -1) }

func (nw *network) count(m member, rows int) {
	for _, name := range m.names() {
		for _, addr := range privateaddr.Of(name) {
			if nw.claims[addr] == nil {
				nw.claims[addr] = map[string]int{}
			}
			names := nw.claims[addr]
			names[name] += rows
			if names[name] == 0 {
				delete(names, name)
			}
			if len(names) == 0 {
				delete(nw.claims, addr)
			}
		}
	}
}

// ownerOf returns the name that an address stands for, if any. given is the name for which the caller got it, or "".
func (nw *network) ownerOf(addr netip.Addr, given string) string {
	names := nw.claims[addr]
	for name := range names {
		if name == given || given == "" && len(names) == 1 {
			return name
		}
	}
	return ""
}

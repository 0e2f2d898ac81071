package viaedge

import (
	"net/netip"
	"slices"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/privateaddr"
)

// A network says which name each address of one private network stands for.
//
// Two names may hash to one address: among 500 names that has a chance of one in a thousand. The older
// name then keeps it, and the newer is given its second choice. That one goes on leading to it after
// the older has gone. Age is read from the rows, so every worker decides alike.
type network struct {
	claims map[netip.Addr][]claim
}

// A claim is one row's reason to give an address to a name, which is its id or its app.
type claim struct {
	name, id string
	life     catalog.Stamp
	choice   int
}

func (c claim) before(other claim) bool {
	if c.choice != other.choice {
		return c.choice < other.choice
	}
	if c.life != other.life {
		return other.life.After(c.life)
	}
	return c.name < other.name
}

func (m member) names() []string {
	if m.app == "" {
		return []string{m.id}
	}
	return []string{m.id, m.app}
}

func (nw *network) add(m member) {
	for _, name := range m.names() {
		for choice, addr := range privateaddr.Of(name) {
			claims, c := nw.claims[addr], claim{name, m.id, m.life, choice}
			claims = append(claims, c)
			if c.before(claims[0]) {
				claims[0], claims[len(claims)-1] = c, claims[0]
			}
			nw.claims[addr] = claims
		}
	}
}

func (nw *network) remove(m member) {
	for _, name := range m.names() {
		for _, addr := range privateaddr.Of(name) {
			claims := slices.DeleteFunc(nw.claims[addr], func(c claim) bool { return c.id == m.id })
			for i := range claims {
				if claims[i].before(claims[0]) {
					claims[0], claims[i] = claims[i], claims[0]
				}
			}
			nw.claims[addr] = claims
			if len(claims) == 0 {
				delete(nw.claims, addr)
			}
		}
	}
}

// ownerOf returns the name that has an address, if one has. The best claim is kept first.
func (nw *network) ownerOf(addr netip.Addr) string {
	if claims := nw.claims[addr]; len(claims) > 0 {
		return claims[0].name
	}
	return ""
}

// addrOf returns the invalid address for a name that is not in the network.
func (nw *network) addrOf(name string) netip.Addr {
	for _, addr := range privateaddr.Of(name) {
		if nw.ownerOf(addr) == name {
			return addr
		}
	}
	return netip.Addr{}
}

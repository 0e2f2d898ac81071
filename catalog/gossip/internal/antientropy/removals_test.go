package antientropy

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// Members are letters here, and capitals are control nodes.
func TestWhoseRemovalsAreEnough(t *testing.T) {
	member := func(letter rune) identity.Member {
		m := identity.Member{Key: identity.Key{byte(letter)}, Grant: identity.Grant{Roles: identity.Worker}}
		if strings.ToUpper(string(letter)) == string(letter) {
			m.Roles = identity.Control
		}
		return m
	}
	addr := func(letter rune) netip.AddrPort { return netip.AddrPortFrom(netip.IPv6Loopback(), uint16(letter)) }
	for _, test := range []struct {
		self                         rune
		ready                        bool
		others, remembered, answered string
		want                         bool
	}{
		{'a', true, "Cbd", "", "C", true},
		{'a', true, "Cbd", "", "bd", true},
		{'a', true, "Cbd", "", "b", false},
		{'a', true, "b", "", "b", true},
		{'a', true, "b", "", "", false},
		{'A', true, "", "", "", true},
		{'A', true, "bd", "", "", true},
		{'A', true, "Cb", "", "b", false},
		{'A', false, "bd", "", "b", false},
		{'A', false, "", "bd", "b", false},
		{'A', false, "", "b", "b", true},
		{'a', false, "", "", "", false},
	} {
		s := standing{self: member(test.self), ready: test.ready, sources: map[netip.AddrPort]identity.Member{}}
		for _, letter := range test.others {
			s.others = append(s.others, roster.Member{Peer: roster.Peer{Key: member(letter).Key, Roles: member(letter).Roles}})
		}
		for _, letter := range test.remembered {
			s.remembered = append(s.remembered, addr(letter))
		}
		for _, letter := range test.answered {
			s.sources[addr(letter)] = member(letter)
		}
		if s.enough() != test.want {
			t.Errorf("%c, %+v: got %t", test.self, test, !test.want)
		}
	}
}

package target

import (
	"net/netip"
	"strings"
	"testing"
)

func TestGuard(t *testing.T) {
	for _, c := range []struct {
		networks, target string
		want             bool
	}{
		{"10.0.0.0/8", "10.8.0.2:3000", true},
		{"10.0.0.0/8", "10.8.0.2:7443", true}, // a sandbox may use any port
		{"10.0.0.0/8", "192.0.2.1:3000", false},
		{"", "10.8.0.2:3000", true}, // if the route agrees
		{"", "10.0.0.1:22", false},
		{"", "127.0.0.1:3000", false},
		{"", "10.0.0.2:22", false},
		{"", "169.254.0.5:80", false},
		{"", "[fd12:3456:789a::2]:3000", false},
		{"10.0.0.0/8", "10.0.0.1:22", false}, // the host
		{"10.0.0.0/8 10.0.0.1/32", "10.0.0.1:22", true},
		{"10.0.0.1/32", "10.0.0.1:7443", false},
		{"10.0.0.0/8", "10.0.0.2:7947", false}, // another member
		{"127.0.0.0/8", "127.0.0.9:3000", true},
		{"127.0.0.0/8", "127.0.0.9:7443", false},
		{"0.0.0.0/0", "127.0.0.1:3000", false},
		{"0.0.0.0/0", "0.0.0.0:3000", false},
		{"0.0.0.0/0", "224.0.0.1:3000", false},
		{"0.0.0.0/0", "169.254.0.5:80", false},
		{"169.254.0.0/24", "169.254.0.5:80", true},
		{"::/0", "[::1]:3000", false},
		{"::/0", "[::]:3000", false},
		{"::/0", "[::ffff:10.0.0.1]:22", false},
		{"::1/128", "[::1]:3000", true},
		{"fc00::/7", "[fd00:1::2]:3000", true},
		{"fc00::/7", "[fd12:3456:789a::2]:3000", false}, // the overlay
	} {
		guard := Guard{
			Host: map[netip.Addr]bool{netip.MustParseAddr("10.0.0.1"): true}, OwnPorts: []uint16{7443},
			Overlay: netip.MustParsePrefix("fd12:3456:789a::/48"),
			Members: map[netip.Addr][]uint16{netip.MustParseAddr("10.0.0.2"): {7947}},
		}
		for network := range strings.FieldsSeq(c.networks) {
			guard.Networks = append(guard.Networks, netip.MustParsePrefix(network))
		}
		if got := guard.Allows(netip.MustParseAddrPort(c.target)); got != c.want {
			t.Errorf("with the networks %q, Allows(%s) = %t", c.networks, c.target, got)
		}
	}
}

package enrol

import (
	"net/netip"
	"testing"
)

func TestMayProbe(t *testing.T) {
	control := netip.MustParseAddr("192.0.2.1")
	for _, c := range []struct {
		addr, newcomer string
		want           bool
	}{
		{"198.51.100.2", "203.0.113.9", true}, // a NAT may send from another address than it listens on
		{"10.0.0.2", "203.0.113.9", true},
		{"2001:db8::2", "203.0.113.9", true},
		{"127.0.0.2", "127.0.0.1", true},
		{"127.0.0.2", "192.0.2.1", true},
		{"169.254.7.7", "169.254.7.7", true},
		{"127.0.0.1", "203.0.113.9", false},
		{"::ffff:127.0.0.1", "203.0.113.9", false},
		{"::1", "203.0.113.9", false},
		{"0.0.0.0", "203.0.113.9", false},
		{"169.254.7.7", "203.0.113.9", false},
		{"fe80::7%eth0", "203.0.113.9", false},
		{"224.0.0.7", "203.0.113.9", false},
		{"255.255.255.255", "203.0.113.9", false},
	} {
		if got := mayProbe(netip.MustParseAddr(c.addr), netip.MustParseAddr(c.newcomer), control); got != c.want {
			t.Errorf("%s, asked from %s: got %t", c.addr, c.newcomer, got)
		}
	}
}

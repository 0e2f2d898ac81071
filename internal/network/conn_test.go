package network

import (
	"net"
	"net/netip"
	"testing"
)

func TestAddressesAreUnmappedAndHaveNoZone(t *testing.T) {
	for _, tt := range []struct {
		addr net.Addr
		want netip.AddrPort
	}{
		{&net.TCPAddr{IP: net.ParseIP("::ffff:192.0.2.1"), Port: 80}, netip.MustParseAddrPort("192.0.2.1:80")},
		{&net.UDPAddr{IP: net.ParseIP("fe80::1"), Port: 53, Zone: "eth0"}, netip.MustParseAddrPort("[fe80::1]:53")},
		{&net.UnixAddr{Name: "api.sock"}, netip.AddrPort{}},
		{(*net.TCPAddr)(nil), netip.AddrPort{}},
		{nil, netip.AddrPort{}},
	} {
		if got := AddrPortOf(tt.addr); got != tt.want {
			t.Errorf("AddrPortOf(%v) = %v, want %v", tt.addr, got, tt.want)
		}
	}
}

package backhaul

import (
	"net"
	"net/netip"
	"reflect"
	"testing"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

func TestPlanTouchesOnlyWhatDiffers(t *testing.T) {
	key, overlay := wgtypes.Key{1}, netip.MustParseAddr("fd00::1")
	old, moved := netip.MustParseAddrPort("192.0.2.1:51820"), netip.MustParseAddrPort("[2001:db8::1]:51820")
	at := func(endpoint netip.AddrPort) peerSet {
		return peerSet{key: {endpoint: endpoint, overlay: []netip.Addr{overlay}, keepalive: keepalive}}
	}
	allowed := []net.IPNet{{IP: overlay.AsSlice(), Mask: net.CIDRMask(128, 128)}}
	roamed := []wgtypes.Peer{{PublicKey: key, Endpoint: &net.UDPAddr{Port: 1}, AllowedIPs: allowed, PersistentKeepaliveInterval: keepalive}}
	added := []wgtypes.Peer{{PublicKey: key, Endpoint: net.UDPAddrFromAddrPort(old), AllowedIPs: allowed}}

	for name, c := range map[string]struct {
		want, last           peerSet
		have                 []wgtypes.Peer
		unsynced, secondPass bool
		removes              bool
		change               *wgtypes.PeerConfig
		waiting              bool
	}{
		"a new peer has the first turn": {want: at(old), waiting: true,
			change: &wgtypes.PeerConfig{Endpoint: net.UDPAddrFromAddrPort(old), ReplaceAllowedIPs: true, AllowedIPs: allowed}},
		"then this side has one": {want: at(old), last: at(old), have: added, secondPass: true,
			change: &wgtypes.PeerConfig{PersistentKeepaliveInterval: new(keepalive)}},
		"a peer behind NAT is left where its packets come from": {want: at(old), last: at(old), have: roamed},
		"a peer at a new address starts afresh": {want: at(moved), last: at(old), have: roamed, removes: true, waiting: true,
			change: &wgtypes.PeerConfig{Endpoint: net.UDPAddrFromAddrPort(moved), ReplaceAllowedIPs: true, AllowedIPs: allowed}},
		"a restart keeps the kernel's sessions": {want: at(old), have: roamed,
			change: &wgtypes.PeerConfig{Endpoint: net.UDPAddrFromAddrPort(old)}},
		"a contested key with no session tries the next endpoint": {last: at(old), have: added, secondPass: true,
			want:   peerSet{key: {endpoint: old, overlay: []netip.Addr{overlay}, rivals: []netip.AddrPort{old, moved}, keepalive: keepalive}},
			change: &wgtypes.PeerConfig{Endpoint: net.UDPAddrFromAddrPort(moved), PersistentKeepaliveInterval: new(keepalive)}},
		"a removed node goes":                        {last: at(old), have: roamed, removes: true},
		"a catalog that is refilling removes nobody": {last: at(old), have: roamed, unsynced: true},
	} {
		var want []wgtypes.PeerConfig
		if c.removes {
			want = append(want, wgtypes.PeerConfig{PublicKey: key, Remove: true})
		}
		if c.change != nil {
			c.change.PublicKey = key
			want = append(want, *c.change)
		}
		if got, waiting := plan(c.want, c.last, c.have, !c.unsynced, c.secondPass); !reflect.DeepEqual(got, want) || waiting != c.waiting {
			t.Errorf("%s: plan = %+v, %t", name, got, waiting)
		}
	}
}

package node

import (
	"net/netip"
	"testing"
)

func TestLoopbackCannotBeGoverned(t *testing.T) {
	for network, governable := range map[string]bool{
		"10.8.0.0/16": true, "fd00::/8": true, "127.0.0.0/8": false, "127.0.0.2/32": false, "0.0.0.0/0": false, "::1/128": false, "::/0": false,
	} {
		if err := checkGovernable([]netip.Prefix{netip.MustParsePrefix(network)}); (err == nil) != governable {
			t.Errorf("%s: %v", network, err)
		}
	}
}

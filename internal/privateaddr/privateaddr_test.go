package privateaddr

import (
	"fmt"
	"net/netip"
	"testing"
)

// Sandboxes keep these addresses through snapshots, so no release may change them.
func TestAddressesAreThoseOfEveryRelease(t *testing.T) {
	got := Of("db")
	if text := fmt.Sprint(got, To6(got[0])); text != "[240.232.202.33 247.131.169.140] fd73:6d69:6e74::f0e8:ca21" {
		t.Errorf("db has %s", text)
	}
}

func TestTo4(t *testing.T) {
	for addr, want := range map[string]bool{
		"240.232.202.33": true, "::ffff:240.232.202.33": true, "fd73:6d69:6e74::f0e8:ca21": true,
		"255.255.255.255": false, "10.0.0.1": false, "fd73:6d69:6e74::a00:1": false, "fd00::f0e8:ca21": false,
	} {
		if v4, ok := To4(netip.MustParseAddr(addr)); ok != want || ok && v4 != Of("db")[0] {
			t.Errorf("To4(%s) = %v, %t", addr, v4, ok)
		}
	}
}

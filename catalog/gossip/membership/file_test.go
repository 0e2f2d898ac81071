package membership

import (
	"net/netip"
	"slices"
	"testing"
)

func TestARecordedCopyFileStillReads(t *testing.T) {
	peers, err := readPeers("testdata/copy-1.json")
	if err != nil || !slices.Equal(peers, []netip.AddrPort{netip.MustParseAddrPort("[2001:db8::1]:7947")}) {
		t.Errorf("got %v, %v", peers, err)
	}
}

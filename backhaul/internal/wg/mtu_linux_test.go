package wg

import (
	"bytes"
	"net"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.zx2c4.com/wireguard/conn"

	"github.com/sandmesh/sandmesh/internal/testenv"
)

func TestABatchCrossesALinkThatIsNarrowerThanItsPackets(t *testing.T) {
	if !testenv.Isolated(t) {
		return
	}
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	check(netlink.LinkSetMTU(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}, 1280))
	bind := fragmentingBind{conn.NewDefaultBind()}
	_, _, err := bind.Open(0)
	check(err)
	defer bind.Close()

	for _, addr := range []string{"127.0.0.1:0", "[::1]:0"} {
		peer, err := net.ListenPacket("udp", addr)
		check(err)
		defer peer.Close()
		to, err := bind.ParseEndpoint(peer.LocalAddr().String())
		check(err)
		batch := make([][]byte, 8)
		for i := range batch { // with the room in which wireguard-go joins them
			batch[i] = append(make([]byte, 0, 64<<10), bytes.Repeat([]byte{byte(i)}, 1452)...)
		}
		check(bind.Send(batch, to))
		check(peer.SetReadDeadline(time.Now().Add(time.Minute)))
		missing := map[string]bool{}
		for _, packet := range batch {
			missing[string(packet)] = true
		}
		for got := make([]byte, 64<<10); len(missing) > 0; {
			n, _, err := peer.ReadFrom(got)
			check(err)
			delete(missing, string(got[:n]))
		}
	}
}

package backhaul

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/testenv"
)

// Only one end knows that the link is narrow, as when the other is in another cloud.
func TestPacketsFitANarrowLinkInBothDirections(t *testing.T) {
	if !testenv.Isolated(t) {
		return
	}
	addrs := map[Mode]netip.Addr{Tun: netip.MustParseAddr("127.0.0.2"), Netstack: netip.MustParseAddr("127.0.0.3")}
	setRouteMTU := func(to Mode, mtu int) {
		check(netlink.RouteReplace(&netlink.Route{
			Dst: netlink.NewIPNet(addrs[to].AsSlice()), Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_LOCAL, Scope: unix.RT_SCOPE_HOST, LinkIndex: 1, MTU: mtu,
		}))
	}
	for _, c := range []struct{ link, want int }{{1500, defaultMTU}, {1460, 1392}, {1280, 1216}} {
		for knows, other := range map[Mode]Mode{Tun: Netstack, Netstack: Tun} {
			t.Run(fmt.Sprintf("%d at the %s end", c.link, knows), func(t *testing.T) {
				setRouteMTU(knows, 1500)
				setRouteMTU(other, c.link)
				m := newMesh(t)
				nodes := map[Mode]*node{
					Tun:      m.enrol("edge", identity.Edge).start(Config{Mode: Tun, Bind: addrs[Tun], Port: 51820}),
					Netstack: m.enrol("worker", identity.Worker).start(Config{Mode: Netstack, Bind: addrs[Netstack], MTU: defaultMTU}).echo(),
				}
				nodes[Tun].wantPeers("worker")
				nodes[Netstack].wantPeers("edge")
				stream := nodes[Tun].dial("worker")
				wantEcho(t, stream)

				var info *unix.TCPInfo
				check(must(stream.(*net.TCPConn).SyscallConn()).Control(func(fd uintptr) {
					info = must(unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO))
				}))
				const headers = 40 + 20 + 12 // IPv6, TCP and its timestamps
				sent, received := int(info.Snd_mss)+headers, int(info.Rcv_mss)+headers
				if sent != c.want || received > c.want || nodes[knows].Status().MTU != c.want || fragmentsMade() > 0 {
					t.Errorf("packets of %d bytes are sent and of %d received, with %d fragments, and the status says %d; want %d",
						sent, received, fragmentsMade(), nodes[knows].Status().MTU, c.want)
				}
			})
		}
	}
}

// fragmentsMade counts those of IPv4 in this namespace.
func fragmentsMade() (n int) {
	lines := strings.Split(string(must(os.ReadFile("/proc/net/snmp"))), "\n")
	must(fmt.Sscan(strings.Fields(lines[1])[slices.Index(strings.Fields(lines[0]), "FragCreates")], &n))
	return n
}

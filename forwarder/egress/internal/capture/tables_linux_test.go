package capture

import (
	"bytes"
	"log/slog"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"github.com/sandmesh/sandmesh/internal/testenv"
)

// What the rules do to packets is tested in sim/e2e. These tests are about keeping them.

func address(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 88, byte(i >> 8), byte(i)}) }

func denying(i, rules int) *Sandbox {
	s := &Sandbox{Device: "veth0", UDP: true}
	for port := range rules {
		s.Except = append(s.Except, Exception{netip.PrefixFrom(address(i), 32), uint16(port)})
	}
	return s
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantElements(t *testing.T, set string, want int) {
	t.Helper()
	got, err := new(nftables.Conn).GetSetElements(&nftables.Set{Table: inetTable, Name: set})
	must(t, err)
	if len(got) != want {
		t.Fatalf("%s has %d elements, want %d", set, len(got), want)
	}
}

func TestTablesTakeAFullWorkerAndSurviveOtherWriters(t *testing.T) {
	if !testenv.Isolated(t) {
		return
	}
	var log bytes.Buffer
	config := Config{Networks: []netip.Prefix{netip.MustParsePrefix("10.88.0.0/16")}, Port: 7444, Log: slog.New(slog.NewTextHandler(&log, nil))}
	const plain, fit = 2000, maxExceptions / maxSandboxExceptions
	all := map[netip.Addr]*Sandbox{}
	for i := range plain {
		all[address(i)] = &Sandbox{UDP: true}
	}
	for i := range fit + 3 {
		all[address(plain+i)] = denying(i, maxSandboxExceptions)
	}
	tables, err := Install(config, Change{Sandboxes: all})
	must(t, err)
	defer tables.Release()
	wantElements(t, "bound4", fit+3)
	wantElements(t, "datagrams4", plain+fit) // those without room are closed, not open

	for addr := range all {
		all[addr] = nil
	}
	must(t, tables.Apply(Change{Sandboxes: all}))
	for _, s := range []*Sandbox{denying(0, 1), denying(0, 2), denying(0, 2), denying(0, 1)} {
		must(t, tables.Apply(Change{Sandboxes: map[netip.Addr]*Sandbox{address(1): s, address(2): s, address(3): denying(0, maxSandboxExceptions+1)}}))
		wantElements(t, "exceptions4", 2)
		wantElements(t, "datagrams4", 2)
	}
	if strings.Contains(log.String(), "anew") {
		t.Fatalf("a change did not fit what the kernel held:\n%s", &log)
	}

	// A successor installs its own tables, and then fails.
	successor, err := Install(config, Change{})
	must(t, err)
	successor.Release()
	wantElements(t, "bound4", 0)
	must(t, tables.Apply(Change{Sandboxes: map[netip.Addr]*Sandbox{address(4): denying(0, 0)}}))
	wantElements(t, "bound4", 4)
}

func TestNetworksMayNotOverlapTheUplink(t *testing.T) {
	if !testenv.Isolated(t) {
		return
	}
	uplink := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "eth0"}, PeerName: "lan"}
	must(t, netlink.LinkAdd(uplink))
	own, _ := netlink.ParseAddr("10.1.2.3/24")
	must(t, netlink.AddrAdd(uplink, own))
	must(t, netlink.LinkSetUp(uplink))
	must(t, netlink.RouteAdd(&netlink.Route{LinkIndex: uplink.Index, Gw: []byte{10, 1, 2, 1}}))

	must(t, checkUplinks([]netip.Prefix{netip.MustParsePrefix("10.88.0.0/16")}))
	if err := checkUplinks([]netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}); err == nil || !strings.Contains(err.Error(), "10.1.2.0/24") {
		t.Errorf("got %v", err)
	}
}

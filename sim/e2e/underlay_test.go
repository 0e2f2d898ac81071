package e2e

import (
	"fmt"
	"net/http"
	"net/netip"
	"testing"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// wantDownload checks that full-sized packets cross from a worker to an edge.
func (m *mesh) wantDownload(edge, worker *member) {
	m.t.Helper()
	const size = 1 << 20
	open := make(gate)
	close(open)
	url, client := m.publish(worker, "web", transfers(size, open)), m.client(edge)
	eventually(m.t, func() error { return answers(client, url, http.StatusOK, "hello") })
	check(m.t, holds(<-m.download(client, url+"/down"), summary(noise(size))))
}

func TestIPv6UnderlayWithASmallMTU(t *testing.T) {
	ip := testenv.Program(t, "ip")
	m := inNamespaces(t)
	add := func(name, roles string) *member {
		host, err := m.AddHost(name)
		check(t, err)
		for _, args := range [][]string{{"link", "set", "eth0", "mtu", "1380"}, {"-4", "addr", "flush", "dev", "eth0"}} {
			_, err = host.Run(t.Context(), ip, args...)
			check(t, err)
		}
		host.Addr = host.Addr6
		return m.add(rig.NodeSpec{Name: name, Region: name, Roles: roles, Host: host, Set: map[string]string{"backhaul.mtu": "1300"}})
	}
	edge := add("ams", "edge")
	m.visitor = edge.Host
	m.wantDownload(edge, add("sjc", "worker"))
}

func TestWorkerBehindOneToOneNAT(t *testing.T) {
	ip, _ := testenv.Program(t, "ip"), testenv.Program(t, "nft")
	m := inNamespaces(t)
	edge := m.add(rig.NodeSpec{Name: "ams-edge", Region: "ams", Roles: "edge"})

	router, err := m.AddHost("router")
	check(t, err)
	host, err := m.AddIsland("sjc-worker")
	check(t, err)
	gateway, private := netip.MustParsePrefix("172.31.0.1/30"), netip.MustParsePrefix("172.31.0.2/30")
	check(t, router.Link(host, []netip.Prefix{gateway}, []netip.Prefix{private}))
	_, err = host.Run(t.Context(), ip, "route", "add", "default", "via", gateway.Addr().String())
	check(t, err)
	_, err = router.Run(t.Context(), "sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
	check(t, err)
	// Rewritten packet by packet, which needs no connection tracking in the kernel.
	check(t, router.Nft(t.Context(), fmt.Sprintf(`table ip nat1to1 {
		chain inbound { type filter hook prerouting priority -300; ip daddr %[1]s ip daddr set %[2]s; }
		chain outbound { type filter hook postrouting priority 300; ip saddr %[2]s ip saddr set %[1]s; }
	}`, router.Addr, private.Addr())))

	m.wantDownload(edge, m.add(rig.NodeSpec{
		Name: "sjc-worker", Region: "sjc", Roles: "worker", Host: host,
		Advertise: router.Addr, Set: map[string]string{"bind": private.Addr().String()},
	}))
}

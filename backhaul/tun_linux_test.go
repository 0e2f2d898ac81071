package backhaul

import (
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/testenv"
)

func TestAStreamOutlivesATunRestart(t *testing.T) {
	if !testenv.Isolated(t) {
		return
	}
	m := newMesh(t)
	config := Config{Mode: Tun, Bind: netip.IPv6Loopback(), Port: 51820, MTU: 1380}
	worker := m.enrol("worker", identity.Worker)
	worker.Backhaul = must(New(Config{Self: worker.self, Mode: Tun}))
	worker.echo().start(config) // listening before there is a device
	edge := m.enrol("edge", identity.Edge).start(Config{Mode: Netstack, Bind: netip.IPv6Loopback()})
	edge.wantPeers("worker")
	stream := edge.dial("worker")
	wantEcho(t, stream)
	if link := must(net.InterfaceByName(worker.Status().Device)); link.MTU != 1380 {
		t.Errorf("the MTU is %d", link.MTU)
	}

	worker.stop()
	must(stream.Write([]byte("sent while it is down")))
	worker.start(config)
	if got := must(io.ReadAll(io.LimitReader(stream, 21))); string(got) != "sent while it is down" {
		t.Errorf("the echo is %q", got)
	}
	wantEcho(t, stream)
}

func TestSeveralTunNodesShareAHost(t *testing.T) {
	if !testenv.Isolated(t) {
		return
	}
	m := newMesh(t)
	worker := m.enrol("worker", identity.Worker).start(Config{Mode: Netstack, Bind: localhost, MTU: defaultMTU}).echo()
	a := m.enrol("a", identity.Edge).start(Config{Mode: Tun, Bind: localhost, Port: 51820})
	b := m.enrol("b", identity.Edge).start(Config{Mode: Tun, Bind: localhost, Port: 51821})
	worker.wantPeers("a b")
	wantEcho(t, a.dial("worker"))
	wantEcho(t, b.dial("worker"))

	clash := must(New(Config{Self: m.enrol("c", identity.Edge).self, Mode: Tun, Port: 51820}))
	if err := clash.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "51820") || !strings.Contains(err.Error(), "backhaul.port") {
		t.Errorf("on a taken port, Run = %v", err)
	}
}

func TestAnEdgeReachesItsOwnForwarderOnAHostWithoutIPv6(t *testing.T) {
	if !testenv.Isolated(t) {
		return
	}
	check(os.WriteFile("/proc/sys/net/ipv6/conf/all/disable_ipv6", []byte("1"), 0))
	both := newMesh(t).enrol("both", identity.Edge|identity.Worker).start(Config{Mode: Tun, Bind: localhost, Port: 51820}).echo()
	wantEcho(t, both.dial("both"))
}

func TestADeletedDeviceEndsRun(t *testing.T) {
	if !testenv.Isolated(t) {
		return
	}
	m := newMesh(t)
	b := must(New(Config{Self: m.enrol("edge", identity.Edge).self, Mode: Tun, Reader: m.catalog.Reader(), Signal: m.catalog.Wait}))
	ended := make(chan error)
	go func() { ended <- b.Run(t.Context()) }()
	m.eventually("the device", func() bool { return b.Status().Ready })
	check(netlink.LinkDel(must(netlink.LinkByName(b.Status().Device))))
	if err := <-ended; err == nil || b.Status().Ready {
		t.Errorf("Run = %v", err)
	}
}

package forwarder

import (
	"errors"
	"net"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/testenv"
)

// An app listens at the target throughout, so each refusal is the forwarder's own.
func TestARowIsServedOnlyThroughItsDevice(t *testing.T) {
	if !testenv.Isolated(t) {
		return
	}
	const first, second = "02:00:00:00:00:01", "02:00:00:00:00:02"
	addBridge("containers", "172.17.0.1/16", "fd00:17::1/64")
	bridge := must(netlink.LinkByName("containers"))
	check(netlink.LinkSetHardwareAddr(bridge, must(net.ParseMAC("02:00:00:00:00:ff"))))
	enslave("containers", plugVeth(t, "neighbour", "172.17.0.3/16"))
	configure(plugVeth(t, "routed", "10.9.0.2/30", "10.9.1.2/32"), "10.9.0.1/30")
	addRoute("10.9.1.0/24", "10.9.0.2")

	var container netlink.Link
	replaceContainer := func(name, mac string) {
		if container != nil {
			check(netlink.LinkDel(container))
		}
		addMachine(t, func(home netns.NsHandle) netlink.Link {
			cable := netlink.NewVeth(named("eth0"))
			cable.HardwareAddr, cable.PeerName, cable.PeerNamespace = must(net.ParseMAC(mac)), name, netlink.NsFd(home)
			check(netlink.LinkAdd(cable))
			return cable
		}, []string{"172.17.0.2/16", "fd00:17::2/64"})
		container = must(netlink.LinkByName(name))
		enslave("containers", container)
		for _, neighbour := range must(netlink.NeighList(bridge.Attrs().Index, netlink.FAMILY_ALL)) {
			_ = netlink.NeighDel(&neighbour) // as an engine's gratuitous ARP would; it may have expired
		}
	}

	w := newWorld(t)
	w.config.Listener = listenTCP()
	w.connect = func() net.Conn { return must(net.Dial("tcp", w.config.Listener.Addr().String())) }
	check(w.written.SetNodeInfo(t.Context(), catalog.NodeInfo{Level: catalog.TopLevel}))
	check(w.written.RaiseLevel(t.Context()))
	w.start()
	w.publish("box", "172.17.0.2")
	want := func(what, target, device string, want preamble.Status) {
		t.Helper()
		w.change(`UPDATE sandboxes SET target = ?, device = ?`, target, device)
		route := w.route("box", 3000)
		route.NoWait = true
		if status := w.ask(route); status != want {
			t.Errorf("%s at %s: the status is %s, want %s", what, target, status, want)
		}
	}

	for _, target := range []string{"172.17.0.2", "fd00:17::2"} {
		replaceContainer("veth0", first)
		want("its own container", target, "veth0", preamble.OK)
		want("the same with its MAC", target, "veth0/"+first, preamble.OK)
		want("another port of the bridge", target, "neighbour", preamble.TargetNotAllowed)
		want("a device that leads elsewhere", target, "routed", preamble.TargetNotAllowed)
		replaceContainer("veth0", second)
		want("the next container, on a device of the same name", target, "veth0/"+first, preamble.TargetNotAllowed)
		replaceContainer("veth1", first)
		want("the next container, with the same MAC", target, "veth0/"+first, preamble.TargetNotAllowed)
	}
	if err := NewTargets(w.config).Check(must(w.seen.Reader().Sandbox("box"))); !errors.Is(err, ErrTargetNotAllowed) {
		t.Errorf("for a device that is gone, Check = %v", err)
	}
	want("a sandbox behind a gateway", "10.9.1.2", "routed", preamble.OK)
	want("the same with another MAC", "10.9.1.2", "routed/"+first, preamble.TargetNotAllowed)
}

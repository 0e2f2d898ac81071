package forwarder

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/testenv"
)

// Every address here is in a namespace that the test made, and an app listens on each.
// So a refusal is the forwarder's own, and no packet can leave.
func TestTheDefaultNetworksAreThoseOfSandboxes(t *testing.T) {
	if !testenv.Isolated(t) {
		return
	}
	addBridge("containers", "172.17.0.1/16", "fd00:17::1/64")
	enslave("containers", plugVeth(t, "container", "172.17.0.2/16", "fd00:17::2/64"))
	enslave("containers", plugTap(t, "vm-bridged", netlink.TUNTAP_MODE_TAP, "172.17.0.3/16"))
	enslave("containers", plugVeth(t, "member", "172.17.0.4/16"))
	configure(plugTap(t, "vm", netlink.TUNTAP_MODE_TAP, "10.8.0.2/30"), "10.8.0.1/30")
	configure(plugVeth(t, "nested", "10.9.0.2/30", "10.9.1.2/32"), "10.9.0.1/30")
	addRoute("10.9.1.0/24", "10.9.0.2")

	configure(plugVeth(t, "uplink", "192.168.1.1/24", "192.168.1.20/24", "10.50.0.1/32", "fd00:1::20/64"), "192.168.1.10/24", "fd00:1::10/64")
	addRoute("0.0.0.0/0", "192.168.1.1")
	addRoute("::/0", "fd00:1::20")
	configure(plugVeth(t, "fallback", "192.168.2.1/24"), "192.168.2.10/24")
	check(netlink.RouteAdd(&netlink.Route{Gw: net.ParseIP("192.168.2.1"), Priority: 100}))
	configure(plugVeth(t, "uplink6", "192.168.3.1/24", "fd00:3::1/64"), "192.168.3.10/24", "fd00:3::10/64")
	check(netlink.RouteAdd(&netlink.Route{Gw: net.ParseIP("fd00:3::1"), Priority: 2000}))
	configure(plugTap(t, "vpn", netlink.TUNTAP_MODE_TUN, "10.60.0.2/24"), "10.60.0.1/24")
	addBridge("spanning", "10.70.0.1/24")
	enslave("spanning", plugVeth(t, "beside-nic", "10.70.0.2/24"))
	check(netlink.LinkAdd(&netlink.Vxlan{LinkAttrs: named("nic"), VxlanId: 1})) // it has no remote end, and stays down
	check(netlink.LinkSetMaster(must(netlink.LinkByName("nic")), must(netlink.LinkByName("spanning"))))
	own := must(net.Listen("tcp", ":3000"))
	defer own.Close()

	w := newWorld(t)
	w.config.Listener = listenTCP()
	w.connect = func() net.Conn { return must(net.Dial("tcp", w.config.Listener.Addr().String())) }
	check(w.written.SetNodeInfo(t.Context(), catalog.NodeInfo{Advertise: netip.MustParseAddr("172.17.0.4"), PeerPort: 7947}))
	w.deliver()
	w.start()

	targets := NewTargets(w.config)
	for i, c := range []struct {
		what, target string
		allowed      bool
	}{
		{"a container on a bridge", "172.17.0.2", true},
		{"the same by IPv6", "fd00:17::2", true},
		{"a microVM on that bridge", "172.17.0.3", true},
		{"a microVM on a tap", "10.8.0.2", true},
		{"a sandbox behind a namespace's veth", "10.9.1.2", true},
		{"the worker's address on the bridge", "172.17.0.1", false},
		{"the worker's address on its LAN", "192.168.1.10", false},
		{"loopback", "127.0.0.1", false},
		{"a machine on the LAN", "192.168.1.20", false},
		{"the same by IPv6", "fd00:1::20", false},
		{"a machine behind the default route", "10.50.0.1", false},
		{"a machine on a second uplink", "192.168.2.1", false},
		{"a machine on an uplink for IPv6", "192.168.3.1", false},
		{"a machine behind a VPN", "10.60.0.2", false},
		{"a machine on a bridge that leaves the host", "10.70.0.2", false},
		{"another member", "172.17.0.4", false},
	} {
		id := fmt.Sprint("box", i)
		route := w.publish(id, c.target)
		route.NoWait = !c.allowed
		status, err := w.ask(route), targets.Check(must(w.seen.Reader().Sandbox(id)))
		if c.allowed && (status != preamble.OK || err != nil) {
			t.Errorf("%s: the status is %s, and Check = %v", c.what, status, err)
		}
		explained := errors.Is(err, ErrTargetNotAllowed) && strings.Contains(err.Error(), "forwarder.networks")
		if !c.allowed && (status != preamble.TargetNotAllowed || !explained) {
			t.Errorf("%s: the status is %s, and Check = %v", c.what, status, err)
		}
	}

	t.Run("the route is looked up at each dial", func(t *testing.T) {
		route := w.publish("late", "10.50.0.1")
		route.NoWait = true
		want := func(want preamble.Status) {
			t.Helper()
			if status := w.ask(route); status != want {
				t.Errorf("the status is %s, want %s", status, want)
			}
		}
		want(preamble.TargetNotAllowed)
		cable := plugVeth(t, "late", "10.50.0.1/30")
		configure(cable, "10.50.0.2/30")
		want(preamble.OK)
		check(netlink.LinkDel(cable))
		want(preamble.TargetNotAllowed)
	})
}

func named(name string) netlink.LinkAttrs {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = name
	return attrs
}

func configure(link netlink.Link, addrs ...string) {
	for _, text := range addrs {
		addr := must(netlink.ParseAddr(text))
		addr.Flags = unix.IFA_F_NODAD
		check(netlink.AddrAdd(link, addr))
	}
	check(netlink.LinkSetUp(link))
}

func addBridge(name string, addrs ...string) {
	bridge := &netlink.Bridge{LinkAttrs: named(name)}
	check(netlink.LinkAdd(bridge))
	configure(bridge, addrs...)
}

func enslave(bridge string, port netlink.Link) {
	check(netlink.LinkSetMaster(port, must(netlink.LinkByName(bridge))))
	configure(port)
}

func addRoute(to, via string) {
	check(netlink.RouteAdd(&netlink.Route{Dst: must(netlink.ParseIPNet(to)), Gw: net.ParseIP(via)}))
}

// addMachine makes a namespace in which an app listens on port 3000, and runs connect in there.
func addMachine(t *testing.T, connect func(home netns.NsHandle) netlink.Link, addrs []string) {
	home := must(netns.Get())
	defer home.Close()
	within(home, func() {
		machine := must(netns.New())
		defer machine.Close()                     // the listener keeps it
		configure(must(netlink.LinkByName("lo"))) // package net finds out on it whether there is IPv6
		configure(connect(home), addrs...)
		app := must(net.Listen("tcp", ":3000"))
		t.Cleanup(func() { app.Close() })
	})
}

// plugVeth adds a machine at the far end of a veth, and returns the near end.
func plugVeth(t *testing.T, name string, addrs ...string) netlink.Link {
	addMachine(t, func(home netns.NsHandle) netlink.Link {
		cable := netlink.NewVeth(named("eth0"))
		cable.PeerName, cable.PeerNamespace = name, netlink.NsFd(home)
		check(netlink.LinkAdd(cable))
		return cable
	}, addrs)
	return must(netlink.LinkByName(name))
}

// plugTap adds a machine whose packets this process carries to a new device, as a hypervisor or a VPN does.
func plugTap(t *testing.T, name string, mode netlink.TuntapMode, addrs ...string) netlink.Link {
	open := func(name string) *netlink.Tuntap {
		tap := &netlink.Tuntap{LinkAttrs: named(name), Mode: mode, Queues: 1, Flags: netlink.TUNTAP_NO_PI, NonPersist: true}
		check(netlink.LinkAdd(tap))
		t.Cleanup(func() { tap.Fds[0].Close() })
		return tap
	}
	carry := func(to, from *os.File) {
		for packet := make([]byte, 64<<10); ; {
			n, err := from.Read(packet)
			if err != nil {
				return
			}
			_, _ = to.Write(packet[:n]) // a device that is down drops it
		}
	}
	near := open(name)
	addMachine(t, func(netns.NsHandle) netlink.Link {
		far := open("eth0")
		go carry(near.Fds[0], far.Fds[0])
		go carry(far.Fds[0], near.Fds[0])
		return far
	}, addrs)
	return near
}

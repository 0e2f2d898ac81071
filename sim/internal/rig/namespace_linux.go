package rig

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

const (
	switchName = "switch"
	// wireguardSockets is where userspace WireGuard keeps a socket per device. Each host gets its own.
	wireguardSockets = "/var/run/wireguard"
)

// A namespace is a thread that stays in one network namespace, and starts that
// host's processes. They inherit the namespace, and die when the thread does.
type namespace struct {
	net    netns.NsHandle  // not open on loopback
	links  *netlink.Handle // nil on loopback
	thread chan func()
}

func newNamespace(isolated bool) (*namespace, error) {
	ns := &namespace{net: netns.None(), thread: make(chan func())}
	go func() {
		runtime.LockOSThread() // never unlocked: the thread ends with the goroutine
		for f := range ns.thread {
			f()
		}
	}()
	if !isolated {
		return ns, nil
	}
	if err := ns.onThread(ns.isolate); err != nil {
		ns.close()
		return nil, err
	}
	return ns, nil
}

func (ns *namespace) onThread(f func() error) error {
	result := make(chan error)
	ns.thread <- func() { result <- f() }
	return <-result
}

func (ns *namespace) isolate() (err error) {
	if err := unix.Unshare(unix.CLONE_NEWNET | unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("create a network namespace, which needs root: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("keep mounts private: %w", err)
	}
	if err := os.MkdirAll(wireguardSockets, 0o755); err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", wireguardSockets, "tmpfs", 0, ""); err != nil {
		return fmt.Errorf("mount %s: %w", wireguardSockets, err)
	}
	if ns.net, err = netns.Get(); err != nil {
		return err
	}
	if ns.links, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
		return err
	}
	return ns.bringUp("lo", nil)
}

func (ns *namespace) close() {
	close(ns.thread)
	if ns.links != nil {
		ns.links.Close()
	}
	if ns.net.IsOpen() {
		ns.net.Close()
	}
}

func (ns *namespace) start(cmd *exec.Cmd) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	return ns.onThread(cmd.Start)
}

// within calls open inside the namespace. A socket stays where it was opened.
func within[T any](ns *namespace, open func() (T, error)) (socket T, err error) {
	if !ns.net.IsOpen() {
		return open()
	}
	runtime.LockOSThread()
	home, err := netns.Get()
	if err != nil {
		runtime.UnlockOSThread()
		return socket, err
	}
	defer home.Close()
	if err = netns.Set(ns.net); err == nil {
		socket, err = open()
	}
	if errHome := netns.Set(home); errHome != nil {
		return socket, errHome // still locked, so no other goroutine gets this thread
	}
	runtime.UnlockOSThread()
	return socket, err
}

func (ns *namespace) addSwitch() error {
	if err := ns.links.LinkAdd(&netlink.Bridge{LinkAttrs: named(switchName)}); err != nil {
		return fmt.Errorf("add the switch: %w", err)
	}
	return ns.bringUp(switchName, nil)
}

// plug connects a host's eth0 to the switch in ns.
func (ns *namespace) plug(host *namespace, port string, addrs ...netip.Prefix) error {
	if err := ns.link(host, port, "eth0", nil, addrs); err != nil {
		return err
	}
	cable, errCable := ns.links.LinkByName(port)
	bridge, errBridge := ns.links.LinkByName(switchName)
	if err := errors.Join(errCable, errBridge); err != nil {
		return err
	}
	return ns.links.LinkSetMaster(cable, bridge)
}

func (ns *namespace) link(peer *namespace, name, peerName string, here, there []netip.Prefix) error {
	if ns.links == nil {
		return errNoNamespaces
	}
	cable := netlink.NewVeth(named(name))
	cable.PeerName, cable.PeerNamespace = peerName, netlink.NsFd(peer.net)
	if err := ns.links.LinkAdd(cable); err != nil {
		return err
	}
	return errors.Join(ns.bringUp(name, here), peer.bringUp(peerName, there))
}

func (ns *namespace) bringUp(name string, addrs []netip.Prefix) error {
	link, err := ns.links.LinkByName(name)
	if err != nil {
		return err
	}
	for _, p := range addrs {
		addr := &netlink.Addr{
			IPNet: &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())},
			Flags: unix.IFA_F_NODAD, // usable at once
		}
		if err := ns.links.AddrAdd(link, addr); err != nil {
			return fmt.Errorf("add %s to %s: %w", p, name, err)
		}
	}
	return ns.links.LinkSetUp(link)
}

func named(name string) netlink.LinkAttrs {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = name
	return attrs
}

package capture

import (
	"bytes"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// pins keeps the host's idea of where a bridged sandbox is from being changed by its neighbours.
//
// The bridge's table already drops a packet that would leave by the wrong port, so a neighbour gets none. But a
// bridge believes that a hardware address is wherever it last came from, and so a neighbour could
// have them all dropped. No rule can stop that, since the bridge learns from some frames, such as LLDP's,
// before any hook. A sticky entry in its forwarding database does. The kernel deletes that with the port.
type pins struct {
	byAddr map[netip.Addr]pin // the entries that this process has made
	taken  map[station]bool
}

// A station is a hardware address on one bridge.
type station struct {
	bridge int
	mac    string
}

type pin struct {
	station
	port int
}

func (p pin) entry() *netlink.Neigh {
	return &netlink.Neigh{
		Family: unix.AF_BRIDGE, LinkIndex: p.port, HardwareAddr: net.HardwareAddr(p.mac),
		State: netlink.NUD_NOARP, Flags: netlink.NTF_MASTER | netlink.NTF_STICKY,
	}
}

func newPins() pins { return pins{byAddr: map[netip.Addr]pin{}, taken: map[station]bool{}} }

func (p pins) remove(addr netip.Addr) {
	if old, ok := p.byAddr[addr]; ok {
		_ = netlink.NeighDel(old.entry()) // most often it has gone with its port
		delete(p.byAddr, addr)
		delete(p.taken, old.station)
	}
}

// add comes after the tables have the sandbox's binding. It does nothing unless its device is a bridge's port by now.
func (p pins) add(addr netip.Addr, s *Sandbox) error {
	if s == nil || s.Device == "" {
		return nil
	}
	port, err := netlink.LinkByName(s.Device)
	if err != nil || port.Attrs().MasterIndex == 0 {
		return unlessGone(err)
	}
	bridge, err := netlink.LinkByIndex(port.Attrs().MasterIndex)
	if err != nil || bridge.Type() != "bridge" {
		return unlessGone(err)
	}
	now := pin{station{bridge.Attrs().Index, string(s.MAC)}, port.Attrs().Index}
	// Until the address was bound, anyone could answer ARP for it.
	_ = netlink.NeighDel(&netlink.Neigh{LinkIndex: now.bridge, IP: addr.AsSlice()}) // there may be no entry
	if p.byAddr[addr] != now {
		p.remove(addr)
		if s.MAC == nil || p.taken[now.station] || bytes.Equal(s.MAC, bridge.Attrs().HardwareAddr) {
			return nil // a row does not take another's hardware address either
		}
		p.byAddr[addr], p.taken[now.station] = now, true
	}
	return unlessGone(netlink.NeighSet(now.entry()))
}

// repin follows a change of bindings, or of the ports that they name. All that are
// changed are removed first, since a hardware address may have passed from one to another.
func (t *Tables) repin(changed, others []netip.Addr) {
	if t.alive == nil {
		return // they are a successor's
	}
	for _, addr := range changed {
		t.pins.remove(addr)
	}
	for _, addr := range append(changed, others...) {
		if err := t.pins.add(addr, t.sandboxes[addr]); err != nil {
			t.config.Log.Warn("cannot pin a sandbox to its port, so a neighbour could interrupt its traffic", "address", addr, "err", err)
		}
	}
}

// pinPorts is for ports that came after their rows.
func (t *Tables) pinPorts(isNew func(device string) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var addrs []netip.Addr
	for addr, s := range t.sandboxes {
		if isNew(s.Device) {
			addrs = append(addrs, addr)
		}
	}
	t.repin(nil, addrs)
}

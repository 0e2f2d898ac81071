package target

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// FindDevice checks that the route to addr leaves by the named device, or by its bridge. Like
// [Device.Answered] it asks the kernel for two single entries, so a full host makes it no slower.
func FindDevice(name, mac string, addr netip.Addr) (Device, error) {
	link, err := netlink.LinkByName(name)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return Device{}, fmt.Errorf("%w: the worker has no device %s", ErrWrongDevice, name)
	} else if err != nil {
		return Device{}, err
	}
	route, err := lookUp(addr, nil)
	if err != nil {
		return Device{}, err
	}
	a := link.Attrs()
	if route == nil || route.LinkIndex != a.Index && route.LinkIndex != a.MasterIndex {
		return Device{}, fmt.Errorf("%w: the route is by neither %s nor its bridge", ErrWrongDevice, name)
	}
	if gateway, ok := netip.AddrFromSlice(route.Gw); ok {
		addr = gateway.Unmap()
	}
	return Device{name: name, mac: mac, index: a.Index, via: route.LinkIndex, nextHop: addr}, nil
}

// Answered checks, after a dial has succeeded, that the connection leads through the device. The handshake has
// just filled the neighbour table and the bridge's, so they say where the first bytes would go.
func (d Device) Answered() error {
	neighbour, err := getNeighbour(nl.GetIPFamily(d.nextHop.AsSlice()), d.via, netlink.NDA_DST, d.nextHop.AsSlice())
	switch {
	case errors.Is(err, unix.ENODEV):
		return fmt.Errorf("%w: %s has gone", ErrWrongDevice, d.name)
	case err != nil:
		return err
	case neighbour == nil || len(neighbour.HardwareAddr) == 0: // a device without ARP
		return nil
	case d.mac != "" && neighbour.HardwareAddr.String() != d.mac:
		return fmt.Errorf("%w: %s answered, and not %s", ErrWrongDevice, neighbour.HardwareAddr, d.mac)
	case d.via == d.index:
		return nil
	}
	port, err := getNeighbour(unix.AF_BRIDGE, d.index, netlink.NDA_LLADDR, neighbour.HardwareAddr)
	if errors.Is(err, unix.ENODEV) || port != nil && port.LinkIndex != d.index {
		return fmt.Errorf("%w: the answer came by another port of the bridge than %s", ErrWrongDevice, d.name)
	}
	return err
}

// getNeighbour is `ip neighbour get`, or with AF_BRIDGE `bridge fdb get` on the device's bridge. It is nil if there is no entry.
func getNeighbour(family, device, keyType int, key []byte) (*netlink.Neigh, error) {
	header := &netlink.Ndmsg{Family: uint8(family), Index: uint32(device)}
	if family == unix.AF_BRIDGE {
		header.Flags = netlink.NTF_MASTER
	}
	request := nl.NewNetlinkRequest(unix.RTM_GETNEIGH, 0)
	request.AddData(header)
	request.AddData(nl.NewRtAttr(keyType, key))
	answers, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWNEIGH)
	if errors.Is(err, unix.ENOENT) {
		return nil, nil
	}
	if err != nil || len(answers) == 0 {
		return nil, err
	}
	return netlink.NeighDeserialize(answers[0])
}

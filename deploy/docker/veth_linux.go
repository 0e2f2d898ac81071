package docker

import (
	"errors"
	"net/netip"
	"syscall"

	"github.com/vishvananda/netlink"
)

// listVeths returns the worker's veths, by index.
func listVeths() (map[int]veth, error) {
	links, err := netlink.LinkList()
	veths := map[int]veth{}
	for _, link := range links {
		if a := link.Attrs(); link.Type() == "veth" {
			veths[a.Index] = veth{a.Index, a.Name}
		}
	}
	return veths, err
}

// findVeth returns the device that leads into a process's network namespace and carries the route to addr, or none.
//
// The engine's API does not name it. The bridge's table of MAC addresses would, but a neighbour can
// write that by sending a frame. So this asks the kernel, which needs no privilege: each veth
// says in which namespace its peer lies, under the same number that the process's namespace has.
func findVeth(pid int, addr netip.Addr) (veth, error) {
	links, err := netlink.LinkList() // first, since it makes the kernel number the peers' namespaces
	if err != nil {
		return veth{}, err
	}
	namespace, err := netlink.GetNetNsIdByPid(pid)
	if errors.Is(err, syscall.ESRCH) || err == nil && namespace < 0 {
		return veth{}, nil
	} else if err != nil {
		return veth{}, err
	}
	routes, err := netlink.RouteGet(addr.AsSlice())
	if errors.Is(err, syscall.ENETUNREACH) || errors.Is(err, syscall.EHOSTUNREACH) {
		return veth{}, nil
	} else if err != nil {
		return veth{}, err
	}
	for _, route := range routes {
		for _, link := range links {
			a := link.Attrs()
			if link.Type() == "veth" && a.NetNsID == namespace && (route.LinkIndex == a.MasterIndex || route.LinkIndex == a.Index) {
				return veth{a.Index, a.Name}, nil
			}
		}
	}
	return veth{}, nil
}

package capture

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sandmesh/sandmesh/forwarder/internal/target"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// maxLists is how often a list of routes or links is asked for while they keep changing under it.
	maxLists = 10
	// rewatchPause comes before starting over when the kernel's notices were lost.
	rewatchPause = 100 * time.Millisecond
)

// links are the host's devices on which sandboxes send, by index.
type links struct {
	devices map[int]bool           // each has had a route into a governed network, and stays governed until it is deleted
	bridges map[int][]netip.Prefix // those of them that are bridges, with such routes
	ports   map[int]bool           // of the bridges
}

func (l links) elements() (list []element) {
	for index := range l.devices {
		list = append(list, deviceElement(index))
	}
	for index := range l.ports {
		list = append(list, portElement(index))
	}
	return list
}

func (l links) bridged(addr netip.Addr) bool {
	for _, routes := range l.bridges {
		if slices.ContainsFunc(routes, func(route netip.Prefix) bool { return route.Contains(addr) }) {
			return true
		}
	}
	return false
}

// leadsInto returns a route's destination, if it is a part of a governed network or a link that holds one.
func leadsInto(route netlink.Route, networks []netip.Prefix) (netip.Prefix, bool) {
	if route.Type != unix.RTN_UNICAST || route.LinkIndex == 0 || route.Dst == nil {
		return netip.Prefix{}, false
	}
	to, _ := netip.ParsePrefix(route.Dst.String()) // an invalid one overlaps nothing
	return to, to.Bits() > 1 && slices.ContainsFunc(networks, func(network netip.Prefix) bool {
		return network.Overlaps(to) && (route.Gw == nil || to.Bits() >= network.Bits())
	})
}

// list repeats a dump that a change interrupted, as it may lack the very entry that matters.
func list[T any](dump func() ([]T, error)) (all []T, err error) {
	for range maxLists {
		if all, err = dump(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return all, err
}

func listRoutes() ([]netlink.Route, error) {
	return list(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
	})
}

// checkUplinks refuses networks that would lock the operator out, as the tables stay when the service stops.
func checkUplinks(networks []netip.Prefix) error {
	routes, err := listRoutes()
	if err != nil {
		return fmt.Errorf("list routes: %w", err)
	}
	for _, route := range routes {
		if to, ok := leadsInto(route, networks); ok && route.Gw == nil {
			if uplink, _ := target.HasDefaultRoute(route.LinkIndex); uplink { // a device that is gone is none
				return fmt.Errorf("egress.networks overlaps %s, through which this host reaches the internet: list only the sandboxes' own networks", to)
			}
		}
	}
	return nil
}

// scanLinks finds the links as they are now.
func scanLinks(networks []netip.Prefix, known links) (links, error) {
	routes, errRoutes := listRoutes()
	all, errLinks := list(netlink.LinkList)
	if err := errors.Join(errRoutes, errLinks); err != nil {
		return links{}, fmt.Errorf("list the host's devices: %w", err)
	}
	leading := map[int][]netip.Prefix{}
	for _, route := range routes {
		if to, ok := leadsInto(route, networks); ok {
			leading[route.LinkIndex] = append(leading[route.LinkIndex], to)
		}
	}
	found := links{devices: map[int]bool{}, bridges: map[int][]netip.Prefix{}, ports: map[int]bool{}}
	for _, link := range all {
		index := link.Attrs().Index
		if !known.devices[index] {
			if leading[index] == nil {
				continue
			}
			if sandbox, err := isSandboxDevice(index); err != nil {
				return links{}, err
			} else if !sandbox {
				continue
			}
		}
		found.devices[index] = true
		if link.Type() == "bridge" {
			found.bridges[index] = leading[index]
		}
	}
	for _, link := range all {
		if found.devices[link.Attrs().MasterIndex] {
			found.ports[link.Attrs().Index] = true
		}
	}
	return found, nil
}

func isSandboxDevice(index int) (bool, error) {
	sandbox, err := target.IsSandboxDevice(index)
	return sandbox, unlessGone(err)
}

// unlessGone drops the error of a device that has been deleted.
func unlessGone(err error) error {
	if errors.As(err, new(netlink.LinkNotFoundError)) || errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}

func (t *Tables) watchLinks(ctx context.Context) {
	for {
		err := t.followLinks(ctx)
		if !wait.Sleep(ctx, rewatchPause) {
			return
		}
		t.config.Log.Warn("lost track of the host's devices; listing them anew", "err", err)
	}
}

// followLinks acts on the kernel's notices until ctx ends or one is lost. It alone changes t.links, so it reads them without the lock.
func (t *Tables) followLinks(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	changedLinks, changedRoutes := make(chan netlink.LinkUpdate), make(chan netlink.RouteUpdate)
	if err := netlink.LinkSubscribe(changedLinks, ctx.Done()); err != nil {
		return err
	}
	defer unsubscribe(cancel, changedLinks)
	if err := netlink.RouteSubscribe(changedRoutes, ctx.Done()); err != nil {
		return err
	}
	defer unsubscribe(cancel, changedRoutes)

	err := t.rescan()
	for err == nil {
		select {
		case <-ctx.Done():
			return nil
		case change, open := <-changedLinks:
			if !open {
				return errors.New("notices of links were lost")
			}
			t.linkChanged(change)
		case change, open := <-changedRoutes:
			if !open {
				return errors.New("notices of routes were lost")
			}
			err = t.routeChanged(change)
		}
	}
	return err
}

// unsubscribe waits for the library's goroutine, which may be in the middle of a send.
func unsubscribe[T any](cancel func(), notices chan T) {
	cancel()
	for range notices {
	}
}

func (t *Tables) rescan() error {
	found, err := scanLinks(t.config.Networks, t.links)
	if err == nil {
		t.changeLinks(func(d *delta) {
			d.replace(t.links.elements(), found.elements())
			t.links = found
		})
		t.pinPorts(func(string) bool { return true })
		for index := range found.bridges {
			if err := unlessGone(answerARP(index)); err != nil {
				t.config.Log.Warn("cannot answer ARP on a bridge, so connections between its sandboxes take seconds to fail", "index", index, "err", err)
			}
		}
	}
	return err
}

func (t *Tables) changeLinks(edit func(*delta)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var d delta
	edit(&d)
	_ = t.commit(d) // the next check tries again, and Err tells
	if t.alive == nil || t.alive.follow(d) == nil {
		return
	}
	next, err := newGuard(t.config, t.links)
	if err != nil {
		t.config.Log.Warn("a firewall's reload could leave a new device ungoverned for a moment", "err", err)
		return
	}
	t.alive.close()
	t.alive = next
}

func (t *Tables) routeChanged(change netlink.RouteUpdate) error {
	index := change.LinkIndex
	if _, ok := leadsInto(change.Route, t.config.Networks); !ok || change.Type != unix.RTM_NEWROUTE {
		return nil
	}
	link, err := netlink.LinkByIndex(index)
	if err != nil {
		return nil // it is gone again
	}
	if link.Type() == "bridge" {
		return t.rescan() // for its ports; bridges are few
	}
	sandbox, err := isSandboxDevice(index)
	if sandbox && !t.links.devices[index] {
		t.changeLinks(func(d *delta) { t.links.devices[index], d.add = true, []element{deviceElement(index)} })
	}
	return err
}

func (t *Tables) linkChanged(change netlink.LinkUpdate) {
	if change.Family == unix.AF_BRIDGE {
		return // a bridge's own account of a port, whose RTM_DELLINK is no deletion
	}
	index, deleted := change.Attrs().Index, change.Header.Type == unix.RTM_DELLINK
	isPort := !deleted && t.links.devices[change.Attrs().MasterIndex]
	if isPort && !t.links.ports[index] {
		defer t.pinPorts(func(device string) bool { return device == change.Attrs().Name })
	}
	t.changeLinks(func(d *delta) {
		switch was := t.links.ports[index]; {
		case isPort && !was:
			t.links.ports[index], d.add = true, append(d.add, portElement(index))
		case was && !isPort:
			delete(t.links.ports, index)
			d.remove = append(d.remove, portElement(index))
		}
		if deleted && t.links.devices[index] {
			delete(t.links.devices, index)
			delete(t.links.bridges, index)
			d.remove = append(d.remove, deviceElement(index))
		}
	})
}

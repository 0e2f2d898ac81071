package forwarder

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/internal/target"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// hostAddrsTTL is how long the list of the host's addresses is cached. Reading
	// it for each tunnel would be slow on a host with a link for every sandbox.
	hostAddrsTTL = time.Second
	// membersTTL is the same for the members' addresses. A forwarder also hears at once when they change.
	membersTTL = time.Minute
)

// The reasons for which [Targets.Check] refuses a row.
var (
	ErrTargetNotAllowed = errors.New("the worker may not dial the target")
	ErrTargetTaken      = errors.New("another sandbox has claimed the target")
)

// Targets decides where a worker's sandboxes may be. It is safe for concurrent use.
type Targets struct {
	self      *identity.Self
	reader    *catalog.Reader
	networks  []netip.Prefix
	ownPorts  []uint16
	hostAddrs func() ([]netip.Addr, error)
	routes    target.Routes

	mu         sync.Mutex    // guards the fields below; never held across I/O
	cached     *target.Guard // nil until the first tunnel, and after the members have changed
	hostAt     time.Time
	membersAt  time.Time
	generation int // rises when the members change
}

// NewTargets returns the judge that a forwarder with this config uses, for a process that runs
// none. It reads only Self, Reader, Networks, OwnPorts and HostAddrs, and needs no closing.
func NewTargets(c Config) *Targets {
	c = c.withDefaults()
	return &Targets{self: c.Self, reader: c.Reader, networks: c.Networks, ownPorts: c.OwnPorts, hostAddrs: c.HostAddrs}
}

// Check reports whether a forwarder would dial every listed port of a row that is placed on this
// worker. It dials nothing. A refusal wraps [ErrTargetNotAllowed] or [ErrTargetTaken], and any
// other error means that the answer is unknown.
func (t *Targets) Check(row *catalog.Sandbox) error {
	guard, err := t.guard()
	if err != nil {
		return err
	}
	addr := row.Placement.Target.Unmap()
	rivals, err := t.reader.OnTarget(t.self.Name, addr)
	if err != nil {
		return err
	}
	ports := row.Access.Ports
	if len(ports) == 0 {
		ports = []catalog.Port{{}} // all_ports alone: the address decides
	}
	for _, port := range ports {
		route := preamble.NewRoute(row, port)
		route.Target = addr
		claim := claimOf(route, view{}, guard)
		if !guard.Allows(claim.Target) {
			return fmt.Errorf("%w: %s is outside forwarder.networks, or belongs to the mesh itself", ErrTargetNotAllowed, claim.Target)
		}
		if loss, lost := row.Lost(port.TargetPort); lost {
			return fmt.Errorf("%w: %s", ErrTargetTaken, loss)
		}
		if i := slices.IndexFunc(rivals, claim.LosesTo); i >= 0 {
			return fmt.Errorf("%w: %s has %s", ErrTargetTaken, rivals[i].ID, addr)
		}
	}
	if row.Placement.Paused {
		return nil // its device may exist only while it runs
	}
	if name := row.Placement.Device; name != "" {
		if _, err := target.FindDevice(name, row.Placement.MAC, addr); err != nil {
			return deviceError(addr, err)
		}
	}
	return t.checkRoute(addr)
}

// deviceError tells a device that is wrong from a failure to find out.
func deviceError(addr netip.Addr, err error) error {
	if errors.Is(err, target.ErrWrongDevice) {
		return fmt.Errorf("%w: the row has %s, but %w", ErrTargetNotAllowed, addr, err)
	}
	return fmt.Errorf("look up the device that leads to %s: %w", addr, err)
}

// checkRoute applies the default of forwarder.networks, by the host's routes as they are now.
func (t *Targets) checkRoute(addr netip.Addr) error {
	if len(t.networks) > 0 {
		return nil
	}
	local, err := t.routes.LeadsToSandbox(addr)
	if err != nil {
		return fmt.Errorf("look up the route to %s: %w", addr, err)
	}
	if !local {
		return fmt.Errorf("%w: the route to %s is not by a sandbox's veth, tap or bridge; to allow it, list it in forwarder.networks", ErrTargetNotAllowed, addr)
	}
	return nil
}

func (t *Targets) membersChanged() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cached = nil
	t.generation++
}

func (t *Targets) guard() (*target.Guard, error) {
	t.mu.Lock()
	old, hostAt, membersAt, generation := t.cached, t.hostAt, t.membersAt, t.generation
	t.mu.Unlock()
	if old != nil && time.Since(hostAt) < hostAddrsTTL {
		return old, nil
	}
	guard := &target.Guard{Networks: t.networks, OwnPorts: t.ownPorts, Overlay: t.self.Mesh.ID.OverlayPrefix()}
	var err error
	if guard.Host, err = t.host(); err != nil {
		return nil, fmt.Errorf("list the host's addresses: %w", err)
	}
	if old != nil && time.Since(membersAt) < membersTTL {
		guard.Members = old.Members
	} else {
		if guard.Members, err = t.members(); err != nil {
			return nil, err
		}
		membersAt = time.Now()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if generation == t.generation {
		t.cached, t.hostAt, t.membersAt = guard, time.Now(), membersAt
	}
	return guard, nil
}

func (t *Targets) host() (map[netip.Addr]bool, error) {
	addrs, err := t.hostAddrs()
	host := make(map[netip.Addr]bool, len(addrs)+1)
	for _, addr := range addrs {
		host[addr.Unmap().WithZone("")] = true
	}
	if self, err := t.reader.Node(t.self.Name); err == nil {
		host[self.Advertise.Unmap()] = true // behind NAT it is on no interface
	}
	return host, err
}

// members lists where the mesh's nodes listen. It leaves out other members that may not write
// routes: one of those could otherwise close a sandbox by announcing its address.
func (t *Targets) members() (map[netip.Addr][]uint16, error) {
	nodes, err := t.reader.Nodes()
	members := map[netip.Addr][]uint16{}
	for _, n := range nodes {
		if addr := n.Advertise.Unmap(); !n.ReadOnly || n.Name == t.self.Name {
			members[addr] = append(members[addr], n.GossipPort, n.PeerPort, n.ForwarderPort, n.HTTPSPort)
		}
	}
	return members, err
}

func interfaceAddrs() ([]netip.Addr, error) {
	found, err := net.InterfaceAddrs()
	addrs := make([]netip.Addr, 0, len(found))
	for _, a := range found {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			addrs = append(addrs, prefix.Addr())
		}
	}
	return addrs, err
}

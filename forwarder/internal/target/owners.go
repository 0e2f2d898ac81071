package target

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	"github.com/sandmesh/sandmesh/catalog"
)

// indexFrom is the number of rows on one address from which they are indexed by port.
// Only a host's own address gets there; any other has one row, or two for a moment.
const indexFrom = 16

// A Claim is a sandbox's hold on a target.
type Claim struct {
	Sandbox string
	Target  netip.AddrPort
	Shared  bool          // the address is the host's own, so the claim is to the port alone
	Address catalog.Stamp // when the row took the address
	Port    catalog.Stamp // and the port
	Unseen  bool          // this worker has only an edge's word for it: its row has not arrived
}

func (c Claim) since() catalog.Stamp {
	if c.Shared && c.Port.After(c.Address) {
		return c.Port
	}
	return c.Address
}

// Meets reports whether another row on the same worker has a standing claim on the same target.
func (c Claim) Meets(row *catalog.Sandbox) bool {
	_, reaches := row.Reaching(c.Target.Port())
	return row.ID != c.Sandbox && row.Placement.Target.Unmap() == c.Target.Addr() && (reaches || !c.Shared) && !row.Displaced(c.Target.Port())
}

// LosesTo reports whether the row took the target later, or may have. Its state and generation do not matter.
//
// A claim displaces a rival by a write to the rival's row, so a worker that has missed the one has missed the other.
// It cannot tell an unseen claim that replaced its row's from a forgotten one whose writer's clock was ahead, and the
// edge may lack that row too. The one proof that needs no clock is that the same writer made both, and this one later.
func (c Claim) LosesTo(row *catalog.Sandbox) bool {
	if !c.Meets(row) {
		return false
	}
	port, _ := row.Reaching(c.Target.Port())
	rival := Claim{Shared: c.Shared, Address: row.Placement.Claimed, Port: port.Claimed}
	if own, theirs := c.since(), rival.since(); c.Unseen && (own.Origin != theirs.Origin || own.Number <= theirs.Number) {
		return true
	}
	// One write may place two rows, and still only one may be served.
	order := rival.since().Compare(c.since())
	return order > 0 || order == 0 && row.ID > c.Sandbox
}

// Owners finds the rows that compete for a target.
type Owners struct {
	onTarget func(netip.Addr) ([]*catalog.Sandbox, error)

	// writing is held while an index is loaded and while the feed is applied, so that no
	// change falls between its query and its first update.
	writing chan struct{}

	mu     sync.Mutex // guards the fields below; never held across I/O
	rows   map[string]*catalog.Sandbox
	byAddr map[netip.Addr]portIndex
}

// A portIndex holds the rows on one address by target port; under 0, those with all_ports.
type portIndex map[uint16][]*catalog.Sandbox

// NewOwners takes the query for this worker's rows on one address.
func NewOwners(onTarget func(netip.Addr) ([]*catalog.Sandbox, error)) *Owners {
	return &Owners{onTarget: onTarget, writing: make(chan struct{}, 1), rows: map[string]*catalog.Sandbox{}, byAddr: map[netip.Addr]portIndex{}}
}

// Taken reports whether another row took the target after the claim.
func (o *Owners) Taken(ctx context.Context, c Claim) (bool, error) {
	if taken, indexed := o.takenByIndex(c); indexed {
		return taken, nil
	}
	rows, err := o.onTarget(c.Target.Addr())
	if err == nil && c.Shared && len(rows) >= indexFrom {
		err = o.index(ctx, c.Target.Addr())
	}
	return slices.ContainsFunc(rows, c.LosesTo), err
}

func (o *Owners) takenByIndex(c Claim) (taken, indexed bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	ports, indexed := o.byAddr[c.Target.Addr()]
	return slices.ContainsFunc(ports[c.Target.Port()], c.LosesTo) || slices.ContainsFunc(ports[0], c.LosesTo), indexed && c.Shared
}

func (o *Owners) index(ctx context.Context, addr netip.Addr) error {
	select {
	case o.writing <- struct{}{}:
		defer func() { <-o.writing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if o.byAddr[addr] != nil { // writers hold it too
		return nil
	}
	rows, err := o.onTarget(addr)
	if err != nil {
		return err
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.byAddr[addr] = portIndex{}
	for _, row := range rows {
		o.put(row.ID, row)
	}
	return nil
}

// Update takes a changed row of the feed; nil if the id is no longer on this worker.
func (o *Owners) Update(id string, row *catalog.Sandbox) {
	o.change(func() { o.put(id, row) })
}

// Forget drops the index, for when changes were missed.
func (o *Owners) Forget() {
	o.change(func() {
		clear(o.rows)
		clear(o.byAddr)
	})
}

func (o *Owners) change(edit func()) {
	o.writing <- struct{}{}
	defer func() { <-o.writing }()
	o.mu.Lock()
	defer o.mu.Unlock()
	edit()
}

func (o *Owners) put(id string, row *catalog.Sandbox) {
	if old := o.rows[id]; old != nil {
		ports := o.byAddr[old.Placement.Target.Unmap()]
		for _, port := range portsOf(old) {
			ports[port] = slices.DeleteFunc(ports[port], func(r *catalog.Sandbox) bool { return r == old })
		}
		delete(o.rows, id)
	}
	if row == nil {
		return
	}
	if ports := o.byAddr[row.Placement.Target.Unmap()]; ports != nil {
		for _, port := range portsOf(row) {
			ports[port] = append(ports[port], row)
		}
		o.rows[id] = row
	}
}

func portsOf(row *catalog.Sandbox) []uint16 {
	if row.Access.Others != nil {
		return []uint16{0}
	}
	ports := make([]uint16, len(row.Access.Ports))
	for i, p := range row.Access.Ports {
		ports[i] = p.TargetPort
	}
	return ports
}

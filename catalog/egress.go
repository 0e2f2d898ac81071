package catalog

// What a sandbox may send is said by its egress and network, which merge as a part of their own,
// and by its device. A row that has never had either of the first two lacks that part.

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/policy"
)

// Egress says what a sandbox may reach. It merges as a whole.
type Egress struct {
	Stamp   Stamp          // zero if the row has never had either
	Policy  *policy.Policy // nil leaves it to the worker's egress.default
	Network string         // of its project, whose sandboxes reach each other by private names
}

func egressOf(r *row.Row, c *SandboxRow) Egress {
	if len(r.Parts) <= egressPart {
		return Egress{}
	}
	return Egress{Stamp: r.Parts[egressPart].Stamp, Policy: policyOf(c.Egress), Network: c.Network}
}

// policyOf reads a column. One that this build cannot read allows nothing.
func policyOf(text string) *policy.Policy {
	if text == "" {
		return nil
	}
	p, err := policy.Parse(text)
	if err != nil {
		return &policy.Policy{DenyByDefault: true}
	}
	return p
}

// JudgeOf returns what decides where a sandbox of a project may connect from a worker.
func JudgeOf(s *Sandbox, p Project, worker policy.Worker, members policy.Members) policy.Judge {
	return policy.Judge{Row: s.Egress.Policy, Ceiling: policyOf(p.Egress), Tenant: s.Project != DefaultProject, Worker: worker, Members: members}
}

// MembersOf lists the addresses of a mesh's nodes, for the sandboxes of the worker self. It leaves
// out the other confined members, since one could announce any address, and so close it to everyone.
func MembersOf(nodes []Node, self string) policy.Members {
	members := policy.Members{}
	for _, n := range nodes {
		if n.Confined && n.Name != self {
			continue
		}
		for _, addr := range append([]netip.Addr{n.Advertise}, n.PublicIPs...) {
			public := members[addr]
			if n.Roles.Has(identity.Edge) {
				public = append(public, 80, n.HTTPSPort)
			}
			members[addr] = public
		}
	}
	delete(members, netip.Addr{})
	return members
}

// Network lists the sandboxes of one of a project's networks, by id.
func (r *Reader) Network(project, network string) ([]*Sandbox, error) {
	found, err := r.sandboxes(selectSandboxes+`WHERE tbl = 1 AND state = 0
		AND key IN (SELECT id FROM sandboxes WHERE network = ? AND project = ?) ORDER BY key`, network, project)
	// The public table may hold a write that has yet to be judged.
	return slices.DeleteFunc(found, func(s *Sandbox) bool { return s.Project != project || s.Egress.Network != network }), err
}

var policyText = func() kind[string] {
	k := keptText
	k.normalize = check.Compact
	return k
}()

func checkPolicy(text string) string {
	if _, err := policy.Parse(text); err != nil {
		return err.Error()
	}
	return ""
}

func checkCeiling(text string) string {
	p, err := policy.Parse(text)
	switch {
	case err != nil:
		return err.Error()
	case len(p.Secrets) > 0:
		return "secrets: belongs in a sandbox's policy, not in a project's"
	}
	return ""
}

// keepEgress fills in the columns that a write has left as they were. Was is nil for a new life.
func keepEgress(was *row.Row, c *SandboxRow) {
	if c.Egress == AsItWas {
		c.Egress = was.Fields(egressPart).At[fieldEgress]
	}
	if c.Network == AsItWas {
		c.Network = was.Fields(egressPart).At[fieldNetwork]
	}
	if c.Device != AsItWas {
		return
	}
	// Elsewhere a device of that name is another tenant's, who could then send as this one.
	old := was.Fields(placementPart)
	c.Device = ""
	if old.At[fieldWorker] == c.Worker && old.At[fieldTarget] == respellTarget(c.Target) {
		c.Device = old.At[fieldDevice]
	}
}

// checkGoverned refuses a policy or a network that nothing would enforce. A write that changes
// neither those nor the placement passes, so that a row stays in hand if its worker ceases to govern it.
func checkGoverned(t txn, was *row.Row, c *SandboxRow) error {
	column := "egress"
	switch {
	case c.Egress != "":
	case c.Network != "":
		column = "network"
	default:
		return nil
	}
	placement, egress := was.Fields(placementPart), was.Fields(egressPart)
	if c.State == "paused" || [...]string{c.Worker, c.Target, c.State, c.Egress, c.Network} ==
		[...]string{placement.At[fieldWorker], placement.At[fieldTarget], placement.At[fieldState], egress.At[fieldEgress], egress.At[fieldNetwork]} {
		return nil
	}
	return governs(&t.View, c.Worker, c.Target, column)
}

func governs(v *engine.View, worker, target, column string) error {
	addr, _ := check.Target(target) // the row has passed its checks
	switch n, err := readNode(v, worker); {
	case err != nil:
		return cmp.Or[error](v.Err, &FieldError{column, fmt.Sprintf("nothing would enforce it: this node knows no worker %s", worker)})
	case !n.Egress.Governs(addr):
		return &FieldError{column, fmt.Sprintf("nothing would enforce it: %s is not in the egress.networks of the worker %s; "+
			"set that key there, which takes a Linux host and the egress service", target, worker)}
	}
	return nil
}

// The third part of a node's row, which only a worker that governs something has.
const (
	governedNetworks = iota
	governedPrivate
	governedDeny
)

func encodeGoverned(w policy.Worker) string {
	var f row.Fields
	f.At[governedNetworks], f.At[governedPrivate] = encodePrefixes(w.Networks), encodePrefixes(w.Private)
	f.SetBool(governedDeny, w.DenyByDefault)
	return f.Encode()
}

func decodeGoverned(f row.Fields) policy.Worker {
	return policy.Worker{Networks: decodePrefixes(f.At[governedNetworks]), Private: decodePrefixes(f.At[governedPrivate]), DenyByDefault: f.Bool(governedDeny)}
}

func encodePrefixes(networks []netip.Prefix) string {
	var field []byte
	for _, network := range networks {
		field = binary.AppendUvarint(row.AppendString(field, string(network.Addr().AsSlice())), uint64(network.Bits()))
	}
	return string(field)
}

func decodePrefixes(field string) (networks []netip.Prefix) {
	for d := (row.Decoder{Rest: field}); d.Rest != ""; {
		addr, _ := netip.AddrFromSlice([]byte(d.Text())) // a bad one makes the prefix invalid
		if network := netip.PrefixFrom(addr, int(d.Uint(128))); network.IsValid() && !d.Failed {
			networks = append(networks, network)
		}
	}
	return networks
}

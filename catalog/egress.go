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
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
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

// Ceiling reads the project's policy, which is nil if it has none.
func (p *Project) Ceiling() *policy.Policy { return policyOf(p.Egress) }

// JudgeOf returns what decides where a sandbox of a project may connect from a worker.
func JudgeOf(s *Sandbox, p Project, worker policy.Worker, members policy.Members) policy.Judge {
	return policy.Judge{Row: s.Egress.Policy, Ceiling: p.Ceiling(), Tenant: s.Project != DefaultProject, Worker: worker, Members: members}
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
	found, err := querySandboxes(r, selectSandboxes+`WHERE tbl = 1 AND state = 0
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
	return checkPrivateNames(p)
}

// keepEgress fills in the columns that a write has left as they were. Was is nil for a new life.
func keepEgress(was *row.Row, c *SandboxRow, named []string) {
	if c.Egress == AsItWas {
		c.Egress = was.Fields(egressPart).At[fieldEgress]
	}
	if c.Network == AsItWas {
		c.Network = was.Fields(egressPart).At[fieldNetwork]
	}
	// Elsewhere a device of that name is another tenant's, who could then send as this one. A writer
	// that reads the row and puts it back on another worker repeats the name without meaning it.
	old := was.Fields(placementPart)
	moved := old.At[fieldWorker] != "" && old.At[fieldWorker] != c.Worker
	carried := moved && c.Device == old.At[fieldDevice] && !slices.Contains(named, "device")
	if c.Device != AsItWas && !carried {
		return
	}
	c.Device = ""
	if old.At[fieldWorker] == c.Worker && old.At[fieldTarget] == respellTarget(c.Target) {
		c.Device = old.At[fieldDevice]
	}
}

func checkNetworkRules(c *SandboxRow) error {
	if c.Network == "" || c.Egress == "" {
		return nil
	}
	if reason := checkPrivateNames(policyOf(c.Egress)); reason != "" {
		return &FieldError{"egress", reason}
	}
	return nil
}

// checkPrivateNames refuses a rule that would seem to close a private name, and close nothing.
func checkPrivateNames(p *policy.Policy) string {
	for i, rule := range p.Deny {
		if _, private := policy.PrivateName(rule.Name); private && !rule.Wildcard || rule.Wildcard && rule.Name == "internal" {
			return fmt.Sprintf("deny: entry %d, %q, is for private names, on which no policy bears; "+
				"to keep two sandboxes apart, give them different networks", i+1, rule)
		}
	}
	return ""
}

// checkGoverned refuses a policy, a network or a project's ceiling that nothing would enforce. A write that changes
// neither those nor the placement passes, so that a row stays in hand if its worker ceases to govern it.
func checkGoverned(t txn, was *row.Row, c *SandboxRow) error {
	placement, egress := was.Fields(placementPart), was.Fields(egressPart)
	placed := c.Worker != placement.At[fieldWorker] || c.Target != placement.At[fieldTarget] || c.State != placement.At[fieldState]
	if c.State == "paused" || !placed && c.Egress == egress.At[fieldEgress] && c.Network == egress.At[fieldNetwork] {
		return nil
	}
	column, what := "egress", "it"
	switch {
	case c.Egress != "":
	case c.Network != "":
		column = "network"
	case placed && hasCeiling(t, c.Project):
		what = "the policy of the project " + c.Project
	default:
		return nil
	}
	target, _ := check.Target(c.Target) // the row has passed its checks
	why := "this node knows no worker " + c.Worker
	if worker, err := readNode(&t.View, c.Worker); err == nil {
		why = WhyUngoverned(worker.Name, worker.Egress, target)
	}
	if why == "" {
		return nil
	}
	return cmp.Or[error](t.Err, &FieldError{column, fmt.Sprintf("nothing would enforce %s: %s", what, why)})
}

// hasCeiling is false for a project that is unknown, whose rows are not served.
func hasCeiling(t txn, project string) bool {
	p, _ := requireProject(t, project)
	return p.Egress != ""
}

// WhyUngoverned says why a worker that has announced those settings does not govern a target, or "" if it does.
func WhyUngoverned(worker string, announced policy.Worker, target netip.Addr) string {
	switch {
	case announced.Governs(target):
		return ""
	case target.IsLoopback():
		return fmt.Sprintf("%s is the worker's own host, as under `sandmesh dev`; only a sandbox with an address of its own can be governed, "+
			"on a Linux worker with egress.networks", target)
	case len(announced.Networks) == 0:
		return fmt.Sprintf("the worker %s governs no address; set egress.networks there, which takes Linux, and start its egress service", worker)
	}
	return fmt.Sprintf("%s is not in the egress.networks of the worker %s", target, worker)
}

// Ungoverned lists the running sandboxes whose policy, network or ceiling nothing enforces: a worker's, or with "" all.
// No write makes one, but a later ceiling does, and so do a concurrent move and a worker that has ceased to govern.
func (r *Reader) Ungoverned(worker string) ([]string, error) {
	query := `SELECT id, worker, target FROM sandboxes WHERE state = 'running'
		AND (egress <> '' OR network <> '' OR project IN (SELECT name FROM projects WHERE egress IS NOT NULL))`
	var args []any
	if worker != "" {
		query += ` AND id IN (SELECT key FROM _rows INDEXED BY _rows_by_owner WHERE tbl = 1 AND owner >= ? AND owner < ?)`
		args = []any{worker + " ", worker + "!"}
	}
	return readSnapshot(r.pool, func(v *engine.View) (ids []string, _ error) {
		announced := map[string]policy.Worker{}
		if worker == "" {
			for _, n := range readNodes(v) {
				announced[n.Name] = n.Egress
			}
		} else if n, err := readNode(v, worker); err == nil {
			announced[worker] = n.Egress
		}
		v.Each(query, func(s *sqlite.Stmt) {
			if target, _ := check.Target(s.Text(2)); !announced[s.Text(1)].Governs(target) {
				ids = append(ids, s.Text(0))
			}
		}, args...)
		slices.Sort(ids)
		return ids, nil
	})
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

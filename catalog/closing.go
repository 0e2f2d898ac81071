package catalog

// A confined worker has a writer make a lost change again; see stranded.go. That write comes after
// all that were made meanwhile, and after any look at the row that found it closed enough.
// So it repeats what the lost change closed, and leaves out what that opened to everyone.

import (
	"cmp"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/internal/policy"
	"github.com/sandmesh/sandmesh/internal/strictjson"
)

// closingEdit returns the edit that makes a writer's row of one of the worker's sandboxes as closed as the one that the worker holds.
// It is not needed if the worker can take the writer's row as it is, and never is for a row that it has been made on.
func closingEdit(worker string, denyByDefault bool, theirs, held *row.Row) (e Edit, needed bool) {
	if theirs.Table != Sandboxes || !theirs.Live() || len(theirs.Parts) < sandboxParts || theirs.Fields(placementPart).At[fieldWorker] != worker {
		return e, false
	}
	e = Edit{Ref: Ref{Sandboxes, theirs.Key}, Existed: true, Base: etagOf(theirs)}
	merged := row.Merge(theirs, held)
	if !merged.Live() || merged.Life != theirs.Life {
		return e, true
	}
	e.Sandbox = lostAccess(theirs, merged)
	addLostEgress(e.Sandbox, columnsOf(merged), denyByDefault)
	open, closed := sandboxOf(theirs), sandboxOf(merged)
	if open.addressKey() != closed.addressKey() { // another tenant may be there by now
		closed.Losses = []Loss{{Port: wholeAddress}}
	}
	e.Lost = slices.DeleteFunc(closed.Losses, func(loss Loss) bool {
		return !open.Placement.Target.IsValid() || open.Displaced(loss.Port) || !open.hasClaimed(loss.Port)
	})
	return e, len(e.Lost) > 0 || !reflect.DeepEqual(e.Sandbox, columnsOf(theirs))
}

// lostAccess returns the columns of theirs with the access of merged, as far as that is safe to write again.
func lostAccess(theirs, merged *row.Row) *SandboxRow {
	mixed := *theirs
	mixed.Parts = slices.Clone(theirs.Parts)
	mixed.Parts[accessPart] = merged.Parts[accessPart]
	c := columnsOf(&mixed)
	limitAccess(c, columnsOf(theirs))
	return c
}

// limitAccess takes from c what it opens beyond old. The app and the domain admit nobody, and are not the worker's to set.
func limitAccess(c, old *SandboxRow) {
	c.App, c.Domain, c.AllPorts = old.App, old.Domain, c.AllPorts && old.AllPorts
	if c.Access == "public" {
		c.Access = old.Access
	}
	if c.AllowFrom == anyNetwork {
		c.AllowFrom = old.AllowFrom
	}
	c.Ports = limitedPorts(c, old)
}

// limitedPorts returns the ports of c with none more open than in old, and with no
// target port that old lacks, since it would take that from a later tenant.
func limitedPorts(c, old *SandboxRow) string {
	now, was := sandboxWith(c), sandboxWith(old)
	var kept []string
	listed := map[uint16]bool{}
	entries := portEntries(c)
	for i, p := range c.ports() {
		entry := entries[i]
		port, before := now.Access.Others, was.Access.Others
		if p.Port != 0 {
			same, ok := was.Port(p.Port)
			if !ok || same.TargetPort != p.Target() {
				same, ok = was.Reaching(p.Target())
			}
			if !ok {
				continue
			}
			own, _ := now.Port(p.Port)
			port, before = &own, &same
		}
		if port != nil && openness(*port) > openness(*before) {
			entry = withAccess(entry, *before)
			*port = *before // which matters for the ports that are not listed
		}
		kept, listed[p.Port] = append(kept, entry), true
	}
	// With all_ports, to take an entry away publishes its port with the options of the rest.
	if others := now.Access.Others; others != nil {
		if !listed[0] && openness(*others) > openness(*was.Access.Others) {
			kept, others = append(kept, withAccess(`"*"`, *was.Access.Others)), was.Access.Others
		}
		entries := portEntries(old)
		for i, p := range old.ports() {
			before, _ := was.Port(p.Port)
			if p.Port != 0 && !listed[p.Port] && (p.Target() != p.Port || openness(*others) > openness(before)) {
				kept = append(kept, entries[i])
			}
		}
	}
	return "[" + strings.Join(kept, ",") + "]"
}

// portEntries spells each of [SandboxRow.ports].
func portEntries(c *SandboxRow) (spelled []string) {
	var entries []json.RawMessage
	_ = json.Unmarshal([]byte(c.Ports), &entries) // if it is no array, it has no ports either
	for i := range c.ports() {
		spelled = append(spelled, string(entries[i]))
	}
	return spelled
}

// openness indexes [accessWords].
func openness(p Port) int {
	switch {
	case p.Internal:
		return 0
	case p.Public:
		return 2
	}
	return 1
}

var accessWords = [...]string{"internal", "private", "public"}

// withAccess gives an entry of the ports column the access of a port.
func withAccess(entry string, of Port) string {
	if entry[0] != '{' {
		entry = `{"port":` + entry + `}`
	}
	return strictjson.Repair(fmt.Sprintf(`%s,"access":%q}`, entry[:len(entry)-1], accessWords[openness(of)])) // which keeps the last of two
}

// addLostEgress gives c the policy of merged, unless only c's denies by default, as the worker's own may for
// a row with none. It may leave a network or lose a secret by that, but gains neither.
func addLostEgress(c, merged *SandboxRow, denyByDefault bool) {
	if merged.Network != c.Network {
		c.Network = ""
	}
	none := &policy.Policy{DenyByDefault: denyByDefault}
	old, lost := cmp.Or(policyOf(c.Egress), none), cmp.Or(policyOf(merged.Egress), none)
	denies := func(p *policy.Policy) bool { return p.DenyByDefault && !p.Report }
	kept := old
	if denies(lost) || !denies(old) {
		c.Egress, kept = merged.Egress, lost
	}
	dropped := func(secret string) bool {
		return !slices.Contains(old.Secrets, secret) || !slices.Contains(lost.Secrets, secret)
	}
	var fields map[string]json.RawMessage
	if slices.ContainsFunc(kept.Secrets, dropped) && json.Unmarshal([]byte(c.Egress), &fields) == nil {
		fields["secrets"], _ = json.Marshal(slices.DeleteFunc(slices.Clone(kept.Secrets), dropped)) // strings always marshal
		text, _ := json.Marshal(fields)                                                             // it was JSON before
		c.Egress = string(text)
	}
}

package gate

import (
	"errors"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
)

// A Network is the sandboxes of one project that have the same name in their network column.
// Being in it is a credential for every published port of each, which the adapter vouches for.
type Network struct{ Project, Name string }

// NetworkOf returns a row's network. It is no network, and admits nobody, if its Name is empty.
func NetworkOf(row *catalog.Sandbox) Network { return Network{row.Project, row.Egress.Network} }

// fromPeer reports whether the client is a sandbox that came by a private name, and no visitor.
func (q *Query) fromPeer() bool { return q.Target.Network.Name != "" }

// resolvePrivate takes a name that is not a sandbox's in the network for an app's. Authorize then finds
// whether it has a replica there, so a name in another network looks like one that does not exist.
func (rs *resolver) resolvePrivate(a Address) (Target, *Error) {
	if a.Network.Name == "" || a.Name == "" {
		return Target{}, errUnknown
	}
	t := Target{Port: a.Port, Project: a.Network.Project, Network: a.Network}
	row, err := rs.routes.Sandbox(a.Name)
	switch {
	case err != nil && !errors.Is(err, catalog.ErrNotFound):
		return Target{}, lookupError(err)
	case err == nil && NetworkOf(row) == a.Network && !row.Shadowed:
		t.Sandbox = row.ID
	default:
		t.App = strings.Clone(a.Name)
	}
	return t, nil
}

// isInternal reports whether a published port is for the row's network alone. With all_ports,
// so is the number that leads straight to where an internal port does.
func isInternal(row *catalog.Sandbox, port catalog.Port) bool {
	if port.Internal || row.Access.Others == nil {
		return port.Internal
	}
	ports := row.Access.Ports
	return !slices.ContainsFunc(ports, func(p catalog.Port) bool { return p.Port == port.Port }) &&
		slices.ContainsFunc(ports, func(p catalog.Port) bool { return p.Internal && p.TargetPort == port.TargetPort })
}

func errInternal(port uint16) *Error {
	return PortNotPublished.At(Edge, "port %d is internal: only the sandboxes of its network reach it, by its private name", port)
}

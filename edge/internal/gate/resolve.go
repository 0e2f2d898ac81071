package gate

import (
	"errors"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
	"github.com/sandmesh/sandmesh/internal/jwt"
)

// An AddressKind says what the name in an [Address] may stand for.
type AddressKind uint8

// The kinds of address.
const (
	// ByName is a sandbox's id, else an app's name, else a link's token.
	ByName AddressKind = iota
	// ByHost is a host name in the hosts table.
	ByHost
	// ByID is a sandbox's id and nothing else.
	ByID
	// ByToken is the token of a sandbox that has an SSH port, else a link's, else a JWT.
	ByToken
	// InNetwork is a sandbox's id, else an app's name, in a private network.
	InNetwork
)

// An Address is what a client asks for, once its adapter has read the spelling. The gate does not keep Name.
type Address struct {
	Kind  AddressKind
	Name  string
	Port  uint16 // 0 leaves the choice to the row
	Scope Scope

	Network Network // for InNetwork alone
}

// A Scope says which domains' rows an address can reach. The zero Scope reaches all.
type Scope struct {
	Domain *catalog.Domain
	// Dialect widens the scope to every domain of that one's dialect. It is for a host name that names no domain.
	Dialect bool
}

// covers reports whether a row under the given domain, which is nil if the mesh
// lacks it, is in the scope. The two may come from different versions of the table.
func (s Scope) covers(home *catalog.Domain) bool {
	if home == nil || s.Domain == nil {
		return home != nil
	}
	return home.Dialect == s.Domain.Dialect && (s.Dialect || home.Name == s.Domain.Name)
}

// A Target is what an address stands for: a port of one sandbox, or of an app's replicas.
// Its strings are the catalog's, so it may outlive the request that it came from.
type Target struct {
	Sandbox, App string // exactly one is set
	Port         uint16 // 0 leaves the choice to the row
	Scope        Scope
	Project      string        // of an app or a custom host: the only one whose rows may answer
	Host         *catalog.Host // the custom host that led here, if one did
	Network      Network       // the caller's, if it came by a private name

	// ByLink means that the address was a link's token. That link alone then decides, even where the port is public.
	ByLink bool
	link   routes.Digest
}

// ErrSharedToken is the answer to a [ByToken] address that stands for more than one sandbox.
var ErrSharedToken = BadHost.At(Edge, "several sandboxes have this token")

// Resolve finds what an address stands for. It checks no credential.
func (g *Gate) Resolve(a Address) (Target, *Error) {
	switch a.Kind {
	case ByHost:
		return g.resolver.resolveHost(a.Name)
	case ByID:
		return g.resolver.resolveID(a)
	case InNetwork:
		return g.resolver.resolvePrivate(a)
	case ByToken:
		t, err := g.resolver.resolveToken(a)
		if err == errUnknown && jwt.Resembles(a.Name) {
			return g.resolver.resolveLogin(a)
		}
		return t, err
	}
	t, err := g.resolver.resolveName(a)
	return t, lookupError(err)
}

// A resolver looks up each kind of address.
type resolver struct {
	routes *routes.Cache
	apps   *apps
}

func (rs *resolver) resolveID(a Address) (Target, *Error) {
	row, err := rs.routes.Sandbox(a.Name)
	if err != nil {
		return Target{}, lookupError(err)
	}
	return Target{Sandbox: row.ID, Port: a.Port, Scope: a.Scope}, nil
}

// resolveName passes over rows outside the scope, so that a name under one domain hides nothing under another.
func (rs *resolver) resolveName(a Address) (Target, error) {
	t := Target{Port: a.Port, Scope: a.Scope}
	domains, err := rs.routes.Domains()
	if err != nil {
		return t, err
	}
	inScope := func(row *catalog.Sandbox) bool { return a.Scope.Domain == nil || a.Scope.covers(domains.Of(row)) }

	row, err := rs.routes.Sandbox(a.Name)
	if err != nil && !errors.Is(err, catalog.ErrNotFound) {
		return t, err
	}
	found := err == nil && inScope(row)
	if found && !row.Shadowed {
		t.Sandbox = row.ID
		return t, nil
	}

	switch replica, err := rs.apps.sample(a.Name, inScope); {
	case err == nil:
		t.App, t.Project = replica.Access.App, replica.Project
		return t, nil
	case !errors.Is(err, catalog.ErrNotFound):
		return t, err
	case found: // the app of that name is under another domain
		t.Sandbox = row.ID
		return t, nil
	}

	t.link = Token(a.Name).digest
	link, err := rs.routes.Link(t.link)
	t.Sandbox, t.ByLink = link.Sandbox, err == nil
	return t, err
}

// resolveHost confines a custom host to its domain. One that has none yet takes that of the row which it leads to.
func (rs *resolver) resolveHost(name string) (Target, *Error) {
	host, err := rs.routes.Host(name)
	if err != nil {
		return Target{}, lookupError(err)
	}
	t := Target{Sandbox: host.Sandbox, App: host.App, Port: host.Port, Project: host.Project, Host: host}
	inDomain := func(row *catalog.Sandbox) bool {
		return row.Project == host.Project && (host.Domain == "" || row.Access.Domain == host.Domain)
	}
	var row *catalog.Sandbox
	if t.App != "" {
		row, err = rs.apps.sample(t.App, inDomain)
	} else {
		row, err = rs.routes.Sandbox(t.Sandbox)
	}
	if err != nil {
		return t, lookupError(err)
	}
	domains, err := rs.routes.Domains()
	if err != nil {
		return t, lookupError(err)
	}
	t.Scope.Domain = domains.Of(row)
	if t.Scope.Domain == nil || !inDomain(row) {
		return t, errUnknown
	}
	return t, nil
}

func (rs *resolver) resolveToken(a Address) (Target, *Error) {
	token := Token(a.Name).digest
	holders, err := rs.routes.ReadByToken(token)
	switch {
	case err != nil:
		return Target{}, lookupError(err)
	case len(holders) > 1:
		return Target{}, ErrSharedToken
	case len(holders) == 1:
		return Target{Sandbox: holders[0].ID, Port: a.Port, Scope: a.Scope}, nil
	}
	link, err := rs.routes.Link(token)
	if err != nil {
		return Target{}, lookupError(err)
	}
	return Target{Sandbox: link.Sandbox, Port: uint16(link.Port), Scope: a.Scope, ByLink: true, link: token}, nil
}

// Rows returns a target's sandbox, or all of its app's replicas. It is for explaining, and no request needs it.
func (g *Gate) Rows(t Target) ([]*catalog.Sandbox, *Error) {
	if t.App == "" {
		row, err := g.routes.Sandbox(t.Sandbox)
		return []*catalog.Sandbox{row}, lookupError(err)
	}
	rows, err := g.routes.ReadReplicas(t.App)
	if err == nil && len(rows) == 0 {
		return nil, errUnknown
	}
	return rows, lookupError(err)
}

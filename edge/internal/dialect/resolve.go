package dialect

import (
	"net/netip"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
	"github.com/sandmesh/sandmesh/internal/kubename"
)

// noDomain stands in for the label of localhost and of IP addresses. No label holds a dot.
const noDomain = "."

var errBadHost = gate.BadHost.At(gate.Edge, "this host name means no sandbox: use <port>-<id>.<domain>, or add it to the hosts table")

// A Domain is a base domain with its dialect.
type Domain struct {
	Name    string
	Origins []string
	Dialect

	row *catalog.Domain // nil for a host under none of the mesh's domains
}

func domainOf(row *catalog.Domain) Domain {
	return Domain{Name: row.Name, Origins: row.Origins, Dialect: named(row.Dialect), row: row}
}

// PortPolicy applies the reservations of a domain's dialect to a port that a row publishes.
func PortPolicy(domain *catalog.Domain, port catalog.Port) gate.PortPolicy {
	return named(domain.Dialect).Port(port)
}

// HostName drops the case, the port and the trailing dot.
func HostName(host string) string {
	if i := strings.LastIndexByte(host, ':'); i > strings.LastIndexByte(host, ']') {
		host = host[:i]
	}
	return strings.ToLower(strings.TrimSuffix(host, "."))
}

// Resolve reads the address of a request to a host, and asks the gate what it stands for. For a stream
// that has only a server name, r is nil. With an error the address still has a Domain, to spell it.
func Resolve(g *gate.Gate, host string, r *httpmsg.Request) (Address, gate.Target, *gate.Error) {
	host = HostName(host)
	domains, err := g.Domains()
	a, spelled := locate(domains, host, r)
	if a.namespace != "" {
		var prefix string
		prefix, err = g.Prefix(a.Domain.row)
		a.Name = kubename.ID(prefix, a.namespace, a.Name)
	}
	if err != nil {
		return a, gate.Target{Port: a.Port}, err
	}
	unknown, refusal := gate.Target{}, errBadHost
	if spelled {
		unknown, refusal = g.Resolve(a.forGate())
		// Whoever writes a link chooses its token, and only its hash is known. So no link comes before the second reading.
		if a.Else != nil && (isUnknown(refusal) || unknown.ByLink) {
			if t, err := g.Resolve(a.Else.forGate()); !isUnknown(err) {
				return *a.Else, t, err
			}
		}
		if !isUnknown(refusal) {
			return a, unknown, refusal
		}
	}
	// A custom host comes last, so that none can take over a sandbox's own name.
	t, err := g.Resolve(gate.Address{Kind: gate.ByHost, Name: host})
	switch {
	case isUnknown(err) && t.Host == nil:
		return a, unknown, refusal
	case err != nil:
		return a, t, err
	}
	a = Address{Domain: domainOf(t.Scope.Domain), Name: t.Sandbox + t.App, Port: t.Port}
	if r != nil {
		a.Choice = a.Domain.choice(r)
	}
	return a, t, nil
}

func isUnknown(err *gate.Error) bool { return err != nil && err.Code == gate.UnknownSandbox }

// forGate lets an address reach the rows under its domain or, when it names none, under any of that dialect.
func (a *Address) forGate() gate.Address {
	return gate.Address{Name: a.Name, Port: a.Port, Scope: gate.Scope{Domain: a.Domain.row, Dialect: a.direct}}
}

// locate reads the address of a request to a host name. When ok is false the address still has a Domain.
func locate(domains *routes.Domains, host string, r *httpmsg.Request) (a Address, ok bool) {
	if r == nil {
		r = new(httpmsg.Request)
	}
	if d := domains.Named(host); d != nil {
		// A domain may lie inside another, where its name is no sandbox's.
		return domainOf(d).read("", r)
	}
	label, base, _ := strings.Cut(host, ".")
	if d := domains.Named(base); label != "" && d != nil {
		return domainOf(d).read(label, r)
	}
	if isDirect(host) {
		all := domains.All()
		for i := range all {
			if a, ok := domainOf(&all[i]).read(noDomain, r); ok {
				a.direct = true
				return a, true
			}
		}
	}
	return Address{Domain: Domain{Dialect: native{}}}, false
}

func (d Domain) read(label string, r *httpmsg.Request) (Address, bool) {
	a, ok := d.locate(label, r)
	if !ok {
		return Address{Domain: d}, false
	}
	a.Domain, a.Choice = d, d.choice(r)
	if a.Else != nil {
		a.Else.Domain, a.Else.Choice = d, a.Choice
	}
	return a, true
}

func isDirect(host string) bool {
	_, err := netip.ParseAddr(strings.Trim(host, "[]"))
	return host == "localhost" || err == nil
}

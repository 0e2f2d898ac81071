package dialect

import (
	"net/http"
	"net/netip"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
)

// noDomain stands in for the label of localhost and of IP addresses. No label holds a dot.
const noDomain = "."

// A Domain is a base domain with its dialect.
type Domain struct {
	Name    string
	Origins []string
	Dialect
}

// A Table is the mesh's domains at one moment. It is never changed.
type Table struct {
	ordered []*Domain // the mesh's first comes first
	byName  map[string]*Domain
	unknown *Domain // native and nameless
}

// NewTable indexes the rows of domains, given with the mesh's first in front.
func NewTable(rows []catalog.Domain) *Table {
	t := &Table{byName: make(map[string]*Domain, len(rows)), unknown: &Domain{Dialect: native{}}}
	for _, row := range rows {
		d := &Domain{Name: row.Name, Origins: row.Origins, Dialect: named(row.Dialect)}
		t.ordered = append(t.ordered, d)
		t.byName[d.Name] = d
	}
	return t
}

// Locate reads the address of a request to a host, which is in lower case and
// has no port or trailing dot. For a stream that has only a server name, r is nil.
// When ok is false the address still has a Domain, to spell the error.
func (t *Table) Locate(host string, r *http.Request) (a Address, ok bool) {
	if r == nil {
		r = &http.Request{}
	}
	if d := t.byName[host]; d != nil {
		// A domain may lie inside another, where its name is no sandbox's.
		return d.read("", r)
	}
	if label, base, _ := strings.Cut(host, "."); label != "" && t.byName[base] != nil {
		return t.byName[base].read(label, r)
	}
	if isDirect(host) {
		for _, d := range t.ordered {
			if a, ok := d.read(noDomain, r); ok {
				a.direct = true
				return a, true
			}
		}
	}
	return Address{Domain: t.unknown}, false
}

func (d *Domain) read(label string, r *http.Request) (Address, bool) {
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

// Of returns the domain that a sandbox is served under, if the mesh still has it.
func (t *Table) Of(s *catalog.Sandbox) (*Domain, bool) {
	if s.Access.Domain == "" && len(t.ordered) > 0 {
		return t.ordered[0], true
	}
	d, ok := t.byName[s.Access.Domain]
	return d, ok
}

// Home returns a sandbox's domain if the address may reach the sandbox: it must
// name that domain or, when it names none, be spelled in that domain's dialect.
// The address may come from an earlier table.
func (t *Table) Home(a *Address, s *catalog.Sandbox) (*Domain, bool) {
	d, ok := t.Of(s)
	if !ok || d.Dialect != a.Domain.Dialect || (!a.direct && d.Name != a.Domain.Name) {
		return nil, false
	}
	return d, true
}

// Custom returns the address of a request to a custom host that leads to a port
// of a sandbox or an app under this domain. For a raw stream, r is nil.
func (d *Domain) Custom(name string, port uint16, r *http.Request) Address {
	a := Address{Domain: d, Name: name, Port: port}
	if r != nil {
		a.Choice = d.choice(r)
	}
	return a
}

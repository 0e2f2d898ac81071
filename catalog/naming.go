package catalog

import (
	"slices"
	"strconv"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// naming is what it takes to spell a URL. It is never changed in place.
type naming struct {
	domains []Domain // oldest first
	lives   []Stamp  // of each domain
	urlPort string   // such as ":8443"; empty for 443
}

func readNaming(v *engine.View) *naming {
	rows := v.All(Domains)
	slices.SortFunc(rows, func(a, b *row.Row) int { return a.Life.Compare(b.Life) })
	n := &naming{domains: convert(rows, domainOf), lives: convert(rows, func(r *row.Row) Stamp { return r.Life })}
	v.Each(`SELECT url_port FROM _meta`, func(s *sqlite.Stmt) { n.urlPort = s.Text(0) })
	return n
}

// with returns the naming in which one domain is as it is now stored. It reads none of the others again.
func (n *naming) with(name string, now engine.Stored) *naming {
	next := &naming{slices.Clone(n.domains), slices.Clone(n.lives), n.urlPort}
	if i := slices.IndexFunc(n.domains, func(d Domain) bool { return d.Name == name }); i >= 0 {
		next.domains, next.lives = slices.Delete(next.domains, i, i+1), slices.Delete(next.lives, i, i+1)
	}
	if now.Served() {
		i, _ := slices.BinarySearchFunc(next.lives, now.Life, Stamp.Compare)
		next.domains, next.lives = slices.Insert(next.domains, i, domainOf(now.Row)), slices.Insert(next.lives, i, now.Life)
	}
	return next
}

// setNaming follows a change of the domains or of the edges' port.
func setNaming(t txn, now *naming) {
	ts := t.tables
	was := ts.naming
	ts.naming = now
	t.Finally(func() { ts.committedNaming.Store(now) }, func() { ts.naming = was })
	first, _ := now.domain("")
	t.Exec(`UPDATE _meta SET first_domain = ?`, sqlite.Nullable(first.Name))
}

// domain finds a domain; the empty name is the mesh's first.
func (n *naming) domain(name string) (Domain, bool) {
	for _, d := range n.domains {
		if name == "" || d.Name == name {
			return d, true
		}
	}
	return Domain{}, false
}

func (n *naming) url(d Domain, name string, port uint16) string {
	return "https://" + strconv.Itoa(int(port)) + "-" + name + "." + d.Name + n.urlPort
}

// A Route is the URL of one listed port that is not internal.
type Route struct {
	Port uint16
	URL  string
}

// routes must agree with the view of that name.
func (n *naming) routes(c SandboxRow) (routes []Route) {
	d, ok := n.domain(c.Domain)
	if !ok {
		return nil
	}
	for i, p := range slices.DeleteFunc(c.ports(), func(p check.Port) bool { return p.Port == 0 }) {
		switch {
		case p.Access == "internal":
		case d.Dialect == "fly" && i == 0:
			routes = append(routes, Route{p.Port, "https://" + c.ID + "." + d.Name + n.urlPort})
		default:
			routes = append(routes, Route{p.Port, n.url(d, c.ID, p.Port)})
		}
	}
	return routes
}

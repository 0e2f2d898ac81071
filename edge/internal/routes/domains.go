package routes

import "github.com/sandmesh/sandmesh/catalog"

// Domains is the mesh's domains at one moment. It is never changed, and a nil one has none.
type Domains struct {
	ordered []catalog.Domain
	byName  map[string]*catalog.Domain
}

// NewDomains indexes the rows of domains, given with the mesh's first in front.
func NewDomains(rows []catalog.Domain) *Domains {
	d := &Domains{ordered: rows, byName: make(map[string]*catalog.Domain, len(rows))}
	for i := range rows {
		d.byName[rows[i].Name] = &rows[i]
	}
	return d
}

// All returns the domains, with the mesh's first in front.
func (d *Domains) All() []catalog.Domain {
	if d == nil {
		return nil
	}
	return d.ordered
}

// Named returns the domain of that name, or nil.
func (d *Domains) Named(name string) *catalog.Domain {
	if d == nil {
		return nil
	}
	return d.byName[name]
}

// Of returns the domain that a sandbox is served under, or nil if the mesh lacks it.
func (d *Domains) Of(s *catalog.Sandbox) *catalog.Domain {
	if all := d.All(); s.Access.Domain == "" && len(all) > 0 {
		return &all[0]
	}
	return d.Named(s.Access.Domain)
}

package catalog

import (
	"cmp"
	"fmt"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// A Domain is a base domain that sandboxes are served under.
type Domain struct {
	Name    string
	Dialect string   // native, e2b, daytona, tensorlake, fly or agent-sandbox
	Origins []string // sites that may embed or call its sandboxes
	Project string   // the only one whose sandboxes it serves; empty for a shared domain
}

var domainCodec = newCodec("domains", nil,
	col("name", keySlot, text, check.Host, func(d *Domain) *string { return &d.Name }),
	col("dialect", slot{0, 0}, textOr("native"), check.Dialect, func(d *Domain) *string { return &d.Dialect }),
	col("origins", slot{0, 1}, lines("[]"), checkOrigins, func(d *Domain) *[]string { return &d.Origins }),
	col("project", slot{0, 2}, keptText, optional(check.ID), func(d *Domain) *string { return &d.Project }),
)

var domainsTable = &descriptor{
	id: Domains,
	materialize: func(t txn, r *row.Row) (engine.Index, error) {
		return engine.Index{}, domainCodec.materialize(t, domainCodec.decode(r))
	},
	retract: domainCodec.deleteSQL,
	relog:   domainCodec.relogSQL,
	drain:   domainCodec.drainBy(putDomain),
	changed: func(t txn, name string, _, now engine.Stored) {
		setNaming(t, t.tables.naming.with(name, now))
		feed(t, Change{Table: Domains, Key: name, Deleted: !now.Served()})
	},
}

func checkOrigins(origins []string) string {
	return cmp.Or(checkLines(origins), check.Origins(origins))
}

func domainOf(r *row.Row) Domain { return *domainCodec.decode(r) }

// maxDomains bounds the domains, which every service keeps in memory, and of which each has a certificate.
const maxDomains = 1000

func putDomain(t txn, d Domain) error {
	if d.Project == AsItWas {
		old, _ := t.tables.naming.domain(d.Name)
		d.Project = old.Project
	}
	domainCodec.normalize(&d)
	if err := domainCodec.check(&d); err != nil {
		return err
	}
	if _, known := t.tables.naming.domain(d.Name); !known && len(t.tables.naming.domains) >= maxDomains {
		return fmt.Errorf("%w: a mesh may have %d domains; delete one, or use a custom host", ErrTooLarge, maxDomains)
	}
	if err := cmp.Or(checkDialectLevel(t, d), checkDialect(t, d), checkDomainProject(t, &d)); err != nil {
		return err
	}
	return putChecked(t, Domains, d.Name, domainCodec, &d)
}

// checkDialectLevel refuses a dialect that an old node's table cannot hold.
func checkDialectLevel(t txn, d Domain) error {
	if d.Dialect != "agent-sandbox" {
		return nil
	}
	return requireLevel(&t.View, Level2, "the dialect agent-sandbox")
}

// checkDialect refuses a new dialect that cannot spell a sandbox which the domain already serves.
func checkDialect(t txn, d Domain) (err error) {
	naming := t.tables.naming
	if was, _ := naming.domain(d.Name); was.Dialect == d.Dialect || t.tables.source == fromOutside || check.Spelling(d.Dialect, "1-a") == "" {
		return nil // no dialect refuses other names and takes that one
	}
	first, _ := naming.domain("")
	t.While(`SELECT id, app FROM sandboxes WHERE coalesce(domain, ?) = ? AND (id GLOB '*-*' OR app GLOB '*-*')`, func(s *sqlite.Stmt) bool {
		if id := s.Text(0); check.Spelling(d.Dialect, id)+check.Spelling(d.Dialect, s.Text(1)) != "" {
			err = &FieldError{"dialect", fmt.Sprintf("%s cannot spell the id or app of the sandbox %s; delete it, or move it to another domain", d.Dialect, id)}
		}
		return err == nil
	}, cmp.Or(first.Name, d.Name), d.Name)
	return err
}

// checkUnused refuses the delete of a domain that serves a sandbox. For SQL, a trigger does.
func checkUnused(t txn, name string) (err error) {
	first, _ := t.tables.naming.domain("")
	if _, known := t.tables.naming.domain(name); !known {
		return nil
	}
	t.Each(`SELECT id FROM sandboxes WHERE coalesce(domain, ?) = ? LIMIT 1`, func(s *sqlite.Stmt) {
		err = &ConflictError{"name", fmt.Sprintf("sandboxes such as %s are served under %s; move or delete them first, or add ?force=true", s.Text(0), name)}
	}, first.Name, name)
	return err
}

package catalog

// The operator divides names, workers and hosts among the projects, so that no race between
// two customers can. Each share is spelled as a stem, which covers all the strings that begin with it:
//
//	prefix   acme-          acme-
//	workers  acme-*, gpu1   acme-, and "gpu1 " with a space that ends the name
//	hosts    acme.example   example.acme.
//
// No stem begins another. So the only one that can cover a string is the greatest that
// does not sort after it, and one probe of an index finds it however many projects there are.

import (
	"fmt"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// A stemKind is the column of projects that some stems come from. Its values are stored.
type stemKind string

const (
	prefixStems stemKind = "prefix"
	workerStems stemKind = "workers"
	hostStems   stemKind = "hosts"
)

var stemKinds = []stemKind{prefixStems, workerStems, hostStems}

func workerStem(pattern string) string {
	if start, open := strings.CutSuffix(pattern, "*"); open {
		return start
	}
	return pattern + " "
}

func hostStem(name string) string {
	labels := strings.Split(name, ".")
	slices.Reverse(labels)
	return strings.Join(labels, ".") + "."
}

func (p *Project) stems(kind stemKind) (stems []string) {
	switch {
	case kind == workerStems:
		for _, pattern := range p.Workers {
			stems = append(stems, workerStem(pattern))
		}
	case kind == hostStems:
		for _, suffix := range p.Hosts {
			stems = append(stems, hostStem(suffix))
		}
	case p.Prefix != "":
		stems = []string{p.Prefix}
	}
	return stems
}

func (p *Project) has(kind stemKind, s string) bool {
	return slices.ContainsFunc(p.stems(kind), func(stem string) bool { return strings.HasPrefix(s, stem) })
}

func replaceStems(t txn, before, after *Project) {
	for _, kind := range stemKinds {
		for _, stem := range before.stems(kind) {
			t.Exec(`DELETE FROM _stems WHERE kind = ? AND stem = ? AND project = ?`, string(kind), stem, before.Name)
		}
		for _, stem := range after.stems(kind) {
			t.Exec(`REPLACE INTO _stems VALUES (?, ?, ?)`, string(kind), stem, after.Name)
		}
	}
}

// stemOwner returns the project whose stem covers s, or "".
func stemOwner(v *engine.View, kind stemKind, s string) (project string) {
	v.Each(`SELECT stem, project FROM _stems WHERE kind = ? AND stem <= ? ORDER BY stem DESC LIMIT 1`, func(st *sqlite.Stmt) {
		if strings.HasPrefix(s, st.Text(0)) {
			project = st.Text(1)
		}
	}, string(kind), s)
	return project
}

// overlapping returns a project but the given one whose stem covers this one or is covered by it, or "".
func overlapping(t txn, kind stemKind, stem, except string) (project string) {
	if owner := stemOwner(&t.View, kind, stem); owner != "" && owner != except {
		return owner
	}
	t.Each(`SELECT project FROM _stems WHERE kind = ?1 AND stem >= ?2 AND stem < ?2 || '~' AND project <> ?3 LIMIT 1`,
		func(s *sqlite.Stmt) { project = s.Text(0) }, string(kind), stem, except)
	return project
}

// ownerOfKey is SQL for the project whose prefix begins r.key, or NULL.
const ownerOfKey = `(SELECT iif(substr(r.key, 1, length(p.owner)) = p.owner, p.key, NULL) FROM _rows p INDEXED BY _rows_by_owner
	WHERE p.tbl = 10 AND p.owner <= r.key ORDER BY p.owner DESC LIMIT 1)`

// nameOwner returns the project whose prefix begins an id or an app's name, or "".
func nameOwner(v *engine.View, name string) (project string) {
	v.Each(`SELECT `+ownerOfKey+` FROM (SELECT ? AS key) r`, func(s *sqlite.Stmt) { project = s.Text(0) }, name)
	return project
}

// selectTrespassers finds the sandboxes outside the project ?2 whose id or app begins with ?1.
const selectTrespassers = `SELECT id FROM sandboxes WHERE id >= ?1 AND id < ?1 || '~' AND project <> ?2
	UNION ALL SELECT id FROM sandboxes WHERE app >= ?1 AND app < ?1 || '~' AND project <> ?2`

// checkDivision refuses a project whose new stems would take what is another's.
func checkDivision(t txn, old, p *Project) (err error) {
	conflict := func(kind stemKind, format string, args ...any) {
		if err == nil {
			err = &ConflictError{string(kind), fmt.Sprintf(format, args...)}
		}
	}
	for _, kind := range stemKinds {
		had := old.stems(kind)
		for _, stem := range p.stems(kind) {
			if slices.Contains(had, stem) {
				continue
			}
			if other := overlapping(t, kind, stem, p.Name); other != "" {
				conflict(kind, "overlaps the %s of the project %s", kind, other)
			}
			if kind != hostStems {
				continue
			}
			for _, d := range t.tables.naming.domains {
				if under := hostStem(d.Name); d.Project != p.Name && (strings.HasPrefix(under, stem) || strings.HasPrefix(stem, under)) {
					conflict(kind, "overlaps the domain %s, which is not this project's own", d.Name)
				}
			}
		}
	}
	for _, suffix := range p.Hosts {
		if !slices.Contains(old.Hosts, suffix) {
			t.Each(`SELECT name FROM hosts WHERE '.' || name GLOB '*.' || ? AND project <> ? LIMIT 1`, func(s *sqlite.Stmt) {
				conflict(hostStems, "covers the host %s, which is in another project", s.Text(0))
			}, suffix, p.Name)
		}
	}
	if p.Prefix != "" && p.Prefix != old.Prefix {
		t.Each(selectTrespassers+` LIMIT 1`, func(s *sqlite.Stmt) {
			conflict(prefixStems, "begins the id or app of the sandbox %s, which is in another project", s.Text(0))
		}, p.Prefix, p.Name)
		t.Each(`SELECT id FROM sandboxes WHERE project = ?2 AND project <> 'default' AND (id NOT GLOB ?1 || '*' OR app NOT GLOB ?1 || '*') LIMIT 1`, func(s *sqlite.Stmt) {
			conflict(prefixStems, "does not begin the id or app of this project's sandbox %s", s.Text(0))
		}, p.Prefix, p.Name)
	}
	return err
}

package catalog

// These rules keep one project's sandboxes, apps, hosts and domains from another's. The writing
// node applies them, to the values that change. A node that is cut off may apply them to old
// rows, so readers check again what decides where a visitor goes.
//
// No refusal here names another project or its rows, since a project's key may be the one to read it.

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// projectOfRow returns the project of a live sandbox.
func projectOfRow(r *row.Row) string {
	return projectName.decode(r.Fields(placementPart).At[fieldProject])
}

// requireProject reads a project that a write names.
func requireProject(t txn, name string) (Project, error) {
	if name != DefaultProject && t.tables.level < Level2 {
		return Project{}, requireLevel(&t.View, Level2, "a project")
	}
	if name == DefaultProject && !t.tables.hasProjects {
		return NewProject(name), nil
	}
	p, err := readProject(&t.View, name)
	if err != nil {
		return p, cmp.Or[error](t.Err, &FieldError{"project", fmt.Sprintf("%s is not in the projects table; add it there first", name)})
	}
	return p, nil
}

// keepUnnamed fills in the columns that a write has left to the catalog. Was is nil for a new life.
func keepUnnamed(t txn, was *row.Row, c *SandboxRow) {
	if was == nil {
		c.Project = cmp.Or(c.Project, t.tables.self.Project, DefaultProject)
		return
	}
	c.Project = cmp.Or(c.Project, projectOfRow(was))
}

// checkSandboxProject judges a checked row that is about to replace was, which is nil for a new life.
func checkSandboxProject(t txn, was *row.Row, c *SandboxRow) error {
	if was != nil && projectOfRow(was) != c.Project {
		return &ConflictError{"project", "is written once, and this id is in another; delete the sandbox first, or choose another id"}
	}
	old := was.Fields(accessPart)
	if d, _ := t.tables.naming.domain(c.Domain); d.Project != "" && d.Project != c.Project && (was == nil || old.At[fieldDomain] != c.Domain) {
		return &ConflictError{"domain", "belongs to another project; name one that is shared, or this project's own"}
	}
	newApp := c.App != "" && c.App != old.At[fieldApp]
	newDomain := was == nil || old.At[fieldDomain] != c.Domain
	switch {
	case c.Project == DefaultProject: // it has no keys, and the writes of its workers are judged by their writer
	case newDomain && hidesForeignHost(t, c, c.ID):
		return errHeld("id")
	case (newApp || newDomain && c.App != "") && hidesForeignHost(t, c, c.App):
		return errHeld("app")
	}
	if was != nil && !newApp {
		return nil
	}
	p, err := requireProject(t, c.Project)
	if err == nil && was == nil {
		err = cmp.Or(checkNameOwner(t, &p, "id", c.ID), checkQuota(t, &p, c.ID))
	}
	if err == nil && newApp {
		err = checkNameOwner(t, &p, "app", c.App)
	}
	if err == nil && newApp && foreignReplica(t, c.App, c.Project) != "" {
		return errHeld("app")
	}
	return err
}

// hidesForeignHost reports whether a row's id or app would get the visitors of another project's custom host.
// An edge reads a host under a base domain as NAME, PORT-NAME or PORT-NAME-SUFFIX before it looks for a custom one.
func hidesForeignHost(t txn, c *SandboxRow, name string) bool {
	return t.Number(`SELECT 1 FROM hosts WHERE name = ?1 || '.' || ?2 AND project <> ?3
		UNION ALL SELECT 1 FROM hosts WHERE name >= '0' AND name < ':' AND project <> ?3
			AND (ltrim(name, '0123456789') = '-' || ?1 || '.' || ?2 OR NOT instr(?1, '-') AND ltrim(name, '0123456789') GLOB '-' || ?1 || '-*.' || ?2)
		LIMIT 1`, name, c.Domain, c.Project) != 0
}

func errHeld(column string) error {
	return &ConflictError{column, "belongs to another project; choose another"}
}

func checkNameOwner(t txn, p *Project, column, name string) error {
	if !t.tables.hasProjects {
		return nil
	}
	if owner := nameOwner(&t.View, name); owner != "" && owner != p.Name {
		return errHeld(column)
	}
	if !strings.HasPrefix(name, p.Prefix) {
		return &FieldError{column, fmt.Sprintf("must begin with %s, the prefix of the project %s", p.Prefix, p.Name)}
	}
	return nil
}

// checkQuota is soft: nodes that create at once each count only what they have seen.
func checkQuota(t txn, p *Project, id string) error {
	if p.MaxSandboxes == 0 {
		return nil
	}
	others := `SELECT 1 FROM sandboxes WHERE project = ?1 AND project <> 'default' AND id <> ?2 LIMIT 1 OFFSET ?3`
	if p.Name == DefaultProject {
		others = `SELECT 1 FROM sandboxes WHERE coalesce(project, ?1) = ?1 AND id <> ?2 LIMIT 1 OFFSET ?3`
	}
	if t.Number(others, p.Name, id, p.MaxSandboxes-1) != 0 {
		return fmt.Errorf("%w: %s may have %d; delete one, or raise its max_sandboxes", ErrQuota, p.Name, p.MaxSandboxes)
	}
	return nil
}

// foreignReplica returns a replica of an app that is not in the given project, or "".
func foreignReplica(t txn, app, project string) (id string) {
	t.Each(`SELECT id FROM sandboxes WHERE app = ?1 AND project < ?2 UNION ALL SELECT id FROM sandboxes WHERE app = ?1 AND project > ?2 LIMIT 1`,
		func(s *sqlite.Stmt) { id = s.Text(0) }, app, project)
	return id
}

// rightfulReplicas settles an app that a race has given to several projects. It goes to the owner of its prefix, or else to nobody.
func rightfulReplicas(v *engine.View, app string, replicas []*Sandbox) []*Sandbox {
	if len(replicas) == 0 {
		return nil
	}
	if owner := nameOwner(v, app); owner != "" {
		return slices.DeleteFunc(replicas, func(s *Sandbox) bool { return s.Project != owner })
	}
	if slices.ContainsFunc(replicas, func(s *Sandbox) bool { return s.Project != replicas[0].Project }) {
		return nil
	}
	return replicas
}

// leftApp feeds a replica of another project, to which the app may fall when a row leaves it.
func leftApp(t txn, was, now engine.Stored) {
	app := appOf(was)
	if app == "" || app == appOf(now) {
		return
	}
	if id := foreignReplica(t, app, projectOfRow(was.Row)); id != "" {
		feed(t, Change{Table: Sandboxes, Key: id})
	}
}

// holderOf returns the project that has what a host leads to, or will have it, or "".
func holderOf(t txn, h *Host) (project string) {
	if h.App != "" {
		t.Each(`SELECT project FROM sandboxes WHERE app = ? LIMIT 1`, func(s *sqlite.Stmt) { project = s.Text(0) }, h.App)
	} else if stored := t.Load(Sandboxes, h.Sandbox); stored.Served() {
		project = projectOfRow(stored.Row)
	}
	return cmp.Or(nameOwner(&t.View, h.Sandbox+h.App), project)
}

// settleHostProject fills in a host's project, and checks it. Old is empty for a new host.
func settleHostProject(t txn, old, h *Host) error {
	if h.leadsTo() == old.leadsTo() && cmp.Or(h.Project, old.Project) == old.Project {
		h.Project = old.Project
		return nil
	}
	holder, suffixOwner := holderOf(t, h), stemOwner(&t.View, hostStems, hostStem(h.Name))
	h.Project = cmp.Or(h.Project, holder, suffixOwner, old.Project, DefaultProject)
	_, err := requireProject(t, h.Project)
	switch {
	case err != nil:
		return err
	case suffixOwner != "" && suffixOwner != h.Project:
		return errHeld("name")
	case holder != "" && holder != h.Project && h.App != "":
		return errHeld("app")
	case holder != "" && holder != h.Project:
		return errHeld("sandbox")
	}
	return nil
}

// checkDomainProject judges a domain that is new, or changes hands.
func checkDomainProject(t txn, d *Domain) error {
	if old, known := t.tables.naming.domain(d.Name); known && old.Project == d.Project {
		return nil
	}
	if other := overlapping(t, hostStems, hostStem(d.Name), d.Project); other != "" {
		return &ConflictError{"name", fmt.Sprintf("overlaps the hosts of the project %s, so it can only be that project's", other)}
	}
	if d.Project == "" {
		return nil
	}
	if err := requireLevel(&t.View, Level2, "a domain's project"); err != nil {
		return err
	}
	if _, err := requireProject(t, d.Project); err != nil {
		return err
	}
	first, _ := t.tables.naming.domain("")
	if t.Number(`SELECT 1 FROM sandboxes WHERE coalesce(domain, ?) = ? AND project <> ? LIMIT 1`, first.Name, d.Name, d.Project) != 0 {
		return &ConflictError{"project", "sandboxes of another project are served under this domain; move or delete them first"}
	}
	return nil
}

// endOfLife is the payload of a sandbox's delete in the feed, since its row can no longer say whose it was.
func endOfLife(was *row.Row) string {
	return fmt.Sprintf(`{"project":%q,"life":%q,"started":%d}`, projectOfRow(was), LifeName(was.Life), millisOf(was.Life))
}

package catalog

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// checkAtPublish makes the checks that only the writing node makes, on the values
// that change. They catch mistakes early; a row that fails them is still valid.
func checkAtPublish(t txn, was engine.Stored, c *SandboxRow) error {
	old := new(SandboxRow)
	if was.Served() {
		old = columnsOf(was.Row)
	}
	var f faults
	naming, committed := t.tables.naming, t.tables.source == fromOutside
	domain, known := naming.domain(c.Domain)
	if c.Domain != old.Domain || old.ID == "" {
		if !known && len(naming.domains) > 0 && !committed {
			f.add("domain", fmt.Sprintf("%s is not in the domains table; add it there first", c.Domain))
		}
		f.add("id", check.Spelling(domain.Dialect, c.ID))
	}
	if c.Domain != old.Domain || c.App != old.App {
		f.add("app", check.Spelling(domain.Dialect, c.App))
	}
	for i, line := range c.SSHKeys {
		if !committed && !slices.Contains(old.SSHKeys, line) {
			f.add("ssh_keys", checkSSHKey(i+1, line))
		}
	}
	if f.err != nil {
		return f.err
	}
	// The first release would not serve the row at all.
	if t.tables.level < Level2 && c.Ports != old.Ports && slices.ContainsFunc(c.ports(), func(p check.Port) bool { return p.Origin != "" }) {
		return requireLevel(&t.View, Level2, "a port's origin")
	}
	if domain.Dialect == "fly" && !committed && (c.Domain != old.Domain || c.App != old.App || c.Ports != old.Ports) {
		if err := checkPortNames(&t.View, c); err != nil {
			return err
		}
	}
	if t.tables.source == fromGo && (old.ID == "" || c.App != old.App) { // for SQL, the triggers have done so
		return checkNames(&t.View, c)
	}
	return nil
}

func checkSSHKey(entry int, line string) string {
	_, _, options, _, err := ssh.ParseAuthorizedKey([]byte(line))
	switch {
	case isRFC4716(line):
		return adviceOnRFC4716
	case err != nil:
		return fmt.Sprintf("entry %d is no authorized_keys line; give the content of a .pub file", entry)
	case len(options) > 0:
		return fmt.Sprintf("entry %d has options, such as %.40s, which the gateway cannot enforce; give the key alone", entry, options[0])
	}
	return ""
}

// checkSSHKeys checks the column's own form. A key in the form of RFC 4716 has several lines, and gets advice.
func checkSSHKeys(lines []string) string {
	reason := checkLines(lines)
	if reason != "" && slices.ContainsFunc(lines, isRFC4716) {
		return adviceOnRFC4716
	}
	return reason
}

const adviceOnRFC4716 = "holds a key in the form of RFC 4716; convert it with `ssh-keygen -i -f FILE`"

func isRFC4716(line string) bool { return strings.Contains(line, "---- BEGIN SSH2 PUBLIC KEY") }

// checkNames keeps ids and apps apart, since a URL spells both alike. Only a replica may have its app's name as its id.
func checkNames(v *engine.View, c *SandboxRow) error {
	if c.App != c.ID && v.Number(`SELECT 1 FROM _rows INDEXED BY _rows_by_tag WHERE tbl = 1 AND tag = ?1 AND key <> ?1 LIMIT 1`, c.ID) != 0 {
		return &ConflictError{"id", "is the name of an app, whose URLs it would take; choose another, or make this a replica of that app"}
	}
	if c.App != "" && c.App != c.ID && isShadowed(v, c.App) {
		return &ConflictError{"app", "is the id of a sandbox that is not in the app, whose URLs it would take; choose another"}
	}
	return nil
}

// checkPortNames keeps apart what only the fly dialect spells alike: the name 3000-web, and port 3000 of web.
func checkPortNames(v *engine.View, c *SandboxRow) error {
	for _, own := range []struct{ field, name string }{{"id", c.ID}, {"app", c.App}} {
		if rest, ok := check.CutPort(own.name); ok && isServedUnder(v, rest, c.Domain) && !isServedUnder(v, own.name, c.Domain) {
			return &ConflictError{own.field, fmt.Sprintf("spells a port of %s in the fly dialect, and would take that URL; choose another", rest)}
		}
	}
	for i, p := range c.ports() {
		if spelled := fmt.Sprintf("%d-%s", p.Port, c.ID); i > 0 && isServedUnder(v, spelled, c.Domain) { // the first port has the bare name
			return &ConflictError{"ports", fmt.Sprintf("in the fly dialect the URL of port %d would lead to %s; choose another id or port", p.Port, spelled)}
		}
	}
	return nil
}

// isServedUnder reports whether a name is an id or an app under a domain.
func isServedUnder(v *engine.View, name, domain string) (found bool) {
	if s := v.Load(Sandboxes, name); s.Served() && s.Fields(accessPart).At[fieldDomain] == domain {
		return true
	}
	v.While(`SELECT data FROM _rows INDEXED BY _rows_by_tag WHERE tbl = 1 AND tag = ?`, func(s *sqlite.Stmt) bool {
		found = v.Parse(s.Text(0)).Fields(accessPart).At[fieldDomain] == domain
		return !found
	}, name)
	return found
}

// isShadowed reports whether an app would take the name of a sandbox.
func isShadowed(v *engine.View, app string) bool {
	namesake := v.Load(Sandboxes, app)
	return namesake.Served() && appOf(namesake) != app
}

func appOf(s engine.Stored) string {
	if !s.Served() {
		return ""
	}
	return s.Fields(accessPart).At[fieldApp]
}

// appChanged feeds the sandboxes whose [Sandbox.Shadowed] may change when a row leaves an app or joins one.
func appChanged(t txn, was, now engine.Stored) {
	if !t.Ready() || appOf(was) == appOf(now) {
		return
	}
	for _, app := range []string{appOf(was), appOf(now)} {
		if app != "" && isShadowed(&t.View, app) {
			feed(t, Change{Table: Sandboxes, Key: app})
		}
	}
}

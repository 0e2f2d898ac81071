package catalog

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/internal/jwt"
)

// DefaultProject holds all that names no project. It needs no row.
const DefaultProject = "default"

// A Project is a customer or a team. Readers share it, so it must not be changed.
type Project struct {
	Name         string
	Prefix       string   // its ids and apps begin with this, and no other project's may
	Workers      []string // on which its keys may place; a final * stands for any ending
	Hosts        []string // the suffixes under which its keys may write custom hosts
	MaxSandboxes int64    // 0 is no limit
	AllowPublic  bool     // false makes all its ports private
	JWTKeys      string   // a JWK set, whose keys sign its visitors' tokens; empty for none
	LoginURL     string   // where a browser gets such a token
	Egress       string   // a policy, in JSON, that must allow its sandboxes' connections too; empty for none
}

// NewProject returns a project with every default.
func NewProject(name string) Project { return Project{Name: name, AllowPublic: true} }

// HasWorker reports whether the project's keys may place on a worker.
func (p *Project) HasWorker(name string) bool { return p.has(workerStems, workerStem(name)) }

// HasHost reports whether the project's keys may write a custom host.
func (p *Project) HasHost(name string) bool { return p.has(hostStems, hostStem(name)) }

const (
	maxQuota = 1_000_000_000
	// maxProjectList bounds each of a project's lists.
	maxProjectList = 256
)

// projectName is the project of a sandbox or a host. The default one is stored as no field, so a
// row of the first release is in it. An empty value, which is NULL in SQL, asks for the catalog's choice.
var projectName = kind[string]{
	encode: func(name string) string {
		if name == DefaultProject {
			return ""
		}
		return name
	},
	decode: func(field string) string { return cmp.Or(field, DefaultProject) },
	bind:   text.bind,
	scan:   text.scan,
}

var projectCodec = newCodec("projects", checkProjectRow,
	col("name", keySlot, text, check.ID, func(p *Project) *string { return &p.Name }),
	col("prefix", slot{0, 0}, text, optional(checkPrefix), func(p *Project) *string { return &p.Prefix }),
	col("workers", slot{0, 1}, lines(""), eachLine(checkWorkerPattern), func(p *Project) *[]string { return &p.Workers }),
	col("hosts", slot{0, 2}, lines(""), eachLine(check.Host), func(p *Project) *[]string { return &p.Hosts }),
	col("max_sandboxes", slot{0, 3}, integer, between[int64](0, maxQuota), func(p *Project) *int64 { return &p.MaxSandboxes }),
	col("allow_public", slot{0, 4}, boolean, nil, func(p *Project) *bool { return &p.AllowPublic }),
	col("jwt_keys", slot{0, 5}, textAs(check.Compact), optional(check.Labels), func(p *Project) *string { return &p.JWTKeys }),
	col("login_url", slot{0, 6}, text, optional(checkLoginURL), func(p *Project) *string { return &p.LoginURL }),
	col("egress", slot{0, 7}, textAs(check.Compact), optional(checkCeiling), func(p *Project) *string { return &p.Egress }),
)

// projectsTable indexes a project under its prefix, so that readers find a name's owner in _rows alone.
var projectsTable = &descriptor{
	id: Projects,
	materialize: func(t txn, r *row.Row) (engine.Index, error) {
		p := projectCodec.decode(r)
		return engine.Index{Owner: sqlite.Nullable(p.Prefix)}, projectCodec.materialize(t, p)
	},
	retract:  projectCodec.deleteSQL,
	relog:    projectCodec.relogSQL,
	drain:    projectCodec.drainBy(putProject),
	deleting: checkProjectUnused,
	changed:  projectChanged,
}

func checkPrefix(prefix string) string {
	if check.ID(prefix+"a") != "" {
		return "must be the start of an id: up to 56 of a-z, 0-9 and hyphens, such as acme-"
	}
	return ""
}

const maxLoginURL = 2048

func checkLoginURL(text string) string {
	if len(text) > maxLoginURL {
		return fmt.Sprintf("may have %d bytes", maxLoginURL)
	}
	u, err := url.Parse(text)
	if err != nil || u.Host == "" || strings.ContainsAny(text, "# ") || u.Scheme != "https" && (u.Scheme != "http" || u.Hostname() != "localhost") {
		return "must be an https:// URL, or http://localhost, with no fragment"
	}
	return ""
}

func checkWorkerPattern(pattern string) string {
	if pattern != "*" && check.Worker(strings.TrimSuffix(pattern, "*")) != "" {
		return "must be a node's name, or the start of one and then *"
	}
	return ""
}

// eachLine makes the check of a list from that of its entries.
func eachLine(good func(string) string) func([]string) string {
	return func(lines []string) string {
		if len(lines) > maxProjectList {
			return fmt.Sprintf("may have %d entries", maxProjectList)
		}
		for i, line := range lines {
			if reason := good(line); reason != "" {
				return fmt.Sprintf("entry %d %s", i+1, reason)
			}
		}
		return checkLines(lines)
	}
}

func checkProjectRow(p *Project) error {
	if p.Name == DefaultProject && (p.Prefix != "" || len(p.Workers)+len(p.Hosts) > 0) {
		return &FieldError{"name", "the default project has no prefix, workers or hosts"}
	}
	for _, kind := range stemKinds {
		stems := slices.Sorted(slices.Values(p.stems(kind)))
		for i := 1; i < len(stems); i++ {
			if strings.HasPrefix(stems[i], stems[i-1]) {
				return &FieldError{string(kind), "has an entry that another covers; leave it out"}
			}
		}
	}
	return nil
}

func projectOf(r *row.Row) Project { return *projectCodec.decode(r) }

// readProject reads a project, and the default one even if it has no row.
func readProject(v *engine.View, name string) (Project, error) {
	p, err := get(v, Projects, name, projectOf)
	if err == nil || v.Err != nil || name != DefaultProject {
		return p, err
	}
	// A row that is withheld or not served may forbid public ports or egress, so its absence must not allow them.
	hidden := v.Withholds(Projects, name, nil) || v.Number(`SELECT 1 FROM _rows WHERE tbl = 10 AND key = ? AND state <> 1`, name) != 0
	if hidden {
		return Project{Name: name, Egress: `{"default":"deny"}`}, v.Err
	}
	return NewProject(name), v.Err
}

func putProject(t txn, p Project) error {
	projectCodec.normalize(&p)
	if err := projectCodec.check(&p); err != nil {
		return err
	}
	if err := requireLevel(&t.View, Level2, "a project"); err != nil {
		return err
	}
	old, _ := get(&t.View, Projects, p.Name, projectOf) // a new project has had nothing
	if p.JWTKeys != "" && p.JWTKeys != old.JWTKeys {
		if _, err := jwt.ParseKeys(p.JWTKeys); err != nil {
			return &FieldError{"jwt_keys", err.Error()}
		}
	}
	if old.Prefix != "" && p.Prefix == "" {
		if worker := workerOf(t, p.Name); worker != "" {
			return &ConflictError{"prefix", fmt.Sprintf("keeps the worker %s from taking any free name; keep one, or remove the worker first", worker)}
		}
	}
	if err := checkDivision(t, &old, &p); err != nil {
		return err
	}
	return putChecked(t, Projects, p.Name, projectCodec, &p)
}

// checkProjectUnused keeps a later project of the same name from inheriting anything.
func checkProjectUnused(t txn, was engine.Stored) error {
	name := was.Key
	if name == DefaultProject {
		return nil
	}
	var users []string
	t.Each(`SELECT * FROM (SELECT 'the sandbox ' || id FROM sandboxes WHERE project = ?1 AND project <> 'default' LIMIT 1)
		UNION ALL SELECT * FROM (SELECT 'the host ' || name FROM hosts WHERE project = ?1 AND project <> 'default' LIMIT 1)
		UNION ALL SELECT 'the domain ' || name FROM domains WHERE project = ?1`, func(s *sqlite.Stmt) { users = append(users, s.Text(0)) }, name)
	keys := recordKey(APIKeyRecord, "")
	for _, r := range t.Rows(`SELECT data FROM _rows WHERE tbl = 6 AND key >= ? AND key < ? AND state = 0 AND instr(data, CAST(? AS BLOB))`, keys, keys+"\xff", `"`+name+`"`) {
		var key struct{ Project string }
		if record := recordOf(r); json.Unmarshal(record.Value, &key) == nil && key.Project == name {
			users = append(users, "the API key "+record.Key)
		}
	}
	secrets, _ := readSecrets(&t.View, name, "", 1)
	for _, secret := range secrets {
		users = append(users, "the secret "+secret.Key)
	}
	if worker := workerOf(t, name); worker != "" {
		users = append(users, "the worker "+worker)
	}
	if len(users) > 0 {
		return &ConflictError{"name", users[0] + " is in this project; delete all that is in it first"}
	}
	return t.Err
}

// workerOf returns a worker that was invited to a project, or "".
func workerOf(t txn, project string) string {
	for _, n := range readNodes(&t.View) {
		if !n.Confined {
			continue
		}
		if member, err := t.tables.self.Mesh.Member(n.Cert); err == nil && member.Project == project {
			return n.Name
		}
	}
	return ""
}

// projectChanged keeps the stems in step, and feeds the sandboxes and apps that a prefix takes or gives back.
func projectChanged(t txn, name string, was, now engine.Stored) {
	var before, after Project
	if was.Served() {
		before = projectOf(was.Row)
	}
	if now.Served() {
		after = projectOf(now.Row)
	}
	replaceStems(t, &before, &after)
	feed(t, Change{Table: Projects, Key: name, Deleted: !now.Served()})
	for _, prefix := range []string{before.Prefix, after.Prefix} {
		if prefix != "" && before.Prefix != after.Prefix {
			t.Each(selectTrespassers, func(s *sqlite.Stmt) { feed(t, Change{Table: Sandboxes, Key: s.Text(0)}) }, prefix, name)
		}
	}
}

// Project reads a project. The default one always exists.
func (r *Reader) Project(name string) (Project, error) {
	return read(r.pool, func(v *engine.View) (Project, error) { return readProject(v, name) })
}

// ProjectStarted returns when a project's row was inserted, in Unix milliseconds. A sandbox's life
// that started before then was not this project's, but that of an earlier one with the same name.
func (r *Reader) ProjectStarted(name string) (int64, error) {
	return read(r.pool, func(v *engine.View) (int64, error) {
		return get(v, Projects, name, func(r *row.Row) int64 { return millisOf(r.Life) })
	})
}

// WorkerIsForeign reports whether a project other than the given one has a worker's name among its workers, or sandboxes that name it.
func (r *Reader) WorkerIsForeign(worker, project string) (bool, error) {
	return read(r.pool, func(v *engine.View) (bool, error) {
		if owner := stemOwner(v, workerStems, workerStem(worker)); owner != "" && owner != project {
			return true, nil
		}
		return v.Number(`SELECT 1 FROM sandboxes WHERE worker = ? AND project <> ? LIMIT 1`, worker, project) != 0, nil
	})
}

// Projects reads a page of up to limit projects whose names follow after, by name, and reports whether more follow.
func (r *Reader) Projects(after string, limit int) (page []Project, more bool, err error) {
	err = r.pool.Read(func(v *engine.View) error {
		var rows []*row.Row
		rows, more = pageOf(v, limit, `SELECT data FROM _rows WHERE tbl = 10 AND key > ? AND state = 0 ORDER BY key`, after)
		page = convert(rows, projectOf)
		return nil
	})
	return page, more, err
}

// Project reads a project. The default one always exists.
func (tx *Tx) Project(name string) (Project, error) { return readProject(tx.view(), name) }

// PutProject inserts or replaces a project.
func (tx *Tx) PutProject(p Project) error { return putProject(tx.txn(), p) }

// DeleteProject removes a project, unless anything names it.
func (tx *Tx) DeleteProject(name string) error { return deleteRow(tx.txn(), Projects, name) }

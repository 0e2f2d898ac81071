package api

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

// scopesOf says which scopes open a route; any one of them does. Every other route, here
// or in package daemon, is closed to a key that has scopes. openapi.json repeats this as x-scopes.
var scopesOf = map[string]client.Scopes{
	"GET /v1/sandboxes":             client.ScopeRead,
	"GET /v1/sandboxes/{id}":        client.ScopeRead,
	"PUT /v1/sandboxes/{id}":        client.ScopePlace,
	"PATCH /v1/sandboxes/{id}":      client.ScopeShare | client.ScopePlace,
	"DELETE /v1/sandboxes/{id}":     client.ScopePlace,
	"POST /v1/sandboxes/{id}/touch": client.ScopeShare,
	"GET /v1/sandboxes/{id}/egress": client.ScopeRead,

	"GET /v1/events": client.ScopeRead,
	"GET /v1/logs":   client.ScopeRead,
	"GET /v1/usage":  client.ScopeRead,

	"GET /v1/hosts":           client.ScopeRead,
	"GET /v1/hosts/{name}":    client.ScopeRead,
	"PUT /v1/hosts/{name}":    client.ScopePlace,
	"PATCH /v1/hosts/{name}":  client.ScopePlace,
	"DELETE /v1/hosts/{name}": client.ScopePlace,

	"GET /v1/links":                   client.ScopeRead,
	"POST /v1/links":                  client.ScopeShare,
	"GET /v1/links/{token_sha256}":    client.ScopeRead,
	"PATCH /v1/links/{token_sha256}":  client.ScopeShare,
	"DELETE /v1/links/{token_sha256}": client.ScopeShare,

	"GET /v1/secrets":           client.ScopePlace,
	"GET /v1/secrets/{name}":    client.ScopePlace,
	"PUT /v1/secrets/{name}":    client.ScopePlace,
	"DELETE /v1/secrets/{name}": client.ScopePlace,

	"GET /v1/openapi.json": client.ScopeRead | client.ScopeShare | client.ScopePlace,
}

// sharedFields are those that a PATCH may name with the scope share.
var sharedFields = []string{"access", "token_sha256", "ssh_keys", "allow_from", "labels"}

// reservedLabels begins the labels that a project's key cannot write.
const reservedLabels = "sandmesh."

// A caller is what the key of a request confines it to. The zero caller, which the socket has, may do everything.
type caller struct {
	project string
	scopes  client.Scopes
}

func callerOf(r *http.Request) caller {
	key, _ := keyOf(r)
	return caller{key.Project, key.Scopes}
}

func (c caller) need(scopes client.Scopes) error {
	switch {
	case c.scopes == 0 || c.scopes&scopes != 0:
		return nil
	case scopes == 0:
		return refuse(client.CodeForbidden, "no scope opens this route: use a key that has no project and no scopes")
	}
	return refuse(client.CodeForbidden, "this needs the scope %s, and the key has %s", strings.Join(scopes.Names(), " or "), c.scopes)
}

func (c caller) sees(project string) bool { return c.project == "" || c.project == project }

// historyStart returns the time, in Unix milliseconds, before which a caller is shown no log entry, usage or event.
//
// Those outlive a deleted project and know it only by name, so a later project of that name would read them as
// its own. A caller without a project gets 0, and so can still bill the earlier one.
func (c caller) historyStart(reader *catalog.Reader) (int64, error) {
	if c.project == "" {
		return 0, nil
	}
	started, err := reader.ProjectStarted(c.project)
	return started, named(err, "project", c.project)
}

// narrow returns the project that a listing is confined to, or "".
func (c caller) narrow(r *http.Request) (string, error) {
	return c.own(r.URL.Query().Get("project"))
}

// own returns the project that a request means when it names the given one, which may be "".
func (c caller) own(named string) (string, error) {
	switch {
	case c.project == "":
		return named, nil
	case named != "" && named != c.project:
		return "", refuse(client.CodeForbidden, "project: this key is for %s alone", c.project)
	}
	return c.project, nil
}

// redact takes from a sandbox what a key with scopes may not read. The hash is left out
// and not null, so that a PUT of the answer keeps the token.
func (c caller) redact(s *sandboxJSON) *sandboxJSON {
	if c.scopes != 0 && s != nil {
		s.TokenSHA256 = nil
	}
	return s
}

// visible makes another project's sandbox look absent. It takes the results of a read.
func (c caller) visible(r row, err error) (row, error) {
	if err == nil && !c.sees(r.Project) {
		return row{}, catalog.ErrNotFound
	}
	return r, err
}

// visibleLink reads a link, unless it leads to another project's sandbox.
func (c caller) visibleLink(tx *catalog.Tx, hash string) (catalog.Link, error) {
	link, err := tx.Link(hash)
	if err == nil {
		_, err = c.visible(tx.Sandbox(link.Sandbox))
	}
	return link, err
}

// placer returns the project whose key is about to place something, or nil for a caller that has none.
func (c caller) placer(tx *catalog.Tx) (*catalog.Project, error) {
	if err := c.need(client.ScopePlace); err != nil || c.project == "" {
		return nil, err
	}
	project, err := tx.Project(c.project)
	if errors.Is(err, catalog.ErrNotFound) || err == nil && project.Prefix == "" {
		return nil, refuse(client.CodeForbidden, "the project %s has no prefix, so its keys cannot place", c.project)
	}
	return &project, err
}

// mayPlace judges a write by the workers that the row names before and after it.
// Whoever sets a target or a port could point at a neighbour, so all must be the project's own.
func (c caller) mayPlace(tx *catalog.Tx, workers ...string) error {
	project, err := c.placer(tx)
	if err != nil || project == nil {
		return err
	}
	for _, worker := range workers {
		if worker != "" && !project.HasWorker(worker) {
			return refuse(client.CodeForbidden, "%s is not among the workers of the project %s, so its keys can only read and share what is there", worker, c.project)
		}
	}
	return nil
}

// mayWriteSandbox judges a PUT or a PATCH, and completes the row. Old is empty for a new sandbox, and patched nil for a PUT.
func (c caller) mayWriteSandbox(tx *catalog.Tx, old row, next *row, patched object) (err error) {
	if c.scopes == 0 {
		return nil
	}
	if next.Project, err = c.own(next.Project); err != nil {
		return err
	}
	shares := patched != nil && c.scopes&client.ScopeShare != 0
	for name := range patched {
		shares = shares && slices.Contains(sharedFields, name)
	}
	if !shares {
		// A row that is between two shared workers would take its target and ports to the next.
		err = c.mayPlace(tx, old.Worker, tx.LastWorker(next.ID), next.Worker)
	}
	if err == nil && c.project != "" {
		next.Labels, err = keepReserved(old.Labels, next.Labels)
	}
	return err
}

// keepReserved returns the next labels with the reserved ones of the old, and refuses any change of those.
func keepReserved(old, next string) (string, error) {
	reserved, labels := object{}, object{}
	_ = json.Unmarshal([]byte(old), &reserved) // each is an object, or empty
	_ = json.Unmarshal([]byte(next), &labels)
	maps.DeleteFunc(reserved, func(name string, _ json.RawMessage) bool { return !strings.HasPrefix(name, reservedLabels) })
	for name, value := range labels {
		if strings.HasPrefix(name, reservedLabels) && !bytes.Equal(value, reserved[name]) {
			return "", refuse(client.CodeForbidden, "labels: a project's key cannot write those that begin with %q", reservedLabels)
		}
	}
	given := len(labels)
	maps.Copy(labels, reserved)
	if len(labels) == given {
		return next, nil
	}
	var merged strings.Builder
	err := newEncoder(&merged).Encode(labels)
	return strings.TrimSpace(merged.String()), err
}

// host reads a custom host, unless it is another project's.
func (c caller) host(tx *catalog.Tx, name string) (catalog.Host, error) {
	h, err := tx.Host(name)
	if err == nil && !c.sees(h.Project) {
		return catalog.Host{}, catalog.ErrNotFound
	}
	return h, err
}

func (c caller) mayWriteHost(tx *catalog.Tx, name string) error {
	project, err := c.placer(tx)
	if err == nil && project != nil && !project.HasHost(name) {
		return refuse(client.CodeForbidden, "%s is not under the hosts of the project %s", name, c.project)
	}
	return err
}

func (c caller) putHost(tx *catalog.Tx, h catalog.Host) (err error) {
	if h.Project, err = c.own(h.Project); err != nil {
		return err
	}
	if old, err := tx.Host(h.Name); err == nil && !c.sees(old.Project) {
		return errHeld("name")
	}
	if err := c.mayWriteHost(tx, h.Name); err != nil {
		return err
	}
	return tx.PutHost(h)
}

func (c caller) deleteHost(tx *catalog.Tx, name string) error {
	if c.project != "" {
		if _, err := c.host(tx, name); err != nil {
			return err
		}
	}
	if err := c.mayWriteHost(tx, name); err != nil {
		return err
	}
	return tx.DeleteHost(name)
}

func (c caller) deleteLink(tx *catalog.Tx, hash string) error {
	if c.project != "" {
		if _, err := c.visibleLink(tx, hash); err != nil {
			return err
		}
	}
	return tx.DeleteLink(hash)
}

func errHeld(field string) error {
	return &catalog.ConflictError{Field: field, Reason: "belongs to another project; choose another"}
}

// inProject is a condition of SQL, with a final AND, that confines a listing to a project if one is given.
// It repeats the condition of the partial indexes, which SQLite needs in order to use them.
func inProject(project string) (condition string, args []any) {
	switch project {
	case "":
		return "", nil
	case catalog.DefaultProject:
		return "project = 'default' AND ", nil
	}
	return "project = ? AND project <> 'default' AND ", []any{project}
}

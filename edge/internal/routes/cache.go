// Package routes is the edge's bounded cache of the catalog. A hit runs no SQL,
// and the change feed says what to forget.
package routes

import (
	"errors"
	"sync/atomic"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
)

const (
	maxSandboxes = 1 << 16
	maxOthers    = 1 << 14 // each of apps, links, hosts and nodes
	// maxReadBack is how many changed sandboxes of one batch are read to learn
	// their apps. Beyond it, forgetting every app is cheaper.
	maxReadBack = 64
)

// A Cache is safe for concurrent use. Missing rows give catalog.ErrNotFound.
type Cache struct {
	reader *catalog.Reader
	epoch  atomic.Uint64

	sandboxes *memo[*catalog.Sandbox]
	apps      *memo[[]string] // ids that have been replicas; those that left are skipped on use
	links     *memo[catalog.Link]
	hosts     *memo[catalog.Host]
	nodes     *memo[catalog.Node]
	domains   *memo[*dialect.Table] // under one key
}

// New returns an empty Cache. It calls missed for each read of the catalog.
func New(reader *catalog.Reader, missed func()) *Cache {
	return &Cache{
		reader:    reader,
		sandboxes: newMemo(maxSandboxes, missed, reader.Sandbox),
		links:     newMemo(maxOthers, missed, reader.Link),
		hosts:     newMemo(maxOthers, missed, reader.Host),
		nodes:     newMemo(maxOthers, missed, reader.Node),
		apps: newMemo(maxOthers, missed, func(app string) (ids []string, err error) {
			rows, err := reader.Replicas(app)
			for _, row := range rows {
				ids = append(ids, row.ID)
			}
			return ids, err
		}),
		domains: newMemo(1, missed, func(string) (*dialect.Table, error) {
			rows, err := reader.Domains()
			return dialect.NewTable(rows), err
		}),
	}
}

// Sandbox returns a row by id.
func (c *Cache) Sandbox(id string) (*catalog.Sandbox, error) { return c.sandboxes.get(id) }

// Link returns a link by the hash of its token.
func (c *Cache) Link(hash string) (catalog.Link, error) { return c.links.get(hash) }

// Host returns a custom host by name.
func (c *Cache) Host(name string) (catalog.Host, error) { return c.hosts.get(name) }

// Node returns a current member by name.
func (c *Cache) Node(name string) (catalog.Node, error) { return c.nodes.get(name) }

// Domains returns the mesh's domains. With an error, the table is empty.
func (c *Cache) Domains() (*dialect.Table, error) { return c.domains.get("") }

// Replicas returns an app's sandboxes, at least one.
func (c *Cache) Replicas(app string) ([]*catalog.Sandbox, error) {
	ids, err := c.apps.get(app)
	if err != nil {
		return nil, err
	}
	rows := make([]*catalog.Sandbox, 0, len(ids))
	for _, id := range ids {
		switch row, err := c.Sandbox(id); {
		case err == nil && row.Access.App == app:
			rows = append(rows, row)
		case err != nil && !errors.Is(err, catalog.ErrNotFound):
			return nil, err
		}
	}
	if len(rows) == 0 {
		return nil, catalog.ErrNotFound
	}
	return rows, nil
}

// Epoch rises each time that Apply has forgotten something.
func (c *Cache) Epoch() uint64 { return c.epoch.Load() }

// Apply forgets the rows that have changed.
func (c *Cache) Apply(changes []catalog.Change) {
	defer c.epoch.Add(1)
	var written []string
	for _, change := range changes {
		switch change.Table {
		case catalog.Everything:
			c.sandboxes.clear()
			c.apps.clear()
			c.links.clear()
			c.hosts.clear()
			c.nodes.clear()
			c.domains.clear()
		case catalog.Sandboxes:
			c.sandboxes.forget(change.Key)
			if !change.Deleted {
				written = append(written, change.Key)
			}
		case catalog.Links:
			c.links.forget(change.Key)
		case catalog.Hosts:
			c.hosts.forget(change.Key)
		case catalog.Nodes:
			c.nodes.forget(change.Key)
		case catalog.Domains:
			c.domains.clear()
		}
	}
	c.forgetApps(written)
}

// forgetApps forgets the apps that the written sandboxes may have joined.
func (c *Cache) forgetApps(written []string) {
	if len(written) > maxReadBack {
		c.apps.clear()
		return
	}
	if c.apps.empty() {
		return
	}
	for _, id := range written {
		switch row, err := c.reader.Sandbox(id); {
		case err == nil:
			c.apps.forget(row.Access.App)
		case !errors.Is(err, catalog.ErrNotFound):
			c.apps.clear()
		}
	}
}

// Package routes is the edge's bounded cache of the catalog. A hit runs no SQL,
// and the change feed says what to forget.
//
// An answer is a row, [catalog.ErrNotFound], or another error, which means that the cache
// does not know. A catalog that has not synced, or was lost and is being refilled, lacks rows
// that exist. It therefore gives [catalog.ErrNotReady], and never passes for a deletion.
package routes

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"strings"
	"sync/atomic"

	"github.com/sandmesh/sandmesh/catalog"
)

const (
	maxSandboxes = 1 << 16
	maxOthers    = 1 << 14 // each of links, hosts, nodes and projects

	// MaxKey is the length of the longest host name, and no row has a longer key.
	// Strangers choose keys, and a Host header may have 64 KiB.
	MaxKey = 253
)

// A Digest is the SHA-256 of a token. The catalog spells it in hex.
type Digest [sha256.Size]byte

// ParseDigest reads the catalog's spelling.
func ParseDigest(text string) (d Digest, ok bool) {
	if len(text) != hex.EncodedLen(len(d)) {
		return d, false
	}
	_, err := hex.Decode(d[:], []byte(text))
	return d, err == nil
}

// A Cache is safe for concurrent use. It keeps no key that it is given, so a key may be a view of a buffer.
type Cache struct {
	reader *catalog.Reader
	missed func()
	failed chan error
	ready  atomic.Bool
	epoch  atomic.Uint64

	sandboxes *Memo[string, *catalog.Sandbox]
	links     *Memo[Digest, catalog.Link]
	hosts     *Memo[string, *catalog.Host]
	nodes     *Memo[string, catalog.Node]
	projects  *Memo[string, *Project]
	domains   *Memo[struct{}, *Domains]
	owners    *Memo[struct{}, HostOwners]
}

// New returns an empty Cache, which is not ready until CheckReady finds the catalog so. It calls missed for each read.
func New(reader *catalog.Reader, missed func()) *Cache {
	c := &Cache{reader: reader, missed: missed, failed: make(chan error, 1)}
	c.sandboxes = NewMemo(maxSandboxes, strings.Clone, whileReady(c, func(id string) (*catalog.Sandbox, error) {
		row, err := reader.Sandbox(id)
		if err == nil {
			slim(row)
		}
		return row, err
	}))
	c.nodes = NewMemo(maxOthers, strings.Clone, whileReady(c, reader.Node))
	c.links = NewMemo(maxOthers, nil, whileReady(c, func(d Digest) (catalog.Link, error) {
		return reader.Link(hex.EncodeToString(d[:]))
	}))
	c.hosts = NewMemo(maxOthers, strings.Clone, whileReady(c, func(name string) (*catalog.Host, error) {
		host, err := reader.Host(name)
		return &host, err
	}))
	c.projects = NewMemo(maxOthers, strings.Clone, whileReady(c, func(name string) (*Project, error) {
		project, err := reader.Project(name)
		return newProject(project), err
	}))
	c.domains = NewMemo(1, nil, whileReady(c, func(struct{}) (*Domains, error) {
		rows, err := reader.Domains()
		return NewDomains(rows), err
	}))
	c.owners = NewMemo(1, nil, whileReady(c, func(struct{}) (HostOwners, error) {
		rows, err := reader.Hosts()
		return newHostOwners(rows), err
	}))
	return c
}

// slim drops the labels, which may be many times the rest of a row and decide nothing here.
func slim(row *catalog.Sandbox) { row.Settings.Labels = "" }

// whileReady makes a read count only if the catalog was ready both before and after it.
// The file may have been replaced by an empty one that the change feed has yet to tell of.
func whileReady[K, V any](c *Cache, read func(K) (V, error)) func(K) (V, error) {
	return func(key K) (none V, _ error) {
		if !c.ready.Load() {
			return none, c.fail(catalog.ErrNotReady)
		}
		c.missed()
		value, err := read(key)
		if err != nil && !errors.Is(err, catalog.ErrNotFound) {
			return none, c.fail(err)
		}
		switch ready, failure := c.reader.Ready(); {
		case failure != nil:
			return none, c.fail(failure)
		case !ready:
			return none, c.fail(catalog.ErrNotReady)
		case err != nil:
			return none, err
		}
		return value, nil
	}
}

func (c *Cache) fail(err error) error {
	select {
	case c.failed <- err:
	default:
	}
	return err
}

// Failed delivers an error once any number of look-ups have failed since the last one was received.
func (c *Cache) Failed() <-chan error { return c.failed }

// Ready reports whether the catalog was ready when it could last be asked.
func (c *Cache) Ready() bool { return c.ready.Load() }

// CheckReady asks the catalog. The last answer stands while the file cannot be read, as the cache still holds routes.
func (c *Cache) CheckReady() {
	ready, err := c.reader.Ready()
	if err != nil {
		_ = c.fail(err) // which Failed delivers
		return
	}
	c.ready.Store(ready)
}

// Sandbox returns a row by id.
func (c *Cache) Sandbox(id string) (*catalog.Sandbox, error) {
	if len(id) > MaxKey {
		return nil, catalog.ErrNotFound
	}
	return c.sandboxes.Get(id)
}

// Link returns a link by the digest of its token.
func (c *Cache) Link(token Digest) (catalog.Link, error) { return c.links.Get(token) }

// Host returns a custom host by name.
func (c *Cache) Host(name string) (*catalog.Host, error) {
	if len(name) > MaxKey {
		return nil, catalog.ErrNotFound
	}
	return c.hosts.Get(name)
}

// Project returns a project by name.
func (c *Cache) Project(name string) (*Project, error) { return c.projects.Get(name) }

// Node returns a current member by name.
func (c *Cache) Node(name string) (catalog.Node, error) { return c.nodes.Get(name) }

// Domains returns the mesh's domains.
func (c *Cache) Domains() (*Domains, error) { return c.domains.Get(struct{}{}) }

// ReadReplicas reads an app's sandboxes, and does not remember them.
func (c *Cache) ReadReplicas(app string) ([]*catalog.Sandbox, error) {
	rows, err := whileReady(c, c.reader.Replicas)(app)
	for _, row := range rows {
		slim(row)
	}
	return rows, err
}

// ReadSandbox reads a row, and does not remember it.
func (c *Cache) ReadSandbox(id string) (*catalog.Sandbox, error) {
	return whileReady(c, c.reader.Sandbox)(id)
}

// ReadByToken reads the sandboxes that have an SSH port and the given token, and does not remember them.
func (c *Cache) ReadByToken(token Digest) ([]*catalog.Sandbox, error) {
	return whileReady(c, c.reader.ByToken)(hex.EncodeToString(token[:]))
}

// Epoch rises each time that Apply has forgotten something. Whoever sees
// the same epoch before and after some work has missed no change meanwhile.
func (c *Cache) Epoch() uint64 { return c.epoch.Load() }

// Apply forgets the rows that have changed.
func (c *Cache) Apply(changes []catalog.Change) {
	defer c.epoch.Add(1)
	if !c.Ready() {
		c.CheckReady()
	}
	for _, change := range changes {
		switch change.Table {
		case catalog.Everything:
			c.CheckReady()
			c.sandboxes.Clear()
			c.links.Clear()
			c.hosts.Clear()
			c.owners.Clear()
			c.nodes.Clear()
			c.projects.Clear()
			c.domains.Clear()
		case catalog.Sandboxes:
			c.sandboxes.Forget(change.Key)
		case catalog.Links:
			token, _ := ParseDigest(change.Key) // no other key is ever remembered
			c.links.Forget(token)
		case catalog.Hosts:
			c.hosts.Forget(change.Key)
			c.owners.Clear()
		case catalog.Projects:
			c.projects.Forget(change.Key)
		case catalog.Nodes:
			c.nodes.Forget(change.Key)
		case catalog.Domains:
			c.domains.Clear()
		}
	}
}

package catalog

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// A Result says what a transaction did.
type Result struct {
	Answers []Answer // of Exec and Query: one for each statement
	Stamps  []Stamp  // a node that has seen these shows the rows that were put or deleted, changed or not
	Workers []string // the workers of those sandboxes, before and after
	Cursor  int64    // the feed holds the transaction's changes up to here
}

// A Tx reads and writes the four public tables. It lasts as long as the call that it was passed to.
type Tx struct{ t *txn }

// Update calls fn once, and returns when all its writes are on disk; if fn
// fails, none is made. Many calls share one commit, so fn must not block.
func (s *Store) Update(ctx context.Context, fn func(*Tx) error) (Result, error) {
	return s.submit(ctx, &job{run: func(t *txn) error {
		if err := t.mayWriteRoutes(); err != nil {
			return err
		}
		return fn(&Tx{t})
	}})
}

// Sandbox reads a sandbox.
func (tx *Tx) Sandbox(id string) (SandboxRow, error) {
	return get(&tx.t.view, Sandboxes, id, sandboxRowOf)
}

// PutSandbox inserts or replaces a sandbox, and returns it as stored. A part
// is written only if it changed, or if one of its columns is named.
func (tx *Tx) PutSandbox(c SandboxRow, named ...string) (SandboxRow, error) {
	r, err := tx.t.putSandbox(c, named)
	if err = cmp.Or(tx.t.err, err); err != nil {
		return SandboxRow{}, err
	}
	return sandboxRowOf(r), nil
}

// DeleteSandbox ends a sandbox's life, and its links with it.
func (tx *Tx) DeleteSandbox(id string) error { return tx.t.delete(Sandboxes, id) }

// Domain reads a domain.
func (tx *Tx) Domain(name string) (Domain, error) { return get(&tx.t.view, Domains, name, domainOf) }

// PutDomain inserts or replaces a domain. An empty dialect is native.
func (tx *Tx) PutDomain(d Domain) error { return tx.t.putDomain(d) }

// DeleteDomain removes a domain. Its sandboxes stay, with no URL.
func (tx *Tx) DeleteDomain(name string) error { return tx.t.delete(Domains, name) }

// Host reads a custom host name.
func (tx *Tx) Host(name string) (Host, error) { return get(&tx.t.view, Hosts, name, hostOf) }

// PutHost inserts or replaces a custom host name.
func (tx *Tx) PutHost(h Host) error { return tx.t.putHost(h) }

// DeleteHost removes a custom host name.
func (tx *Tx) DeleteHost(name string) error { return tx.t.delete(Hosts, name) }

// Link reads a link.
func (tx *Tx) Link(tokenSHA256 string) (Link, error) { return tx.t.link(tokenSHA256) }

// PutLink inserts or replaces a link to the present life of its sandbox; l.Life is ignored.
func (tx *Tx) PutLink(l Link) error { return tx.t.putLink(l) }

// DeleteLink revokes a link.
func (tx *Tx) DeleteLink(tokenSHA256 string) error { return tx.t.delete(Links, tokenSHA256) }

func (t *txn) mayWriteRoutes() error {
	switch {
	case t.store.self.ReadOnly:
		return ErrReadOnly
	case !t.ready:
		return ErrNotReady
	}
	return nil
}

// live returns the row, or nil for a tombstone.
func (h held) live() *row.Row {
	if h.Live() {
		return h.Row
	}
	return nil
}

func (t *txn) putSandbox(c SandboxRow, named []string) (*row.Row, error) {
	was := t.load(Sandboxes, c.ID)
	c.normalize()
	if first, ok := t.naming.domain(""); ok && c.Domain == "" {
		c.Domain = first.Name
	}
	var err error
	if c.Generation, err = generationFor(was.live(), &c); err != nil {
		return nil, err
	}
	ports, err := c.check()
	if err != nil {
		return nil, err
	}
	if err := t.checkAtPublish(was, &c); err != nil {
		return nil, err
	}
	var force [sandboxParts]bool
	for _, column := range named {
		if part, ok := partOf(column); ok {
			force[part] = true
		}
	}
	stamp := t.nextStamp(was.Row)
	return t.write(Sandboxes, c.ID, was, stamp, c.parts(was.live(), ports, stamp), force[:])
}

// checkAtPublish makes the checks that only the writing node makes, on the values
// that change. They catch mistakes early; a row that fails them is still valid.
func (t *txn) checkAtPublish(was held, c *SandboxRow) error {
	var old SandboxRow
	if was.served() {
		old = columnsOf(was.Row)
	}
	var f faults
	domain, known := t.naming.domain(c.Domain)
	if c.Domain != old.Domain || old.ID == "" {
		if !known && len(t.naming.domains) > 0 && !t.lenient {
			f.add("domain", fmt.Sprintf("%s is not in the domains table; add it there first", c.Domain))
		}
		f.add("id", check.Spelling(domain.Dialect, c.ID))
	}
	if c.Domain != old.Domain || c.App != old.App {
		f.add("app", check.Spelling(domain.Dialect, c.App))
	}
	for i, line := range c.SSHKeys {
		if t.lenient || slices.Contains(old.SSHKeys, line) {
			continue
		}
		if _, _, _, _, err := ssh.ParseAuthorizedKey([]byte(line)); err != nil {
			f.add("ssh_keys", fmt.Sprintf("entry %d is no authorized_keys line; give the content of a .pub file", i+1))
		}
	}
	return f.err
}

func (t *txn) putDomain(d Domain) error {
	d.Dialect = cmp.Or(d.Dialect, "native")
	if err := d.check(); err != nil {
		return err
	}
	if err := t.checkDialect(d); err != nil {
		return err
	}
	return t.putFields(Domains, d.Name, d.encode)
}

// checkDialect refuses a new dialect that cannot spell a sandbox which the domain already serves.
func (t *txn) checkDialect(d Domain) (err error) {
	if was, _ := t.naming.domain(d.Name); was.Dialect == d.Dialect || t.lenient || check.Spelling(d.Dialect, "1-a") == "" {
		return nil // no dialect refuses other names and takes that one
	}
	first, _ := t.naming.domain("")
	t.while(`SELECT id, app FROM sandboxes WHERE coalesce(domain, ?) = ? AND (id GLOB '*-*' OR app GLOB '*-*')`, func(s *sqlite.Stmt) bool {
		if id := s.Text(0); check.Spelling(d.Dialect, id)+check.Spelling(d.Dialect, s.Text(1)) != "" {
			err = &FieldError{"dialect", fmt.Sprintf("%s cannot spell the id or app of the sandbox %s; delete it, or move it to another domain", d.Dialect, id)}
		}
		return err == nil
	}, cmp.Or(first.Name, d.Name), d.Name)
	return err
}

func (t *txn) putHost(h Host) error {
	if err := h.check(); err != nil {
		return err
	}
	return t.putFields(Hosts, h.Name, h.encode)
}

func (t *txn) putLink(l Link) error {
	if err := l.check(); err != nil {
		return err
	}
	sandbox := t.load(Sandboxes, l.Sandbox)
	if !sandbox.served() {
		return cmp.Or[error](t.err, &FieldError{"sandbox", "no such sandbox"})
	}
	l.Life = Stamp(sandbox.Life)
	return t.putFields(Links, l.TokenSHA256, l.encode)
}

// putFields writes a row of one part.
func (t *txn) putFields(table Table, key string, set func(*row.Fields)) error {
	was := t.load(table, key)
	fields := was.live().Fields(0)
	set(&fields)
	_, err := t.write(table, key, was, t.nextStamp(was.Row), []row.Part{{Value: fields.Encode()}}, []bool{false})
	return err
}

// write stamps the parts that differ from was or are forced, and returns the row that results.
func (t *txn) write(table Table, key string, was held, stamp row.Stamp, parts []row.Part, force []bool) (*row.Row, error) {
	now := &row.Row{Table: uint8(table), Key: key, Life: stamp}
	var old []row.Part
	if was.Live() {
		now.Life, old = was.Life, was.Parts
	}
	changed := false
	for i := range parts {
		if i < len(old) && !force[i] && old[i].Rank == parts[i].Rank && old[i].Value == parts[i].Value {
			parts[i].Stamp = old[i].Stamp
		} else {
			parts[i].Stamp, changed = stamp, true
		}
	}
	if !changed {
		t.unchanged(was)
		return was.Row, t.err
	}
	now.Parts = append(parts, old[min(len(old), len(parts)):]...)
	return now, t.originate(was, now)
}

func (t *txn) delete(table Table, key string) error {
	was := t.load(table, key)
	if !was.Live() {
		return cmp.Or(t.err, ErrNotFound)
	}
	if table == Sandboxes && t.hasLinks {
		for _, link := range t.owned(Links, key) {
			// A link to a later life that has not arrived here is left alone.
			if !linkOf(link).Life.After(Stamp(was.Life)) {
				if err := t.delete(Links, link.Key); err != nil {
					return err
				}
			}
		}
	}
	return t.originate(was, &row.Row{Table: uint8(table), Key: key, Life: was.Life, Ended: t.nextStamp(was.Row)})
}

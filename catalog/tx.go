package catalog

import (
	"cmp"
	"context"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
)

// A Writer makes typed writes to the public tables.
type Writer struct{ tables *tables }

// A Result says what a transaction did.
type Result struct {
	Answers []Answer // of Exec and Query: one for each statement
	Stamps  []Stamp  // a node that has seen these shows the rows that were put or deleted, changed or not
	Workers []string // the workers of those sandboxes, before and after
	Cursor  int64    // the feed holds the transaction's changes up to here

	Versions  map[string]string // the ETag of each sandbox that was put, changed or not, by id
	Moved     bool              // one of them has left a worker, by this write or by one that it repeats
	Displaced []string          // the sandboxes whose targets they took
}

// Update calls fn once, and returns when all its writes are on disk; if fn
// fails, none is made. Many calls share one commit, so fn must not block.
func (w *Writer) Update(ctx context.Context, fn func(*Tx) error) (Result, error) {
	return new(journal).run(ctx, w.tables, false, func(t txn) error { return runTx(t, fn) })
}

// A Tx reads and writes the public tables. It lasts as long as the call that it was passed to.
//
// Writes that share a commit need a savepoint each, in case their call fails afterwards, and that is
// a tenth of what a put costs. But nearly every call ends with its put. So a put is stored
// only when the Tx is next used, or once the call has succeeded and needs no savepoint.
type Tx struct {
	t        txn // to be reached through [Tx.txn]
	unstored *sandboxPut
}

func runTx(t txn, fn func(*Tx) error) error {
	tx := &Tx{t: t}
	if err := fn(tx); err != nil {
		return err
	}
	t.Finish()
	return tx.txn().Err
}

// txn returns the transaction, with all that was put so far stored in it.
func (tx *Tx) txn() txn {
	if put := tx.unstored; put != nil {
		tx.unstored = nil
		put.store(tx.t)
	}
	return tx.t
}

func (tx *Tx) view() *engine.View { return &tx.txn().View }

// Sandbox reads a sandbox.
func (tx *Tx) Sandbox(id string) (SandboxRow, error) {
	return get(tx.view(), Sandboxes, id, sandboxRowOf)
}

// LastWorker returns the worker that a sandbox named last, if it names none at present, or else "".
func (tx *Tx) LastWorker(id string) string {
	return tx.txn().Load(Sandboxes, id).LiveRow().Fields(placementPart).At[fieldLastWorker]
}

// PutSandbox inserts or replaces a sandbox, and returns it as stored. A part
// is written only if it changed, or if one of its columns is named.
func (tx *Tx) PutSandbox(c SandboxRow, named ...string) (SandboxRow, error) {
	t := tx.txn()
	put, err := prepareSandbox(t, &c, named)
	if err = cmp.Or(t.Err, err); err != nil {
		return SandboxRow{}, err
	}
	tx.unstored = put
	stored := c
	stored.ETag, stored.Life, stored.SSHKeys = t.tables.journal.versions[c.ID], LifeName(put.now.Life), slices.Clone(c.SSHKeys)
	return stored, nil
}

// Displace ends a sandbox's claim on a target port, as a rival's claim would.
func (tx *Tx) Displace(id string, loss Loss) error {
	t := tx.txn()
	was := t.Load(Sandboxes, id)
	if !was.Served() {
		return cmp.Or(t.Err, ErrNotFound)
	}
	if reason := optional(check.ID)(loss.Rival); reason != "" {
		return &FieldError{"rival", reason}
	}
	if loser := sandboxOf(was.Row); !loser.Displaced(loss.Port) {
		return displace(t, loser, []uint16{loss.Port}, loss.Rival)
	}
	return nil
}

// DeleteSandbox ends a sandbox's life, and its links with it.
func (tx *Tx) DeleteSandbox(id string) error { return deleteRow(tx.txn(), Sandboxes, id) }

// Domain reads a domain.
func (tx *Tx) Domain(name string) (Domain, error) { return get(tx.view(), Domains, name, domainOf) }

// PutDomain inserts or replaces a domain. An empty dialect is native.
func (tx *Tx) PutDomain(d Domain) error { return putDomain(tx.txn(), d) }

// DeleteDomain removes a domain, unless sandboxes are served under it.
func (tx *Tx) DeleteDomain(name string) error {
	if err := checkUnused(tx.txn(), name); err != nil {
		return err
	}
	return tx.ForceDeleteDomain(name)
}

// ForceDeleteDomain removes a domain. Its sandboxes stay, with no URL.
func (tx *Tx) ForceDeleteDomain(name string) error { return deleteRow(tx.txn(), Domains, name) }

// Host reads a custom host name.
func (tx *Tx) Host(name string) (Host, error) { return get(tx.view(), Hosts, name, hostOf) }

// PutHost inserts or replaces a custom host name.
func (tx *Tx) PutHost(h Host) error { return putHost(tx.txn(), h) }

// DeleteHost removes a custom host name.
func (tx *Tx) DeleteHost(name string) error { return deleteRow(tx.txn(), Hosts, name) }

// Link reads a link.
func (tx *Tx) Link(tokenSHA256 string) (Link, error) { return readLink(tx.view(), tokenSHA256) }

// PutLink inserts or replaces a link to the present life of its sandbox; l.Life is ignored.
func (tx *Tx) PutLink(l Link) error { return putLink(tx.txn(), l) }

// DeleteLink revokes a link.
func (tx *Tx) DeleteLink(tokenSHA256 string) error { return deleteRow(tx.txn(), Links, tokenSHA256) }

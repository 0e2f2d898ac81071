package catalog

import (
	"errors"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// drain turns what SQL wrote to the public tables into replicated writes: it
// compares each logged row with its last replicated value.
//
// A row can pass the schema's constraints and still be refused here. That
// fails the transaction, unless another program has already committed it:
// then the drain is lenient, and puts the last replicated value back.
func (t *txn) drain(lenient bool) error {
	if t.number(`SELECT 1 FROM _log LIMIT 1`) == 0 {
		return t.err
	}
	t.draining, t.lenient = true, lenient
	defer func() { t.draining, t.lenient, t.keepPublic = false, false, false }()

	var refusal error
	pass := func(query string, drain func(Table, string) error) {
		t.while(query, func(s *sqlite.Stmt) bool {
			table, key := Table(s.Int(0)), s.Text(1)
			err := t.mayWriteRoutes()
			if err == nil {
				err = drain(table, key)
			}
			switch {
			case err == nil || errors.Is(err, ErrNotFound):
			case lenient:
				t.revert(table, key, err)
			default:
				refusal = err
			}
			return refusal == nil && t.err == nil
		})
	}
	// Deletes go first, so that DELETE and then INSERT begins a new life. The
	// public row is by then the new one, and must stay.
	t.keepPublic = true
	pass(`SELECT DISTINCT tbl, key FROM _log WHERE deleted ORDER BY tbl DESC, key`, t.delete)
	t.keepPublic = false
	if refusal == nil {
		// Domains come before the sandboxes that name them, and those before their links.
		pass(`SELECT DISTINCT tbl, key FROM _log WHERE NOT deleted ORDER BY tbl <> 2, tbl, key`, t.drainRow)
	}
	t.exec(`DELETE FROM _log`)
	if t.err != nil {
		return t.err
	}
	return refusal
}

func (t *txn) revert(table Table, key string, why error) {
	t.store.metrics.refused("reverted_row")
	t.store.log.Error("a row written to the file was refused and undone", "key", key, "err", why)
	t.hide(table, key)
	if h := t.load(table, key); h.served() {
		t.show(h, h.Row)
	}
}

// drainRow replicates a public row, if it is still there.
func (t *txn) drainRow(table Table, key string) error {
	put := func() error { return nil }
	switch table {
	case Sandboxes:
		t.each(`SELECT `+sandboxColumns+` FROM sandboxes WHERE id = ?`, func(s *sqlite.Stmt) {
			c, err := scanSandbox(s)
			if put = func() error { return err }; err == nil {
				put = func() error { return t.drainSandbox(c) }
			}
		}, key)
	case Domains:
		t.each(`SELECT dialect, origins FROM domains WHERE name = ?`, func(s *sqlite.Stmt) {
			origins, reason := check.Lines(check.Compact(s.Text(1)))
			d := Domain{Name: key, Dialect: s.Text(0), Origins: origins}
			if put = func() error { return &FieldError{"origins", reason} }; reason == "" {
				put = func() error { return t.putDomain(d) }
			}
		}, key)
	case Hosts:
		t.each(`SELECT sandbox, app, port FROM hosts WHERE name = ?`, func(s *sqlite.Stmt) {
			h := Host{Name: key, Sandbox: s.Text(0), App: s.Text(1), Port: portOf(s.Int(2))}
			put = func() error { return t.putHost(h) }
		}, key)
	case Links:
		t.each(`SELECT sandbox, port, expires FROM links WHERE token_sha256 = ?`, func(s *sqlite.Stmt) {
			l := Link{TokenSHA256: key, Sandbox: s.Text(0), Port: portOf(s.Int(1)), Expires: time.UnixMilli(s.Int(2))}
			put = func() error { return t.putLink(l) }
		}, key)
	}
	return put() // only now, since it rewrites the row that was being read
}

func scanSandbox(s *sqlite.Stmt) (SandboxRow, error) {
	var f faults
	keys, reason := check.Lines(check.Compact(s.Text(9)))
	f.add("ssh_keys", reason)
	return SandboxRow{
		ID: s.Text(0), Worker: s.Text(1), Target: s.Text(2), State: s.Text(3), Generation: s.Int(4),
		Ports: s.Text(5), AllPorts: s.Bool(6), Access: s.Text(7), TokenSHA256: s.Text(8), SSHKeys: keys,
		Domain: s.Text(10), App: s.Text(11),
		IdleTimeout: s.Int(12), Wake: s.Bool(13), MaxConnections: s.Int(14), Labels: s.Text(15),
	}, f.err
}

func (t *txn) drainSandbox(c SandboxRow) error {
	if c.Generation == 1 { // the column's default, which a REPLACE puts back
		c.Generation = 0
	}
	_, err := t.putSandbox(c, nil)
	if errors.Is(err, ErrGenerationLowered) && t.lenient {
		c.Generation = 0
		_, err = t.putSandbox(c, nil)
	}
	return err
}

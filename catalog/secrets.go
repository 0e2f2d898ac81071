package catalog

import (
	"cmp"
	"fmt"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// MaxSecrets bounds the secrets of one project. Like every quota, it is soft.
const MaxSecrets = 1000

// SecretKey is the key of an [EgressSecretRecord].
func SecretKey(project, name string) string { return project + "/" + name }

// PutSecret stores what package secrets has sealed.
func (tx *Tx) PutSecret(project, name string, sealed []byte) error {
	t, key := tx.txn(), recordKey(EgressSecretRecord, SecretKey(project, name))
	if err := cmp.Or(mayAuthor(t.tables.self, EgressSecretRecord), requireLevel(&t.View, Level2, "a secret")); err != nil {
		return err
	}
	if _, err := requireProject(t, project); err != nil {
		return err
	}
	from := recordKey(EgressSecretRecord, SecretKey(project, ""))
	if t.Number(`SELECT count(*) FROM _rows WHERE tbl = 6 AND key >= ? AND key < ? AND key <> ? AND state = 0`, from, from+"\xff", key) >= MaxSecrets {
		return &ConflictError{"name", fmt.Sprintf("the project %s has its limit of %d secrets; delete one", project, MaxSecrets)}
	}
	reportUsers(t, project, name)
	return putSigned(t, Records, key, string(sealed))
}

// DeleteSecret removes a secret, even if policies name it.
func (tx *Tx) DeleteSecret(project, name string) error {
	t, key := tx.txn(), recordKey(EgressSecretRecord, SecretKey(project, name))
	if err := mayAuthor(t.tables.self, EgressSecretRecord); err != nil {
		return err
	}
	if !t.Load(Records, key).Live() {
		return cmp.Or(t.Err, ErrNotFound)
	}
	reportUsers(t, project, name)
	return putSigned(t, Records, key)
}

// reportUsers has a wait for the write cover the workers whose sandboxes may name a secret.
func reportUsers(t txn, project, name string) {
	var workers []string
	t.Each(`SELECT DISTINCT worker FROM sandboxes INDEXED BY _sandboxes_with_secrets
		WHERE project = ? AND instr(egress, '"secrets"') AND instr(egress, ?) AND worker IS NOT NULL`,
		func(s *sqlite.Stmt) { workers = append(workers, s.Text(0)) }, project, `"`+name+`"`)
	t.Report(workers)
}

// Secrets reads a page of up to limit records of the secrets whose keys follow after: a project's, or with "" all.
// It reports whether more follow.
func (r *Reader) Secrets(project, after string, limit int) (page []Record, more bool, err error) {
	err = r.pool.Read(func(v *engine.View) error {
		page, more = readSecrets(v, project, after, limit)
		return nil
	})
	return page, more, err
}

func readSecrets(v *engine.View, project, after string, limit int) (page []Record, more bool) {
	from := recordKey(EgressSecretRecord, "")
	if project != "" {
		from += SecretKey(project, "")
	}
	rows, more := pageOf(v, limit, `SELECT data FROM _rows WHERE tbl = 6 AND key > ? AND key < ? AND state = 0 ORDER BY key`,
		max(from, recordKey(EgressSecretRecord, after)), from+"\xff")
	return convert(rows, recordOf), more
}

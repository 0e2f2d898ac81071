package play

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"modernc.org/sqlite"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

// The faults in this file are done to a node's catalog, as an operator or a thief would do them.

func (p *player) catalogOf(node int) string { return p.world.Dir(node).Path(datadir.CatalogFile) }

func (p *player) wipe(_ context.Context, node int) error {
	for _, suffix := range []string{"", "-wal", "-shm"} {
		if err := os.RemoveAll(p.catalogOf(node) + suffix); err != nil {
			return err
		}
	}
	return nil
}

// inflateVector has a dead node's vector claim writes that it lacks, and many that nobody has made yet.
func (p *player) inflateVector(ctx context.Context, node int) error {
	const firstMillion = `x'0100bf843d'` // as varints: one span, no gap before it, and its length less one
	db, err := sql.Open("sqlite", p.catalogOf(node))
	if err != nil {
		return err
	}
	defer db.Close()
	_, err = db.ExecContext(ctx, "UPDATE _origins SET seen = "+firstMillion)
	return err
}

// hideRecords takes the mesh's keys and certificates out of a running node's file. Its vector, and the
// sums that it keeps in memory, go on claiming them, so each of its syncs says that there are none to send.
//
// The level stays. A writer without it would misplace routes, which any writer can do without lying.
func (p *player) hideRecords(ctx context.Context, node int) error {
	db, err := sql.Open("sqlite", p.catalogOf(node)+"?_pragma=busy_timeout(5000)")
	if err != nil {
		return err
	}
	defer db.Close()
	_, err = db.ExecContext(ctx, "DELETE FROM _rows WHERE tbl = ? AND key NOT LIKE 'level/%'", int(catalog.Records))
	return err
}

// noticeWithin is how long a node may take to set aside a catalog that was restored under it, once it is not frozen.
const noticeWithin = 5 * time.Second

// overwrite restores a running node's backup in place. What the node shows is not judged until it has had
// time to notice. If it has not by then, the checks find that its rows went back.
func (p *player) overwrite(ctx context.Context, step scenario.Step) error {
	p.note(Fault, "restore the backup of %s under the running node", step.Overwrite)
	node := p.Index(step.Overwrite)
	m, path := p.member(node), p.catalogOf(node)
	before, err := os.Stat(path)
	if err != nil {
		return p.tolerate(step, err)
	}
	m.overwrites.Add(1)
	m.looking <- struct{}{}
	err = restoreInPlace(ctx, p.world.BackupFile(node), path)
	if err == nil {
		unnoticed := eventually(ctx, max(0, p.auditor.thaws[node]-p.now())+noticeWithin, func() error {
			if now, err := os.Stat(path); err != nil || os.SameFile(before, now) {
				return errors.New("the file is still in use")
			}
			return nil
		})
		if unnoticed == nil {
			p.ledger.Forget(node)
		}
	}
	m.overwrites.Add(1)
	<-m.looking
	for _, id := range p.ledger.IDs() {
		p.look(m, id)
	}
	return p.tolerate(step, err)
}

// restoreInPlace does what the sqlite3 shell's .restore does, with the catalog in a backup.
func restoreInPlace(ctx context.Context, backup, path string) error {
	old := backup + ".db"
	defer os.Remove(old)
	if err := extractCatalog(backup, old); err != nil {
		return fmt.Errorf("read the backup: %w", err)
	}
	db, err := sql.Open("sqlite", path+"?_pragma=busy_timeout(1000)")
	if err != nil {
		return err
	}
	defer db.Close()
	conn, err := db.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	return conn.Raw(func(driver any) error {
		restore, err := driver.(interface {
			NewRestore(string) (*sqlite.Backup, error)
		}).NewRestore(old)
		if err != nil {
			return err
		}
		_, err = restore.Step(-1)
		return errors.Join(err, restore.Finish())
	})
}

func extractCatalog(backup, to string) error {
	file, err := os.Open(backup)
	if err != nil {
		return err
	}
	defer file.Close()
	zip, err := gzip.NewReader(file)
	if err != nil {
		return err
	}
	for files := tar.NewReader(zip); ; {
		header, err := files.Next()
		if err != nil {
			return err
		}
		if header.Name == datadir.CatalogFile {
			data, err := io.ReadAll(files)
			return errors.Join(err, os.WriteFile(to, data, 0o600))
		}
	}
}

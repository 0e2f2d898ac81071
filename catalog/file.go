package catalog

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/internal/schema"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/durable"
)

const (
	// The writer checks rows in Go. Its cache of 32 MiB grows only with use.
	writerSettings = `PRAGMA journal_mode = WAL; PRAGMA ignore_check_constraints = ON;
		PRAGMA cache_size = -32768; PRAGMA journal_size_limit = 33554432;`
	durableSettings  = `PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 4000;`
	volatileSettings = `PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = 64; PRAGMA cache_size = -96;`

	// A file up to this size is checked whole at each start. Damage to a larger one shows when it is read.
	maxCheckedSize = 16 << 20

	corruptSuffix = ".corrupt" // a damaged file is kept under this name
	damageSuffix  = ".damaged" // this file tells the next start that the running store found damage
)

func (s *Store) open(founder bool) error {
	var err error
	if why, readErr := os.ReadFile(s.path + damageSuffix); readErr == nil {
		err = fmt.Errorf("%w (%s)", ErrDamaged, why)
	} else {
		err = s.connect(founder)
	}
	if errors.Is(err, ErrDamaged) {
		s.recovered = "the catalog was corrupt and is refilled from the peers; the old file is " + s.path + corruptSuffix
		s.log.Error(s.recovered, "err", err)
		if err = moveAside(s.path, corruptSuffix); err == nil {
			err = s.connect(false)
		}
	}
	if err == nil && !s.ready {
		s.log.Info("the catalog is new, lost or restored: not ready until a peer has filled it")
	}
	return err
}

// moveAside renames a database with its WAL, so that another can take its place.
func moveAside(path, suffix string) error {
	err := errors.Join(
		unlessMissing(os.Rename(path, path+suffix)),
		unlessMissing(os.Remove(path+suffix+"-wal")),
		unlessMissing(os.Rename(path+"-wal", path+suffix+"-wal")),
		unlessMissing(os.Remove(path+"-shm")),
		unlessMissing(os.Remove(path+damageSuffix)),
	)
	return errors.Join(err, durable.SyncDir(filepath.Dir(path)))
}

func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (s *Store) connect(founder bool) (err error) {
	if info, err := os.Stat(s.path); errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0 {
		if _, err := os.Stat(s.path + "-wal"); err == nil && !founder && s.recovered == "" {
			s.recovered = "the catalog file was lost and is refilled from the peers"
			s.log.Error(s.recovered)
		}
		// Readers in other processes may hold a lost file's WAL open; the new file must not share it.
		err = errors.Join(unlessMissing(os.Remove(s.path)), unlessMissing(os.Remove(s.path+"-wal")), unlessMissing(os.Remove(s.path+"-shm")))
		if err != nil {
			return err
		}
	}
	if s.conn, err = sqlite.Open(s.path, sqlite.ReadWrite); err != nil {
		return storageError(err)
	}
	if err = storageError(s.prepareFile(founder)); err != nil {
		s.conn.Close()
		s.conn = nil
	}
	return err
}

func (s *Store) prepareFile(founder bool) (err error) {
	s.conn.SetTriggers(false)
	s.conn.KeepWAL()
	if err := s.conn.Script(`PRAGMA busy_timeout = 2000`); err != nil {
		return err
	}
	version, err := schema.Check(s.conn)
	if err != nil && !errors.Is(err, schema.ErrEmpty) {
		return err
	}
	settings := durableSettings + writerSettings
	if s.volatile {
		settings = `PRAGMA synchronous = OFF;` + writerSettings + volatileSettings
	}
	if err := s.conn.Script(settings); err != nil {
		return err
	}
	if s.file, err = os.Stat(s.path); err != nil {
		return err
	}
	if version > 0 && s.file.Size() <= maxCheckedSize {
		if err := verify(s.conn); err != nil {
			return err
		}
		if s.volatile {
			s.conn.Shrink()
		}
	}
	if version < schema.Version {
		if err := s.migrate(version, founder); err != nil {
			return err
		}
	}
	if err := s.conn.Script(`PRAGMA busy_timeout = 0`); err != nil {
		return err
	}
	return s.loadState(founder)
}

// verify reads every page of a file.
func verify(conn *sqlite.Conn) error {
	v := view{conn: conn}
	v.each(`PRAGMA quick_check(1)`, func(s *sqlite.Stmt) {
		if verdict := s.Text(0); verdict != "ok" {
			v.fail(fmt.Errorf("%w (%s)", ErrDamaged, strings.Join(strings.Fields(verdict), " ")))
		}
	})
	return v.err
}

func (s *Store) migrate(from int64, founder bool) error {
	v := view{conn: s.conn}
	if v.exec(`BEGIN IMMEDIATE`); v.err == nil {
		v.fail(schema.Migrate(s.conn, from))
	}
	if from == 0 {
		v.exec(`INSERT INTO _meta VALUES (1, ?, ?, ?, ?, 0, NULL, '')`, s.self.Mesh.ID.String(), newFeedID(), founder, s.self.ReadOnly)
	}
	v.exec(`COMMIT`)
	return v.err
}

func newFeedID() string { return strings.ToLower(rand.Text()[:12]) }

func (s *Store) loadState(founder bool) error {
	v := view{conn: s.conn}
	var mesh string
	var readOnly bool
	s.state = state{}
	v.each(`SELECT mesh, feed, ready, read_only, clock FROM _meta`, func(m *sqlite.Stmt) {
		mesh, s.feedID, s.ready, readOnly, s.clock = m.Text(0), m.Text(1), m.Bool(2), m.Bool(3), uint64(m.Int(4))
	})
	s.seen, s.floor = v.vectors()
	s.cursor, s.naming = v.lastCursor(), v.readNaming()
	s.hasLinks = v.number(`SELECT 1 FROM _rows WHERE tbl = 4 LIMIT 1`) != 0
	stale := v.rows(`SELECT data FROM _rows INDEXED BY _rows_unserved WHERE state = 2`)
	switch {
	case v.err != nil:
		return v.err
	case mesh == "":
		return fmt.Errorf("%w (_meta is empty)", ErrDamaged)
	case mesh != s.self.Mesh.ID.String():
		return errors.New("the catalog belongs to another mesh; move it away, and this node refills from its peers")
	}
	s.head, s.digest = Stamp{Origin: s.origin}, [16]byte{}
	s.count = vector.Vector(nil).Lacks(s.seen)
	for o, spans := range s.seen {
		s.digest.Toggle(o, spans)
	}
	if readOnly == s.self.ReadOnly && len(stale) == 0 && (s.ready || !founder) {
		return nil
	}
	_, err := s.submit(context.Background(), &job{run: func(t *txn) error {
		t.exec(`UPDATE _meta SET read_only = ?`, s.self.ReadOnly)
		if founder {
			t.becomeReady()
		}
		for _, r := range stale { // this build may accept what the last one did not
			if h := t.load(Table(r.Table), r.Key); h.Live() {
				t.save(h, h.Row, string(h.Append(nil)))
			}
		}
		return nil
	}})
	if errors.Is(err, ErrDiskFull) || errors.Is(err, ErrLocked) {
		return nil // serving matters more, and the next start tries again
	}
	return err
}

// checkFile notices that the file was deleted or replaced under the store.
func (s *Store) checkFile() {
	info, err := os.Stat(s.path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(info, s.file) {
		s.stop(fmt.Errorf("%w (%s was deleted or replaced)", ErrDamaged, s.path))
	}
}

// noteDamage ends Run if err says that the file is corrupt, and leaves word for the next start.
func (s *Store) noteDamage(err error) {
	if errors.Is(err, ErrDamaged) && s.feedID != "" {
		s.stop(errors.Join(err, os.WriteFile(s.path+damageSuffix, []byte("found while running"), 0o600)))
	}
}

func (s *Store) stop(err error) {
	select {
	case s.damaged <- err:
	default:
	}
}

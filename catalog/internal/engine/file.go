package engine

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/schema"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/internal/durable"
)

const (
	// The writer checks rows in Go. Its cache of 32 MiB grows only with use.
	writerSettings = `PRAGMA journal_mode = WAL; PRAGMA ignore_check_constraints = ON;
		PRAGMA cache_size = -32768; PRAGMA journal_size_limit = 33554432;`
	// A checkpoint copies each page once, however often it was written. So it waits until the WAL has nearly that size.
	durableSettings  = `PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 8000;`
	volatileSettings = `PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = 64; PRAGMA cache_size = -96;`

	// A file up to this size is checked whole at each start. Damage to a larger one shows when it is read.
	maxCheckedSize = 16 << 20

	corruptSuffix = ".corrupt" // a damaged file is kept under this name
	damageSuffix  = ".damaged" // this file tells the next start that the running engine found damage
)

// A file is the database on disk, and what is known of its health.
type file struct {
	path     string
	volatile bool
	damaged  chan error // ends Run

	// These are set while the engine opens.
	info      fs.FileInfo
	recovered string      // why the engine started from an empty file
	inUse     atomic.Bool // the engine has opened it

	// These belong to the holder of the engine's turn.
	main     mainFile
	marked   mark
	markedAt time.Time
	restored bool // an older copy was put in the file's place
}

func newFile(path string, volatile bool) *file {
	return &file{path: path, volatile: volatile, damaged: make(chan error, 1)}
}

// knownDamage returns the damage that the last run found, if any.
func (f *file) knownDamage() error {
	why, err := os.ReadFile(f.path + damageSuffix)
	if err != nil {
		return nil
	}
	if string(why) == RestoredSuffix {
		return errRestored
	}
	return fmt.Errorf("%w (%s)", ErrDamaged, why)
}

// clearIfMissing removes the WAL of a file that is missing or empty, and reports whether there was one.
// Readers in other processes may hold a lost file's WAL open, and the new file must not share it.
func (f *file) clearIfMissing() (lost bool, err error) {
	info, err := os.Stat(f.path)
	if missing := errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0; !missing {
		return false, nil
	}
	_, err = os.Stat(f.path + "-wal")
	return err == nil, errors.Join(
		unlessMissing(os.Remove(f.path)), unlessMissing(os.Remove(f.path+"-wal")), unlessMissing(os.Remove(f.path+"-shm")),
		unlessMissing(os.Remove(f.path+markSuffix)))
}

// prepare sets up the writer's connection and checks the file. It returns the schema's version, or 0 if there is none.
func (f *file) prepare(conn *sqlite.Conn) (version int64, err error) {
	conn.SetTriggers(false)
	conn.KeepWAL()
	if err := conn.Script(`PRAGMA busy_timeout = 2000`); err != nil {
		return 0, err
	}
	version, err = schema.Check(conn)
	if err != nil && !errors.Is(err, schema.ErrEmpty) {
		return 0, err
	}
	settings := durableSettings + writerSettings
	if f.volatile {
		settings = `PRAGMA synchronous = OFF;` + writerSettings + volatileSettings
	}
	if err := conn.Script(settings); err != nil {
		return 0, err
	}
	if f.info, err = os.Stat(f.path); err != nil {
		return 0, err
	}
	if version == 0 || f.info.Size() > maxCheckedSize {
		return version, nil
	}
	if f.volatile {
		defer conn.Shrink()
	}
	return version, Verify(conn)
}

// checkIdentity notices that the file was deleted or replaced under the engine.
func (f *file) checkIdentity() {
	info, err := os.Stat(f.path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(info, f.info) {
		f.stop(fmt.Errorf("%w (%s was deleted or replaced)", ErrDamaged, f.path))
	}
}

// noteDamage ends Run if err says that the file is corrupt, and leaves word for the next start.
func (f *file) noteDamage(err error) {
	if errors.Is(err, ErrDamaged) && f.inUse.Load() {
		why := "found while running"
		if errors.Is(err, errRestored) {
			why = RestoredSuffix
		}
		f.stop(errors.Join(err, os.WriteFile(f.path+damageSuffix, []byte(why), 0o600)))
	}
}

func (f *file) stop(err error) {
	select {
	case f.damaged <- err:
	default:
	}
}

// Verify reads every page of a file.
func Verify(conn *sqlite.Conn) error {
	v := View{Conn: conn}
	v.Each(`PRAGMA quick_check(1)`, func(s *sqlite.Stmt) {
		if verdict := s.Text(0); verdict != "ok" {
			v.Fail(fmt.Errorf("%w (%s)", ErrDamaged, strings.Join(strings.Fields(verdict), " ")))
		}
	})
	return v.Err
}

// MoveAside renames a database with its WAL, so that another can take its place. It may be the only
// copy of some rows, so it takes the first free name of path+suffix, path+suffix+".2" and so on.
// That name is returned, or "" if there was no file.
func MoveAside(path, suffix string) (kept string, err error) {
	kept = FreeName(path + suffix)
	err = errors.Join(
		unlessMissing(os.Rename(path, kept)),
		unlessMissing(os.Rename(path+"-wal", kept+"-wal")),
		unlessMissing(os.Remove(path+"-shm")),
		unlessMissing(os.Remove(path+damageSuffix)),
		unlessMissing(os.Remove(path+markSuffix)),
		durable.SyncDir(filepath.Dir(path)),
	)
	if !exists(kept) {
		return "", err
	}
	return kept, err
}

// FreeName returns the first of path, path+".2" and so on that no database has.
func FreeName(path string) string {
	name := path
	for n := 2; exists(name) || exists(name+"-wal"); n++ {
		name = fmt.Sprintf("%s.%d", path, n)
	}
	return name
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

package engine

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/internal/durable"
)

const (
	// suspectSuffix names the file by which a reader in another process tells the engine of damage.
	suspectSuffix = ".suspect"
	// verifyInterval is the least time between two checks of the whole file.
	verifyInterval = time.Minute
	// largeWAL is four times the size at which the WAL is checkpointed.
	largeWAL = 64 << 20
)

var sidecarSuffixes = [...]string{"-wal", "-shm"}

// health looks for the faults that none of the engine's own statements would meet.
type health struct {
	engine     *Engine
	sidecars   [len(sidecarSuffixes)]fs.FileInfo // as they were when the file was opened
	verifiedAt time.Time                         // belongs to Run
	pinnedWAL  atomic.Int64
}

// PinnedWAL is the size of the WAL, if that is large because a reader keeps it from being checkpointed; otherwise 0.
func (e *Engine) PinnedWAL() int64 { return e.health.pinnedWAL.Load() }

func (h *health) noteSidecars() {
	e := h.engine
	for i, suffix := range sidecarSuffixes {
		h.sidecars[i], _ = os.Stat(e.Path + suffix) // nil is never missed
	}
}

// check runs every checkInterval.
func (h *health) check() {
	e := h.engine
	e.file.checkIdentity()
	e.turn <- struct{}{}
	open := e.conn != nil && !h.rescueWAL()
	if open {
		h.checkWAL()
	}
	<-e.turn
	if open {
		h.verifyIfSuspect()
	}
}

// checkWAL needs the turn.
func (h *health) checkWAL() {
	e := h.engine
	var pinned int64
	if info, err := os.Stat(e.Path + "-wal"); err == nil && info.Size() > largeWAL {
		v := View{Conn: e.conn}
		v.Each(`PRAGMA wal_checkpoint(PASSIVE)`, func(s *sqlite.Stmt) {
			if frames, copied := s.Int(1), s.Int(2); copied < frames {
				pinned = info.Size()
			}
		})
		e.acceptMain(false)
	}
	if was := h.pinnedWAL.Swap(pinned); was == 0 && pinned > 0 {
		e.Log.Warn("a reader keeps the catalog's WAL from being emptied; end its transaction", "bytes", pinned)
	}
}

// rescueWAL needs the turn. It reports whether the -wal or -shm file was deleted, in which case it has closed the engine.
//
// The latest commits are then in a file that only open connections can reach, and every new
// one would see an older catalog. So the writer's connection copies all to a new file, which
// takes the old one's place. Readers in every process notice that, and Run ends to be started again.
func (h *health) rescueWAL() bool {
	e := h.engine
	if !h.lostSidecar() {
		return false
	}
	draft := e.Path + ".rescue"
	err := unlessMissing(os.Remove(draft))
	if err == nil {
		err = StorageError(e.conn.Exec(`VACUUM INTO ?`, draft))
	}
	if err == nil {
		err = syncFile(draft)
	}
	if err != nil {
		e.noteOutcome(fmt.Errorf("the catalog's -wal or -shm file was deleted, and no copy can be made: %w", err))
		return false
	}
	e.saveMark()
	e.Readers.Close()
	e.conn.Close()
	e.conn = nil
	// A read that met the mismatch may have taken it for damage.
	for _, suffix := range []string{"-wal", "-shm", damageSuffix, suspectSuffix} {
		err = errors.Join(err, unlessMissing(os.Remove(e.Path+suffix)))
	}
	err = errors.Join(err, os.Rename(draft, e.Path), durable.SyncDir(filepath.Dir(e.Path)))
	e.Log.Error("the catalog's -wal or -shm file was deleted; its rows are saved, and it is opened anew", "err", err)
	e.file.stop(fmt.Errorf("%w (its -wal or -shm file was deleted, and nothing is lost)", ErrDamaged))
	return true
}

// lostSidecar is false if the main file has gone or was replaced too: then somebody means to be rid of it.
func (h *health) lostSidecar() bool {
	e := h.engine
	if main, err := os.Stat(e.Path); err != nil || !os.SameFile(main, e.file.info) || e.file.restored {
		return false
	}
	for i, was := range h.sidecars {
		now, err := os.Stat(e.Path + sidecarSuffixes[i])
		if was != nil && (errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(was, now)) {
			return true
		}
	}
	return false
}

func syncFile(path string) error {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

// reportDamage is for a reader that has no engine. It cannot be sure, as the file may be being replaced.
func reportDamage(path string, err error) {
	if errors.Is(err, ErrDamaged) && !exists(path+suspectSuffix) {
		_ = os.WriteFile(path+suspectSuffix, nil, 0o600) // the reader's own error still shows
	}
}

// verifyIfSuspect reads the whole file if a reader has reported damage. Finding any ends Run.
func (h *health) verifyIfSuspect() {
	e := h.engine
	if !h.verifiedAt.IsZero() && time.Since(h.verifiedAt) < verifyInterval || os.Remove(e.Path+suspectSuffix) != nil {
		return
	}
	h.verifiedAt = time.Now()
	err := e.Readers.Stream(func(v *View) error {
		v.Conn.Shrink() // its cache may still have the page as it was
		v.Fail(Verify(v.Conn))
		v.Each(`SELECT data FROM _rows`, func(s *sqlite.Stmt) { v.Parse(s.Text(0)) })
		return nil
	})
	e.Log.Warn("another service reported damage to the catalog, so all of it was read", "found", err)
}

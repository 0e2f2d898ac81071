package engine

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/schema"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// Open opens the file, or creates it. One that is corrupt is moved aside, and the
// engine starts empty and not ready. A founder is ready with no sync.
func (e *Engine) Open(founder bool) error {
	err := e.file.knownDamage()
	if err == nil {
		err = e.connect(founder)
	}
	if errors.Is(err, ErrDamaged) {
		err = e.startAfresh(err)
	}
	if err != nil {
		return err
	}
	e.health.noteSidecars()
	e.file.inUse.Store(true)
	e.saveMark()
	if !e.state.Ready {
		e.Log.Info("the catalog is new, lost or restored: not ready until a peer has filled it")
	}
	return nil
}

func (e *Engine) startAfresh(damage error) error {
	suffix, what := corruptSuffix, "was corrupt"
	if errors.Is(damage, errRestored) {
		suffix, what = RestoredSuffix, "was overwritten with an older copy"
	}
	kept, err := MoveAside(e.Path, suffix)
	if err != nil {
		return errors.Join(damage, err)
	}
	e.file.recovered = "the catalog " + what + " and is refilled from the peers; the old file is " + kept
	e.Log.Error(e.file.recovered, "err", damage)
	return e.connect(false)
}

func (e *Engine) connect(founder bool) error {
	lost, err := e.file.clearIfMissing()
	if err != nil {
		return err
	}
	if lost && !founder && e.file.recovered == "" {
		e.file.recovered = "the catalog file was lost and is refilled from the peers"
		e.Log.Error(e.file.recovered)
	}
	if e.conn, err = sqlite.Open(e.Path, sqlite.ReadWrite); err != nil {
		return StorageError(err)
	}
	var version int64
	if err = checkBeforeOpening(e.conn, e.Path); err == nil {
		version, err = e.file.prepare(e.conn)
	}
	if err == nil && version < schema.Version {
		err = e.migrate(version, founder)
	}
	if err == nil {
		err = e.conn.Script(`PRAGMA busy_timeout = 0`)
	}
	if err == nil {
		err = e.load(founder)
	}
	if err != nil {
		e.conn.Close()
		e.conn = nil
	}
	return StorageError(err)
}

func (e *Engine) migrate(from int64, founder bool) error {
	v := View{Conn: e.conn}
	v.Exec(`BEGIN IMMEDIATE`)
	if v.Err == nil {
		v.Fail(schema.Migrate(e.conn, from))
	}
	if from == 0 {
		v.Exec(`INSERT INTO _meta (oldest, mesh, feed, ready, read_only, clock, url_port) VALUES (1, ?, ?, ?, ?, 0, '')`,
			e.Self.Mesh.ID.String(), NewFeedID(), founder, e.Self.ReadOnly)
	}
	e.Tables.Migrate(&v, from)
	v.Exec(`COMMIT`)
	return v.Err
}

// NewFeedID returns a name for a feed that begins anew.
func NewFeedID() string { return strings.ToLower(rand.Text()[:12]) }

// load reads the state, and brings the file in line with this node and this build.
func (e *Engine) load(founder bool) error {
	v := View{Conn: e.conn}
	var mesh string
	var readOnly bool
	e.state = State{Head: row.Stamp{Origin: e.Origin}, Cursor: v.LastCursor()}
	v.Each(`SELECT mesh, feed, ready, read_only, clock FROM _meta`, func(m *sqlite.Stmt) {
		mesh, e.feedID, e.state.Ready, readOnly, e.state.Clock = m.Text(0), m.Text(1), m.Bool(2), m.Bool(3), uint64(m.Int(4))
	})
	e.seen, e.floor = v.Vectors()
	e.Tables.Load(&v)
	unserved := v.Rows(`SELECT data FROM _rows INDEXED BY _rows_unserved WHERE state = 2`)
	switch {
	case v.Err != nil:
		return v.Err
	case mesh == "":
		return fmt.Errorf("%w (_meta is empty)", ErrDamaged)
	case mesh != e.Self.Mesh.ID.String():
		return errors.New("the catalog belongs to another mesh; move it away, and this node refills from its peers")
	}
	if err := e.keepOlderCopy(&v); err != nil {
		return err
	}
	e.file.main = mainFile{}
	e.acceptMain(true)
	e.digest, e.count = vector.Digest{}, vector.Vector(nil).Lacks(e.seen)
	for o, spans := range e.seen {
		e.digest.Toggle(o, spans)
	}
	if readOnly == e.Self.ReadOnly && len(unserved) == 0 && (e.state.Ready || !founder) {
		return nil
	}
	_, err := e.Write(context.Background(), func(t *Txn) error {
		t.Exec(`UPDATE _meta SET read_only = ?`, e.Self.ReadOnly)
		if founder {
			t.BecomeReady()
		}
		for _, r := range unserved { // this build may accept what the last one did not
			if stored := t.Load(r.Table, r.Key); stored.Live() {
				t.Save(stored, stored.Row, string(stored.Append(nil)))
			}
		}
		return nil
	})
	if errors.Is(err, ErrDiskFull) || errors.Is(err, ErrLocked) {
		return nil // serving matters more, and the next start tries again
	}
	return err
}

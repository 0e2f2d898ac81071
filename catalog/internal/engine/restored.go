package engine

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// An operator may put an older catalog in the file's place. An engine that went on
// would serve its old rows for good, since its vector says that it has the later
// ones. There are three ways to do it, and each has its check:
//
//   - sqlite3's .restore goes through the WAL, so the engine's own connection sees it.
//   - cp overwrites the main file, where the WAL and the cache hide it. So whenever that
//     file changes it is read by itself: checkpoints only ever move it forwards.
//   - While no engine runs, either leaves the file behind the mark that the last one left.
//
// Readers cannot wait for an engine to notice, as none may be running. Each pool keeps
// the furthest position that it knows of, and takes a file that is behind it for not ready.
const (
	// RestoredSuffix names a restored file, which is set aside.
	RestoredSuffix = ".restored"
	markSuffix     = "-mark"
	markFormat     = "1 %s %d %d %t\n"
)

var errRestored = fmt.Errorf("%w (an older copy was put in its place)", ErrDamaged)

// A position is how far one file has come.
type position struct {
	feed          string
	cursor, clock int64
}

func readPosition(v *View) (p position) {
	v.Each(`SELECT feed, (SELECT max(cursor) FROM _feed), clock FROM _meta`, func(s *sqlite.Stmt) {
		p = position{s.Text(0), s.Int(1), s.Int(2)}
	})
	return p
}

// A mark is the position that an engine has reached.
type mark struct {
	position
	shared bool // other nodes have written, so there is a mesh to refill from
}

// The methods of the engine in this file need the turn.

func (e *Engine) position() position { return position{e.feedID, e.state.Cursor, int64(e.state.Clock)} }

func (e *Engine) mark() mark {
	for o := range e.seen {
		if !sameKey(o, e.Origin) {
			return mark{e.position(), true}
		}
	}
	return mark{e.position(), false}
}

func sameKey(a, b vector.Origin) bool {
	return [OriginKeyBytes]byte(a[:]) == [OriginKeyBytes]byte(b[:])
}

// saveMark is not flushed. A mark that is lost or lags only lets an older file pass.
func (e *Engine) saveMark() {
	if m := e.mark(); m != e.file.marked && os.WriteFile(e.Path+markSuffix, fmt.Appendf(nil, markFormat, m.feed, m.cursor, m.clock, m.shared), 0o600) == nil {
		e.file.marked = m
	}
}

// readMark returns the zero mark if there is none, as for a file that has just taken another's place by right.
func readMark(path string) (m mark) {
	text, _ := os.ReadFile(path + markSuffix)
	if _, err := fmt.Sscanf(string(text), markFormat, &m.feed, &m.cursor, &m.clock, &m.shared); err != nil {
		return mark{}
	}
	return m
}

// disowns reports whether a file at p is an older copy: of the marked file, or of another altogether.
func (m mark) disowns(p position) bool { return p.behind(m.position) || m.shared && p.feed != m.feed }

func (p position) behind(q position) bool {
	return p.feed == q.feed && (p.cursor < q.cursor || p.clock < q.clock)
}

// A highWater is the furthest position that a pool knows its file to have had.
type highWater struct {
	mu sync.Mutex
	at position
}

func (h *highWater) get() position {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.at
}

// raise takes a position of another feed as it is.
func (h *highWater) raise(to position) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !to.behind(h.at) {
		h.at = to
	}
}

// check fails the view with [ErrNotReady] if its file is an older copy. The view must be in no transaction.
func (h *highWater) check(v *View, path string) {
	known := h.get() // first, or a commit that another reader has seen meanwhile would pass for lost
	at := readPosition(v)
	older := at.behind(known)
	if at.feed != known.feed {
		m := readMark(path)
		at = readPosition(v) // again, so that it is no older than the mark
		older = m.disowns(at)
	}
	switch {
	case v.Err != nil:
	case older:
		v.Err = ErrNotReady
	default:
		h.raise(at)
	}
}

// checkBeforeOpening fails if the file is an older copy, and there is a mesh to refill from. It comes
// before all else, since a backup cannot even be put into WAL mode while an edge has the file open.
func checkBeforeOpening(conn *sqlite.Conn, path string) error {
	m, v := readMark(path), View{Conn: conn}
	if !m.shared {
		return nil
	}
	v.Fail(conn.Script(`PRAGMA busy_timeout = 2000`))
	if at := readPosition(&v); v.Err == nil && m.disowns(at) { // opening reports what matters of an error
		return errRestored
	}
	return nil
}

// keepOlderCopy follows the loading of a file. A node that never had a peer has nothing better than an older copy, and goes on with it.
func (e *Engine) keepOlderCopy(v *View) error {
	m := readMark(e.Path)
	switch {
	case !m.disowns(e.position()):
		return nil
	case m.shared:
		return errRestored
	}
	e.feedID = NewFeedID() // its cursors will be used again for other changes
	v.Exec(`UPDATE _meta SET feed = ?`, e.feedID)
	return v.Err
}

// checkNotRestored fails the view if the file is no longer the one that this engine has written.
func (e *Engine) checkNotRestored(v *View) {
	if !e.file.restored {
		e.file.restored = e.file.main.wentBack(e.Path, v) || readPosition(v) != e.position() && v.Err == nil
	}
	if !e.file.restored {
		return
	}
	v.Err = errRestored
	if !e.mark().shared {
		v.Err = fmt.Errorf("%w (an older copy was put in its place, and is opened anew)", ErrClosed)
		e.file.stop(fmt.Errorf("%w: %w", ErrDamaged, v.Err))
	}
}

// A mainFile is what the database held at the last look, without its WAL.
type mainFile struct {
	info fs.FileInfo
	content
	suspect fs.FileInfo // it made no sense in this state, once
}

type content struct {
	feed          string
	clock, schema int64 // schema is SQLite's count of changes to it, which every kind of backup alters
}

func readContent(v *View) (c content) {
	c.schema = v.Number(`PRAGMA schema_version`)
	v.Each(`SELECT feed, clock FROM _meta`, func(s *sqlite.Stmt) { c.feed, c.clock = s.Text(0), s.Int(1) })
	return c
}

func readMain(path string) (content, error) {
	conn, err := sqlite.OpenWithoutWAL(path)
	if err != nil {
		return content{}, err
	}
	defer conn.Close()
	v := View{Conn: conn}
	return readContent(&v), v.Err
}

func unchanged(a, b fs.FileInfo) bool {
	return a != nil && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}

// accept takes the file as it is after this engine's own commit, which may have ended in a checkpoint.
func (m *mainFile) accept(path string, read func() content) {
	if info, err := os.Stat(path); err == nil && !unchanged(m.info, info) {
		m.info, m.content = info, read()
	}
}

// acceptMain follows each commit. A volatile engine checkpoints every few commits, and takes each to be whole.
func (e *Engine) acceptMain(justOpened bool) {
	e.file.main.accept(e.Path, func() content {
		if !justOpened && (e.Volatile || e.allCheckpointed()) { // opening the file would parse the whole schema
			return readContent(&View{Conn: e.conn})
		}
		c, _ := readMain(e.Path) // before its first checkpoint the file holds no table
		return c
	})
}

// allCheckpointed reports whether the main file holds all that the WAL does. A reader can keep a checkpoint from that.
func (e *Engine) allCheckpointed() (all bool) {
	v := View{Conn: e.conn}
	v.Each(`PRAGMA wal_checkpoint(NOOP)`, func(s *sqlite.Stmt) { all = !s.Bool(0) && s.Int(1) == s.Int(2) })
	return all
}

// wentBack reports whether another program has changed the file by anything but a checkpoint.
func (m *mainFile) wentBack(path string, live *View) bool {
	info, err := os.Stat(path)
	if err != nil || !os.SameFile(info, m.info) || unchanged(m.info, info) {
		return false // checkIdentity sees to a file that is gone
	}
	now, err := readMain(path)
	if err != nil && now != m.content { // it may be half written, by a checkpoint or by cp
		stuck := unchanged(m.suspect, info)
		m.suspect = info
		return stuck
	}
	if now.clock < m.clock || now.schema < m.schema || now.schema > live.Number(`PRAGMA schema_version`) || m.feed != "" && now.feed != m.feed {
		return true
	}
	m.info, m.content = info, now
	return false
}

// RestoredFiles lists the files that were set aside when the catalog at path was restored.
func RestoredFiles(path string) (files []string) {
	entries, _ := os.ReadDir(filepath.Dir(path)) // opening the catalog reports what matters of an error
	for _, entry := range entries {
		rest, ok := strings.CutPrefix(entry.Name(), filepath.Base(path)+RestoredSuffix)
		if ok && strings.Trim(rest, ".0123456789") == "" {
			files = append(files, path+RestoredSuffix+rest)
		}
	}
	return files
}

// RemoveFile deletes a database that nothing has open, as far as it can.
func RemoveFile(path string) {
	for _, suffix := range []string{"", "-wal", "-shm"} {
		_ = os.Remove(path + suffix) // what stays only takes space
	}
}

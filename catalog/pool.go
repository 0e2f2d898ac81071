package catalog

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"

	"github.com/sandmesh/sandmesh/catalog/internal/schema"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// maxReaders bounds a Reader's connections. They are opened as they are needed.
const maxReaders = 8

// A Reader reads each row's last replicated value, never the public tables. It
// needs no Store, and is safe for concurrent use. A missing row is [ErrNotFound];
// while there is no file, every read fails with [ErrNotReady].
type Reader struct {
	path  string
	owner *Store        // nil unless this is a Store's own Reader
	slots chan struct{} // one for each connection in use

	mu     sync.Mutex // guards the rest; never held across I/O
	file   fs.FileInfo
	idle   []*sqlite.Conn // to that file; newest last
	closed bool
}

// OpenReader returns a Reader of the catalog at path, which may not exist yet and may be replaced later.
func OpenReader(path string) *Reader {
	return &Reader{path: path, slots: make(chan struct{}, maxReaders)}
}

// Close frees the Reader's connections.
func (r *Reader) Close() error {
	r.mu.Lock()
	idle := r.idle
	r.idle, r.closed = nil, true
	r.mu.Unlock()
	closeAll(idle)
	return nil
}

func closeAll(conns []*sqlite.Conn) {
	for _, c := range conns {
		c.Close()
	}
}

// shrink gives back all but one idle connection, and that one's cache.
func (r *Reader) shrink() {
	r.mu.Lock()
	idle, file := r.idle, r.file
	r.idle = nil
	r.mu.Unlock()
	if len(idle) > 0 {
		closeAll(idle[1:])
		idle[0].Shrink()
		r.give(idle[0], file)
	}
}

func openForReading(path string) (*sqlite.Conn, error) {
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNotReady // asked after a failed open alone, the file might have appeared since
	}
	conn, err := sqlite.Open(path, sqlite.ReadOnly)
	if err == nil {
		// A reader waits only while another process recovers or removes the WAL.
		// Every commit empties its cache, which therefore need only hold the tops of the trees.
		if err = conn.Script(`PRAGMA busy_timeout = 5000; PRAGMA cache_size = -96`); err == nil {
			_, err = schema.Check(conn)
		}
		if err == nil {
			return conn, nil
		}
		conn.Close()
	}
	if _, statErr := os.Stat(path); errors.Is(err, schema.ErrEmpty) || errors.Is(statErr, fs.ErrNotExist) {
		return nil, ErrNotReady
	}
	return nil, fmt.Errorf("read %s: %w", path, storageError(err))
}

// take returns a connection to the file that is at the path now. If none is,
// the connections to the last one serve on.
func (r *Reader) take() (conn *sqlite.Conn, file fs.FileInfo, err error) {
	if r.owner == nil {
		file, _ = os.Stat(r.path) // opening reports what matters of an error
	}
	var stale []*sqlite.Conn
	r.mu.Lock()
	if file != nil && (r.file == nil || !os.SameFile(file, r.file)) {
		r.file, r.idle, stale = file, nil, r.idle
	}
	if last := len(r.idle) - 1; last >= 0 {
		conn, r.idle = r.idle[last], r.idle[:last]
	}
	file, closed := r.file, r.closed
	r.mu.Unlock()
	closeAll(stale)

	switch {
	case closed:
		return nil, nil, ErrClosed
	case conn == nil:
		conn, err = openForReading(r.path)
	}
	return conn, file, err
}

func (r *Reader) give(conn *sqlite.Conn, file fs.FileInfo) {
	r.mu.Lock()
	keep := !r.closed && file == r.file && len(r.idle) < maxReaders && !conn.InTransaction()
	if keep {
		r.idle = append(r.idle, conn)
	}
	r.mu.Unlock()
	if !keep {
		conn.Close()
	}
}

// read calls fn with a view. Each of its statements may see a later commit.
func read[T any](r *Reader, fn func(*view) (T, error)) (T, error) {
	var zero T
	r.slots <- struct{}{}
	defer func() { <-r.slots }()
	conn, file, err := r.take()
	if err != nil {
		return zero, err
	}
	defer r.give(conn, file)
	v := view{conn: conn}
	value, err := fn(&v)
	if err = cmp.Or(v.err, err); err != nil {
		if r.owner != nil {
			r.owner.noteDamage(err)
		}
		return zero, err
	}
	return value, nil
}

// readSnapshot is like read, but all statements see the same commit.
func readSnapshot[T any](r *Reader, fn func(*view) (T, error)) (T, error) {
	return read(r, func(v *view) (T, error) {
		v.exec(`BEGIN`)
		defer v.exec(`COMMIT`)
		return fn(v)
	})
}

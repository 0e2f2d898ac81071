package engine

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/schema"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// maxReaders bounds a Pool's connections. They are opened as they are needed.
const maxReaders = 8

// A Pool reads a catalog file, with or without an [Engine] in the same process. It
// is safe for concurrent use. While there is no file, every read fails with [ErrNotReady].
type Pool struct {
	Withheld Withholding
	Log      *slog.Logger // optional

	path  string
	owner *file         // nil unless this is an engine's own pool
	slots chan struct{} // one for each connection in use

	reached  highWater
	loggedAt atomic.Int64 // when a failure was last logged, in Unix seconds

	mu     sync.Mutex // guards the rest; never held across I/O
	file   fs.FileInfo
	idle   []*sqlite.Conn // to that file; newest last
	closed bool
}

// NewPool returns a pool for the file at path, which may not exist yet and may be replaced later.
func NewPool(path string) *Pool {
	return &Pool{path: path, slots: make(chan struct{}, maxReaders)}
}

// Close frees the pool's connections.
func (p *Pool) Close() {
	p.mu.Lock()
	idle := p.idle
	p.idle, p.closed = nil, true
	p.mu.Unlock()
	closeAll(idle)
}

func closeAll(conns []*sqlite.Conn) {
	for _, c := range conns {
		c.Close()
	}
}

// shrink gives back all but one idle connection, and that one's cache.
func (p *Pool) shrink() {
	p.mu.Lock()
	idle, file := p.idle, p.file
	p.idle = nil
	p.mu.Unlock()
	if len(idle) > 0 {
		closeAll(idle[1:])
		idle[0].Shrink()
		p.give(idle[0], file)
	}
}

// OpenForReading opens a catalog that this build can use.
func OpenForReading(path string) (*sqlite.Conn, error) {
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
	return nil, fmt.Errorf("read %s: %w", path, StorageError(err))
}

// take returns a connection to the file that is at the path now. If none is,
// the connections to the last one serve on.
func (p *Pool) take() (conn *sqlite.Conn, file fs.FileInfo, err error) {
	if p.owner == nil {
		file, _ = os.Stat(p.path) // opening reports what matters of an error
	}
	var stale []*sqlite.Conn
	p.mu.Lock()
	if file != nil && (p.file == nil || !os.SameFile(file, p.file)) {
		p.file, p.idle, stale = file, nil, p.idle
		p.reached.raise(position{}) // another file is judged by its mark alone
	} else if file != nil && !unchanged(p.file, file) {
		// SQLite does not notice that the file is overwritten, and would mix its pages with those that it has cached.
		p.file = file
		for _, conn := range p.idle {
			conn.Shrink()
		}
	}
	if last := len(p.idle) - 1; last >= 0 {
		conn, p.idle = p.idle[last], p.idle[:last]
	}
	file, closed := p.file, p.closed
	p.mu.Unlock()
	closeAll(stale)

	switch {
	case closed:
		return nil, nil, ErrClosed
	case conn == nil:
		conn, err = OpenForReading(p.path)
	}
	return conn, file, err
}

func (p *Pool) give(conn *sqlite.Conn, file fs.FileInfo) {
	p.mu.Lock()
	sameFile := file == p.file || file != nil && os.SameFile(file, p.file)
	if file != p.file {
		conn.Shrink()
	}
	keep := !p.closed && sameFile && len(p.idle) < maxReaders && !conn.InTransaction()
	if keep {
		p.idle = append(p.idle, conn)
	}
	p.mu.Unlock()
	if !keep {
		conn.Close()
	}
}

// Read calls fn with a view. Each of its statements may see a later commit.
func (p *Pool) Read(fn func(*View) error) error {
	p.slots <- struct{}{}
	defer func() { <-p.slots }()
	return p.view(&p.Withheld, fn)
}

// Snapshot is like [Pool.Read], but all statements see the same commit.
func (p *Pool) Snapshot(fn func(*View) error) error { return p.Read(inSnapshot(fn)) }

// Stream is like [Pool.Snapshot] for a function that may block, as on a slow peer. It keeps no other reader waiting.
// It is for replication, and so shows the rows that are withheld.
func (p *Pool) Stream(fn func(*View) error) error { return p.view(nil, inSnapshot(fn)) }

func inSnapshot(fn func(*View) error) func(*View) error {
	return func(v *View) error {
		v.Exec(`BEGIN`)
		defer v.Exec(`COMMIT`)
		return fn(v)
	}
}

func (p *Pool) view(withheld *Withholding, fn func(*View) error) error {
	conn, file, err := p.take()
	if err != nil {
		p.logFailure(err)
		return err
	}
	defer p.give(conn, file)
	v := View{Conn: conn, withheld: withheld}
	// A stream acts on rows as it reads them. For any other read, the check afterwards is enough.
	if withheld == nil {
		p.reached.check(&v, p.path)
	}
	err = fn(&v)
	p.reached.check(&v, p.path)
	p.logFailure(v.Err)
	err = cmp.Or(v.Err, err)
	if p.owner != nil {
		p.owner.noteDamage(err)
	} else {
		reportDamage(p.path, err)
	}
	return err
}

// logInterval is the least time between two lines about failed reads.
const logInterval = time.Minute

// logFailure tells the operator of what callers only retry. A file that does not exist yet is no failure.
func (p *Pool) logFailure(err error) {
	if err == nil || p.Log == nil || errors.Is(err, ErrNotReady) || errors.Is(err, ErrClosed) {
		return
	}
	last, now := p.loggedAt.Load(), time.Now()
	if now.Sub(time.Unix(last, 0)) >= logInterval && p.loggedAt.CompareAndSwap(last, now.Unix()) {
		p.Log.Error("cannot read the catalog; what is already known is served meanwhile", "err", err)
	}
}

// Package catalog is a node's copy of the mesh's routes, in one SQLite file.
//
// A [Store] owns the file. It takes writes from the API, from SQL and from any
// program that opens the file, merges those of other nodes through its
// [Replica], and keeps a feed of what changed. A [Reader] serves the edge and
// the forwarder from the same file, in any process, with or without the Store.
//
// The package knows no transport; catalog/gossip carries its writes.
package catalog

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/catalog/internal/activity"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// A Store looks this often for what another program wrote to the file. Its own writes wait for nothing.
	pollInterval         = 50 * time.Millisecond
	volatilePollInterval = 500 * time.Millisecond

	idleAfter     = time.Second // without a commit, before a volatile store gives its cache back
	checkInterval = 2 * time.Second
	sweepInterval = time.Minute
)

// Config is what a [Store] needs. Path and Self are required.
type Config struct {
	Path string
	Self *identity.Self

	// Founder makes the store ready with no sync. Set it only to found a mesh,
	// never on a later start: a lost file would pass for an empty mesh.
	Founder bool
	// Volatile is for simulators: commits are not flushed to disk, memory is
	// given back when idle, and other programs' writes are noticed more slowly.
	Volatile bool
	// Proofs lets the stores of one process share their checks of signatures.
	Proofs *ProofCache

	Now     func() time.Time
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// A Store writes a catalog file. It is safe for concurrent use. Only one may have a file open.
type Store struct {
	path     string
	self     *identity.Self
	volatile bool
	now      func() time.Time
	log      *slog.Logger
	metrics  *metrics
	proofs   *ProofCache
	reader   *Reader
	activity *activity.Book
	sqlTime  time.Duration

	origin    Origin
	feedID    string
	file      fs.FileInfo
	recovered string // why Open started from an empty file

	written chan struct{} // signals the outbox
	damaged chan error    // ends Run
	queries chan struct{} // one for each user's query that runs

	// turn is held while the connection is in use. It is a channel, because its
	// holder may sleep. The holder alone changes the fields under mu, so it may read them freely.
	turn      chan struct{}
	conn      *sqlite.Conn // nil once closed
	idleTicks int
	info      *NodeInfo // what this node's own row should say

	mu sync.Mutex // guards the rest; never held across I/O
	state
	seen     vector.Vector
	floor    vector.Vector // replaced, never changed in place
	digest   vector.Digest
	count    uint64        // of the writes in seen
	advanced chan struct{} // closed when the cursor moves
	queue    []*job
	outbox   []Write
	fault    error
	progress Progress
	noneAt   int // the value of deletes at which a search last found no tombstone; -1 if none has
}

// Open opens a catalog, or creates it. A file that is corrupt is moved aside,
// and the store starts empty and not ready; [Status] says so.
func Open(cfg Config) (*Store, error) {
	if cfg.Path == "" || cfg.Self == nil {
		return nil, errors.New("open the catalog: Path and Self are required")
	}
	s := &Store{
		path: cfg.Path, self: cfg.Self, volatile: cfg.Volatile, now: cfg.Now, proofs: cfg.Proofs, sqlTime: maxSQLTime,
		log:     cmp.Or(cfg.Log, slog.New(slog.DiscardHandler)),
		written: make(chan struct{}, 1), damaged: make(chan error, 1), queries: make(chan struct{}, maxQueries),
		turn: make(chan struct{}, 1), advanced: make(chan struct{}), noneAt: -1,
	}
	if s.now == nil {
		s.now = time.Now
	}
	if s.proofs == nil {
		s.proofs = NewProofCache()
	}
	// Each boot is a new origin, so no number is used twice, whatever happened to the file.
	_, _ = rand.Read(s.origin[copy(s.origin[:originKeyBytes], cfg.Self.Key[:]):]) // documented never to fail
	s.metrics = newMetrics(s)
	s.reader = OpenReader(cfg.Path)
	s.reader.owner = s
	s.activity = s.newBook()
	if err := s.open(cfg.Founder); err != nil {
		return nil, fmt.Errorf("open %s: %w", cfg.Path, err)
	}
	if err := s.metrics.register(cfg.Metrics); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// originKeyBytes is how much of a node's key its origins begin with.
const originKeyBytes = 10

func originOf(o Origin, key identity.Key) bool {
	return [originKeyBytes]byte(o[:]) == [originKeyBytes]byte(key[:])
}

// Close waits for a commit that is under way, and closes the file and the store's Reader.
func (s *Store) Close() error {
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	if s.conn != nil {
		s.reader.Close()
		s.conn.Close()
		s.conn = nil
	}
	return nil
}

// Reader returns the store's own Reader, which Close closes.
func (s *Store) Reader() *Reader { return s.reader }

// Ready reports whether the first sync is done.
func (s *Store) Ready() bool { return s.snapshot().ready }

func (s *Store) snapshot() state {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state
}

// Run replicates what other programs write to the file, and deletes expired
// links, until ctx ends. It fails with [ErrDamaged] if the file is lost or
// found corrupt; opening the store again then starts it afresh.
func (s *Store) Run(ctx context.Context) error {
	interval := pollInterval
	if s.volatile {
		interval = volatilePollInterval
	}
	ctx, cancel := context.WithCancel(ctx)
	var reviews sync.WaitGroup
	defer reviews.Wait()
	defer cancel()
	reviews.Go(func() { s.activity.Run(ctx) })

	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for tick := time.Duration(0); ; tick += interval {
		if s.logged(interval) {
			_, _ = s.submit(ctx, &job{run: func(*txn) error { return nil }}) // faults are logged, and it is tried again
		}
		if tick%checkInterval == 0 && !s.volatile {
			s.checkFile()
		}
		if tick%sweepInterval == 0 {
			s.sweepLinks(ctx)
		}
		select {
		case <-ctx.Done():
			return nil
		case err := <-s.damaged:
			return err
		case <-ticker.C:
		}
	}
}

// logged reports whether the log awaits a drain. It takes no lock on the file.
func (s *Store) logged(interval time.Duration) bool {
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	default:
		return false // every commit drains
	}
	if s.conn == nil {
		return false
	}
	if s.idleTicks++; s.volatile && s.idleTicks == int(idleAfter/interval) {
		s.conn.Shrink()
		s.reader.shrink()
	}
	v := view{conn: s.conn}
	logged := v.number(`SELECT 1 FROM _log LIMIT 1`) != 0
	s.noteDamage(v.err)
	return logged
}

// Status is the health of a store.
type Status struct {
	Sync      Progress // of a full copy that is under way; otherwise zero
	Unserved  int64    // rows that are kept and relayed, but fail a check of this build
	Fault     error    // why the latest commit failed, if it did
	Recovered string   // set if the file was lost or corrupt at the start, and is being or was refilled
}

// Progress counts the rows of a full copy.
type Progress struct{ Rows, Total int64 }

// Status reports the store's health.
func (s *Store) Status() Status {
	unserved, err := read(s.reader, func(v *view) (int64, error) {
		return v.number(`SELECT count(*) FROM _rows INDEXED BY _rows_unserved WHERE state = 2`), nil
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	return Status{Sync: s.progress, Unserved: unserved, Fault: cmp.Or(s.fault, err), Recovered: s.recovered}
}

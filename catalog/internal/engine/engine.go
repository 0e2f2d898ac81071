// Package engine stores replicated rows in one SQLite file. It knows no table.
//
// The engine numbers and stamps local writes, commits them in groups, and keeps
// the version vector, the floor and the change feed in step with the rows. What a
// row means is left to its [Tables], which it calls inside each transaction.
//
// A life is one incarnation of a key, from its insert to its delete. The floor is
// the watermark of garbage collection: tombstones under it may have been dropped.
package engine

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// The engine looks this often for what another program wrote to the file. Its own writes wait for nothing.
	pollInterval         = 50 * time.Millisecond
	volatilePollInterval = 500 * time.Millisecond

	idleAfter     = time.Second // without a commit, before a volatile engine gives its cache back
	checkInterval = 2 * time.Second

	// manyOrigins tells a large mesh. In a small one that cache costs little, and filling it again costs much.
	manyOrigins = 48
)

// Tables gives rows their meaning. The engine calls it from one goroutine at a time.
type Tables interface {
	// Migrate runs in the transaction that brings the schema up from an earlier version, after its SQL.
	Migrate(v *View, from int64)
	// Load reads what the tables keep in memory, once the file is open.
	Load(v *View)
	// Begin runs first in every transaction. It turns what other programs have
	// written to the file into local writes, before a remote row can overwrite that unseen.
	Begin(t *Txn) error
	// Synced runs in the transaction that ends the first sync.
	Synced(t *Txn)
	// Materialize checks a live row and writes it to its public table. After an
	// error, the row is kept and relayed but not served.
	Materialize(t *Txn, r *row.Row) (Index, error)
	// Retract takes a row out of its public table.
	Retract(t *Txn, table row.Table, key string)
	// Changed follows each change of a row that was served or now is. It feeds
	// the change, and updates the rows that depend on this one.
	Changed(t *Txn, table row.Table, key string, was, now Stored)
	// Replaced follows each change of any row, served or not. Either of the two may be nil.
	Replaced(t *Txn, table row.Table, key string, was, now *row.Row)
	// KeepsTombstone reports whether a key's tombstone outlasts the floor.
	KeepsTombstone(table row.Table, key string) bool
}

// Config is what an [Engine] needs. All of it is required but Volatile.
type Config struct {
	Path     string
	Self     *identity.Self
	Tables   Tables
	Volatile bool // commits are not flushed to disk, and memory is given back when idle

	Now func() time.Time
	Log *slog.Logger
}

// An Engine writes a catalog file. It is safe for concurrent use. Only one may have a file open.
type Engine struct {
	Config
	Origin  vector.Origin // this boot's first; the one in use is that of [State.Head]
	Readers *Pool
	Metrics *Metrics

	file    *file
	health  health
	queue   queue
	written chan struct{} // signals the outbox

	// turn is held while the connection is in use. It is a channel, because its
	// holder may sleep. The holder alone changes the fields under mu, so it may read them freely.
	turn        chan struct{}
	conn        *sqlite.Conn // nil unless open
	idleTicks   int
	lockedSince time.Time // zero unless the latest try found another program holding the write lock
	lastShared  bool      // the last commit was of several jobs

	mu       sync.Mutex // guards the rest; never held across I/O
	state    State
	feedID   string
	seen     vector.Vector
	floor    vector.Vector // replaced, never changed in place
	digest   vector.Digest
	count    uint64        // of the writes in seen
	advanced chan struct{} // closed when the cursor moves
	outbox   []Write
	fault    error
}

// State is what the engine keeps in memory of the file's content, the vectors aside.
type State struct {
	Ready   bool // the first sync is done
	Clock   uint64
	Head    row.Stamp // this origin's latest write
	Cursor  int64     // the feed's latest change
	Deletes int       // tombstones stored since the start
}

// OriginKeyBytes is how much of a node's key its origins begin with.
const OriginKeyBytes = 10

// New returns an engine whose [Engine.Open] has yet to be called.
func New(cfg Config) *Engine {
	e := &Engine{
		Config: cfg, file: newFile(cfg.Path, cfg.Volatile),
		written: make(chan struct{}, 1), turn: make(chan struct{}, 1), advanced: make(chan struct{}),
	}
	// Each boot is a new origin, so no number is used twice, whatever happened to the file.
	e.Origin = newOrigin(cfg.Self.Key)
	e.health.engine = e
	e.Metrics = newMetrics(func() bool { return e.State().Ready })
	e.Readers = NewPool(cfg.Path)
	e.Readers.owner = e.file
	return e
}

func newOrigin(key identity.Key) (o vector.Origin) {
	_, _ = rand.Read(o[copy(o[:OriginKeyBytes], key[:]):]) // documented never to fail
	return o
}

// EscapeClaim moves to a new origin if a peer's vector holds numbers that the present one has not used yet,
// and reports whether it did. Only a lie can put them there, but whoever has adopted it would
// skip this node's next writes as seen. Nobody can foresee a new origin.
func (e *Engine) EscapeClaim(claimed vector.Vector) bool {
	overtaken := func() bool {
		head := e.State().Head
		spans := claimed[head.Origin]
		return len(spans) > 0 && spans[len(spans)-1].Last > head.Number
	}
	if !overtaken() {
		return false
	}
	e.turn <- struct{}{}
	defer func() { <-e.turn }()
	if !overtaken() { // an honest peer cannot be ahead of a commit that has ended
		return false
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.state.Head = row.Stamp{Origin: newOrigin(e.Self.Key)}
	return true
}

// Close waits for a commit that is under way, and closes the file and the readers.
func (e *Engine) Close() {
	e.turn <- struct{}{}
	defer func() { <-e.turn }()
	if e.conn != nil && !e.health.rescueWAL() {
		e.saveMark()
		e.Readers.Close()
		// Other processes keep the WAL in use. If it held commits, they would hide an older copy that is put in the file's place.
		_ = e.conn.Exec(`PRAGMA wal_checkpoint(TRUNCATE)`) // they stay in the WAL if this fails
		e.conn.Close()
		e.conn = nil
	}
}

// Run takes in what other programs write to the file, until ctx ends. It fails
// with [ErrDamaged] if the file is lost or found corrupt.
func (e *Engine) Run(ctx context.Context) error {
	interval := pollInterval
	if e.Volatile {
		interval = volatilePollInterval
	}
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for tick := time.Duration(0); ; tick += interval {
		if e.poll(interval) {
			_, _ = e.Write(ctx, func(*Txn) error { return nil }) // faults are logged, and it is tried again
		}
		if tick%checkInterval == 0 && !e.Volatile {
			e.health.check()
		}
		select {
		case <-ctx.Done():
			return nil
		case err := <-e.file.damaged:
			return err
		case <-ticker.C:
		}
	}
}

// poll reports whether another program has logged a write. It takes no lock on the file.
func (e *Engine) poll(interval time.Duration) bool {
	select {
	case e.turn <- struct{}{}:
		defer func() { <-e.turn }()
	default:
		return false // every commit drains the log
	}
	if e.conn == nil {
		return false
	}
	e.idleTicks++
	if e.Volatile && e.idleTicks == int(idleAfter/interval) && len(e.seen) > manyOrigins {
		e.conn.Shrink()
		e.Readers.shrink()
	}
	v := View{Conn: e.conn}
	e.checkNotRestored(&v)
	// Until the mark is shared, readers would take any other catalog that is put in the file's place.
	if time.Since(e.file.markedAt) >= checkInterval && !e.Volatile || !e.file.marked.shared && e.mark().shared {
		e.file.markedAt = time.Now()
		e.saveMark()
	}
	logged := v.Logged()
	e.file.noteDamage(v.Err)
	return logged
}

// State returns the state as of the latest commit.
func (e *Engine) State() State {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.state
}

// Fault says why the latest commit failed, if it did.
func (e *Engine) Fault() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.fault
}

// Recovered says why [Engine.Open] started from an empty file, if it did.
func (e *Engine) Recovered() string { return e.file.recovered }

// FeedID names the feed. A cursor means nothing in another node's feed, or after a restore.
func (e *Engine) FeedID() string {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.feedID
}

// Wait blocks until the feed is beyond the cursor, or ctx ends.
func (e *Engine) Wait(ctx context.Context, cursor int64) {
	e.mu.Lock()
	beyond, advanced := e.state.Cursor > cursor, e.advanced
	e.mu.Unlock()
	if !beyond {
		select {
		case <-advanced:
		case <-ctx.Done():
		}
	}
}

// Written signals that [Engine.Take] has writes. It is for one consumer.
func (e *Engine) Written() <-chan struct{} { return e.written }

// Take returns the committed local writes since the last call, in order, up to [MaxOutbox] of them.
func (e *Engine) Take() []Write {
	e.mu.Lock()
	defer e.mu.Unlock()
	writes := e.outbox
	e.outbox = nil
	return writes
}

// Spans returns the numbers of one origin that this node has seen.
func (e *Engine) Spans(o vector.Origin) vector.Spans {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.seen[o]
}

// Covers reports whether this node has seen all the given writes.
func (e *Engine) Covers(writes vector.Vector) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.seen.Covers(writes)
}

// Digest returns a hash of the vector, and how many writes it holds.
func (e *Engine) Digest() (digest vector.Digest, count uint64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.digest, e.count
}

// Vector returns the writes that this node has seen.
func (e *Engine) Vector() vector.Vector {
	e.mu.Lock()
	defer e.mu.Unlock()
	return maps.Clone(e.seen)
}

// Floor returns the writes whose tombstones this node may have dropped.
func (e *Engine) Floor() vector.Vector {
	e.mu.Lock()
	defer e.mu.Unlock()
	return maps.Clone(e.floor)
}

func damaged(cause error) error { return fmt.Errorf("%w (%w)", ErrDamaged, cause) }

// Package catalog is a node's copy of the mesh's routes, in one SQLite file.
//
// A [Store] opens the file for writing, and is made of parts that a caller can take singly:
//
//   - [Writer] and [SQL] take users' writes to the public tables, and [Feed] tells of changes.
//   - [Membership] and [RecordWriter] write the signed tables, and [ActivityLog] what sandboxes do.
//   - [Replica] merges other nodes' writes. It knows no transport: catalog/gossip carries them.
//   - [Reader] serves the edge and the forwarder, in any process, with or without a Store.
//
// Under them all lies internal/engine, which commits and stamps rows and knows no
// table. Each table has one descriptor, which table.go explains.
package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/internal/identity"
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
	// UsageRetention is how long the usage table keeps a life that has ended. With 0 it is empty.
	UsageRetention time.Duration

	Now     func() time.Time
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// A Store is an open catalog file. It and its parts are safe for concurrent use. Only one may have a file open.
type Store struct {
	*Writer
	*SQL
	*Feed
	*Membership
	*RecordWriter
	*ActivityLog

	engine  *engine.Engine
	tables  *tables
	reader  *Reader
	replica *Replica
	asides  *asides
}

// Open opens a catalog, or creates it. A file that is corrupt is moved aside,
// and the store starts empty and not ready; [Status] says so.
func Open(cfg Config) (*Store, error) {
	if cfg.Path == "" || cfg.Self == nil {
		return nil, errors.New("open the catalog: Path and Self are required")
	}
	if cfg.Now == nil {
		cfg.Now = time.Now
	}
	if cfg.Proofs == nil {
		cfg.Proofs = NewProofCache()
	}
	ts := newTables(engine.Config{
		Path: cfg.Path, Self: cfg.Self, Volatile: cfg.Volatile, Now: cfg.Now, Log: cmp.Or(cfg.Log, slog.New(slog.DiscardHandler)),
	})
	ts.retention = cfg.UsageRetention
	e := ts.engine
	reader := &Reader{pool: e.Readers, owner: ts}
	s := &Store{
		Writer: &Writer{ts}, SQL: newSQL(ts), Feed: &Feed{e}, Membership: &Membership{tables: ts},
		RecordWriter: &RecordWriter{ts}, ActivityLog: &ActivityLog{store: ts.activity, reader: reader},
		engine: e, tables: ts, reader: reader, asides: &asides{engine: e, tables: ts},
	}
	s.replica = newReplica(ts, s.Membership, s.asides, cfg.Proofs)
	if err := e.Open(cfg.Founder); err != nil {
		return nil, fmt.Errorf("open %s: %w", cfg.Path, err)
	}
	if !s.Ready() {
		if err := s.replica.merger.recallMembers(); err != nil {
			e.Log.Warn("cannot take the members from a restored catalog", "err", err)
		}
	}
	if err := e.Metrics.Register(cfg.Metrics); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Close waits for a commit that is under way, and closes the file and the store's Reader.
func (s *Store) Close() error {
	s.engine.Close()
	return nil
}

// Reader returns the store's own Reader, which Close closes.
func (s *Store) Reader() *Reader { return s.reader }

// Replica returns the part that faces other nodes.
func (s *Store) Replica() *Replica { return s.replica }

// Ready reports whether the first sync is done.
func (s *Store) Ready() bool { return s.engine.State().Ready }

// Run replicates what other programs write to the file, and deletes expired
// links, until ctx ends. It fails with [ErrDamaged] if the file is lost or
// found corrupt; opening the store again then starts it afresh.
func (s *Store) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var chores sync.WaitGroup
	defer chores.Wait()
	defer cancel()
	chores.Go(func() { s.tables.activity.Run(ctx) })
	chores.Go(func() { watchSchema(ctx, s.tables) })
	chores.Go(func() { sweep(ctx, s.tables) })
	chores.Go(func() { s.asides.review(ctx) })
	return s.engine.Run(ctx)
}

// Status is the health of a store.
type Status struct {
	Sync      Progress  // of a full copy that is under way; otherwise zero
	Unserved  int64     // rows that are kept and relayed, but fail a check of this build
	Contests  []Contest // the first hundred
	PinnedWAL int64     // the size of the WAL, if it is large because a reader keeps it from being emptied
	Fault     error     // why the latest commit failed, if it did
	Recovered string    // set if the file was lost or corrupt at the start, and is being or was refilled
	SetAside  []SetAside
}

// Status reports the store's health.
func (s *Store) Status() Status {
	status := Status{Sync: s.replica.Progress(), Recovered: s.engine.Recovered(), PinnedWAL: s.engine.PinnedWAL()}
	err := s.reader.pool.Read(func(v *engine.View) error {
		status.Unserved = v.Number(`SELECT count(*) FROM _rows INDEXED BY _rows_unserved WHERE state = 2`)
		status.SetAside = s.asides.list(v)
		status.Contests = listContests(v)
		return nil
	})
	status.Fault = cmp.Or(s.engine.Fault(), err)
	return status
}

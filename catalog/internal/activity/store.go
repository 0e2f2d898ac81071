package activity

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// Config connects a [Store] to its catalog.
type Config struct {
	Self   *identity.Self
	Origin vector.Origin
	Now    func() time.Time
	Log    *slog.Logger

	// Write runs f in a transaction and returns once that is on disk. Unless it is urgent, it may wait long.
	Write func(ctx context.Context, urgent bool, f func(*sqlite.Conn, Catalog) error) error
	// Read runs f on what has been committed.
	Read func(f func(*sqlite.Conn) error) error
}

// A Store is one node's activity. The catalog writes in it, and gossip trades its pages.
type Store struct {
	Config
	unsigned, reviews wait.Signal
	urgent            atomic.Bool
	shape             atomic.Uint64 // rises with each commit that changes the digest
	latest            atomic.Int64  // no entry has a later time

	mu          sync.Mutex // guards the rest; never held across I/O
	digest      *Digest    // as of digestShape
	digestShape uint64
	direct      map[directSend]bool
}

// A directSend is a page that one worker must get by the shortest way.
type directSend struct {
	page   int64
	worker string
}

// NewStore returns a store whose Run has yet to be called.
func NewStore(config Config) *Store {
	st := &Store{Config: config, unsigned: wait.NewSignal(), reviews: wait.NewSignal()}
	st.latest.Store(maxValue)
	st.wantSigned(true) // what the last boot left unsigned
	return st
}

func (st *Store) wantSigned(urgent bool) {
	if urgent {
		st.urgent.Store(true)
	}
	st.unsigned.Raise()
}

// In returns the store's view of a transaction that the catalog has begun.
func (st *Store) In(conn *sqlite.Conn, catalog Catalog) *Tx {
	return &Tx{Now: st.Now(), store: st, conn: conn, catalog: catalog}
}

// Update runs f in a transaction.
func (st *Store) Update(ctx context.Context, f func(*Tx) error) error {
	return st.update(ctx, false, f)
}

// UpdateUrgently is like [Store.Update], for news that a visitor or a caller waits for.
func (st *Store) UpdateUrgently(ctx context.Context, f func(*Tx) error) error {
	return st.update(ctx, true, f)
}

func (st *Store) update(ctx context.Context, urgent bool, f func(*Tx) error) error {
	var reshaped bool
	err := st.Write(ctx, urgent, func(conn *sqlite.Conn, catalog Catalog) error {
		tx := st.In(conn, catalog)
		defer func() { reshaped = tx.reshaped }()
		return f(tx)
	})
	if reshaped {
		st.shape.Add(1)
	}
	return err
}

// Run tells of deleted sandboxes' totals, and later forgets them, until ctx ends.
func (st *Store) Run(ctx context.Context) {
	for {
		delay, waiting, err := st.untilReview()
		if err == nil && waiting && delay <= 0 {
			err = st.Update(ctx, (*Tx).Review)
			delay = reviewPause
		}
		if err != nil && ctx.Err() == nil {
			st.Log.Warn("cannot review the activity of deleted sandboxes", "err", err)
			delay, waiting = settleTime, true
		}
		var due <-chan time.Time
		if waiting {
			due = time.After(delay)
		}
		select {
		case <-due:
		case <-st.reviews:
			// It was raised inside a transaction, which the next look must not come before.
			select {
			case <-due:
				st.reviews.Raise()
			case <-time.After(settleTime):
			case <-ctx.Done():
			}
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return
		}
	}
}

func (st *Store) untilReview() (delay time.Duration, waiting bool, err error) {
	err = st.Read(func(conn *sqlite.Conn) error {
		return conn.Each(`SELECT due FROM _activity_reviews ORDER BY due LIMIT 1`, func(s *sqlite.Stmt) bool {
			delay, waiting = time.UnixMilli(s.Int(0)).Sub(st.Now()), true
			return false
		})
	})
	return delay, waiting, err
}

// Hurry has a page of this node's sent straight to a worker, whether or not it has changed.
func (st *Store) Hurry(page int64, worker string) {
	st.mu.Lock()
	if st.direct == nil {
		st.direct = map[directSend]bool{}
	}
	st.direct[directSend{page, worker}] = true
	st.mu.Unlock()
	st.wantSigned(true)
}

// Unsigned is raised when [Store.Outgoing] may have something. It has one reader.
func (st *Store) Unsigned() <-chan struct{} { return st.unsigned }

// Outgoing is what a node has to send.
type Outgoing struct {
	Batch                      // for every member
	Direct map[string][][]byte // by worker
}

// Outgoing signs the urgent pages, and others until their bytes pass the allowance.
func (st *Store) Outgoing(ctx context.Context, allowance int) (out Outgoing, err error) {
	if urgent := st.urgent.Swap(false); !urgent && allowance == 0 {
		out.Waiting = true
		return out, nil
	}
	st.mu.Lock()
	direct := st.direct
	st.direct = nil
	st.mu.Unlock()
	err = st.Update(ctx, func(tx *Tx) error {
		out = Outgoing{Direct: map[string][][]byte{}}
		batch, err := tx.sign(allowance)
		out.Batch = batch
		if err != nil {
			return err
		}
		for e := range direct {
			signed, _, err := readPage(tx.conn, e.page)
			if err != nil {
				return err
			}
			if signed != nil {
				out.Direct[e.worker] = append(out.Direct[e.worker], signed)
			}
		}
		return nil
	})
	if err != nil {
		st.urgent.Store(true) // for the caller's next try
	} else if out.Urgent {
		st.wantSigned(true)
	}
	return out, err
}

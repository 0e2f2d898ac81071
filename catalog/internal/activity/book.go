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
)

// Config connects a [Book] to its catalog.
type Config struct {
	Self   *identity.Self
	Origin vector.Origin
	Now    func() time.Time
	Log    *slog.Logger

	// Write runs f in a transaction and returns once that is on disk.
	Write func(ctx context.Context, f func(*sqlite.Conn, Catalog) error) error
	// Read runs f on what has been committed.
	Read func(f func(*sqlite.Conn) error) error
}

// A Book is one node's activity. The catalog writes in it, and gossip trades its pages.
type Book struct {
	Config
	unsigned, reviews chan struct{}
	urgent            atomic.Bool
	shape             atomic.Uint64 // rises with each commit that changes the digest
	latest            atomic.Int64  // no entry has a later time

	mu          sync.Mutex // guards the rest; never held across I/O
	digest      *Digest    // as of digestShape
	digestShape uint64
	errands     map[errand]bool
}

// An errand is a page that one worker must get by the shortest way.
type errand struct {
	page   int64
	worker string
}

// NewBook returns a book whose Run has yet to be called.
func NewBook(config Config) *Book {
	b := &Book{Config: config, unsigned: make(chan struct{}, 1), reviews: make(chan struct{}, 1)}
	b.latest.Store(maxValue)
	b.wantSigned(true) // what the last boot left unsigned
	return b
}

func raise(signal chan struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}

func (b *Book) wantSigned(urgent bool) {
	if urgent {
		b.urgent.Store(true)
	}
	raise(b.unsigned)
}

// In returns the book's view of a transaction that the catalog has begun.
func (b *Book) In(conn *sqlite.Conn, catalog Catalog) *Tx {
	return &Tx{Now: b.Now(), book: b, conn: conn, catalog: catalog}
}

// Update runs f in a transaction.
func (b *Book) Update(ctx context.Context, f func(*Tx) error) error {
	var reshaped bool
	err := b.Write(ctx, func(conn *sqlite.Conn, catalog Catalog) error {
		tx := b.In(conn, catalog)
		defer func() { reshaped = tx.reshaped }()
		return f(tx)
	})
	if reshaped {
		b.shape.Add(1)
	}
	return err
}

// Run tells of deleted sandboxes' totals, and later forgets them, until ctx ends.
func (b *Book) Run(ctx context.Context) {
	for {
		wait, waiting, err := b.untilReview()
		if err == nil && waiting && wait <= 0 {
			err = b.Update(ctx, (*Tx).Review)
			wait = reviewPause
		}
		if err != nil && ctx.Err() == nil {
			b.Log.Warn("cannot review the activity of deleted sandboxes", "err", err)
			wait, waiting = settleTime, true
		}
		var due <-chan time.Time
		if waiting {
			due = time.After(wait)
		}
		select {
		case <-due:
		case <-b.reviews:
			// It was raised inside a transaction, which the next look must not come before.
			select {
			case <-due:
				raise(b.reviews)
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

func (b *Book) untilReview() (wait time.Duration, waiting bool, err error) {
	err = b.Read(func(conn *sqlite.Conn) error {
		return conn.Each(`SELECT due FROM _activity_reviews ORDER BY due LIMIT 1`, func(s *sqlite.Stmt) bool {
			wait, waiting = time.UnixMilli(s.Int(0)).Sub(b.Now()), true
			return false
		})
	})
	return wait, waiting, err
}

// Hurry has a page of this node's sent straight to a worker, whether or not it has changed.
func (b *Book) Hurry(page int64, worker string) {
	b.mu.Lock()
	if b.errands == nil {
		b.errands = map[errand]bool{}
	}
	b.errands[errand{page, worker}] = true
	b.mu.Unlock()
	b.wantSigned(true)
}

// Unsigned is raised when [Book.Outgoing] may have something. It has one reader.
func (b *Book) Unsigned() <-chan struct{} { return b.unsigned }

// Outgoing is what a node has to send.
type Outgoing struct {
	Batch                      // for every member
	Direct map[string][][]byte // by worker
}

// Outgoing signs the urgent pages, and others until their bytes pass the allowance.
func (b *Book) Outgoing(ctx context.Context, allowance int) (out Outgoing, err error) {
	if urgent := b.urgent.Swap(false); !urgent && allowance == 0 {
		out.Waiting = true
		return out, nil
	}
	b.mu.Lock()
	errands := b.errands
	b.errands = nil
	b.mu.Unlock()
	err = b.Update(ctx, func(tx *Tx) error {
		out = Outgoing{Direct: map[string][][]byte{}}
		batch, err := tx.sign(allowance)
		if out.Batch = batch; err != nil {
			return err
		}
		for e := range errands {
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
		b.urgent.Store(true) // for the caller's next try
	} else if out.Urgent {
		b.wantSigned(true)
	}
	return out, err
}

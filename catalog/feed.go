package catalog

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/schema"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// A Change is one entry of the change feed. It names a row to read again.
type Change = engine.Change

// A Signal blocks until the feed may hold a change beyond the cursor, or ctx
// ends. It may return early. Calling it also tells the node that the service
// has acted on every change up to the cursor, so each service has its own
// Signal and follows the feed with it once.
type Signal func(ctx context.Context, cursor int64)

const (
	maxPayload = 4096                   // of an event, in bytes
	followPoll = 100 * time.Millisecond // without a signal, and after an error

	// A signal may return early. One that has done so maxFruitless times in a row is paced.
	maxFruitless   = 4
	fruitlessPause = 10 * time.Millisecond
)

// A Feed is the list of a store's changes, as the node that writes it sees it. Other processes use [Reader.Follow].
type Feed struct{ engine *engine.Engine }

// Emit adds events to this node's feed, in one commit. They are not replicated. Only their Event, Key and Payload count.
func (f *Feed) Emit(ctx context.Context, events ...Change) error {
	if slices.ContainsFunc(events, func(e Change) bool { return len(e.Payload) > maxPayload }) {
		return fmt.Errorf("%w: an event may carry %d bytes", ErrTooLarge, maxPayload)
	}
	_, err := f.engine.Write(ctx, func(t *engine.Txn) error {
		for _, e := range events {
			t.Feed(Change{Table: Events, Key: e.Key, Event: e.Event, Payload: e.Payload})
		}
		return nil
	})
	return err
}

// FeedID names the feed. A cursor means nothing in another node's feed, or after a restore.
func (f *Feed) FeedID() string { return f.engine.FeedID() }

// Cursor is the position of the feed's latest change.
func (f *Feed) Cursor() int64 { return f.engine.State().Cursor }

// Wait blocks until the feed is beyond the cursor, or ctx ends. It is a [Signal] for any number of callers.
func (f *Feed) Wait(ctx context.Context, cursor int64) { f.engine.Wait(ctx, cursor) }

// Changes returns up to limit changes that follow a cursor, or [ErrCursor] if some are no longer kept.
func (f *Feed) Changes(after int64, limit int) ([]Change, error) {
	return readSnapshot(f.engine.Readers, func(v *engine.View) ([]Change, error) { return v.Changes(after, limit) })
}

// Follow calls apply with one Everything change, and then with each batch of
// changes, until ctx ends. Everything comes again when the catalog becomes
// ready, when its file is replaced, and when the follower fell too far behind.
// Events are left out. With a nil signal, Follow polls.
func (r *Reader) Follow(ctx context.Context, signal Signal, apply func([]Change)) error {
	at := position{cursor: -1}
	for fruitless := 0; ctx.Err() == nil; fruitless++ {
		was := at
		changes, more, err := at.advance(r.pool)
		if at != was {
			fruitless = 0
		}
		if len(changes) > 0 {
			apply(changes)
		}
		switch {
		case errors.Is(err, schema.ErrNewer) || errors.Is(err, schema.ErrForeign):
			return err
		case errors.Is(err, ErrClosed):
			return nil
		case more:
		case err != nil || signal == nil: // the file may yet appear, or be mended
			wait.Sleep(ctx, followPoll)
		default:
			if fruitless > maxFruitless {
				wait.Sleep(ctx, fruitlessPause)
			}
			signal(ctx, at.cursor)
		}
	}
	return nil
}

// LogTo has the Reader say once a minute while its reads fail. Call it before the first read.
func (r *Reader) LogTo(log *slog.Logger) { r.pool.Log = log }

type position struct {
	feed     string
	cursor   int64
	withheld int // the version of the pool's set
}

// advance reads the changes that follow a position, and moves it past them.
func (at *position) advance(pool *engine.Pool) (changes []Change, more bool, err error) {
	next := *at
	changes, err = readSnapshot(pool, func(v *engine.View) ([]Change, error) {
		v.Each(`SELECT feed FROM _meta`, func(s *sqlite.Stmt) { next.feed = s.Text(0) })
		batch, err := v.Changes(at.cursor, engine.MaxChanges)
		next.withheld = pool.Withheld.Prune(v)
		if err != nil || next.feed != at.feed || next.withheld != at.withheld {
			next.cursor = v.LastCursor()
			return []Change{{Cursor: next.cursor, Table: Everything}}, nil
		}
		more = len(batch) == engine.MaxChanges
		rows := batch[:0]
		for _, c := range batch {
			next.cursor = c.Cursor
			if c.Table != Events {
				rows = append(rows, c)
			}
		}
		return rows, nil
	})
	switch {
	case err == nil:
		*at = next
	case at.cursor < 0:
		at.cursor, changes = 0, []Change{{Table: Everything}}
	}
	return changes, more && err == nil, err
}

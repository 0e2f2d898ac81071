package catalog

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/schema"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// A Table says what kind of row a [Change] is about.
type Table uint8

// The tables in the change feed. Their values are stored.
const (
	// Everything means that the reader missed changes and must forget all it has cached.
	Everything Table = iota
	Sandboxes        // keyed by id
	Domains          // keyed by name
	Hosts            // keyed by name
	Links            // keyed by token hash
	Nodes            // keyed by name; removals and drains too
	Records          // keyed by kind, a slash, and the record's key
	Events           // no rows: things that happened, keyed by a sandbox's id or a node's name

	// The feed shows these as Nodes.
	drains   // keyed by name
	removals // keyed by node key
)

// A Change is one entry of the change feed. It names a row to read again.
type Change struct {
	Cursor  int64
	Table   Table
	Key     string
	Deleted bool
	Event   string // in Events only: its type, such as idle or node_down
	Payload string // in Events only: a JSON object, or empty
}

// A Signal blocks until the feed may hold a change beyond the cursor, or ctx
// ends. It may return early. Calling it also tells the node that the service
// has acted on every change up to the cursor, so each service has its own
// Signal and follows the feed with it once.
type Signal func(ctx context.Context, cursor int64)

const (
	maxChanges = 4096                   // in one batch
	maxPayload = 4096                   // of an event, in bytes
	followPoll = 100 * time.Millisecond // without a signal, and after an error
)

// feed appends a change. Routes are left out until the store is ready, which tells readers to forget everything.
func (t *txn) feed(c Change) {
	if !t.ready && (c.Table == Sandboxes || c.Table == Hosts || c.Table == Links) {
		return
	}
	t.cursor++
	t.exec(`INSERT INTO _feed VALUES (?, ?, ?, ?, ?, ?)`,
		t.cursor, int(c.Table), c.Key, c.Deleted, sqlite.Nullable(c.Event), sqlite.Nullable(c.Payload))
}

func (t *txn) becomeReady() {
	if !t.ready {
		t.ready = true
		t.feed(Change{Table: Everything})
	}
}

// Emit adds events to this node's feed, in one commit. They are not replicated. Only their Event, Key and Payload count.
func (s *Store) Emit(ctx context.Context, events ...Change) error {
	if slices.ContainsFunc(events, func(e Change) bool { return len(e.Payload) > maxPayload }) {
		return fmt.Errorf("%w: an event may carry %d bytes", ErrTooLarge, maxPayload)
	}
	_, err := s.submit(ctx, &job{run: func(t *txn) error {
		for _, e := range events {
			t.feed(Change{Table: Events, Key: e.Key, Event: e.Event, Payload: e.Payload})
		}
		return nil
	}})
	return err
}

// FeedID names the feed. A cursor means nothing in another node's feed, or after a restore.
func (s *Store) FeedID() string { return s.feedID }

// Cursor is the position of the feed's latest change.
func (s *Store) Cursor() int64 { return s.snapshot().cursor }

// Wait blocks until the feed is beyond the cursor, or ctx ends. It is a [Signal] for any number of callers.
func (s *Store) Wait(ctx context.Context, cursor int64) {
	s.mu.Lock()
	beyond, advanced := s.cursor > cursor, s.advanced
	s.mu.Unlock()
	if !beyond {
		select {
		case <-advanced:
		case <-ctx.Done():
		}
	}
}

// Changes returns up to limit changes that follow a cursor, or [ErrCursor] if some are no longer kept.
func (s *Store) Changes(after int64, limit int) ([]Change, error) {
	return readSnapshot(s.reader, func(v *view) ([]Change, error) { return v.changes(after, limit) })
}

func (v *view) changes(after int64, limit int) (changes []Change, err error) {
	if limit <= 0 || limit > maxChanges {
		limit = maxChanges
	}
	v.while(`SELECT cursor, tbl, key, deleted, event, payload FROM _feed WHERE cursor > ? ORDER BY cursor`, func(s *sqlite.Stmt) bool {
		changes = append(changes, Change{s.Int(0), Table(s.Int(1)), s.Text(2), s.Bool(3), s.Text(4), s.Text(5)})
		return len(changes) < limit
	}, after)
	if len(changes) > 0 && changes[0].Cursor != after+1 || len(changes) == 0 && after != v.lastCursor() {
		return nil, ErrCursor
	}
	return changes, nil
}

// Follow calls apply with one Everything change, and then with each batch of
// changes, until ctx ends. Everything comes again when the catalog becomes
// ready, when its file is replaced, and when the follower fell too far behind.
// Events are left out. With a nil signal, Follow polls.
func (r *Reader) Follow(ctx context.Context, signal Signal, apply func([]Change)) error {
	at := position{cursor: -1}
	for ctx.Err() == nil {
		changes, more, err := r.advance(&at)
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
			sleep(ctx, followPoll)
		default:
			signal(ctx, at.cursor)
		}
	}
	return nil
}

type position struct {
	feed   string
	cursor int64
}

// advance reads the changes that follow a position, and moves it past them.
func (r *Reader) advance(at *position) (changes []Change, more bool, err error) {
	next := *at
	changes, err = readSnapshot(r, func(v *view) ([]Change, error) {
		v.each(`SELECT feed FROM _meta`, func(s *sqlite.Stmt) { next.feed = s.Text(0) })
		batch, err := v.changes(at.cursor, maxChanges)
		if err != nil || next.feed != at.feed {
			next.cursor = v.lastCursor()
			return []Change{{Cursor: next.cursor, Table: Everything}}, nil
		}
		more = len(batch) == maxChanges
		rows := batch[:0]
		for _, c := range batch {
			if next.cursor = c.Cursor; c.Table != Events {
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

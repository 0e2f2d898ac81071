package api

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

// A Feed reads a catalog's changes as the API's events, for event streams and for the webhook.
//
// It remembers nothing of its readers. Each holds a cursor, "<feed id>-<number>", which names
// a position in the changes of one catalog file, and which clients treat as opaque.
type Feed struct {
	store  *catalog.Store
	reader *catalog.Reader
}

// NewFeed returns the feed of a store.
func NewFeed(store *catalog.Store) *Feed { return &Feed{store, store.Reader()} }

// cursorAt spells a position as a cursor.
func (f *Feed) cursorAt(position int64) string {
	return f.store.FeedID() + "-" + strconv.FormatInt(position, 10)
}

// Cursor returns the head of the feed.
func (f *Feed) Cursor() string { return f.cursorAt(f.store.Cursor()) }

func (f *Feed) parseCursor(cursor string) (int64, error) {
	number, ours := strings.CutPrefix(cursor, f.store.FeedID()+"-")
	position, err := strconv.ParseInt(number, 10, 64)
	if !ours || err != nil || position < 0 {
		return 0, cursorGone("is not from this node's catalog")
	}
	// A reader can see a commit just before the store's own cursor moves, so the file has the last word.
	if position > f.store.Cursor() {
		if _, err := f.store.Changes(position, 1); errors.Is(err, catalog.ErrCursor) {
			return 0, cursorGone("is ahead of this node's feed")
		}
	}
	return position, nil
}

func cursorGone(why string) error {
	return refuse(client.CodeCursorGone, "the cursor %s: list the sandboxes again, and go on from that list's cursor", why)
}

// eventsAfter returns the next changes that are events, and the position after
// them. It returns none only at the feed's head.
func (f *Feed) eventsAfter(position int64) ([]catalog.Change, int64, error) {
	var events []catalog.Change
	for {
		changes, err := f.store.Changes(position, eventBatch)
		if err != nil {
			return nil, 0, err
		}
		for _, change := range changes {
			switch change.Table {
			case catalog.Everything: // the catalog was replaced by a copy, and nobody knows what changed
				if len(events) == 0 {
					return nil, 0, catalog.ErrCursor
				}
				return events, position, nil
			case catalog.Sandboxes, catalog.Events:
				if change.Event != catalog.TouchEvent { // that is for the worker's idle clock alone
					events = append(events, change)
				}
			}
			position = change.Cursor
		}
		if len(events) > 0 || len(changes) < eventBatch {
			return events, position, nil
		}
	}
}

// awaitChange returns when the feed is beyond a position, or at the given time unless that is zero.
func (f *Feed) awaitChange(ctx context.Context, position int64, until time.Time) {
	if !until.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, until)
		defer cancel()
	}
	f.store.Wait(ctx, position)
}

// eventJSON is a [client.Event] as the node sends it. A change's payload holds some of its fields.
type eventJSON struct {
	Cursor    string       `json:"cursor"`
	Type      string       `json:"type"`
	Sandbox   string       `json:"sandbox,omitempty"`
	Node      string       `json:"node,omitempty"`
	Project   string       `json:"project,omitempty"`
	ID        string       `json:"id,omitempty"`
	Life      string       `json:"life,omitempty"`
	Row       *sandboxJSON `json:"row,omitempty"`
	BytesIn   *uint64      `json:"bytes_in,omitempty"`
	BytesOut  *uint64      `json:"bytes_out,omitempty"`
	EgressIn  uint64       `json:"egress_in,omitempty"`
	EgressOut uint64       `json:"egress_out,omitempty"`
}

// eventOf returns nil for an event that the filter does not pass.
func (f *Feed) eventOf(filter eventFilter, change catalog.Change) (*eventJSON, error) {
	event := &eventJSON{Cursor: f.cursorAt(change.Cursor), Type: change.Event, Sandbox: change.Key}
	switch {
	case change.Table == catalog.Sandboxes && change.Deleted:
		event.Type = client.EventDelete
	case change.Table == catalog.Sandboxes:
		event.Type = client.EventPut
	case event.Type == client.EventNodeUp, event.Type == client.EventNodeDown, event.Type == client.EventNodeRemoved:
		event.Sandbox, event.Node = "", change.Key
	}
	if !filter.mayPass(event) || filter.predates(change.Payload) {
		return nil, nil
	}
	_ = json.Unmarshal([]byte(change.Payload), event) // many have none
	switch event.Type {
	case client.EventPut, client.EventIdle, client.EventWake:
		row, err := lookUpSandbox(f.reader, change.Key)
		if err != nil && !errors.Is(err, catalog.ErrNotFound) {
			return nil, err
		}
		// The id may be another project's by now, which must not hear of the life before.
		if event.Row = filter.who.redact(row); row != nil && cmp.Or(event.Life, row.Life) == row.Life {
			event.Project, event.Life = row.Project, row.Life
		}
	case client.EventDelete:
		if event.Life != "" {
			event.ID = event.Type + "-" + event.Life
		}
	case client.EventUsage:
		if event.Life != "" && event.BytesIn != nil && event.BytesOut != nil {
			event.ID = fmt.Sprintf("%s-%s-%d-%d", event.Type, event.Life, *event.BytesIn+event.EgressIn, *event.BytesOut+event.EgressOut)
		}
	}
	if !filter.passes(event) {
		return nil, nil
	}
	return event, nil
}

// NextEvents waits for the events after a cursor, and visits a batch of them, each as its line of JSON. With types,
// it visits only those. It returns the cursor up to which all have been visited, also with an error. An event
// that has no id of its own gets its cursor for one. A cursor that is gone gives [client.CodeCursorGone].
func (f *Feed) NextEvents(ctx context.Context, after string, types []string, visit func(id string, line []byte) error) (string, error) {
	position, err := f.parseCursor(after)
	if err != nil {
		return after, err
	}
	f.store.Wait(ctx, position)
	changes, position, err := f.eventsAfter(position)
	if err != nil {
		return after, Refusal(err)
	}
	for _, change := range changes {
		event, err := f.eventOf(eventFilter{types: types}, change)
		if event != nil {
			line, _ := json.Marshal(event) // its documents are valid JSON
			err = visit(cmp.Or(event.ID, event.Cursor), line)
		}
		if err != nil {
			return after, err
		}
		after = f.cursorAt(change.Cursor)
	}
	return f.cursorAt(position), nil
}

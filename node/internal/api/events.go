package api

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

// A cursor is a position in one feed: "<feed id>-<number>". Clients treat it as opaque.
func (s *Server) formatCursor(position int64) string {
	return s.Store.FeedID() + "-" + strconv.FormatInt(position, 10)
}

func (s *Server) parseCursor(cursor string) (int64, error) {
	number, ours := strings.CutPrefix(cursor, s.Store.FeedID()+"-")
	position, err := strconv.ParseInt(number, 10, 64)
	if !ours || err != nil || position < 0 {
		return 0, cursorGone("is not from this node's catalog")
	}
	// A reader can see a commit just before the store's own cursor moves, so the file has the last word.
	if position > s.Store.Cursor() {
		if _, err := s.Store.Changes(position, 1); errors.Is(err, catalog.ErrCursor) {
			return 0, cursorGone("is ahead of this node's feed")
		}
	}
	return position, nil
}

func cursorGone(why string) error {
	return refuse(client.CodeCursorGone, "the cursor %s: list the sandboxes again, and go on from that list's cursor", why)
}

// streamEvents reads the feed at the client's pace. Nothing is queued for a
// stream, so a slow one holds up no writer: it stalls, or falls off the feed's end.
func (s *Server) streamEvents(w http.ResponseWriter, r *http.Request) error {
	filter, err := filterOf(r)
	if err != nil {
		return err
	}
	if filter.since, err = s.historyStart(filter.who); err != nil {
		return err
	}
	to := &stream{w: w, filter: filter}
	if to.heartbeat, err = heartbeatOf(r); err != nil {
		return err
	}
	position := s.Store.Cursor()
	if after := r.URL.Query().Get("after"); after != "" {
		if position, err = s.parseCursor(after); err != nil {
			return err
		}
	}
	if err := s.projectStreams.enter(filter.who.project); err != nil {
		return err
	}
	defer s.projectStreams.leave(filter.who.project)
	select {
	case s.streams <- struct{}{}:
		defer func() { <-s.streams }()
	default:
		return refuse(client.CodeBusy, "this node already serves %d event streams: close some, or use another node", maxStreams)
	}
	start := s.formatCursor(position)
	events, position, err := s.eventsAfter(position)
	if errors.Is(err, catalog.ErrCursor) {
		return cursorGone("is older than this node's feed")
	} else if err != nil {
		return err
	}

	w.Header().Set("Content-Type", "application/x-ndjson")
	w.Header().Set("X-Sandmesh-Cursor", start)
	if r.Method == http.MethodHead {
		return nil
	}
	for err == nil {
		if err = s.sendEvents(to, events, position); err != nil {
			break
		}
		s.awaitChange(r.Context(), position, to.beatAt)
		if r.Context().Err() != nil {
			return nil
		}
		if events, position, err = s.eventsAfter(position); err == nil {
			err = s.recheckKey(r) // second, so that nothing written after a revocation is sent
		}
	}
	s.countDrop(r, err)
	return nil // too late for a status: the client learns the cause when it resumes
}

func (s *Server) countDrop(r *http.Request, err error) {
	var reason string
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		reason = "stalled"
	case errors.Is(err, catalog.ErrCursor):
		reason = "behind"
	case client.HasCode(err, client.CodeUnauthorized):
		reason = "key_revoked"
	case r.Context().Err() != nil:
		return
	default:
		reason = "failed"
	}
	s.streamDrops.WithLabelValues(reason).Inc()
	s.Log.Warn("dropped an event stream", "reason", reason, "err", err)
}

// eventsAfter returns the next changes that are events, and the position after
// them. It returns none only at the feed's head.
func (s *Server) eventsAfter(position int64) ([]catalog.Change, int64, error) {
	var events []catalog.Change
	for {
		changes, err := s.Store.Changes(position, eventBatch)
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
func (s *Server) awaitChange(ctx context.Context, position int64, until time.Time) {
	if !until.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, until)
		defer cancel()
	}
	s.Store.Wait(ctx, position)
}

// A stream is the writing end of one request for events.
type stream struct {
	w         http.ResponseWriter
	filter    eventFilter
	heartbeat time.Duration
	beatAt    time.Time // zero without heartbeats
}

// sendEvents sends the changes that pass the filter, and then a heartbeat at the position if one is due.
func (s *Server) sendEvents(to *stream, changes []catalog.Change, position int64) error {
	control := http.NewResponseController(to.w)
	// Over HTTP/2, a deadline that passes ends the stream even when nothing is being written.
	defer control.SetWriteDeadline(time.Time{}) //nolint:errcheck // the next write fails too
	send := func(event *eventJSON) error {
		if to.heartbeat > 0 {
			to.beatAt = time.Now().Add(to.heartbeat)
		}
		_ = control.SetWriteDeadline(time.Now().Add(stallTimeout)) // as above
		return newEncoder(to.w).Encode(event)
	}
	for _, change := range changes {
		event, err := s.eventOf(to.filter, change)
		if event != nil {
			err = send(event)
		}
		if err != nil {
			return err
		}
	}
	if to.heartbeat > 0 && !time.Now().Before(to.beatAt) {
		if err := send(&eventJSON{Cursor: s.formatCursor(position), Type: client.EventHeartbeat}); err != nil {
			return err
		}
	}
	return control.Flush()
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
func (s *Server) eventOf(filter eventFilter, change catalog.Change) (*eventJSON, error) {
	event := &eventJSON{Cursor: s.formatCursor(change.Cursor), Type: change.Event, Sandbox: change.Key}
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
		row, err := s.read(change.Key)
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

// Cursor returns the head of the feed.
func (s *Server) Cursor() string { return s.formatCursor(s.Store.Cursor()) }

// NextEvents waits for the events after a cursor, and visits a batch of them, each as its line of JSON. With types,
// it visits only those. It returns the cursor up to which all have been visited, also with an error. An event
// that has no id of its own gets its cursor for one. A cursor that is gone gives [client.CodeCursorGone].
func (s *Server) NextEvents(ctx context.Context, after string, types []string, visit func(id string, line []byte) error) (string, error) {
	position, err := s.parseCursor(after)
	if err != nil {
		return after, err
	}
	s.Store.Wait(ctx, position)
	changes, position, err := s.eventsAfter(position)
	if err != nil {
		return after, Refusal(err)
	}
	for _, change := range changes {
		event, err := s.eventOf(eventFilter{types: types}, change)
		if event != nil {
			line, _ := json.Marshal(event) // its documents are valid JSON
			err = visit(cmp.Or(event.ID, event.Cursor), line)
		}
		if err != nil {
			return after, err
		}
		after = s.formatCursor(change.Cursor)
	}
	return s.formatCursor(position), nil
}

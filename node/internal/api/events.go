package api

import (
	"bytes"
	"encoding/json"
	"errors"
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
		if err = s.sendEvents(w, filter, events); err != nil {
			break
		}
		s.Store.Wait(r.Context(), position)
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

func (s *Server) sendEvents(w http.ResponseWriter, filter eventFilter, events []catalog.Change) error {
	control := http.NewResponseController(w)
	// Over HTTP/2, a deadline that passes ends the stream even when nothing is being written.
	defer control.SetWriteDeadline(time.Time{}) //nolint:errcheck // the next write fails too
	for _, change := range events {
		line, err := s.eventLine(filter, change)
		if err != nil {
			return err
		} else if line == nil {
			continue
		}
		_ = control.SetWriteDeadline(time.Now().Add(stallTimeout)) // as above
		if _, err := w.Write(line); err != nil {
			return err
		}
	}
	return control.Flush()
}

// eventJSON is a [client.Event] without the fields that only its payload has.
type eventJSON struct {
	Cursor  string       `json:"cursor"`
	Type    string       `json:"type"`
	Sandbox string       `json:"sandbox,omitempty"`
	Node    string       `json:"node,omitempty"`
	Project string       `json:"project,omitempty"`
	Row     *sandboxJSON `json:"row,omitempty"`
}

// eventLine returns nil for an event that the filter does not pass.
func (s *Server) eventLine(filter eventFilter, change catalog.Change) ([]byte, error) {
	event := eventJSON{Cursor: s.formatCursor(change.Cursor), Type: change.Event, Sandbox: change.Key}
	if change.Table == catalog.Sandboxes {
		event.Type = client.EventPut
		if change.Deleted {
			event.Type = client.EventDelete
		}
	}
	switch event.Type {
	case client.EventNodeUp, client.EventNodeDown, client.EventNodeRemoved:
		event.Sandbox, event.Node = "", change.Key
	case client.EventPut, client.EventIdle, client.EventWake:
		var err error
		if event.Row, err = s.read(change.Key); err != nil && !errors.Is(err, catalog.ErrNotFound) {
			return nil, err
		}
	}
	var payload struct{ Project string }
	_ = json.Unmarshal([]byte(change.Payload), &payload) // most events have none
	if event.Project = payload.Project; event.Row != nil {
		event.Project = filter.who.redact(event.Row).Project
	}
	if !filter.passes(&event) {
		return nil, nil
	}
	if payload.Project != "" {
		event.Project = "" // the payload brings it
	}
	var line bytes.Buffer
	if err := newEncoder(&line).Encode(event); err != nil {
		return nil, err
	}
	if len(change.Payload) > len("{}") { // an object, whose fields join the event's
		line.Truncate(line.Len() - len("}\n"))
		line.WriteString("," + change.Payload[1:] + "\n")
	}
	return line.Bytes(), nil
}

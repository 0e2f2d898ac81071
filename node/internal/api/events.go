package api

import (
	"errors"
	"log/slog"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

// eventStreams serves the feed to the clients of /v1/events.
type eventStreams struct {
	feed  *Feed
	auth  authenticator
	slots streamSlots
	drops *prometheus.CounterVec // by reason
	log   *slog.Logger
}

// serve reads the feed at the client's pace. Nothing is queued for a
// stream, so a slow one holds up no writer: it stalls, or falls off the feed's end.
func (s *eventStreams) serve(w http.ResponseWriter, r *http.Request) error {
	filter, err := filterOf(r)
	if err != nil {
		return err
	}
	if filter.since, err = filter.who.historyStart(s.feed.reader); err != nil {
		return err
	}
	to := &stream{w: w, filter: filter}
	if to.heartbeat, err = heartbeatOf(r); err != nil {
		return err
	}
	position := s.feed.store.Cursor()
	if after := r.URL.Query().Get("after"); after != "" {
		if position, err = s.feed.parseCursor(after); err != nil {
			return err
		}
	}
	if err := s.slots.take(filter.who.project); err != nil {
		return err
	}
	defer s.slots.release(filter.who.project)
	start := s.feed.cursorAt(position)
	events, position, err := s.feed.eventsAfter(position)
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
		s.feed.awaitChange(r.Context(), position, to.beatAt)
		if r.Context().Err() != nil {
			return nil
		}
		if events, position, err = s.feed.eventsAfter(position); err == nil {
			err = s.auth.recheck(r) // second, so that nothing written after a revocation is sent
		}
	}
	s.countDrop(r, err)
	return nil // too late for a status: the client learns the cause when it resumes
}

func (s *eventStreams) countDrop(r *http.Request, err error) {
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
	s.drops.WithLabelValues(reason).Inc()
	s.log.Warn("dropped an event stream", "reason", reason, "err", err)
}

// A stream is the writing end of one request for events.
type stream struct {
	w         http.ResponseWriter
	filter    eventFilter
	heartbeat time.Duration
	beatAt    time.Time // zero without heartbeats
}

// sendEvents sends the changes that pass the filter, and then a heartbeat at the position if one is due.
func (s *eventStreams) sendEvents(to *stream, changes []catalog.Change, position int64) error {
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
		event, err := s.feed.eventOf(to.filter, change)
		if event != nil {
			err = send(event)
		}
		if err != nil {
			return err
		}
	}
	if to.heartbeat > 0 && !time.Now().Before(to.beatAt) {
		if err := send(&eventJSON{Cursor: s.feed.cursorAt(position), Type: client.EventHeartbeat}); err != nil {
			return err
		}
	}
	return control.Flush()
}

// streamSlots bounds the open event streams, in all and for the keys of each project. The zero value is ready.
type streamSlots struct {
	mu        sync.Mutex
	total     int
	byProject map[string]int // "" is the callers without a project, whom only the total bounds
}

// take claims a slot or refuses at once, since a stream may hold its slot for ever.
func (s *streamSlots) take(project string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case project != "" && s.byProject[project] == maxProjectStreams:
		return refuse(client.CodeBusy, "this node already serves %d event streams of the project %s: close some", maxProjectStreams, project)
	case s.total == maxStreams:
		return refuse(client.CodeBusy, "this node already serves %d event streams: close some, or use another node", maxStreams)
	}
	if s.byProject == nil {
		s.byProject = map[string]int{}
	}
	s.total++
	s.byProject[project]++
	return nil
}

func (s *streamSlots) release(project string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.total--
	s.byProject[project]--
	if s.byProject[project] == 0 {
		delete(s.byProject, project)
	}
}

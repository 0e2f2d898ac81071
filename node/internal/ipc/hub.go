package ipc

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/policy"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// A Hub is the node's end of the sessions. It tells the services when the feed moves and
// who is alive, and knows how far each has acted. The zero value is ready for use.
type Hub struct {
	mu       sync.Mutex
	sessions map[*session]struct{}
	peers    map[string]Peer    // replaced, never changed
	withheld []catalog.Withheld // likewise
	acts     wait.Broadcast     // a session came, went or acted
	levels   wait.Broadcast     // a session said its level
	serves   wait.Broadcast     // the answer of Serving may have changed
	governs  wait.Broadcast     // likewise of Governed
}

type session struct {
	service string
	wake    wait.Signal

	// Guarded by Hub.mu.
	up       Up
	moved    bool               // the service has not been told
	newPeers bool               // likewise
	withheld []catalog.Withheld // that it has not been sent
}

// routes reports whether the service chooses among members: an edge its workers, and egress its edges.
func (s *session) routes() bool { return s.service == Edge || s.service == Egress }

// FeedMoved tells every service to read the feed.
func (h *Hub) FeedMoved() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for s := range h.sessions {
		s.moved = true
		s.wake.Raise()
	}
}

// SetPeers tells the services that route who is alive. The hub keeps the map.
func (h *Hub) SetPeers(peers map[string]Peer) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.peers = peers
	for s := range h.sessions {
		if s.routes() {
			s.newPeers = true
			s.wake.Raise()
		}
	}
}

// Withhold tells edge and egress, and those that connect later, which rows they must not serve. The hub keeps the slice.
func (h *Hub) Withhold(rows []catalog.Withheld) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.withheld = rows
	for s := range h.sessions {
		if s.routes() {
			s.withheld = rows
			s.wake.Raise()
		}
	}
}

// Acted returns once a service has a session, and all of its sessions have
// acted on the feed up to cursor. In a handover there are several.
func (h *Hub) Acted(ctx context.Context, cursor int64, service string) error {
	for {
		done, next := h.acted(service, cursor)
		if done {
			return nil
		}
		select {
		case <-next:
		case <-ctx.Done():
			return fmt.Errorf("wait for %s: %w", service, ctx.Err())
		}
	}
}

func (h *Hub) acted(service string, cursor int64) (done bool, next <-chan struct{}) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for s := range h.sessions {
		if s.service != service {
			continue
		}
		done = s.up.Acted >= cursor
		if !done {
			break
		}
	}
	return done, h.acts.Next()
}

// Serving reports whether an edge says that it is healthy, and gives a channel that closes when that may change.
func (h *Hub) Serving() (serving bool, next <-chan struct{}) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for s := range h.sessions {
		serving = serving || s.up.Serving
	}
	return serving, h.serves.Next()
}

// Governed returns what an egress service says that it governs, or nil, and a channel that closes when that may change.
func (h *Hub) Governed() (governed *policy.Worker, next <-chan struct{}) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for s := range h.sessions {
		governed = cmp.Or(governed, s.up.Governs)
	}
	return governed, h.governs.Next()
}

// Level returns the lowest level among this build and the services that have spoken in their sessions.
// It also names those services, and gives a channel that closes when another session first speaks.
func (h *Hub) Level() (lowest catalog.Level, heard []string, next <-chan struct{}) {
	h.mu.Lock()
	defer h.mu.Unlock()
	lowest = catalog.TopLevel
	for s := range h.sessions {
		if s.up.Level != 0 {
			lowest, heard = min(lowest, s.up.Level), append(heard, s.service)
		}
	}
	return lowest, heard, h.levels.Next()
}

// ServeHTTP runs the session of the service in the path's {service}.
func (h *Hub) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Upgrade") != Protocol {
		w.Header().Set("Upgrade", Protocol)
		http.Error(w, "this route is for the node's own services, and speaks "+Protocol, http.StatusUpgradeRequired)
		return
	}
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	defer conn.Close()
	s := &session{service: r.PathValue("service"), wake: wait.NewSignal(), up: Up{Acted: -1}}
	h.add(s)
	defer h.remove(s)

	group, ctx := errgroup.WithContext(r.Context())
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	group.Go(func() error { return h.send(ctx, s, conn) })
	group.Go(func() error { return h.receive(s, conn, buffered) })
	_ = group.Wait() // however it ended, the service dials again
}

func (h *Hub) add(s *session) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.sessions == nil {
		h.sessions = map[*session]struct{}{}
	}
	h.sessions[s] = struct{}{}
	if s.routes() {
		s.newPeers, s.withheld = true, h.withheld
	}
}

func (h *Hub) remove(s *session) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.sessions, s)
	h.acts.Raise()
	h.serves.Raise()
	h.governs.Raise()
}

func (h *Hub) receive(s *session, conn net.Conn, in io.Reader) error {
	for messages := json.NewDecoder(in); ; {
		if s.service == Edge {
			_ = conn.SetReadDeadline(time.Now().Add(MaxQuiet)) // fails only once closed, and so does the read
		}
		var up Up
		if err := messages.Decode(&up); err != nil {
			return err
		}
		up.Level = max(up.Level, catalog.Level1)
		h.mu.Lock()
		if up.Level != s.up.Level {
			h.levels.Raise()
		}
		if up.Serving != s.up.Serving {
			h.serves.Raise()
		}
		if (up.Governs == nil) != (s.up.Governs == nil) { // a service has one config for life
			h.governs.Raise()
		}
		s.up = up
		h.acts.Raise()
		h.mu.Unlock()
	}
}

func (h *Hub) send(ctx context.Context, s *session, conn net.Conn) error {
	if _, err := fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", Protocol); err != nil {
		return err
	}
	var beat <-chan time.Time
	if s.service == Edge {
		beat = time.Tick(Heartbeat)
	}
	var told map[string]Peer
	for out := json.NewEncoder(conn); ; {
		h.mu.Lock()
		down, peers, fresh := Down{Feed: s.moved, Withheld: s.withheld}, h.peers, s.newPeers
		s.moved, s.newPeers, s.withheld = false, false, nil
		h.mu.Unlock()
		if fresh {
			down.Members, down.Gone = difference(told, peers)
			told = peers
		}
		if err := out.Encode(down); err != nil {
			return err
		}
		select {
		case <-s.wake:
		case <-beat:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func difference(old, now map[string]Peer) (changed map[string]Peer, gone []string) {
	changed = map[string]Peer{}
	for name, peer := range now {
		if before, known := old[name]; !known || before != peer {
			changed[name] = peer
		}
	}
	for name := range old {
		if _, stays := now[name]; !stays {
			gone = append(gone, name)
		}
	}
	return changed, gone
}

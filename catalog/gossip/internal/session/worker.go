package session

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/socket"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// wantedSessions lets one carrier die unnoticed.
	wantedSessions = 2
	// redialPause is the least time between two dials of one writer, and the period of [Worker.Run].
	redialPause = time.Second
	// handoverTime is how long a session stays beside the better ones that replace it, while their vouches spread.
	handoverTime = 3 * time.Second
	// maxPickups bounds the calls that a worker serves at once.
	maxPickups = 256
)

// A Worker is an outbound-only worker's side of this package. It is safe for concurrent use.
type Worker struct {
	cfg        Config
	self       roster.ID
	boot       uint64
	started    time.Time
	introduced <-chan struct{}
	isCopy     func(carrier string)
	pickups    *task.Slots[string]
	changed    wait.Signal
	connected  chan struct{}
	connect    func() // closes connected, once
	liveness   liveness

	mu       sync.Mutex             // guards what follows, and the sessions' fields
	sessions map[roster.ID]*session // open, or being dialled
	failed   map[roster.ID]time.Time
	accusers map[roster.ID]bool // the carriers that have seen an older copy of this node
	trouble  error              // why a session last failed
}

type session struct {
	carrier roster.Peer
	hangUp  context.CancelFunc

	link       *link // nil unless it is open
	opened     time.Time
	broadcasts bool
	down       map[roster.ID]bool // nil until the carrier says; replaced, never changed
}

// NewWorker returns the part. Introduced is closed once the roster holds the members.
// IsCopy is called if its carriers find an older process with this node's key.
func NewWorker(cfg Config, introduced <-chan struct{}, isCopy func(carrier string)) *Worker {
	w := &Worker{
		cfg: cfg, self: roster.IDOf(cfg.Self.Key), boot: rand.Uint64(), started: time.Now(), introduced: introduced, isCopy: isCopy,
		pickups: task.NewSlots[string](cfg.Tasks, maxPickups), changed: wait.NewSignal(), connected: make(chan struct{}),
		liveness: liveness{roster: cfg.Roster, listed: map[roster.ID]bool{}},
		sessions: map[roster.ID]*session{}, failed: map[roster.ID]time.Time{}, accusers: map[roster.ID]bool{},
	}
	w.connect = sync.OnceFunc(func() { close(w.connected) })
	cfg.Socket.Divert(w.divert)
	cfg.Port.Divert(w.dial)
	return w
}

// Connected returns a channel that is closed once the roster holds the members, and
// the first session is open or has had its time. Datagrams sent before that are lost.
func (w *Worker) Connected() <-chan struct{} { return w.connected }

// Carriers names the writers to which a session is open. If there is none, it says why if it knows.
func (w *Worker) Carriers() (names []string, trouble error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range w.sessions {
		if s.link != nil {
			names = append(names, s.carrier.Name)
		}
	}
	slices.Sort(names)
	if len(names) == 0 {
		trouble = w.trouble
	}
	return names, trouble
}

// Run keeps the sessions, and the roster's verdicts on members, until ctx ends.
func (w *Worker) Run(ctx context.Context) {
	select {
	case <-w.introduced:
	case <-ctx.Done():
		return
	}
	defer time.AfterFunc(peer.ConnectTimeout, w.connect).Stop()
	for ok := true; ok; ok = w.changed.Wait(ctx, wait.Jitter(redialPause)) {
		now := time.Now()
		open, reports := w.keepSessions(ctx, w.cfg.Roster.Select(roster.ReachableWriters), now)
		w.liveness.update(open, reports, now)
	}
}

// keepSessions dials the best writers, and leaves the others once those have taken over.
// It reports whether any session is open, and what the carriers say of who is down.
func (w *Worker) keepSessions(ctx context.Context, writers []roster.Member, now time.Time) (open bool, reports []map[roster.ID]bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.failed, func(_ roster.ID, at time.Time) bool { return now.Sub(at) > shunTime })
	candidates := make([]candidate, len(writers))
	for i, m := range writers {
		s := w.sessions[m.ID()]
		candidates[i] = candidate{
			Peer: m.Peer, live: m.Live || s != nil && s.link != nil, failed: w.failed[m.ID()],
			edge: m.Roles.Has(identity.Edge), near: m.Region == w.cfg.Region, draw: draw(w.self, m.ID()),
		}
	}
	rank(candidates)
	settled, subscribed := true, false
	for i, c := range candidates {
		s, wanted := w.sessions[c.ID()], i < wantedSessions
		switch {
		case s == nil && wanted:
			w.start(ctx, c.Peer)
			settled = false
			continue
		case s == nil:
			continue
		case wanted:
			settled = settled && s.link != nil && now.Sub(s.opened) >= handoverTime
		case settled:
			s.hangUp()
		}
		if s.link == nil {
			continue
		}
		// One copy of what is sent to everyone is enough, since digests repair its loss.
		if s.broadcasts == subscribed {
			s.broadcasts = !subscribed
			s.link.send(broadcastsFrame(s.broadcasts))
		}
		open, subscribed = true, true
		if s.down != nil {
			reports = append(reports, s.down)
		}
	}
	for _, s := range w.sessions { // its carrier may have been removed, or have moved
		if !slices.ContainsFunc(writers, func(m roster.Member) bool { return m.Key == s.carrier.Key && m.PeerAddr() == s.carrier.PeerAddr() }) {
			s.hangUp()
		}
	}
	return open, reports
}

func broadcastsFrame(on bool) wire.Frame {
	if on {
		return wire.Frame{Type: wire.FrameBroadcasts, Data: []byte{1}}
	}
	return wire.Frame{Type: wire.FrameBroadcasts, Data: []byte{0}}
}

func (w *Worker) start(ctx context.Context, carrier roster.Peer) {
	life, hangUp := context.WithCancel(ctx)
	s := &session{carrier: carrier, hangUp: hangUp}
	w.sessions[carrier.ID()] = s
	w.cfg.Tasks.Go(func(context.Context) {
		defer hangUp()
		began := time.Now()
		err := w.hold(life, s)
		w.mu.Lock()
		// A session that is reset is dialled again: a NAT has forgotten it, or the carrier has restarted.
		if life.Err() == nil && (s.link == nil || socket.IsTimeout(err)) {
			w.failed[carrier.ID()] = time.Now()
		}
		s.link, w.trouble = nil, fmt.Errorf("%s: %w", carrier.Name, err)
		w.mu.Unlock()
		w.cfg.Metrics.Log.Debug("a session has ended", "carrier", carrier.Name, "error", err)

		w.changed.Raise()
		wait.Sleep(ctx, redialPause-time.Since(began))
		w.mu.Lock()
		delete(w.sessions, carrier.ID())
		w.mu.Unlock()
		w.changed.Raise()
	})
}

// hold opens a session, and returns why it has ended.
func (w *Worker) hold(ctx context.Context, s *session) error {
	conn, err := w.cfg.Port.DialMember(ctx, s.carrier)
	if err != nil {
		return err
	}
	defer conn.Close()
	conn.Timeout = linkTimeout
	if err := conn.Call(callSession, wire.Marshal(wire.Hello{Boot: w.boot, For: time.Since(w.started)})); err != nil {
		return err
	}
	l := newLink(conn.Conn, w.cfg.Metrics)
	w.mu.Lock()
	s.link, s.opened = l, time.Now()
	delete(w.failed, s.carrier.ID())
	w.mu.Unlock()
	w.connect()
	w.changed.Raise()
	return l.run(ctx, conn.Close, func(f wire.Frame) { w.take(s, f) })
}

func (w *Worker) take(s *session, f wire.Frame) {
	switch f.Type {
	case wire.FrameDatagram:
		if a, err := wire.ParseAddressed(f.Data); err == nil {
			w.cfg.Socket.Deliver(a.Bytes())
		} else {
			w.cfg.Metrics.Drop(metrics.Malformed)
		}
	case wire.FrameDown:
		down := map[roster.ID]bool{}
		for _, id := range wire.IDs(f.Data).List() {
			down[id] = true
		}
		w.mu.Lock()
		s.down = down
		w.mu.Unlock()
		w.changed.Raise()
	case wire.FrameCall:
		if !w.pickups.Go(string(f.Data), func(ctx context.Context) { w.pickUp(ctx, s.carrier, f.Data) }) {
			w.cfg.Metrics.Drop(metrics.QueueFull)
		}
	case wire.FrameCopy:
		if w.accusedByAll(s.carrier.ID()) {
			w.isCopy(s.carrier.Name)
		}
	}
}

// accusedByAll notes that a carrier has seen an older copy, and reports whether every one in reach has.
// A real copy shows itself to each, so one writer's word alone need not stop the node.
func (w *Worker) accusedByAll(carrier roster.ID) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.accusers[carrier] = true
	for id := range w.sessions {
		if !w.accusers[id] && w.failed[id].IsZero() {
			return false
		}
	}
	return true
}

func (w *Worker) pickUp(ctx context.Context, carrier roster.Peer, ticket []byte) {
	conn, err := w.cfg.Port.DialMember(ctx, carrier)
	if err == nil {
		defer conn.Close()
		err = conn.Call(callPickUp, ticket)
	}
	if err == nil {
		err = w.cfg.Port.Serve(ctx, borrow(conn.Conn, conn.Close))
	}
	if err != nil {
		w.cfg.Metrics.Log.Debug("call from a peer failed", "carrier", carrier.Name, "error", err)
	}
}

// divert takes every datagram, since the worker has no UDP port.
func (w *Worker) divert(d wire.Datagram, addr netip.AddrPort) bool {
	to, known := w.cfg.Roster.At(addr)
	if l := w.linkFor(to); known && l != nil {
		l.send(wire.Addressed{To: to, Datagram: d}.Frame())
	} else {
		w.cfg.Metrics.Drop(metrics.NoSession)
	}
	return true
}

// linkFor chooses the session for a datagram: the receiver's own, or else one whose carrier can reach
// the receiver. Of those it takes the one that was heard last. So an answer goes back the way that
// its question came, and a carrier that has died is passed over long before its session times out.
func (w *Worker) linkFor(to roster.ID) *link {
	w.mu.Lock()
	defer w.mu.Unlock()
	var best *session
	for id, s := range w.sessions {
		switch {
		case s.link == nil:
		case id == to:
			return s.link
		case best == nil, best.down[to] && !s.down[to], best.down[to] == s.down[to] && s.link.lastHeard().After(best.link.lastHeard()):
			best = s
		}
	}
	if best == nil {
		return nil
	}
	return best.link
}

// dial calls another outbound-only worker. This one's own carriers know who has its sessions.
func (w *Worker) dial(ctx context.Context, worker roster.ID) (net.Conn, error) {
	w.mu.Lock()
	carriers := slices.Collect(maps.Keys(w.sessions))
	w.mu.Unlock()
	return dialThrough(ctx, w.cfg, worker, carriers)
}

// liveness stands in for memberlist on a worker. Only [Worker.Run] uses it.
type liveness struct {
	roster  *roster.Roster
	members <-chan struct{}    // closed once the roster has changed since the last verdicts
	heard   time.Time          // a session was last open
	cutOff  bool               // that is too long ago
	down    map[roster.ID]bool // by the word of every carrier that has said
	listed  map[roster.ID]bool // what the roster was told is alive
}

// update gives the roster the verdicts that have changed. Without reports the last ones stand.
func (l *liveness) update(open bool, reports []map[roster.ID]bool, now time.Time) {
	if open {
		l.heard = now
	}
	down, cutOff := l.down, now.Sub(l.heard) > roster.Silence
	if len(reports) > 0 {
		down = maps.Clone(reports[0])
		for _, other := range reports[1:] {
			maps.DeleteFunc(down, func(id roster.ID, _ bool) bool { return !other[id] })
		}
	}
	select {
	case <-l.members:
	default:
		if l.members != nil && cutOff == l.cutOff && maps.Equal(down, l.down) {
			return
		}
	}
	l.members, l.cutOff, l.down = l.roster.Changed(), cutOff, down
	alive := map[roster.ID]bool{}
	for _, member := range l.roster.Select(func(p *roster.Peer, _ bool) bool { return !cutOff && !down[p.ID()] }) {
		alive[member.ID()] = true
		if !l.listed[member.ID()] {
			l.roster.List(member.ID(), true)
		}
	}
	for id := range l.listed {
		if !alive[id] {
			l.roster.List(id, false)
		}
	}
	l.listed = alive
}

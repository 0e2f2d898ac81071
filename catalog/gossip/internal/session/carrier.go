package session

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// maxSessions bounds the sessions that one writer carries. A worker that is refused takes the next.
	maxSessions = 4096
	// maxSessionsEach bounds one worker's. It has one, but those that it replaced linger while they cannot be written to.
	maxSessionsEach = 4
	// copyTie is the difference in age below which neither of two processes with one key counts as the older.
	copyTie = time.Second
)

// A Carrier is a reachable member's side of this package. Every such member sends to outbound-only
// workers and calls them through it; only a writer takes their sessions. It is safe for concurrent use.
type Carrier struct {
	cfg     Config
	self    roster.ID
	started time.Time
	routes  *Routes
	splicer *splicer
	ticks   int // used only by Tick

	mu       sync.Mutex // guards what follows
	sessions map[roster.ID]*carried
	down     *wire.Frame // what the sessions were last told; nil before this node knows
}

// carried is a worker's latest session. It is kept for a while after it has
// ended, so that a worker that restarts or reconnects stays live meanwhile.
type carried struct {
	*link
	worker  identity.Member
	boot    uint64
	started time.Time // of the worker's process, on this node's clock
	open    bool      // guarded by the carrier's mutex
}

// NewCarrier returns the part, which takes sessions once the port runs.
func NewCarrier(cfg Config) *Carrier {
	c := &Carrier{cfg: cfg, self: roster.IDOf(cfg.Self.Key), started: time.Now(), routes: newRoutes(cfg), sessions: map[roster.ID]*carried{}}
	c.splicer = newSplicer(cfg, c.linkTo, c.routes.carriers)
	cfg.Socket.Divert(c.divert)
	cfg.Port.Divert(c.dial)
	datagram.HandleRaw(cfg.Socket, wire.KindForward, c.onForward)
	if !cfg.Self.ReadOnly {
		cfg.Port.HandleShared(callSession, maxSessions, maxSessionsEach, c.serve)
	}
	return c
}

// Sessions returns how many are open.
func (c *Carrier) Sessions() (n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.sessions {
		if s.open {
			n++
		}
	}
	return n
}

// linkTo returns a worker's open session, or nil.
func (c *Carrier) linkTo(worker roster.ID) *link {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := c.sessions[worker]; s != nil && s.open {
		return s.link
	}
	return nil
}

func (c *Carrier) divert(d wire.Datagram, to netip.AddrPort) bool {
	worker, outbound := roster.SessionID(to)
	if outbound {
		c.toWorker(wire.Addressed{To: worker, Datagram: d})
	}
	return outbound
}

func (c *Carrier) toWorker(a wire.Addressed) {
	if l := c.linkTo(a.To); l != nil {
		l.send(a.Frame())
	} else {
		c.routes.forward(a)
	}
}

// onForward never forwards again, so stale routes make no loop.
func (c *Carrier) onForward(from roster.ID, body []byte) error {
	a, err := wire.ParseForward(from, body)
	if err != nil {
		return err
	}
	if l := c.linkTo(a.To); l != nil {
		l.send(a.Frame())
	} else {
		c.cfg.Metrics.Drop(metrics.NoSession)
	}
	return nil
}

func (c *Carrier) dial(ctx context.Context, worker roster.ID) (net.Conn, error) {
	if c.linkTo(worker) != nil {
		// A session may be dead and not know it yet, so the other carriers get the rest of the time.
		own, cancel := context.WithTimeout(ctx, heartbeat)
		defer cancel()
		if conn, err := c.splicer.connect(own, worker); err == nil {
			return conn, nil
		}
	}
	carriers := c.routes.carriers(worker)
	// This node may only not have heard yet. Until its first sync, vouches may also go to an address that it no longer has.
	if len(carriers) == 0 && (time.Since(c.started) < vouchLife || !c.cfg.Ready()) {
		if writer, ok := c.cfg.Roster.Pick(func(p *roster.Peer, live bool) bool { return live && roster.ReachableWriters(p, live) }); ok {
			carriers = append(carriers, writer.ID())
		}
	}
	if len(carriers) == 0 && c.linkTo(worker) != nil {
		return c.splicer.connect(ctx, worker)
	}
	return dialThrough(ctx, c.cfg, worker, carriers)
}

func (c *Carrier) serve(ctx context.Context, from identity.Member, request []byte, stream wire.Stream) error {
	hello, err := wire.Unmarshal[wire.Hello](request)
	if err != nil {
		return err
	}
	if from.Roles != identity.Worker {
		return fmt.Errorf("%s is not just a worker, and can have no session", from.Name)
	}
	id := roster.IDOf(from.Key)
	s := &carried{link: newLink(stream.Conn, c.cfg.Metrics), worker: from, boot: hello.Boot, started: time.Now().Add(-hello.For), open: true}
	if known := c.attach(id, s); !known {
		c.routes.vouch([]roster.ID{id}, false)
	}
	defer c.detach(id, s)
	return s.run(ctx, stream.Cut, func(f wire.Frame) {
		switch f.Type {
		case wire.FrameDatagram:
			c.fromWorker(id, f.Data)
		case wire.FrameBroadcasts:
			c.subscribe(id, s, bytes.Equal(f.Data, []byte{1}))
		}
	})
}

// attach lets a session take the place of its worker's last, and reports whether there was one.
func (c *Carrier) attach(id roster.ID, s *carried) (known bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	old, known := c.sessions[id]
	if known {
		if s.outlives(old) {
			old.send(wire.Frame{Type: wire.FrameCopy})
		}
		old.finish()
	}
	c.sessions[id] = s
	c.cfg.Roster.Subscribe(id, false)
	if c.down != nil {
		s.send(*c.down)
	}
	return known
}

// outlives reports whether a new session proves that its worker's directory runs twice. A restart
// brings a younger process. An older one can come only if it was running all along, and the younger
// took its session. Near a tie chance decides, alike on every carrier.
func (s *carried) outlives(old *carried) bool {
	lead := old.started.Sub(s.started)
	if lead.Abs() < copyTie {
		return s.boot < old.boot
	}
	return s.boot != old.boot && lead > 0
}

func (c *Carrier) detach(id roster.ID, s *carried) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s.open = false
	if c.sessions[id] == s {
		c.cfg.Roster.Subscribe(id, false)
	}
}

func (c *Carrier) subscribe(id roster.ID, s *carried, on bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.sessions[id] == s {
		c.cfg.Roster.Subscribe(id, on)
	}
}

// fromWorker passes a datagram on, to members only, and under the name of the session's certificate.
func (c *Carrier) fromWorker(worker roster.ID, data []byte) {
	a, err := wire.ParseAddressed(data)
	if err != nil || a.Kind == wire.KindForward || a.Kind == wire.KindVouch {
		c.cfg.Metrics.Drop(metrics.Malformed)
		return
	}
	a.From = worker
	switch member, known := c.cfg.Roster.Get(a.To); {
	case a.To == c.self:
		c.cfg.Socket.Deliver(a.Bytes())
	case !known:
		c.cfg.Metrics.Drop(metrics.NoSession)
	case member.Outbound():
		c.toWorker(a)
	default:
		c.cfg.Socket.SendUDP(a.Datagram, member.GossipAddr())
	}
}

// Tick vouches for the workers that were heard lately, and tells them who is down.
func (c *Carrier) Tick() {
	now := time.Now()
	c.routes.expire(now)
	c.mu.Lock()
	sessions := maps.Clone(c.sessions)
	c.mu.Unlock()

	var live, gone []roster.ID
	for id, s := range sessions {
		if now.Sub(s.lastHeard()) < roster.Silence && !c.removed(s.worker) {
			live = append(live, id)
		} else if c.forget(id, s) {
			gone = append(gone, id)
		}
	}
	c.routes.vouch(gone, true)
	c.ticks++
	if c.ticks%vouchTicks == 0 {
		c.routes.vouch(live, false)
	}
	// A node that has just started takes every member for live, and its workers may know better.
	if len(live) > 0 && now.Sub(c.started) > roster.Silence {
		c.tellWhoIsDown()
	}
}

func (c *Carrier) removed(worker identity.Member) bool {
	_, listed := c.cfg.Roster.Get(roster.IDOf(worker.Key))
	return !listed && c.cfg.Port.Admit(worker) != nil
}

// forget ends a session, unless another has just taken its place.
func (c *Carrier) forget(id roster.ID, s *carried) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.sessions[id] != s {
		return false
	}
	s.finish()
	delete(c.sessions, id)
	c.cfg.Roster.Subscribe(id, false)
	if len(c.sessions) == 0 {
		c.down = nil // it is not kept up to date from here on
	}
	return true
}

func (c *Carrier) tellWhoIsDown() {
	var ids []roster.ID
	for _, member := range c.cfg.Roster.Select(func(_ *roster.Peer, live bool) bool { return !live }) {
		ids = append(ids, member.ID())
	}
	down := wire.Frame{Type: wire.FrameDown, Data: wire.JoinIDs(ids[:min(len(ids), wire.MaxIDs)])}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.down != nil && slices.Equal(c.down.Data, down.Data) {
		return
	}
	c.down = &down
	for _, s := range c.sessions {
		if s.open {
			s.send(down)
		}
	}
}

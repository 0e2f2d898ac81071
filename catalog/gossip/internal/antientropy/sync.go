// Package antientropy repairs what pushes have missed.
//
// The [Comparer] trades digests by datagram, to find out that a peer holds more.
// The [Syncer] then fetches the difference in a call. A node that no datagram
// reaches skips the first step, and syncs each second. Before either takes a
// route, [Removals] makes sure that the node knows who has been removed.
package antientropy

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/keyring"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/tombstone"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	callSync = "sync"
	// askWhole is the frame that answers a short request under another floor. The whole request follows it.
	askWhole = "w"

	// maxPulls is how many peers a node connects to at once. It syncs with one at
	// a time, but a peer that cannot be reached must not keep it from the next.
	maxPulls = 3
	// maxSends bounds the syncs that a node serves at once, each of which holds a snapshot.
	maxSends = 8
	// signedPause spaces the syncs of signed rows with one peer, and signedPolls is how many polls pass between two.
	signedPause = 3 * time.Second
	signedPolls = 10
	// turnTimeout ends the wait for another sync before the peer would hang up.
	turnTimeout = peer.FrameTimeout / 2
)

// Config is what the parts of this package need.
type Config struct {
	Self      *identity.Self
	Store     *catalog.Store
	Roster    *roster.Roster
	Keys      *keyring.Ring
	Socket    *datagram.Socket
	Port      *peer.Port
	Members   *membership.Tracker
	Rejoiner  *membership.Rejoiner
	Collector *tombstone.Collector
	History   *History
	Tasks     *task.Group
	Metrics   *metrics.Set

	// Redo has a writer make an edit that [catalog.Replica.GiveUp] returned. Only a confined worker needs it.
	Redo func(context.Context, catalog.Edit) error
}

// A Syncer fetches and serves syncs. It is safe for concurrent use.
type Syncer struct {
	cfg      Config
	replica  *catalog.Replica
	removals *Removals
	stranded *task.Slots[struct{}]
	offers   *task.Slots[struct{}]
	signed   *task.Slots[netip.AddrPort]
	ticks    int // used only by Tick
	attempts *task.Slots[netip.AddrPort]
	polls    *task.Slots[netip.AddrPort]
	turn     chan struct{} // held by the one sync under way

	mu       sync.Mutex    // guards what follows
	syncedAt time.Time     // the last sync ended, or the node started
	source   roster.ID     // the writer that gave it
	current  string        // the peer of the sync under way
	offered  catalog.Stamp // a writer has taken this node's own writes up to here
}

// NewSyncer returns a syncer, which answers calls once the port runs.
func NewSyncer(cfg Config, removals *Removals) *Syncer {
	s := &Syncer{
		cfg: cfg, replica: cfg.Store.Replica(), turn: make(chan struct{}, 1), syncedAt: time.Now(),
		attempts: task.NewSlots[netip.AddrPort](cfg.Tasks, maxPulls), polls: task.NewSlots[netip.AddrPort](cfg.Tasks, 1),
		stranded: task.NewSlots[struct{}](cfg.Tasks, 1),
		removals: removals, offers: task.NewSlots[struct{}](cfg.Tasks, 1), signed: task.NewSlots[netip.AddrPort](cfg.Tasks, maxPulls),
	}
	cfg.Port.Handle(callSync, maxSends, s.serve)
	cfg.Port.Handle(callOffer, maxSends, s.takeOffer)
	return s
}

func (s *Syncer) serve(ctx context.Context, from identity.Member, request []byte, stream wire.Stream) (err error) {
	request, ok := s.replica.WholeRequest(request)
	if !ok {
		if err := stream.Write([]byte(askWhole)); err != nil {
			return err
		}
		if request, err = stream.Read(); err != nil {
			return err
		}
	}
	return s.replica.Send(ctx, request, func(frame []byte) error {
		if s.cfg.Keys.Bars(from.Key) {
			return fmt.Errorf("%s was removed during its sync", from.Name)
		}
		s.cfg.Metrics.Sent.Add(float64(len(frame)))
		return stream.Write(frame)
	})
}

// Peer names the member that a sync is under way with, if there is one.
func (s *Syncer) Peer() (name string, syncing bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.current, s.current != ""
}

func (s *Syncer) last() (syncedAt time.Time, source roster.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.syncedAt, s.source
}

// Tick syncs if no writer has been heard lately. It goes back to the writer that last
// answered, in a slot that dead addresses cannot take. It tries another as well, since
// that one may be dead, or cut off from the rest.
func (s *Syncer) Tick() {
	if !s.cfg.Store.Ready() || !s.cfg.Members.OutOfTouch() {
		return
	}
	_, id := s.last()
	source, known := s.cfg.Roster.Get(id)
	if known {
		s.start(s.polls, source.PeerAddr(), s.cfg.Members.OutOfTouch)
	}
	s.ticks++
	if known && s.ticks%signedPolls == 0 {
		s.pullSigned(source.PeerAddr(), s.cfg.Members.OutOfTouch)
		if s.cfg.Self.ReadOnly {
			s.checkStranded()
		}
	}
	if other, ok := s.cfg.Roster.Pick(func(p *roster.Peer, _ bool) bool { return !p.ReadOnly && p.ID() != id }); ok {
		s.Pull(other.PeerAddr(), s.cfg.Members.OutOfTouch)
	}
}

// Pull syncs with the member at addr in the background, if that is still needed when its turn comes.
func (s *Syncer) Pull(addr netip.AddrPort, needed func() bool) { s.start(s.attempts, addr, needed) }

func (s *Syncer) start(slots *task.Slots[netip.AddrPort], addr netip.AddrPort, needed func() bool) {
	slots.Go(addr, func(ctx context.Context) {
		if err := s.pull(ctx, addr, needed); err != nil && ctx.Err() == nil {
			s.cfg.Metrics.Syncs.WithLabelValues("failed").Inc()
			s.cfg.Members.NoteAttempt(fmt.Errorf("sync with %s: %w", addr, err))
		}
	})
}

// pullSigned fetches the signed rows in which a writer differs, unless an ordinary push or sync brings them first.
func (s *Syncer) pullSigned(addr netip.AddrPort, needed func() bool) {
	s.signed.Go(addr, func(ctx context.Context) {
		if !wait.Sleep(ctx, 2*settleTime) || !needed() || !s.cfg.Store.Ready() || s.removals.Unknown() {
			return
		}
		if _, err := s.removals.fetch(ctx, addr, catalog.AllSigned); err != nil {
			s.cfg.Metrics.Log.Debug("cannot sync the signed rows", "peer", addr, "error", err)
		}
		wait.Sleep(ctx, signedPause)
	})
}

func (s *Syncer) pull(ctx context.Context, addr netip.AddrPort, needed func() bool) error {
	s.removals.ask(addr)
	if s.removals.Await(ctx) != nil {
		return nil // the status says why
	}
	if len(s.turn) > 0 { // a sync is under way, which may well bring the same writes
		if !s.takeTurn(ctx) {
			return nil // the next digest starts over
		}
		<-s.turn
	}
	if !needed() {
		return nil
	}
	conn, err := s.cfg.Port.Dial(ctx, addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	if !s.takeTurn(ctx) {
		return nil
	}
	defer func() { <-s.turn }()
	if !needed() {
		return nil
	}
	return s.receiveInTurn(ctx, conn)
}

func (s *Syncer) takeTurn(ctx context.Context) bool {
	select {
	case s.turn <- struct{}{}:
		return true
	case <-time.After(turnTimeout):
	case <-ctx.Done():
	}
	return false
}

// CatchUp returns once this node holds all that a member held when it was called.
// From a read-only member that is its own signed rows. Any number may run at once.
func (s *Syncer) CatchUp(ctx context.Context, name string) error {
	if name == s.cfg.Self.Name {
		return nil
	}
	member, ok := s.cfg.Roster.Named(name)
	switch {
	case !s.cfg.Store.Ready():
		return catalog.ErrNotReady
	case !ok:
		return fmt.Errorf("%s is not a member", name)
	}
	if err := s.removals.Await(ctx); err != nil {
		return err
	}
	conn, err := s.cfg.Port.DialMember(ctx, member.Peer)
	if err != nil {
		return fmt.Errorf("sync with %s: %w", name, err)
	}
	defer conn.Close()
	if err := s.receive(ctx, conn); err != nil {
		return fmt.Errorf("sync with %s: %w", name, err)
	}
	return nil
}

func (s *Syncer) receiveInTurn(ctx context.Context, conn *peer.Conn) error {
	s.setPeer(conn.Peer.Name)
	defer s.setPeer("")
	return s.receive(ctx, conn)
}

func (s *Syncer) setPeer(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.current = name
}

func (s *Syncer) receive(ctx context.Context, conn *peer.Conn) error {
	cfg, wasReady, began := s.cfg, s.cfg.Store.Ready(), time.Now()
	if err := conn.Call(callSync, s.replica.ShortRequest()); err != nil {
		return err
	}
	applied, err := s.merge(ctx, conn.Peer, conn.Stream)
	if err != nil {
		return err
	}
	cfg.Metrics.Syncs.WithLabelValues("ok").Inc()
	s.noteSuccess(conn.Peer, began, applied.FromReady)
	if !wasReady && cfg.Store.Ready() {
		cfg.Metrics.Log.Info("first sync done", "peer", conn.Peer.Name, "writes", applied.Fresh, "took", time.Since(began).Round(time.Millisecond))
	} else if applied.Fresh > 0 && cfg.History.quiet() {
		s.SpreadNews()
	}
	return nil
}

// merge stores the frames of one sync.
func (s *Syncer) merge(ctx context.Context, from identity.Member, stream wire.Stream) (catalog.Applied, error) {
	asked := false
	applied, err := s.replica.Receive(ctx, from, func() ([]byte, error) {
		frame, err := stream.Read()
		if string(frame) == askWhole && !asked {
			asked = true
			if err = stream.Write(s.replica.Request()); err == nil {
				frame, err = stream.Read()
			}
		}
		s.cfg.Metrics.Received.Add(float64(len(frame)))
		return frame, err
	})
	s.cfg.Metrics.Applied("sync", applied)
	s.cfg.History.Record(s.replica.Digest())
	s.cfg.Collector.Measure()
	return applied, err
}

func (s *Syncer) noteSuccess(from identity.Member, began time.Time, ready bool) {
	s.cfg.Members.NoteAttempt(nil)
	s.cfg.Roster.Answered(roster.IDOf(from.Key), 0)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.syncedAt = time.Now()
	if !from.ReadOnly {
		s.source = roster.IDOf(from.Key)
		s.cfg.Members.Synced(began, ready)
	}
}

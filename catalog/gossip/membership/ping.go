package membership

import (
	"context"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// surveyTime is how long a survey waits for the live members' answers.
	surveyTime = time.Second
	// surveyBurst is how many pings a survey sends in a millisecond, so that the answers fit the socket.
	surveyBurst = 32
	// joinPause spaces a node's joins, each of which carries the whole list of members both ways.
	joinPause = time.Second
)

// Tick ages the evidence, and sends this second's pings.
func (t *Tracker) Tick() {
	members, now := t.cfg.Roster, time.Now()
	members.SetDeaf(t.hearing.deaf(now))
	members.Age()
	// An edge's DNS answers, its anycast address and its choice of replica cannot wait for memberlist.
	if t.cfg.Self.Roles.Has(identity.Edge) {
		for _, member := range members.Due() {
			t.ping(member, member.Live)
		}
	}
	for _, member := range members.Doubtful() {
		t.ping(member, false)
	}
	if t.hearing.unproved(now) >= askAfter {
		if writer, ok := members.Pick(roster.LiveWriters); ok {
			t.ping(writer, false)
		}
	}
}

func (t *Tracker) count() uint64 { return t.cfg.Store.Replica().Count() }

func (t *Tracker) ping(to roster.Member, hears bool) {
	ping := wire.Ping{Sent: time.Since(t.started), Count: t.count(), Hears: hears}
	datagram.Send(t.cfg.Socket, wire.KindPing, ping, to.GossipAddr())
}

func (t *Tracker) onPing(from roster.Member, ping wire.Ping) {
	if ping.Hears {
		t.cfg.Roster.Answered(from.ID(), 0) // which spares this node a ping of its own
	}
	t.Heard(from.ID(), ping.Count)
	pong := wire.Ping{Sent: ping.Sent, Count: t.count(), Clock: t.cfg.Now().UnixMilli()}
	if t.cfg.Store.Ready() { // or else to hold all that it does would prove nothing
		pong.Hash = t.cfg.Store.Replica().Digest()
	}
	datagram.Send(t.cfg.Socket, wire.KindPong, pong, from.GossipAddr())
}

func (t *Tracker) onPong(from roster.Member, pong wire.Ping) {
	rtt := time.Since(t.started) - pong.Sent
	if rtt < 0 || rtt > roster.Silence {
		return // an answer to this node's previous run
	}
	t.cfg.Roster.Answered(from.ID(), max(rtt, 1))
	t.Heard(from.ID(), pong.Count)
	if !from.ReadOnly && pong.Hash != [16]byte{} && t.cfg.Held(pong.Hash) {
		t.hearing.noteProof(time.Now().Add(-rtt))
	}
	t.Join(from.ID(), from.GossipAddr())

	t.mu.Lock()
	defer t.mu.Unlock()
	for s := range t.surveys {
		s.offsets[from.Key] = time.UnixMilli(pong.Clock).Add(rtt / 2).Sub(t.cfg.Now()).Round(time.Millisecond)
		delete(s.silent, from.ID())
		if len(s.silent) == 0 {
			s.complete.Raise()
		}
	}
}

// Ack implements [datagram.Probes].
func (t *Tracker) Ack() []byte { return wire.Marshal(t.count()) }

// Acked implements [datagram.Probes].
func (t *Tracker) Acked(from roster.ID, rtt time.Duration, payload []byte) {
	t.cfg.Roster.Answered(from, max(rtt, 1))
	if count, err := wire.Unmarshal[uint64](payload); err == nil {
		t.Heard(from, count)
	}
}

// Join trades lists with a member that has been heard from, in the background, if memberlist does not know of it.
func (t *Tracker) Join(id roster.ID, addr netip.AddrPort) {
	if t.cfg.Roster.Listed(id) {
		return
	}
	t.joins.Go(addr, func(ctx context.Context) {
		if err := t.cfg.Socket.Join(addr); err != nil && ctx.Err() == nil {
			t.NoteAttempt(err)
		}
		wait.Sleep(ctx, joinPause)
	})
}

type survey struct {
	silent   map[roster.ID]bool
	offsets  map[identity.Key]time.Duration
	complete wait.Signal
}

// Survey pings every member and then returns [Tracker.List], with fresh round
// trips, lag and clock offsets. It waits until the live ones have answered, or for a second.
func (t *Tracker) Survey(ctx context.Context) []Member {
	members := t.cfg.Roster.Select(roster.Any)
	s := &survey{silent: map[roster.ID]bool{}, offsets: map[identity.Key]time.Duration{}, complete: wait.NewSignal()}
	for _, member := range members {
		if member.Live {
			s.silent[member.ID()] = true
		}
	}
	if len(s.silent) == 0 {
		s.complete.Raise()
	}
	t.mu.Lock()
	t.surveys[s] = true
	t.mu.Unlock()

	for i, member := range members {
		t.ping(member, false)
		if (i+1)%surveyBurst == 0 {
			wait.Sleep(ctx, time.Millisecond)
		}
	}
	s.complete.Wait(ctx, surveyTime)

	t.mu.Lock()
	delete(t.surveys, s)
	t.mu.Unlock()
	surveyed := t.List()
	for i, member := range surveyed {
		surveyed[i].ClockOffset, surveyed[i].Answered = s.offsets[member.Key]
	}
	return surveyed
}

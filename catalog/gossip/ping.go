package gossip

import (
	"context"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// surveyTime is how long a survey waits for the live members' answers.
	surveyTime = time.Second
	// surveyBurst is how many pings a survey sends in a millisecond, so that the answers fit the socket.
	surveyBurst = 32
	// lagMemory is how long a writer's count stands. Its writes may have died with it.
	lagMemory = 30 * time.Second
)

// pinging is what is kept of answers beside the roster.
type pinging struct {
	mu      sync.Mutex
	surveys map[*survey]bool
	most    uint64 // the most writes that a writer said it holds
	mostAt  time.Time
}

type survey struct {
	silent   map[roster.ID]bool
	offsets  map[identity.Key]time.Duration
	complete task.Signal
}

func (m *Mesh) setUpPinging() {
	m.pinging.surveys = map[*survey]bool{}
	handleMember(m, wire.KindPing, m.onPing)
	handleMember(m, wire.KindPong, m.onPong)
}

// watch is an edge's round of pings. Its DNS answers, its anycast address and
// its choice of replica cannot wait for memberlist.
func (m *Mesh) watch() {
	if m.cfg.Self.Roles.Has(identity.Edge) {
		for _, member := range m.roster.Due() {
			m.ping(member, member.Live)
		}
	}
}

func (m *Mesh) ping(to roster.Member, hears bool) {
	send(m, wire.KindPing, wire.Ping{Sent: time.Since(m.started), Count: m.replica.Count(), Hears: hears}, to.GossipAddr())
}

func (m *Mesh) onPing(from roster.Member, ping wire.Ping) {
	if ping.Hears {
		m.roster.Answered(from.ID(), 0) // which spares this node a ping of its own
	}
	m.noteCount(from.ID(), ping.Count)
	send(m, wire.KindPong, wire.Ping{Sent: ping.Sent, Count: m.replica.Count(), Clock: m.cfg.Now().UnixMilli()}, from.GossipAddr())
}

func (m *Mesh) onPong(from roster.Member, pong wire.Ping) {
	rtt := time.Since(m.started) - pong.Sent
	if rtt < 0 || rtt > roster.Silence {
		return // an answer to this node's previous run
	}
	m.roster.Answered(from.ID(), max(rtt, 1))
	m.noteCount(from.ID(), pong.Count)
	m.join(from.ID(), from.GossipAddr())

	m.pinging.mu.Lock()
	defer m.pinging.mu.Unlock()
	for s := range m.pinging.surveys {
		s.offsets[from.Key] = time.UnixMilli(pong.Clock).Add(rtt / 2).Sub(m.cfg.Now()).Round(time.Millisecond)
		if delete(s.silent, from.ID()); len(s.silent) == 0 {
			s.complete.Raise()
		}
	}
}

// noteCount records how many writes a member says it holds.
func (m *Mesh) noteCount(id roster.ID, count uint64) {
	own := m.replica.Count()
	m.roster.SetLag(id, max(own, count)-count)
	if count <= own {
		return
	}
	if member, ok := m.roster.Get(id); ok && !member.ReadOnly {
		p := &m.pinging
		p.mu.Lock()
		defer p.mu.Unlock()
		if count >= p.most || time.Since(p.mostAt) > lagMemory {
			p.most, p.mostAt = count, time.Now()
		}
	}
}

// lag is how far this node is behind the writer that was furthest ahead lately.
func (m *Mesh) lag() uint64 {
	own, p := m.replica.Count(), &m.pinging
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Since(p.mostAt) > lagMemory {
		return 0
	}
	return max(own, p.most) - own
}

// Survey pings every member and then returns [Mesh.Members], with fresh round
// trips, lag and clock offsets. It waits until the live ones have answered, or for a second.
func (m *Mesh) Survey(ctx context.Context) []Member {
	members := m.roster.Select(roster.Any)
	s := &survey{silent: map[roster.ID]bool{}, offsets: map[identity.Key]time.Duration{}, complete: task.NewSignal()}
	for _, member := range members {
		if member.Live {
			s.silent[member.ID()] = true
		}
	}
	if len(s.silent) == 0 {
		s.complete.Raise()
	}
	m.pinging.mu.Lock()
	m.pinging.surveys[s] = true
	m.pinging.mu.Unlock()

	for i, member := range members {
		if m.ping(member, false); (i+1)%surveyBurst == 0 {
			task.Sleep(ctx, time.Millisecond)
		}
	}
	s.complete.Wait(ctx, surveyTime)

	m.pinging.mu.Lock()
	delete(m.pinging.surveys, s)
	m.pinging.mu.Unlock()
	surveyed := m.Members()
	for i, member := range surveyed {
		surveyed[i].ClockOffset = s.offsets[member.Key]
	}
	return surveyed
}

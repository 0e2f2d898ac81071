package membership

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	callBack = "callback"
	// maxCallbacks bounds the members that a node calls back at once, and callbackTimeout each attempt.
	maxCallbacks    = 32
	callbackTimeout = 2 * time.Second
	// witnesses is how many members must fail to reach a port, if there are so many, for it to count as blocked.
	witnesses = 2

	// A node checks its ports firstCheck after it starts. It does so again after
	// suspectInterval if anything is amiss or someone asks, and else after checkInterval.
	firstCheck      = 3 * time.Second
	suspectInterval = 10 * time.Second
	checkInterval   = 10 * time.Minute
	// verdictLife is how long a blocked port is reported while no member can be asked again.
	verdictLife = time.Minute
)

// Blocked says which of this node's ports other members cannot reach.
type Blocked struct{ GossipUDP, GossipTCP, Peer bool }

// A PortCheck finds out whether the other members can reach this node, by having them call back.
// Nothing else shows it: all that a node opens itself works as well behind a firewall or a NAT.
type PortCheck struct {
	cfg     Config
	tracker *Tracker
	checks  *task.Slots[struct{}]

	mu      sync.Mutex // guards what follows
	tried   time.Time  // zero before the first check
	wanted  bool
	blocked Blocked
	found   time.Time // when blocked was
}

// NewPortCheck returns the part, which answers calls once the port runs.
func NewPortCheck(tracker *Tracker) *PortCheck {
	c := &PortCheck{cfg: tracker.cfg, tracker: tracker, checks: task.NewSlots[struct{}](tracker.cfg.Tasks, 1)}
	c.cfg.Port.Handle(callBack, maxCallbacks, c.callBack)
	return c
}

// Blocked returns what is known without asking.
func (c *PortCheck) Blocked() (blocked Blocked) {
	if c.cfg.OutboundOnly {
		return Blocked{}
	}
	c.mu.Lock()
	if time.Since(c.found) < verdictLife {
		blocked = c.blocked
	}
	c.mu.Unlock()
	blocked.GossipUDP = c.tracker.Deaf()
	return blocked
}

// Refresh has the ports checked soon.
func (c *PortCheck) Refresh() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.wanted = true
}

// Tick starts a check if one is due.
func (c *PortCheck) Tick() {
	amiss := c.Blocked() != Blocked{}
	c.mu.Lock()
	interval := checkInterval
	if amiss || c.wanted {
		interval = suspectInterval
	}
	due := time.Since(c.tried) >= interval
	c.mu.Unlock()
	if due && !c.cfg.OutboundOnly && c.cfg.Store.Ready() && time.Since(c.tracker.started) >= firstCheck {
		c.checks.Go(struct{}{}, func(ctx context.Context) { c.Check(ctx) })
	}
}

// Check asks members to call back, and returns [PortCheck.Blocked].
func (c *PortCheck) Check(ctx context.Context) Blocked {
	if c.cfg.OutboundOnly {
		return Blocked{}
	}
	var asked []roster.Member
	for range witnesses {
		member, ok := c.cfg.Roster.Pick(func(p *roster.Peer, live bool) bool {
			return live && !p.ReadOnly && !slices.ContainsFunc(asked, func(m roster.Member) bool { return m.Key == p.Key })
		})
		if !ok && len(asked) == 0 {
			member, ok = c.cfg.Roster.Pick(roster.Live)
		}
		if ok {
			asked = append(asked, member)
		}
	}
	var (
		calls   sync.WaitGroup
		replies = make([]*wire.Reached, len(asked))
	)
	for i, member := range asked {
		calls.Go(func() { replies[i] = c.ask(ctx, member) })
	}
	calls.Wait()
	replies = slices.DeleteFunc(replies, func(r *wire.Reached) bool { return r == nil })

	c.mu.Lock()
	c.tried, c.wanted = time.Now(), len(replies) == 0
	if len(replies) > 0 {
		c.found, c.blocked = c.tried, Blocked{
			GossipTCP: !slices.ContainsFunc(replies, func(r *wire.Reached) bool { return r.Gossip }),
			Peer:      !slices.ContainsFunc(replies, func(r *wire.Reached) bool { return r.Peer }),
		}
	}
	c.mu.Unlock()
	return c.Blocked()
}

// ask returns nil if the member cannot tell, which says nothing about this node's ports.
func (c *PortCheck) ask(ctx context.Context, member roster.Member) *wire.Reached {
	ctx, cancel := context.WithTimeout(ctx, 2*callbackTimeout)
	defer cancel()
	conn, err := c.cfg.Port.DialMember(ctx, member.Peer)
	if err != nil {
		return nil
	}
	reached, err := peer.Ask[wire.Reached](conn, callBack, wire.Marshal(c.cfg.Port.Contact()))
	if err != nil {
		return nil
	}
	return &reached
}

// callBack dials only the address in the caller's row, and only if that is where the caller says it listens.
func (c *PortCheck) callBack(ctx context.Context, from identity.Member, request []byte, s wire.Stream) error {
	contact, err := wire.Unmarshal[wire.Contact](request)
	if err != nil {
		return err
	}
	member, _ := c.cfg.Roster.Get(roster.IDOf(from.Key))
	if gossipAddr, peerAddr := contact.Addrs(); gossipAddr != member.GossipAddr() || peerAddr != member.PeerAddr() || !peerAddr.IsValid() {
		return fmt.Errorf("the row of %s does not have its address yet", from.Name)
	}
	ctx, cancel := context.WithTimeout(ctx, callbackTimeout)
	defer cancel()
	var (
		reached wire.Reached
		dials   sync.WaitGroup
	)
	dials.Go(func() {
		if conn, err := c.cfg.Network.DialContext(ctx, "tcp", member.GossipAddr().String()); err == nil {
			reached.Gossip = true
			_ = conn.Close() // nothing was written
		}
	})
	if conn, err := c.cfg.Port.DialMember(ctx, member.Peer); err == nil {
		reached.Peer = true
		_ = conn.Call(callHello, nil) // only so that the other end does not count a broken call
		conn.Close()
	}
	dials.Wait()
	return s.Write(wire.Marshal(reached))
}

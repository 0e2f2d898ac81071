package gossip

import (
	"errors"
	"fmt"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/antientropy"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
)

// Status is the state of replication on this node.
type Status struct {
	Ready    bool      // the first sync is done
	Removed  bool      // this node was removed from the mesh
	Problem  string    // why it is not ready, reaches nobody or takes no writes, if it knows
	Sync     *Progress // nil unless a sync is under way
	Members  int       // this node included
	Live     int       // likewise
	Lag      membership.Lag
	Blocked  membership.Blocked
	KeyEpoch uint32   // 1 at first, and one more for each rotation
	HeldUpBy []string // the members that keep tombstones from being collected

	Carriers   []string // of an outbound-only worker: the writers to which it has a session
	Connecting bool     // it is still opening its first
}

// Progress is how far a sync has come.
type Progress struct {
	Peer        string
	Done, Total int64 // writes
}

// Status returns the state of replication.
func (n *Node) Status() Status {
	s := Status{
		Ready:    n.cfg.Store.Ready(),
		Removed:  n.Removed(),
		Members:  n.roster.Count(roster.Any) + 1,
		Live:     n.roster.Count(roster.Live) + 1,
		Lag:      n.Members.Lag(),
		Blocked:  n.PortCheck.Blocked(),
		KeyEpoch: n.keys.ID().Epoch,
		HeldUpBy: n.collector.HeldUpBy(),
	}
	if name, syncing := n.Sync.Peer(); syncing {
		store := n.cfg.Store.Status()
		s.Sync = &Progress{Peer: name, Done: store.Sync.Rows, Total: store.Sync.Total}
	}
	trouble, alone := n.Members.Trouble(), s.Members > 1 && s.Live == 1
	var noSession error
	if n.worker != nil {
		s.Carriers, noSession = n.worker.Carriers()
		select {
		case <-n.worker.Connected():
		default:
			s.Connecting = true
		}
	}
	switch {
	case s.Removed:
		s.Problem = "this node was removed from the mesh; to come back, join from an empty data directory"
	case n.Removals.Unknown() && trouble != nil:
		s.Problem = fmt.Sprintf("%v; the last attempt: %v", antientropy.ErrRemovalsUnknown, trouble)
	case trouble != nil && !s.Ready:
		s.Problem = trouble.Error()
	case noSession != nil:
		s.Problem = "this outbound-only worker has no session, and must be able to open TCP to a writer's gossip.peer_port: " + noSession.Error()
	case trouble != nil && alone:
		s.Problem = "no other member answers: " + trouble.Error()
	case !s.Ready && n.roster.Count(roster.Writers) == 0 && len(n.rejoiner.Remembered()) == 0:
		s.Problem = "this node knows no writer to sync from; if it is the last one, stop it and `sandmesh restore --alone` a fresh backup of a worker, or else its own"
	case n.Removals.Unknown() && (s.Live < s.Members || !s.Ready):
		s.Problem = antientropy.ErrRemovalsUnknown.Error()
	}
	return s
}

// Removed reports whether this node has been told of its own removal.
func (n *Node) Removed() bool {
	removed, _ := n.cfg.Store.Reader().Removed(n.cfg.Self.Key) // an unreadable catalog proves nothing
	return removed || n.keys.Bars(n.cfg.Self.Key) || errors.Is(n.Members.Trouble(), peer.ErrRemoved)
}

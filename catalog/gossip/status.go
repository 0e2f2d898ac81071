package gossip

import (
	"errors"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
)

// Status is the state of replication on this node.
type Status struct {
	Ready    bool      // the first sync is done
	Removed  bool      // this node was removed from the mesh
	Problem  string    // why it is not ready or reaches nobody, if it knows
	Sync     *Progress // nil unless a sync is under way
	Members  int       // this node included
	Live     int       // likewise
	Lag      uint64    // how many writes it is behind a writer that it heard from lately
	KeyEpoch uint32    // 1 at first, and one more for each rotation
	HeldUpBy []string  // the members that keep tombstones from being collected
}

// Progress is how far a sync has come.
type Progress struct {
	Peer        string
	Done, Total int64 // writes
}

// Status returns the state of replication.
func (m *Mesh) Status() Status {
	s := Status{
		Ready:    m.cfg.Store.Ready(),
		Members:  m.roster.Count(roster.Any) + 1,
		Live:     m.roster.Count(roster.Live) + 1,
		Lag:      m.lag(),
		KeyEpoch: m.ring.ID().Epoch,
		HeldUpBy: m.heldUpBy(),
	}
	if peer := m.pulling.peer.Load(); peer != nil {
		store := m.cfg.Store.Status()
		s.Sync = &Progress{Peer: *peer, Done: store.Sync.Rows, Total: store.Sync.Total}
	}
	var trouble error
	if err := m.trouble.Load(); err != nil {
		trouble = *err
	}
	s.Removed = errors.Is(trouble, wire.Removed) || errors.Is(m.admit(m.cfg.Self.Member), errRemoved)
	switch alone := s.Members > 1 && s.Live == 1; {
	case s.Removed:
		s.Problem = "this node was removed from the mesh; to come back, join from an empty data directory"
	case trouble != nil && (!s.Ready || alone):
		s.Problem = trouble.Error()
	case !s.Ready && s.Members == 1 && len(m.cfg.Seeds)+len(m.reuniting.known) == 0:
		s.Problem = "this node knows no peer to sync from; restore a backup, with --alone if it is the last"
	}
	return s
}

// noteTrouble keeps the outcome of the last attempt to reach a peer, for [Mesh.Status].
// Word of this node's removal stands until a peer takes a call again.
func (m *Mesh) noteTrouble(err error) {
	if err == nil {
		m.trouble.Store(nil)
		return
	}
	if last := m.trouble.Load(); last == nil || !errors.Is(*last, wire.Removed) {
		m.trouble.Store(&err)
	}
	if m.cfg.Store.Ready() && !errors.Is(err, wire.Removed) {
		m.log.Debug("cannot reach a peer", "error", err)
	} else {
		m.warn("cannot reach the mesh", err)
	}
}

const warnInterval = 10 * time.Second

// warn logs a fault that tends to repeat, at most once in warnInterval.
func (m *Mesh) warn(msg string, err error) {
	m.warnings.Do(func() { m.log.Warn(msg, "error", err) })
}

package gossip

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
)

const (
	// historySize is how many of its own past digests a node remembers.
	historySize = 128
	// settleTime is how long a write that a digest shows is given to arrive by itself.
	settleTime = 600 * time.Millisecond
	// quietAfter is how long after the last push a node takes itself to be at rest.
	quietAfter = 2 * time.Second
	// busyInterval is how often a node syncs while pushes keep its digest from ever matching.
	busyInterval = 10 * time.Second
	// newsFanout is how many members a node tells when it has learnt something that was not pushed.
	newsFanout = 3
	// maxComparisons bounds the digests that wait out settleTime.
	maxComparisons = 8
)

// comparing is the state of the exchange of digests.
type comparing struct {
	waiting  task.Slots[roster.ID]
	pushedAt atomic.Int64   // since the mesh started
	grown    task.Broadcast // raised when the node holds more writes

	mu      sync.Mutex
	history [][16]byte // oldest first
}

func (m *Mesh) setUpComparing() {
	m.comparing.waiting.Limit = maxComparisons
	m.comparing.pushedAt.Store(int64(-quietAfter))
	handle(m, wire.KindDigest, m.onDigest)
}

// holdingsChanged is called after anything was added to the catalog.
func (m *Mesh) holdingsChanged() {
	c, digest := &m.comparing, m.replica.Digest()
	c.grown.Raise()
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.history) == historySize {
		c.history = slices.Delete(c.history, 0, 1)
	}
	c.history = append(c.history, digest)
}

// hasHeld reports whether this node has had the given digest. It only ever
// gains writes, so it then holds all that the digest stands for.
func (m *Mesh) hasHeld(digest [16]byte) bool {
	if digest == m.replica.Digest() {
		return true
	}
	m.comparing.mu.Lock()
	defer m.comparing.mu.Unlock()
	return slices.Contains(m.comparing.history, digest)
}

func (m *Mesh) quiet() bool {
	return time.Since(m.started)-time.Duration(m.comparing.pushedAt.Load()) >= quietAfter
}

func (m *Mesh) digest() wire.Digest {
	return wire.Digest{
		Hash:    m.replica.Digest(),
		Count:   m.replica.Count(),
		Floor:   m.flooring.height.Load(),
		Key:     m.ring.ID(),
		Contact: m.contact(),
	}
}

// sendDigest goes to a writer whether or not it seems live: that is how two halves of a mesh find that they can talk again.
// A node in its first sync sends none, since it has nothing to offer.
func (m *Mesh) sendDigest() {
	if writer, ok := m.roster.Pick(roster.Writers); ok && m.cfg.Store.Ready() {
		send(m, wire.KindDigest, m.digest(), writer.GossipAddr())
	}
}

// spreadNews prompts a few members to compare at once, so that what one has synced reaches all in a few round trips.
func (m *Mesh) spreadNews() {
	var told []netip.AddrPort
	for range newsFanout {
		if member, ok := m.roster.Pick(roster.Live); ok && !slices.Contains(told, member.GossipAddr()) {
			told = append(told, member.GossipAddr())
		}
	}
	digest := m.digest()
	digest.News = true
	send(m, wire.KindDigest, digest, told...)
}

// onDigest also takes digests from nodes that it does not know, or knows at
// another address: a sync is how it learns better, and the handshake says who they are.
func (m *Mesh) onDigest(from roster.ID, theirs wire.Digest) {
	gossipAddr, peerAddr := theirs.Contact.Addrs()
	if !peerAddr.IsValid() {
		m.metrics.drop(dropMalformed)
		return
	}
	member, known := m.roster.Get(from)
	ours := m.digest()
	if known && !theirs.Reply && (ours.Hash != theirs.Hash || ours.Key.After(theirs.Key) || ours.Floor > theirs.Floor) {
		ours.Reply = true
		send(m, wire.KindDigest, ours, gossipAddr)
	}
	m.noteCount(from, theirs.Count)
	if theirs.Key.After(ours.Key) {
		m.reunite(peerAddr)
	} else if known {
		m.join(from, gossipAddr)
	}
	if known && !member.ReadOnly && theirs.Floor > ours.Floor {
		m.fetchFloor(peerAddr)
	}
	if !m.hasHeld(theirs.Hash) {
		m.compare(from, peerAddr, theirs, theirs.News || !member.Live)
	}
}

func (m *Mesh) compare(from roster.ID, addr netip.AddrPort, theirs wire.Digest, unpushed bool) {
	needed := func() bool {
		return mismatch{
			held:     m.hasHeld(theirs.Hash),
			behind:   m.replica.Count() < theirs.Count,
			quiet:    m.quiet(),
			unsynced: time.Since(m.started) - time.Duration(m.pulling.syncedAt.Load()),
		}.worthASync()
	}
	if unpushed && m.quiet() {
		m.pullFrom(addr, needed)
		return
	}
	m.comparing.waiting.Go(&m.tasks, from, func(ctx context.Context) {
		if task.Sleep(ctx, settleTime) && needed() {
			m.pullFrom(addr, needed)
		}
	})
}

// A mismatch is what a node knows about a peer's digest, once pushes under way have had time to arrive.
type mismatch struct {
	held     bool          // this node has had that digest since
	behind   bool          // it still holds fewer writes than the peer did
	quiet    bool          // nothing is being pushed
	unsynced time.Duration // since its last sync
}

// worthASync keeps a busy mesh from syncing every second. While several origins
// write, no two nodes see the same order, and digests differ though nothing is lost.
func (s mismatch) worthASync() bool {
	return !s.held && (s.behind || s.quiet || s.unsynced >= busyInterval)
}

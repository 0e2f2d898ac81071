package antientropy

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// settleTime is how long a write that a digest shows is given to arrive by itself.
	settleTime = 600 * time.Millisecond
	// busyInterval is how often a node syncs while pushes keep its digest from ever matching.
	busyInterval = 10 * time.Second
	// newsFanout is how many members a node tells when it has learnt something that was not pushed.
	newsFanout = 3
	// maxComparisons bounds the digests that wait out settleTime.
	maxComparisons = 8
)

func (s *Syncer) digest() wire.Digest {
	return wire.Digest{
		Hash:    s.replica.Digest(),
		Count:   s.replica.Count(),
		Floor:   s.cfg.Collector.Height(),
		Key:     s.cfg.Keys.ID(),
		Contact: s.cfg.Port.Contact(),
		Signed:  s.replica.SignedSum(),
	}
}

// SpreadNews prompts a few members to compare at once, so that what one has synced reaches all in a few round trips.
func (s *Syncer) SpreadNews() {
	var told []netip.AddrPort
	for range newsFanout {
		if member, ok := s.cfg.Roster.Pick(roster.Live); ok && !slices.Contains(told, member.GossipAddr()) {
			told = append(told, member.GossipAddr())
		}
	}
	digest := s.digest()
	digest.News = true
	datagram.Send(s.cfg.Socket, wire.KindDigest, digest, told...)
}

// A Comparer trades digests, and starts the syncs that they call for.
type Comparer struct {
	cfg      Config
	syncer   *Syncer
	settling *task.Slots[roster.ID]
}

// NewComparer returns a comparer, which answers digests once the socket is started.
func NewComparer(syncer *Syncer) *Comparer {
	c := &Comparer{cfg: syncer.cfg, syncer: syncer, settling: task.NewSlots[roster.ID](syncer.cfg.Tasks, maxComparisons)}
	datagram.Handle(c.cfg.Socket, wire.KindDigest, c.onDigest)
	return c
}

// Tick sends a digest to a writer, whether or not it seems live: that is how two halves of a mesh
// find that they can talk again. A node in its first sync sends none, since it has nothing to offer.
func (c *Comparer) Tick() {
	if writer, ok := c.cfg.Roster.Pick(roster.Writers); ok && c.cfg.Store.Ready() {
		datagram.Send(c.cfg.Socket, wire.KindDigest, c.syncer.digest(), writer.GossipAddr())
	}
}

// Met compares with a member that has just answered a call, or takes the first sync from it.
func (c *Comparer) Met(member identity.Member, gossipAddr, peerAddr netip.AddrPort) {
	c.syncer.removals.ask(peerAddr)
	if c.cfg.Store.Ready() {
		datagram.Send(c.cfg.Socket, wire.KindDigest, c.syncer.digest(), gossipAddr)
	} else if !member.ReadOnly {
		c.syncer.Pull(peerAddr, func() bool { return !c.cfg.Store.Ready() })
	}
}

// onDigest also takes digests from nodes that it does not know, or knows at
// another address: a sync is how it learns better, and the handshake says who they are.
func (c *Comparer) onDigest(from roster.ID, theirs wire.Digest) {
	cfg := c.cfg
	gossipAddr, peerAddr := theirs.Contact.Addrs()
	if !peerAddr.IsValid() {
		cfg.Metrics.Drop(metrics.Malformed)
		return
	}
	member, known := cfg.Roster.Get(from)
	ours := c.syncer.digest()
	signedDiffer := theirs.Signed != 0 && theirs.Signed != ours.Signed
	// A newer key is news even to a removed member: it calls for it, and is handed its removal.
	if !theirs.Reply && (ours.Key.After(theirs.Key) || known && (ours.Hash != theirs.Hash || ours.Floor > theirs.Floor || signedDiffer)) {
		ours.Reply = true
		datagram.Send(cfg.Socket, wire.KindDigest, ours, gossipAddr)
	}
	cfg.Members.Heard(from, theirs.Count)
	if theirs.Key.After(ours.Key) {
		cfg.Rejoiner.Rejoin(peerAddr)
	} else if known {
		cfg.Members.Join(from, gossipAddr)
	}
	if known && !member.ReadOnly && theirs.Floor > ours.Floor && !c.syncer.removals.Unknown() {
		cfg.Collector.Fetch(peerAddr)
	}
	if known && !member.ReadOnly && signedDiffer {
		c.syncer.pullSigned(peerAddr, func() bool { return c.syncer.replica.SignedSum() != theirs.Signed })
	}
	if known && !member.ReadOnly && cfg.Self.ReadOnly && theirs.Count < ours.Count {
		c.syncer.checkStranded()
	}
	if !c.hasHeld(theirs.Hash) {
		c.compare(from, peerAddr, theirs, theirs.News || !member.Live)
	}
}

func (c *Comparer) hasHeld(digest [16]byte) bool {
	return digest == c.syncer.replica.Digest() || c.cfg.History.Has(digest)
}

func (c *Comparer) compare(from roster.ID, addr netip.AddrPort, theirs wire.Digest, unpushed bool) {
	needed := func() bool {
		syncedAt, _ := c.syncer.last()
		return mismatch{
			held:     c.hasHeld(theirs.Hash),
			behind:   c.syncer.replica.Count() < theirs.Count,
			quiet:    c.cfg.History.quiet(),
			unsynced: time.Since(syncedAt),
		}.worthASync()
	}
	if unpushed && c.cfg.History.quiet() {
		c.syncer.Pull(addr, needed)
		return
	}
	c.settling.Go(from, func(ctx context.Context) {
		if wait.Sleep(ctx, settleTime) && needed() {
			c.syncer.Pull(addr, needed)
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

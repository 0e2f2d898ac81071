package membership

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	callHello = "hello"
	// maxHellos bounds the hellos that are served at once. Each is one frame.
	maxHellos = 256

	// maxRejoins bounds the attempts under way; each may spend its whole timeout on a dead address.
	maxRejoins = 6
	// maxKnownPeers bounds the addresses kept outside the catalog, and saveInterval how often they are written.
	maxKnownPeers = 32
	saveInterval  = 5 * time.Second
	// saveRetry is the pause after they could not be written.
	saveRetry = 10 * time.Second
)

// A Rejoiner looks for the members that memberlist has lost. memberlist never
// does so itself, so without it a long partition would last for good.
type Rejoiner struct {
	// Met is called for each member that answers, with the addresses of its two ports. Set it before Run.
	Met func(member identity.Member, gossipAddr, peerAddr netip.AddrPort)

	cfg      Config
	tracker  *Tracker
	path     string
	seeds    []netip.AddrPort
	known    []netip.AddrPort // as the file had them at the start
	attempts *task.Slots[netip.AddrPort]
	ticks    int // used only by Tick
}

// NewRejoiner returns a rejoiner that also tries the seeds, and the peers that it remembers in the file at path.
func NewRejoiner(tracker *Tracker, path string, seeds []netip.AddrPort) *Rejoiner {
	cfg := tracker.cfg
	r := &Rejoiner{cfg: cfg, tracker: tracker, path: path, seeds: seeds, attempts: task.NewSlots[netip.AddrPort](cfg.Tasks, maxRejoins)}
	var err error
	if r.known, err = readPeers(path); err != nil {
		cfg.Metrics.Log.Warn("ignoring the file of known peers", "error", err)
	}
	cfg.Port.Handle(callHello, maxHellos, func(context.Context, identity.Member, []byte, wire.Stream) error { return nil })
	return r
}

// Remembered returns the peer ports by which this node would find the mesh without its catalog.
func (r *Rejoiner) Remembered() []netip.AddrPort {
	if len(r.known) > 0 {
		return r.known
	}
	return r.seeds
}

// Newcomer reports whether the node had never met a writer when it started, so that it remembers only its seeds.
func (r *Rejoiner) Newcomer() bool { return len(r.known) == 0 }

// Tick tries one address. A node that is alone or has never synced tries any
// that it knows. Others try a random member if it is lost, so a mesh makes
// about one attempt a second for each lost member, whatever its size.
func (r *Rejoiner) Tick() {
	members := r.cfg.Roster
	r.ticks++
	if r.cfg.Store.Ready() && !members.Lonely() {
		if lost, ok := members.Lost(); ok {
			r.Rejoin(lost.PeerAddr())
		}
		return
	}
	for _, addrs := range [][]netip.AddrPort{r.seeds, r.known} {
		if len(addrs) > 0 {
			r.Rejoin(addrs[(r.ticks-1)%len(addrs)])
		}
	}
	if member, ok := members.Pick(roster.Any); ok {
		r.Rejoin(member.PeerAddr())
	}
}

// Rejoin meets the member at a peer address, in the background: they trade the
// gossip key, and then what they know of members.
func (r *Rejoiner) Rejoin(addr netip.AddrPort) {
	r.attempts.Go(addr, func(ctx context.Context) {
		if err := r.meet(ctx, addr); ctx.Err() == nil {
			r.tracker.NoteAttempt(err)
		}
	})
}

func (r *Rejoiner) meet(ctx context.Context, addr netip.AddrPort) error {
	conn, err := r.cfg.Port.Dial(ctx, addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.Call(callHello, nil); err != nil {
		return err
	}
	id := roster.IDOf(conn.Peer.Key)
	r.cfg.Roster.Answered(id, 0)
	gossipAddr, _ := conn.Contact.Addrs()
	if !gossipAddr.IsValid() {
		return fmt.Errorf("%s gave no address", conn.Peer.Name)
	}
	r.tracker.Join(id, gossipAddr)
	r.Met(conn.Peer, gossipAddr, addr)
	return nil
}

// Run keeps some members' addresses in the file, for the day that the catalog is lost.
func (r *Rejoiner) Run(ctx context.Context) {
	saved, retry := r.known, time.Duration(0)
	for r.tracker.edited.Wait(ctx, retry) {
		retry = 0
		peers := r.peersToRemember()
		if len(peers) == 0 || slices.Equal(peers, saved) {
			continue
		}
		if err := writePeers(r.path, peers); err != nil {
			r.cfg.Metrics.Warn("cannot save the known peers", err)
			retry = saveRetry
		} else {
			saved = peers
		}
		if len(peers) == maxKnownPeers {
			wait.Sleep(ctx, saveInterval)
		}
	}
}

// peersToRemember takes writers, since only they can refill a catalog, starting at this node's own place so that nodes differ.
func (r *Rejoiner) peersToRemember() []netip.AddrPort {
	writers := r.cfg.Roster.Select(roster.ReachableWriters)
	start, _ := slices.BinarySearchFunc(writers, roster.IDOf(r.cfg.Self.Key), func(w roster.Member, id roster.ID) int { return w.ID().Compare(id) })
	peers := make([]netip.AddrPort, min(len(writers), maxKnownPeers))
	for i := range peers {
		peers[i] = writers[(start+i)%len(writers)].PeerAddr()
	}
	return peers
}

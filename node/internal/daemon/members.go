package daemon

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// Looking at the members costs time in proportion to their number, so the pause
// after each look is too. Only an edge routes requests by the answer; elsewhere it feeds events, and ranks the edges for egress.
const (
	edgePausePerMember  = 100 * time.Microsecond
	otherPausePerMember = 5 * time.Millisecond

	retryWrite = time.Second // after the catalog refused a write of the node's own
)

// A memberWatcher passes on what gossip knows of the members.
type memberWatcher struct {
	self  *identity.Self
	store *catalog.Store
	mesh  *gossip.Node
	hub   *ipc.Hub
	log   *slog.Logger

	egress bool // that service runs here
}

// watchMembers tells edge and egress who is alive, and the feed who came and went.
func (w *memberWatcher) watchMembers(ctx context.Context) {
	isEdge, pause := w.self.Roles.Has(identity.Edge), otherPausePerMember
	if isEdge {
		pause = edgePausePerMember
	}
	unsent := make(chan []membership.Member, 1)
	var emitting sync.WaitGroup
	defer emitting.Wait()
	emitting.Go(func() { w.emitMemberEvents(ctx, unsent) }) // apart, so that a slow write delays no routing

	for {
		changed, members := w.mesh.Members.Changed(), w.mesh.Members.List()
		if isEdge || w.egress {
			w.hub.SetPeers(w.peers(members))
		}
		select {
		case <-unsent:
		default:
		}
		unsent <- members
		if !wait.Sleep(ctx, time.Duration(len(members))*pause) {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

func (w *memberWatcher) peers(members []membership.Member) map[string]ipc.Peer {
	peers := make(map[string]ipc.Peer, len(members))
	for _, m := range members {
		peers[m.Name] = ipc.Peer{Live: m.Live, RTT: m.RTT}
	}
	peers[w.self.Name] = ipc.Peer{Live: true, RTT: time.Nanosecond} // measured, and nearer than any other
	return peers
}

func (w *memberWatcher) emitMemberEvents(ctx context.Context, latest <-chan []membership.Member) {
	told, logged := map[identity.Key]bool{}, map[identity.Key]bool{}
	var members []membership.Member
	for first, retry := true, (<-chan time.Time)(nil); ; first = false {
		select {
		case members = <-latest:
		case <-retry:
		case <-ctx.Done():
			return
		}
		retry = nil
		logged = w.logLiveness(logged, members)
		// The members at the start are no news.
		if events := memberEvents(told, members); len(events) > 0 && !first {
			if err := w.store.Emit(ctx, events...); err != nil {
				w.log.Debug("cannot record node events yet", "err", err)
				retry = time.After(retryWrite)
				continue
			}
		}
		clear(told)
		for _, m := range members {
			told[m.Key] = m.Live
		}
		members = nil // needed again only for a retry
	}
}

// logLiveness logs each member that has died or returned since wasLive, and returns who is live.
func (w *memberWatcher) logLiveness(wasLive map[identity.Key]bool, members []membership.Member) map[identity.Key]bool {
	live := make(map[identity.Key]bool, len(members))
	for _, m := range members {
		live[m.Key] = m.Live
		was, known := wasLive[m.Key]
		switch {
		case was && !m.Live:
			w.log.Warn("a member is down", "name", m.Name)
		case known && !was && m.Live:
			w.log.Info("a member is up again", "name", m.Name)
		}
	}
	return live
}

// memberEvents says who came up or went down between two views of the members.
// The catalog reports removals itself.
func memberEvents(wasLive map[identity.Key]bool, now []membership.Member) (events []catalog.Change) {
	for _, m := range now {
		if m.Live && !wasLive[m.Key] {
			events = append(events, catalog.Change{Event: client.EventNodeUp, Key: m.Name})
		} else if !m.Live && wasLive[m.Key] {
			events = append(events, catalog.Change{Event: client.EventNodeDown, Key: m.Name})
		}
	}
	return events
}

package daemon

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// Looking at the members costs time in proportion to their number, so the pause
// after each look is too. Only an edge routes by the answer; elsewhere it feeds events.
const (
	edgePausePerMember  = 100 * time.Microsecond
	otherPausePerMember = 5 * time.Millisecond

	retryWrite = time.Second // after the catalog refused a write of the node's own
)

// watchMembers tells the edge who is alive, and the feed who came and went.
func (d *Daemon) watchMembers(ctx context.Context) {
	isEdge, pause := d.Self.Roles.Has(identity.Edge), otherPausePerMember
	if isEdge {
		pause = edgePausePerMember
	}
	unsent := make(chan []membership.Member, 1)
	var emitting sync.WaitGroup
	defer emitting.Wait()
	emitting.Go(func() { d.emitMemberEvents(ctx, unsent) }) // apart, so that a slow write delays no routing

	for {
		changed, members := d.mesh.Members.Changed(), d.mesh.Members.List()
		if isEdge {
			d.hub.SetPeers(d.peers(members))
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

func (d *Daemon) peers(members []membership.Member) map[string]ipc.Peer {
	peers := make(map[string]ipc.Peer, len(members))
	for _, m := range members {
		peers[m.Name] = ipc.Peer{Live: m.Live, RTT: m.RTT}
	}
	peers[d.Self.Name] = ipc.Peer{Live: true, RTT: time.Nanosecond} // measured, and nearer than any other
	return peers
}

func (d *Daemon) emitMemberEvents(ctx context.Context, latest <-chan []membership.Member) {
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
		logged = d.logLiveness(logged, members)
		// The members at the start are no news.
		if events := memberEvents(told, members); len(events) > 0 && !first {
			if err := d.store.Emit(ctx, events...); err != nil {
				d.Log.Debug("cannot record node events yet", "err", err)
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
func (d *Daemon) logLiveness(wasLive map[identity.Key]bool, members []membership.Member) map[identity.Key]bool {
	live := make(map[identity.Key]bool, len(members))
	for _, m := range members {
		live[m.Key] = m.Live
		was, known := wasLive[m.Key]
		switch {
		case was && !m.Live:
			d.Log.Warn("a member is down", "name", m.Name)
		case known && !was && m.Live:
			d.Log.Info("a member is up again", "name", m.Name)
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

const (
	// edgeGrace is how long a restarted node keeps saying that its edge serves, while it waits to hear from it.
	edgeGrace = 3 * time.Second
	// edgeBlink is how long an edge may fall silent unnoticed, which covers a handover.
	edgeBlink = 300 * time.Millisecond
)

// keepOwnRow keeps the node's row true to its config, to its services' level and to its edge's health.
func (d *Daemon) keepOwnRow(ctx context.Context, info catalog.NodeInfo) {
	if own, err := d.reader.Node(d.Self.Name); err == nil {
		info.Serving = own.Serving
	}
	info.Level = d.firstLevel()
	levels := make(chan catalog.Level)
	ctx, cancel := context.WithCancel(ctx)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer cancel()
	first := info.Level
	watching.Go(func() { d.watchLevel(ctx, first, levels) })

	select {
	case <-d.mesh.CopyCheck.Alone():
	case <-ctx.Done():
		return
	}
	for grace := edgeGrace; ; grace = edgeBlink {
		for warned := false; ; warned = true {
			err := d.store.SetNodeInfo(ctx, info)
			if err == nil {
				break
			}
			if errors.Is(err, catalog.ErrRemoved) {
				return
			}
			if !warned && ctx.Err() == nil {
				d.Log.Warn("cannot write this node's own row yet", "err", err)
			}
			if !wait.Sleep(ctx, retryWrite) {
				return
			}
		}
		d.announced.Store(true)
		if !d.awaitChange(ctx, &info, grace, levels) {
			return
		}
	}
}

// awaitChange returns true once it has changed the level or the edge's health in info. Ill
// health must last for the grace, or for edgeBlink after the edge has been heard from.
func (d *Daemon) awaitChange(ctx context.Context, info *catalog.NodeInfo, grace time.Duration, levels <-chan catalog.Level) bool {
	var lasted <-chan time.Time
	for {
		serving, next := d.hub.Serving()
		switch {
		case serving && !info.Serving:
			info.Serving = true
			return true
		case serving:
			lasted, grace = nil, edgeBlink
		case info.Serving && lasted == nil:
			lasted = time.After(grace)
		}
		select {
		case <-next:
		case info.Level = <-levels:
			return true
		case <-lasted:
			info.Serving = false
			return true
		case <-ctx.Done():
			return false
		}
	}
}

package daemon

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
	"github.com/sandmesh/sandmesh/node/internal/probe"
)

const (
	// edgeGrace is how long a restarted node keeps saying that its edge serves, while it waits to hear from it.
	edgeGrace = 3 * time.Second
	// edgeBlink is how long an edge may fall silent unnoticed, which covers a handover.
	edgeBlink = 300 * time.Millisecond
)

// An announcer writes the node's own row, by which the mesh knows it.
type announcer struct {
	self     *identity.Self
	store    *catalog.Store
	reader   *catalog.Reader
	mesh     *gossip.Node
	hub      *ipc.Hub
	prober   probe.Prober
	siblings []string // the other services that the roles need
	log      *slog.Logger

	announced atomic.Bool // the row is up to date
	governs   atomic.Bool // it says what an egress service governs
}

// keepOwnRow keeps the node's row true to its config, to its services' level, to its edge's health and to what its egress governs.
func (a *announcer) keepOwnRow(ctx context.Context, info catalog.NodeInfo) {
	if own, err := a.reader.Node(a.self.Name); err == nil {
		info.Serving, info.Egress = own.Serving, own.Egress
	}
	info.Egress = a.firstGoverned(ctx, info.Egress)
	info.Level = a.firstLevel()
	levels := make(chan catalog.Level)
	ctx, cancel := context.WithCancel(ctx)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer cancel()
	first := info.Level
	watching.Go(func() { a.watchLevel(ctx, first, levels) })

	select {
	case <-a.mesh.CopyCheck.Alone():
	case <-ctx.Done():
		return
	}
	for grace := edgeGrace; ; grace = edgeBlink {
		for warned := false; ; warned = true {
			err := a.store.SetNodeInfo(ctx, info)
			if err == nil {
				break
			}
			if errors.Is(err, catalog.ErrRemoved) {
				return
			}
			if !warned && ctx.Err() == nil {
				a.log.Warn("cannot write this node's own row yet", "err", err)
			}
			if !wait.Sleep(ctx, retryWrite) {
				return
			}
		}
		a.governs.Store(len(info.Egress.Networks) > 0)
		a.announced.Store(true)
		if !a.awaitChange(ctx, &info, grace, levels) {
			return
		}
	}
}

// awaitChange returns true once it has changed the level, what is governed or the edge's health in info.
// Ill health must last for the grace, or for edgeBlink after the edge has been heard from.
func (a *announcer) awaitChange(ctx context.Context, info *catalog.NodeInfo, grace time.Duration, levels <-chan catalog.Level) bool {
	var lasted <-chan time.Time
	for {
		serving, next := a.hub.Serving()
		governed, nextGoverned := a.governed()
		switch {
		case governed != nil && !governed.Equal(info.Egress):
			info.Egress = *governed
			return true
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
		case <-nextGoverned:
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

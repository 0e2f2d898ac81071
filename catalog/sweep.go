package catalog

import (
	"context"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	sweepInterval = time.Minute
	maxSweep      = 4096 // rows in one transaction
)

// sweep makes the writes that no user asks for, until ctx ends. Faults are logged by the engine, and the next round tries again.
func sweep(ctx context.Context, ts *tables) {
	aligned := false
	for running := true; running; running = wait.Sleep(ctx, sweepInterval) {
		_ = ts.activity.ClampTimes(ctx)
		aligned = aligned || alignUsage(ctx, ts) == nil
		_ = deleteOldUsage(ctx, ts)
		if ts.engine.State().Ready && !ts.self.ReadOnly {
			_ = deleteExpiredLinks(ctx, ts)
			_ = deleteLeftLinks(ctx, ts)
			_ = bindHosts(ctx, ts)
			_ = writeLateEpitaphs(ctx, ts)
			_ = deleteOldEpitaphs(ctx, ts)
		}
	}
}

// answersFor returns a test of whether the node with the given key looks after an origin's rows.
func answersFor(self identity.Key, nodes []Node) func(Origin) bool {
	members, heir := map[[engine.OriginKeyBytes]byte]bool{}, identity.Key{}
	for _, n := range nodes {
		members[[engine.OriginKeyBytes]byte(n.Key[:])] = true
		if heir == (identity.Key{}) && !n.ReadOnly {
			heir = n.Key
		}
	}
	return func(o Origin) bool {
		return originOf(o, self) || heir == self && !members[[engine.OriginKeyBytes]byte(o[:])]
	}
}

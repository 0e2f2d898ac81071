package antientropy

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// strandedAfter is how long every writer must lack a write before a read-only node gives it up. It also spaces the checks.
const strandedAfter = 10 * time.Second

// checkStranded follows a sign that this read-only node is ahead of a writer. If no writer
// has some of its writes, twice in a row, it gives them up. Every writer must answer and be
// ready, so the node keeps what may be the last copy for as long as any is away or refilling.
func (s *Syncer) checkStranded() {
	s.stranded.Go(struct{}{}, func(ctx context.Context) {
		before, _ := s.unsharedWithWriters(ctx)
		if !wait.Sleep(ctx, strandedAfter) || len(before) == 0 {
			return
		}
		after, source := s.unsharedWithWriters(ctx)
		stranded := vector.Intersect(before, after)
		if len(stranded) == 0 {
			return
		}
		if err := s.giveUp(ctx, stranded, source); err != nil && ctx.Err() == nil {
			s.cfg.Metrics.Warn("cannot give up the writes that no writer has", err)
		}
	})
}

// unsharedWithWriters returns the writes that no writer has, and one writer. In doubt it returns none.
func (s *Syncer) unsharedWithWriters(ctx context.Context) (rest vector.Vector, source roster.Member) {
	writers := s.cfg.Roster.Select(roster.Writers)
	if len(writers) == 0 || s.removals.Unknown() || !s.cfg.Store.Ready() {
		return nil, source
	}
	rand.Shuffle(len(writers), func(i, j int) { writers[i], writers[j] = writers[j], writers[i] })
	rest = s.replica.Unshared(nil)
	for _, writer := range writers {
		theirs, ready, err := s.cfg.Collector.VectorOf(ctx, writer)
		rest = vector.Without(rest, theirs)
		if err != nil || !ready || len(rest) == 0 {
			return nil, source
		}
	}
	return rest, writers[0]
}

func (s *Syncer) giveUp(ctx context.Context, stranded vector.Vector, source roster.Member) error {
	if !s.takeTurn(ctx) {
		return nil // the next digest starts over
	}
	defer func() { <-s.turn }()
	conn, err := s.cfg.Port.DialMember(ctx, source.Peer)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.Call(callSync, s.replica.FullRequest()); err != nil {
		return err
	}
	s.cfg.Metrics.Log.Warn("giving up writes that no writer has", "writes", vector.Vector(nil).Lacks(stranded))
	_, err = s.replica.GiveUp(ctx, stranded, conn.Peer, conn.Read)
	s.cfg.History.clear()
	s.cfg.Collector.Measure()
	return err
}

package antientropy

import (
	"context"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// strandedAfter is how long every writer must lack a write before a read-only node gives it up.
	strandedAfter = 10 * time.Second
	// strandedPause follows a check that found nothing, or met a writer that is away or refilling.
	strandedPause = 5 * time.Second
	// vectorTries is how often a writer is asked for its vector, since one lost call would begin that time again.
	vectorTries = 3
	// maxRedone is how many lost changes a confined worker has a writer make at once.
	maxRedone = 16
)

// checkStranded follows a sign that this read-only node is ahead of a writer. If no writer
// has some of its writes, twice in a row, it gives them up. Every writer must answer and be
// ready, so the node keeps what may be the last copy for as long as any is away or refilling.
func (s *Syncer) checkStranded() {
	s.stranded.Go(struct{}{}, func(ctx context.Context) {
		before, _ := s.unsharedWithWriters(ctx)
		if len(before) == 0 {
			wait.Sleep(ctx, strandedPause)
			return
		}
		if !wait.Sleep(ctx, strandedAfter) {
			return
		}
		after, source := s.unsharedWithWriters(ctx)
		stranded := vector.Intersect(before, after)
		if len(stranded) == 0 {
			return
		}
		if err := s.settleStranded(ctx, stranded, source); err != nil && ctx.Err() == nil {
			s.cfg.Metrics.Warn("cannot give up the writes that no writer has", err)
		}
	})
}

// settleStranded gives up stranded writes. Those that closed a confined worker's own sandboxes
// are first made again by a writer. Whatever fails stays stranded, and the next check finds it.
func (s *Syncer) settleStranded(ctx context.Context, stranded vector.Vector, source roster.Member) error {
	edits, err := s.giveUp(ctx, stranded, source)
	if err != nil || len(edits) == 0 {
		return err
	}
	var redoing errgroup.Group
	redoing.SetLimit(maxRedone)
	for _, e := range edits {
		redoing.Go(func() error { return s.cfg.Redo(ctx, e) })
	}
	if err := redoing.Wait(); err != nil {
		return err
	}
	rest, source := s.unsharedWithWriters(ctx)
	stranded = vector.Intersect(stranded, rest)
	if len(stranded) > 0 {
		_, err = s.giveUp(ctx, stranded, source)
	}
	return err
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
		theirs, ok := s.readyVectorOf(ctx, writer)
		rest = vector.Without(rest, theirs)
		if !ok || len(rest) == 0 {
			return nil, source
		}
	}
	return rest, writers[0]
}

func (s *Syncer) readyVectorOf(ctx context.Context, writer roster.Member) (_ vector.Vector, ok bool) {
	for range vectorTries {
		if theirs, ready, err := s.cfg.Collector.VectorOf(ctx, writer); err == nil {
			return theirs, ready
		}
	}
	return nil, false
}

func (s *Syncer) giveUp(ctx context.Context, stranded vector.Vector, source roster.Member) ([]catalog.Edit, error) {
	if !s.takeTurn(ctx) {
		return nil, nil // the next digest starts over
	}
	defer func() { <-s.turn }()
	conn, err := s.cfg.Port.DialMember(ctx, source.Peer)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if err := conn.Call(callSync, s.replica.FullRequest()); err != nil {
		return nil, err
	}
	s.cfg.Metrics.Log.Warn("giving up writes that no writer has", "writes", vector.Vector(nil).Lacks(stranded))
	edits, err := s.replica.GiveUp(ctx, stranded, conn.Peer, conn.Read)
	s.cfg.History.clear()
	s.cfg.Collector.Measure()
	return edits, err
}

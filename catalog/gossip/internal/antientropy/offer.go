package antientropy

import (
	"context"
	"fmt"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// An offer is a sync the other way round, for a node that nobody can call. Without
// it, a push of that node's that was lost or too large would never be made up for.
//
//	callee: its sync request
//	caller: the sync's frames
//	callee: an empty frame, once they are stored
const callOffer = "offer"

// Offer gives a writer this node's own writes, in the background, unless one has taken them all before.
func (s *Syncer) Offer() {
	head := s.replica.Head()
	s.mu.Lock()
	due, source := head.Number > 0 && head != s.offered, s.source
	s.mu.Unlock()
	if !due || !s.cfg.Store.Ready() {
		return
	}
	to, ok := s.cfg.Roster.Get(source)
	if !ok || !to.Live {
		to, ok = s.cfg.Roster.Pick(roster.LiveWriters)
	}
	if !ok {
		return
	}
	s.offers.Go(struct{}{}, func(ctx context.Context) {
		if err := s.offer(ctx, to); err != nil {
			s.cfg.Metrics.Log.Debug("cannot offer this node's writes", "peer", to.Name, "error", err)
			return
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.offered = head
	})
}

func (s *Syncer) offer(ctx context.Context, to roster.Member) error {
	conn, err := s.cfg.Port.DialMember(ctx, to.Peer)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.Call(callOffer, nil); err != nil {
		return err
	}
	request, err := conn.Read()
	if err != nil {
		return err
	}
	if err := s.serve(ctx, conn.Peer, request, conn.Stream); err != nil {
		return err
	}
	_, err = conn.Read()
	return err
}

func (s *Syncer) takeOffer(ctx context.Context, from identity.Member, _ []byte, stream wire.Stream) error {
	if !s.cfg.Store.Ready() || s.removals.Unknown() {
		return fmt.Errorf("%s offers writes before this node can take any", from.Name)
	}
	if err := stream.Write(s.replica.ShortRequest()); err != nil {
		return err
	}
	if _, err := s.merge(ctx, from, stream); err != nil {
		return err
	}
	s.SpreadNews()
	return stream.Write(nil)
}

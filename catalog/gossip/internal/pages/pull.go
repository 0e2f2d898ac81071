package pages

import (
	"context"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/internal/activity"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// A pull of pages takes two round trips after the handshake:
//
//	caller: its activity.Digest, as the call's request
//	callee: for each bucket that differs, a list of heads; then an empty list
//	caller: the ids that it lacks
//	callee: lists of certifiedPage; then an empty list
const (
	callPages = "activity"

	pageDigestInterval = 2 * time.Second
	// pagePullPause bounds the cost of pulls while pages in flight make every digest differ.
	pagePullPause = 5 * time.Second
	// maxPagesPulled bounds one pull; the next digest brings the rest.
	maxPagesPulled = 50_000
	// maxPullsServed bounds the pulls that a node serves at once.
	maxPullsServed = 8
)

// A certifiedPage brings its author's certificate, since the author may have left the mesh.
type certifiedPage struct{ Signed, Cert []byte }

func (s *Spreader) sendPageDigests(ctx context.Context) {
	for wait.Sleep(ctx, wait.Jitter(pageDigestInterval)) {
		digest, err := s.store.Digest()
		if err != nil || digest.Sum() == 0 {
			continue
		}
		if member, ok := s.cfg.Roster.Pick(roster.Live); ok {
			datagram.Send(s.cfg.Socket, kindPageDigest, digest.Sum(), member.GossipAddr())
		}
	}
}

func (s *Spreader) onPageDigest(from roster.Member, sum uint64) {
	select {
	case <-s.cfg.RemovalsKnown:
	default:
		return
	}
	s.pulls.Go(struct{}{}, func(ctx context.Context) {
		digest, err := s.store.Digest()
		if err != nil || digest.Sum() == sum || !s.cfg.Store.Ready() {
			return
		}
		if err := s.pullPages(ctx, from.PeerAddr(), digest); err != nil {
			s.cfg.Metrics.Log.Debug("cannot pull activity", "peer", from.Name, "error", err)
		}
		wait.Sleep(ctx, pagePullPause)
	})
}

func (s *Spreader) pullPages(ctx context.Context, addr netip.AddrPort, digest *activity.Digest) error {
	conn, err := s.cfg.Port.Dial(ctx, addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.Call(callPages, wire.Marshal(digest)); err != nil {
		return err
	}
	var lacking []int64
	err = receiveLists(conn.Stream, func(heads []activity.Head) error {
		ids, err := s.store.Lacking(heads)
		lacking = append(lacking, ids[:min(len(ids), maxPagesPulled-len(lacking))]...)
		return err
	})
	if err != nil {
		return err
	}
	if err := conn.Write(wire.Marshal(lacking)); err != nil {
		return err
	}
	return receiveLists(conn.Stream, func(list []certifiedPage) error {
		var pages []*activity.Signed
		for _, certified := range list {
			if page, fault := s.verifyPulled(certified, conn.Peer); fault != "" {
				s.cfg.Metrics.Drop(fault)
			} else {
				pages = append(pages, page)
			}
		}
		return s.store.Merge(ctx, pages)
	})
}

// verifyPulled takes a removed node's page only from a writer, who vouches that it was signed before the removal.
func (s *Spreader) verifyPulled(certified certifiedPage, from identity.Member) (_ *activity.Signed, fault metrics.Drop) {
	page, err := activity.Parse(certified.Signed)
	if err != nil {
		return nil, metrics.Malformed
	}
	author, err := s.cfg.Store.Replica().Member(certified.Cert)
	switch {
	case err != nil || page.Verify(author) != nil:
		return nil, metrics.BadSignature
	case from.ReadOnly && s.cfg.Port.Admit(author) != nil:
		return nil, metrics.Removed
	}
	return page, ""
}

// receiveLists reads lists up to an empty one.
func receiveLists[T any](stream wire.Stream, take func([]T) error) error {
	for {
		list, err := wire.Receive[[]T](stream)
		if err != nil || len(list) == 0 {
			return err
		}
		if err := take(list); err != nil {
			return err
		}
	}
}

func (s *Spreader) servePages(_ context.Context, _ identity.Member, request []byte, stream wire.Stream) error {
	theirs, err := wire.Unmarshal[activity.Digest](request)
	if err != nil {
		return err
	}
	if err := s.sendHeads(stream, &theirs); err != nil {
		return err
	}
	wanted, err := wire.Receive[[]int64](stream)
	if err != nil {
		return err
	}
	var list []certifiedPage
	for i, id := range wanted {
		signed, cert, err := s.store.Page(id)
		if err != nil {
			return err
		}
		if signed != nil {
			list = append(list, certifiedPage{signed, cert})
		}
		if len(list) == maxPagesMerged || len(list) > 0 && i == len(wanted)-1 {
			if err := stream.Write(wire.Marshal(list)); err != nil {
				return err
			}
			list = list[:0]
		}
	}
	return stream.Write(wire.Marshal(list))
}

func (s *Spreader) sendHeads(stream wire.Stream, theirs *activity.Digest) error {
	ours, err := s.store.Digest()
	if err != nil {
		return err
	}
	for bucket, sum := range ours {
		if sum == 0 || sum == theirs[bucket] {
			continue
		}
		heads, err := s.store.Heads(bucket)
		if err == nil && len(heads) > 0 {
			err = stream.Write(wire.Marshal(heads))
		}
		if err != nil {
			return err
		}
	}
	return stream.Write(wire.Marshal([]activity.Head{}))
}

package gossip

import (
	"context"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/internal/activity"
	"github.com/sandmesh/sandmesh/internal/identity"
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
)

// A certifiedPage brings its author's certificate, since the author may have left the mesh.
type certifiedPage struct{ Signed, Cert []byte }

func (m *Mesh) sendPageDigests(ctx context.Context) {
	for task.Sleep(ctx, task.Jitter(pageDigestInterval)) {
		digest, err := m.paging.book.Digest()
		if err != nil || digest.Sum() == 0 {
			continue
		}
		if peer, ok := m.roster.Pick(roster.Live); ok {
			send(m, kindPageDigest, digest.Sum(), peer.GossipAddr())
		}
	}
}

func (m *Mesh) onPageDigest(from roster.Member, sum uint64) {
	p := &m.paging
	if time.Since(m.started) < time.Duration(p.nextPull.Load()) {
		return
	}
	p.pulls.Go(&m.tasks, struct{}{}, func(ctx context.Context) {
		digest, err := p.book.Digest()
		if err != nil || digest.Sum() == sum || !m.cfg.Store.Ready() {
			return
		}
		if err := m.pullPages(ctx, from.PeerAddr(), digest); err != nil {
			m.log.Debug("cannot pull activity", "peer", from.Name, "error", err)
		}
		p.nextPull.Store(int64(time.Since(m.started) + pagePullPause))
	})
}

func (m *Mesh) pullPages(ctx context.Context, addr netip.AddrPort, digest *activity.Digest) error {
	l, err := m.dial(ctx, addr)
	if err != nil {
		return err
	}
	defer l.close()
	if err := m.call(l, callPages, wire.Marshal(digest)); err != nil {
		return err
	}
	var lacking []int64
	err = receiveLists(l.Stream, func(heads []activity.Head) error {
		ids, err := m.paging.book.Lacking(heads)
		lacking = append(lacking, ids[:min(len(ids), maxPagesPulled-len(lacking))]...)
		return err
	})
	if err != nil {
		return err
	}
	if err := l.Write(wire.Marshal(lacking)); err != nil {
		return err
	}
	return receiveLists(l.Stream, func(list []certifiedPage) error {
		var pages []*activity.Signed
		for _, certified := range list {
			if page, fault := m.verifyPulled(certified, l.peer); fault != "" {
				m.metrics.drop(fault)
			} else {
				pages = append(pages, page)
			}
		}
		return m.paging.book.Merge(ctx, pages)
	})
}

// verifyPulled takes a removed node's page only from a writer, who vouches that it was signed before the removal.
func (m *Mesh) verifyPulled(certified certifiedPage, from identity.Member) (_ *activity.Signed, fault string) {
	page, err := activity.Parse(certified.Signed)
	if err != nil {
		return nil, dropMalformed
	}
	author, err := m.replica.Member(certified.Cert)
	switch {
	case err != nil || page.Verify(author) != nil:
		return nil, dropBadSignature
	case from.ReadOnly && m.admit(author) != nil:
		return nil, dropRemoved
	}
	return page, ""
}

// receiveLists reads lists up to an empty one.
func receiveLists[T any](s wire.Stream, take func([]T) error) error {
	for {
		list, err := wire.Receive[[]T](s)
		if err != nil || len(list) == 0 {
			return err
		}
		if err := take(list); err != nil {
			return err
		}
	}
}

func (m *Mesh) servePages(_ context.Context, _ identity.Member, request []byte, s wire.Stream) error {
	theirs, err := wire.Unmarshal[activity.Digest](request)
	if err != nil {
		return err
	}
	if err := m.sendHeads(s, &theirs); err != nil {
		return err
	}
	wanted, err := wire.Receive[[]int64](s)
	if err != nil {
		return err
	}
	var list []certifiedPage
	for i, id := range wanted {
		signed, cert, err := m.paging.book.Page(id)
		if err != nil {
			return err
		}
		if signed != nil {
			list = append(list, certifiedPage{signed, cert})
		}
		if len(list) == maxPagesMerged || len(list) > 0 && i == len(wanted)-1 {
			if err := s.Write(wire.Marshal(list)); err != nil {
				return err
			}
			list = list[:0]
		}
	}
	return s.Write(wire.Marshal(list))
}

func (m *Mesh) sendHeads(s wire.Stream, theirs *activity.Digest) error {
	ours, err := m.paging.book.Digest()
	if err != nil {
		return err
	}
	for bucket, sum := range ours {
		if sum == 0 || sum == theirs[bucket] {
			continue
		}
		heads, err := m.paging.book.Heads(bucket)
		if err == nil && len(heads) > 0 {
			err = s.Write(wire.Marshal(heads))
		}
		if err != nil {
			return err
		}
	}
	return s.Write(wire.Marshal([]activity.Head{}))
}

// Package pages spreads activity, which travels apart from the catalog's writes: as
// signed pages, of which only the latest version counts. docs/internals/activity.md has the rules.
package pages

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/catalog/internal/activity"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	kindPagePiece  = wire.KindActivity     // a wire.Piece of a signed page
	kindPageDigest = wire.KindActivity + 1 // the sum of the sender's activity.Digest

	// totalsBudget is the bytes of totals a second that a node should have to
	// take in, from all workers together. It relays about as much again.
	totalsBudget = 30_000
	// busyWindow is how long a worker that has sent totals keeps its share of the budget.
	busyWindow = 2 * time.Minute
	// totalsPause is the least time between two sendings of totals.
	totalsPause = 500 * time.Millisecond
	// maxPagesQueued bounds the pages that wait for the disk. Those beyond it are pulled later.
	maxPagesQueued = 512
	// maxPagesMerged keeps one transaction short, since routes wait behind it.
	maxPagesMerged = 32
	// signRetry is the pause after pages could not be signed.
	signRetry = time.Second
)

// Config is what a [Spreader] needs.
type Config struct {
	Self          *identity.Self
	Store         *catalog.Store
	Roster        *roster.Roster
	Socket        *datagram.Socket
	Port          *peer.Port
	Introduced    <-chan struct{} // closed once the roster holds the members
	RemovalsKnown <-chan struct{} // closed once the node may take others' word
	Tasks         *task.Group
	Metrics       *metrics.Set
}

// A Spreader sends this node's pages, and relays and stores those of others.
type Spreader struct {
	cfg       Config
	id        roster.ID
	store     *activity.Store
	assembler wire.Assembler // used only on memberlist's goroutine
	queue     chan []byte
	pulls     *task.Slots[struct{}] // one, which is kept through the pause after a pull

	mu   sync.Mutex
	busy map[roster.ID]time.Time // when each worker last sent totals
}

// New returns a spreader, which sends nothing until it is run.
func New(cfg Config) *Spreader {
	s := &Spreader{
		cfg: cfg, id: roster.IDOf(cfg.Self.Key), store: cfg.Store.Replica().Activity(), queue: make(chan []byte, maxPagesQueued),
		pulls: task.NewSlots[struct{}](cfg.Tasks, 1), busy: map[roster.ID]time.Time{},
	}
	datagram.Handle(cfg.Socket, kindPagePiece, s.onPagePiece)
	datagram.HandleMember(cfg.Socket, kindPageDigest, s.onPageDigest)
	cfg.Port.Handle(callPages, maxPullsServed, s.servePages)
	return s
}

// Run spreads activity until ctx ends.
func (s *Spreader) Run(ctx context.Context) {
	var loops sync.WaitGroup
	defer loops.Wait()
	loops.Go(func() { s.mergePages(ctx) })
	loops.Go(func() { s.sendPageDigests(ctx) })
	s.sendPages(ctx)
}

// sendPages spreads this node's pages: urgent ones at once, and totals within its share of the budget.
func (s *Spreader) sendPages(ctx context.Context) {
	select {
	case <-s.cfg.Introduced:
	case <-ctx.Done():
		return
	}
	var (
		quietUntil time.Time
		turn       <-chan time.Time
	)
	for {
		select {
		case <-s.store.Unsigned():
		case <-turn:
		case <-ctx.Done():
			return
		}
		share, allowance := s.share(), 0
		if !time.Now().Before(quietUntil) {
			allowance = share
		}
		out, err := s.store.Outgoing(ctx, allowance)
		if err != nil {
			if ctx.Err() == nil {
				s.cfg.Metrics.Warn("cannot sign activity", err)
			}
			turn = time.After(signRetry)
			continue
		}
		s.spreadPages(out)
		if out.Paced > 0 {
			quietUntil = time.Now().Add(max(totalsPause, time.Duration(out.Paced)*time.Second/time.Duration(share)))
		}
		turn = nil
		if out.Waiting {
			turn = time.After(time.Until(quietUntil))
		}
	}
}

// share is this node's part of the budget, in bytes a second.
func (s *Spreader) share() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, heard := range s.busy {
		if time.Since(heard) > busyWindow {
			delete(s.busy, id)
		}
	}
	return max(1, totalsBudget/(1+len(s.busy)))
}

func (s *Spreader) spreadPages(out activity.Outgoing) {
	for name, pages := range out.Direct {
		if worker, ok := s.cfg.Roster.Named(name); ok && worker.ID() != s.id {
			for _, page := range pages {
				s.sendPage(page, wire.Route{}, worker.GossipAddr())
			}
		}
	}
	for _, page := range out.Pages {
		salt := rand.Uint32()
		for _, hop := range s.cfg.Roster.Relay(roster.Everyone(), s.id, uint64(salt)) {
			s.sendPage(page, wire.Route{Span: hop.Span, Salt: salt}, hop.To)
		}
	}
}

// sendPage cuts a page into pieces. Pages have no write numbers, so a piece's
// run names the author, and four bytes of the signature tell its pages apart.
func (s *Spreader) sendPage(page []byte, route wire.Route, to netip.AddrPort) {
	tag := 1 + uint64(binary.BigEndian.Uint32(page[len(page)-8:]))
	run := wire.Run{Origin: s.store.Origin, First: tag, Last: tag}
	chunks := slices.Collect(slices.Chunk(page, wire.PieceSize))
	for i, chunk := range chunks {
		datagram.Send(s.cfg.Socket, kindPagePiece, wire.Piece{Run: run, Route: route, Index: uint8(i), Count: uint8(len(chunks)), Data: chunk}, to)
	}
}

func (s *Spreader) onPagePiece(_ roster.ID, piece wire.Piece) {
	if !piece.Valid() {
		s.cfg.Metrics.Drop(metrics.Malformed)
		return
	}
	for _, hop := range s.cfg.Roster.Relay(piece.Route.Span, piece.Run.Author(), uint64(piece.Route.Salt)) {
		piece.Route.Span = hop.Span
		datagram.Send(s.cfg.Socket, kindPagePiece, piece, hop.To)
	}
	page, err := s.assembler.Add(piece, time.Now())
	if err != nil {
		s.cfg.Metrics.Drop(metrics.QueueFull)
	}
	if page == nil {
		return
	}
	select {
	case s.queue <- page:
	default:
		s.cfg.Metrics.Drop(metrics.QueueFull)
	}
}

// mergePages stores the pages that were pushed. Those that queue up share a transaction.
func (s *Spreader) mergePages(ctx context.Context) {
	select {
	case <-s.cfg.RemovalsKnown:
	case <-ctx.Done():
		return
	}
	var pages []*activity.Signed
	for {
		select {
		case data := <-s.queue:
			if page, fault := s.verifyPage(data); fault != "" {
				s.cfg.Metrics.Drop(fault)
			} else {
				pages = append(pages, page)
			}
		case <-ctx.Done():
			return
		}
		if len(pages) == 0 || len(s.queue) > 0 && len(pages) < maxPagesMerged {
			continue
		}
		if err := s.store.Merge(ctx, pages); err != nil && ctx.Err() == nil {
			s.cfg.Metrics.Drop(metrics.NotStored)
			s.cfg.Metrics.Warn("cannot store pushed activity; it will be pulled", err)
		}
		pages = nil
	}
}

// verifyPage takes a pushed page only from a current member.
func (s *Spreader) verifyPage(data []byte) (_ *activity.Signed, fault metrics.Drop) {
	page, err := activity.Parse(data)
	if err != nil {
		return nil, metrics.Malformed
	}
	id := wire.Run{Origin: page.Origin}.Author()
	member, known := s.cfg.Roster.Get(id)
	if !known {
		return nil, metrics.UnknownSender
	}
	author, err := s.cfg.Store.Reader().Node(member.Name) // for its certificate
	if err != nil {
		return nil, metrics.UnknownSender
	}
	if page.Verify(author.Member) != nil {
		return nil, metrics.BadSignature
	}
	if page.Counter != 0 {
		s.mu.Lock()
		s.busy[id] = time.Now()
		s.mu.Unlock()
	}
	return page, ""
}

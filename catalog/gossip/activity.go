package gossip

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/internal/activity"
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
)

// paging is the state of activity's spread.
type paging struct {
	book      *activity.Book
	assembler wire.Assembler // used only on memberlist's goroutine
	queue     chan []byte
	pulls     task.Slots[struct{}]
	nextPull  atomic.Int64 // since the mesh started

	mu   sync.Mutex
	busy map[roster.ID]time.Time // when each worker last sent totals
}

func (m *Mesh) setUpActivity() {
	p := &m.paging
	p.book, p.queue, p.busy = m.replica.Activity(), make(chan []byte, maxPagesQueued), map[roster.ID]time.Time{}
	p.pulls.Limit = 1
	m.loops = append(m.loops, m.sendPages, m.mergePages, m.sendPageDigests)
	handle(m, kindPagePiece, m.onPagePiece)
	handleMember(m, kindPageDigest, m.onPageDigest)
	m.calls[callPages] = callHandler{slots: make(chan struct{}, maxSends), serve: m.servePages}
}

// sendPages spreads this node's pages: urgent ones at once, and totals within its share of the budget.
func (m *Mesh) sendPages(ctx context.Context) {
	select {
	case <-m.introduced:
	case <-ctx.Done():
		return
	}
	var (
		quietUntil time.Time
		turn       <-chan time.Time
	)
	for {
		select {
		case <-m.paging.book.Unsigned():
		case <-turn:
		case <-ctx.Done():
			return
		}
		share, allowance := m.paging.share(), 0
		if !time.Now().Before(quietUntil) {
			allowance = share
		}
		out, err := m.paging.book.Outgoing(ctx, allowance)
		if err != nil {
			if ctx.Err() == nil {
				m.warn("cannot sign activity", err)
			}
			turn = time.After(beatInterval)
			continue
		}
		m.spreadPages(out)
		if out.Paced > 0 {
			quietUntil = time.Now().Add(max(totalsPause, time.Duration(out.Paced)*time.Second/time.Duration(share)))
		}
		if turn = nil; out.Waiting {
			turn = time.After(time.Until(quietUntil))
		}
	}
}

// share is this node's part of the budget, in bytes a second.
func (p *paging) share() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	for id, heard := range p.busy {
		if time.Since(heard) > busyWindow {
			delete(p.busy, id)
		}
	}
	return max(1, totalsBudget/(1+len(p.busy)))
}

func (m *Mesh) spreadPages(out activity.Outgoing) {
	for name, pages := range out.Direct {
		if worker, ok := m.roster.Named(name); ok && worker.ID() != m.id {
			for _, page := range pages {
				m.sendPage(page, wire.Route{}, worker.GossipAddr())
			}
		}
	}
	for _, page := range out.Pages {
		salt := rand.Uint32()
		for _, hop := range m.relays(wire.Route{Span: roster.Everyone(), Salt: salt}, m.id) {
			m.sendPage(page, wire.Route{Span: hop.Span, Salt: salt}, hop.To)
		}
	}
}

// sendPage cuts a page into pieces. Pages have no write numbers, so a piece's
// run names the author, and four bytes of the signature tell its pages apart.
func (m *Mesh) sendPage(page []byte, route wire.Route, to netip.AddrPort) {
	tag := 1 + uint64(binary.BigEndian.Uint32(page[len(page)-8:]))
	run := wire.Run{Origin: m.paging.book.Origin, First: tag, Last: tag}
	chunks := slices.Collect(slices.Chunk(page, wire.PieceSize))
	for i, chunk := range chunks {
		send(m, kindPagePiece, wire.Piece{Run: run, Route: route, Index: uint8(i), Count: uint8(len(chunks)), Data: chunk}, to)
	}
}

func (m *Mesh) onPagePiece(_ roster.ID, piece wire.Piece) {
	if !piece.Valid() {
		m.metrics.drop(dropMalformed)
		return
	}
	for _, hop := range m.relays(piece.Route, piece.Run.Author()) {
		piece.Route.Span = hop.Span
		send(m, kindPagePiece, piece, hop.To)
	}
	page, err := m.paging.assembler.Add(piece, time.Now())
	if err != nil {
		m.metrics.drop(dropQueueFull)
	}
	if page == nil {
		return
	}
	select {
	case m.paging.queue <- page:
	default:
		m.metrics.drop(dropQueueFull)
	}
}

// mergePages stores the pages that were pushed. Those that queue up share a transaction.
func (m *Mesh) mergePages(ctx context.Context) {
	p := &m.paging
	var pages []*activity.Signed
	for {
		select {
		case data := <-p.queue:
			if page, fault := m.verifyPage(data); fault != "" {
				m.metrics.drop(fault)
			} else {
				pages = append(pages, page)
			}
		case <-ctx.Done():
			return
		}
		if len(pages) == 0 || len(p.queue) > 0 && len(pages) < maxPagesMerged {
			continue
		}
		if err := p.book.Merge(ctx, pages); err != nil && ctx.Err() == nil {
			m.metrics.drop(dropNotStored)
			m.warn("cannot store pushed activity; it will be pulled", err)
		}
		pages = nil
	}
}

// verifyPage takes a pushed page only from a current member.
func (m *Mesh) verifyPage(data []byte) (_ *activity.Signed, fault string) {
	page, err := activity.Parse(data)
	if err != nil {
		return nil, dropMalformed
	}
	id := wire.Run{Origin: page.Origin}.Author()
	member, known := m.roster.Get(id)
	if !known {
		return nil, dropUnknownSender
	}
	author, err := m.cfg.Store.Reader().Node(member.Name) // for its certificate
	if err != nil {
		return nil, dropUnknownSender
	}
	if page.Verify(author.Member) != nil {
		return nil, dropBadSignature
	}
	if page.Counter != 0 {
		m.paging.mu.Lock()
		m.paging.busy[id] = time.Now()
		m.paging.mu.Unlock()
	}
	return page, ""
}

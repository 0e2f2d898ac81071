package gossip

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// maxQueued bounds the bytes of the batches that wait for the disk. Beyond it they are dropped, and synced later.
	maxQueued = 16 << 20
	// maxAppliers is how many origins' batches are handed to the catalog at once, to share a commit.
	maxAppliers = 64
	// maxScan bounds the write numbers that are looked up one by one for a message.
	maxScan = 4096
)

// receiving is the state between the socket and the disk.
type receiving struct {
	assembler wire.Assembler // used only on memberlist's goroutine
	work      task.Signal

	mu         sync.Mutex
	queue      []encodedBatch
	queuedSize int
	queued     map[wire.Run]bool // waiting or being applied
	gaps       map[[16]byte]*gap
}

type encodedBatch struct {
	run  wire.Run
	data []byte
}

func (m *Mesh) setUpReceiving() {
	r := &m.receiving
	r.work, r.queued, r.gaps = task.NewSignal(), map[wire.Run]bool{}, map[[16]byte]*gap{}
	m.loops = append(m.loops, m.applyBatches)
	handle(m, wire.KindPiece, m.onPiece)
	handle(m, wire.KindHead, m.onHead)
}

// holds reports whether this node has every write of a run.
func (m *Mesh) holds(run wire.Run) bool {
	if m.replica.Covers(run.Origin, run.Last) {
		return true
	}
	if run.Last-run.First >= maxScan {
		return false
	}
	for n := run.Last; n >= max(run.First, 1); n-- {
		if !m.replica.Has(run.Origin, n) {
			return false
		}
	}
	return true
}

// onPiece passes a piece on before anything else, so that neither a signature
// nor a disk adds to the time of each hop.
func (m *Mesh) onPiece(_ roster.ID, piece wire.Piece) {
	if !piece.Valid() {
		m.metrics.drop(dropMalformed)
		return
	}
	for _, hop := range m.relays(piece.Route, piece.Run.Author()) {
		piece.Route.Span = hop.Span
		send(m, wire.KindPiece, piece, hop.To)
	}
	r := &m.receiving
	r.mu.Lock()
	queued := r.queued[piece.Run]
	r.mu.Unlock()
	if queued || m.holds(piece.Run) {
		return
	}
	switch data, err := r.assembler.Add(piece, time.Now()); {
	case err != nil:
		m.metrics.drop(dropQueueFull)
	case data != nil:
		m.enqueue(encodedBatch{piece.Run, data})
	}
}

func (m *Mesh) relays(route wire.Route, origin roster.ID) []roster.Hop {
	if route.Span == (roster.Span{}) {
		return nil
	}
	return m.roster.Relay(route.Span, origin, uint64(route.Salt))
}

func (m *Mesh) enqueue(batch encodedBatch) {
	r := &m.receiving
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.queuedSize+len(batch.data) > maxQueued {
		m.metrics.drop(dropQueueFull)
		return
	}
	r.queue, r.queuedSize = append(r.queue, batch), r.queuedSize+len(batch.data)
	r.queued[batch.run] = true
	r.work.Raise()
}

// applyBatches stores what was pushed, and asks for what was not. One loop does
// both, so a batch that merely waits for the disk is never taken for a gap.
func (m *Mesh) applyBatches(ctx context.Context) {
	r := &m.receiving
	for next := time.Duration(0); r.work.Wait(ctx, next); next = m.repairGaps() {
		r.mu.Lock()
		queue := r.queue
		r.queue = nil
		r.mu.Unlock()

		m.apply(ctx, queue)

		r.mu.Lock()
		for _, batch := range queue {
			delete(r.queued, batch.run)
			r.queuedSize -= len(batch.data)
		}
		r.mu.Unlock()
	}
}

func (m *Mesh) apply(ctx context.Context, queue []encodedBatch) {
	type signed struct {
		signer identity.Member
		writes [][]byte
		runs   []wire.Run
	}
	bySigner := map[roster.ID]*signed{}
	for _, encoded := range queue {
		batch, signer, fault := m.verify(encoded)
		if fault != "" {
			m.metrics.drop(fault)
			continue
		}
		s := bySigner[encoded.run.Author()]
		if s == nil {
			s = &signed{signer: signer}
			bySigner[encoded.run.Author()] = s
		}
		s.writes, s.runs = append(s.writes, batch.Writes...), append(s.runs, encoded.run)
	}
	if len(bySigner) == 0 {
		return
	}
	m.comparing.pushedAt.Store(int64(time.Since(m.started)))
	var appliers errgroup.Group
	appliers.SetLimit(maxAppliers)
	for _, s := range bySigner {
		appliers.Go(func() error { return m.store(ctx, s.signer, s.writes, s.runs) })
	}
	if err := appliers.Wait(); err != nil && ctx.Err() == nil {
		m.warn("cannot store pushed writes; they will be synced", err)
	}
}

func (m *Mesh) store(ctx context.Context, signer identity.Member, writes [][]byte, runs []wire.Run) error {
	applied, err := m.replica.Apply(ctx, signer, writes)
	if errors.Is(err, catalog.ErrRemoved) {
		m.metrics.drop(dropRemoved)
		return nil
	} else if err != nil {
		m.metrics.drop(dropNotStored)
		return err
	}
	m.metrics.count("push", applied)
	m.holdingsChanged()
	if applied.Refused == 0 { // or else asking again would only be refused again
		for _, run := range runs {
			m.expect(run.Origin, run.Last)
		}
	}
	return nil
}

// verify decodes a batch and checks its signature. Whether the signer may write what it holds is the catalog's to say.
func (m *Mesh) verify(encoded encodedBatch) (_ wire.Batch, signer identity.Member, fault string) {
	batch, err := wire.Unmarshal[wire.Batch](encoded.data)
	if err != nil {
		return batch, signer, dropMalformed
	}
	if known, ok := m.roster.Get(encoded.run.Author()); ok {
		signer = identity.Member{Key: known.Key, Grant: identity.Grant{Name: known.Name, Roles: known.Roles, ReadOnly: known.ReadOnly}}
	} else if signer, err = m.replica.Member(batch.Cert); err != nil {
		return batch, signer, dropUnknownSender
	}
	if !batch.Verify(encoded.run, signer.Key) {
		return batch, signer, dropBadSignature
	}
	return batch, signer, ""
}

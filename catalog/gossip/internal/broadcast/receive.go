package broadcast

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// maxQueued bounds the bytes of the batches that wait for the disk. Beyond it they are dropped, and synced later.
	maxQueued = 16 << 20
	// maxAppliers is how many origins' batches are handed to the catalog at once, to share a commit.
	maxAppliers = 64
	// maxScan bounds the write numbers that are looked up one by one for a message.
	maxScan = 4096
)

// A Receiver takes other nodes' pushes from the socket to the disk.
type Receiver struct {
	cfg       Config
	assembler wire.Assembler // used only on memberlist's goroutine
	work      wait.Signal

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

// NewReceiver returns a receiver, which stores nothing until it is run.
func NewReceiver(cfg Config) *Receiver {
	r := &Receiver{cfg: cfg, work: wait.NewSignal(), queued: map[wire.Run]bool{}, gaps: map[[16]byte]*gap{}}
	datagram.Handle(cfg.Socket, wire.KindPiece, r.onPiece)
	datagram.Handle(cfg.Socket, wire.KindHead, r.onHead)
	return r
}

// Queued returns the bytes that wait for the disk.
func (r *Receiver) Queued() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.queuedSize
}

// WaitFor asks for those of the writes that this node lacks, and reports whether it came to hold them before ctx ended.
func (r *Receiver) WaitFor(ctx context.Context, stamps []catalog.Stamp) bool {
	return r.waitFor(ctx, runsOf(stamps))
}

// Merge stores encoded rows that a member has handed over in a call, as if it had pushed them.
func (r *Receiver) Merge(ctx context.Context, from identity.Member, rows [][]byte) (catalog.Applied, error) {
	if err := r.cfg.Removals.Await(ctx); err != nil {
		return catalog.Applied{}, err
	}
	applied, err := r.cfg.Replica.Apply(ctx, from, rows)
	if err == nil {
		r.cfg.Metrics.Applied("push", applied)
		r.cfg.History.Record(r.cfg.Replica.Digest())
	}
	return applied, err
}

// waitFor reports whether this node came to hold the runs before ctx ended.
func (r *Receiver) waitFor(ctx context.Context, runs []wire.Run) bool {
	for _, run := range runs {
		for grown := r.cfg.History.Grown(); !r.holds(run); grown = r.cfg.History.Grown() {
			r.expect(run.Origin, run.Last)
			select {
			case <-grown:
			case <-ctx.Done():
				return false
			}
		}
	}
	return true
}

// holds reports whether this node has every write of a run.
func (r *Receiver) holds(run wire.Run) bool {
	if r.cfg.Replica.Covers(run.Origin, run.Last) {
		return true
	}
	if run.Last-run.First >= maxScan {
		return false
	}
	for n := run.Last; n >= max(run.First, 1); n-- {
		if !r.cfg.Replica.Has(run.Origin, n) {
			return false
		}
	}
	return true
}

// onPiece passes a piece on before anything else, so that neither a signature
// nor a disk adds to the time of each hop.
func (r *Receiver) onPiece(_ roster.ID, piece wire.Piece) {
	if !piece.Valid() {
		r.cfg.Metrics.Drop(metrics.Malformed)
		return
	}
	for _, hop := range r.cfg.Roster.Relay(piece.Route.Span, piece.Run.Author(), uint64(piece.Route.Salt)) {
		piece.Route.Span = hop.Span
		datagram.Send(r.cfg.Socket, wire.KindPiece, piece, hop.To)
	}
	r.mu.Lock()
	queued := r.queued[piece.Run]
	r.mu.Unlock()
	if queued || r.holds(piece.Run) {
		return
	}
	data, err := r.assembler.Add(piece, time.Now())
	switch {
	case err != nil:
		r.cfg.Metrics.Drop(metrics.QueueFull)
	case data != nil:
		r.enqueue(encodedBatch{piece.Run, data})
	}
}

func (r *Receiver) enqueue(batch encodedBatch) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.queuedSize+len(batch.data) > maxQueued {
		r.cfg.Metrics.Drop(metrics.QueueFull)
		return
	}
	r.queue, r.queuedSize = append(r.queue, batch), r.queuedSize+len(batch.data)
	r.queued[batch.run] = true
	r.work.Raise()
}

// Run stores what was pushed, and asks for what was not. One loop does
// both, so a batch that merely waits for the disk is never taken for a gap.
func (r *Receiver) Run(ctx context.Context) {
	select {
	case <-r.cfg.Removals.Known(): // until then the batches queue up
	case <-ctx.Done():
		return
	}
	for next := time.Duration(0); r.work.Wait(ctx, next); next = r.repairGaps() {
		r.mu.Lock()
		queue := r.queue
		r.queue = nil
		r.mu.Unlock()

		r.apply(ctx, queue)

		r.mu.Lock()
		for _, batch := range queue {
			delete(r.queued, batch.run)
			r.queuedSize -= len(batch.data)
		}
		r.mu.Unlock()
	}
}

func (r *Receiver) apply(ctx context.Context, queue []encodedBatch) {
	type signed struct {
		signer identity.Member
		writes [][]byte
		runs   []wire.Run
	}
	bySigner := map[roster.ID]*signed{}
	for _, encoded := range queue {
		batch, signer, fault := r.verify(encoded)
		if fault != "" {
			r.cfg.Metrics.Drop(fault)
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
	r.cfg.History.NotePush()
	var appliers errgroup.Group
	appliers.SetLimit(maxAppliers)
	for _, s := range bySigner {
		appliers.Go(func() error { return r.store(ctx, s.signer, s.writes, s.runs) })
	}
	if err := appliers.Wait(); err != nil && ctx.Err() == nil {
		r.cfg.Metrics.Warn("cannot store pushed writes; they will be synced", err)
	}
}

func (r *Receiver) store(ctx context.Context, signer identity.Member, writes [][]byte, runs []wire.Run) error {
	applied, err := r.Merge(ctx, signer, writes)
	if errors.Is(err, catalog.ErrRemoved) {
		r.cfg.Metrics.Drop(metrics.Removed)
		return nil
	} else if err != nil {
		r.cfg.Metrics.Drop(metrics.NotStored)
		return err
	}
	if applied.Refused == 0 { // or else asking again would only be refused again
		for _, run := range runs {
			r.expect(run.Origin, run.Last)
		}
	}
	return nil
}

// verify decodes a batch and checks its signature. Whether the signer may write what it holds is the catalog's to say.
func (r *Receiver) verify(encoded encodedBatch) (_ wire.Batch, signer identity.Member, fault metrics.Drop) {
	batch, err := wire.Unmarshal[wire.Batch](encoded.data)
	if err != nil {
		return batch, signer, metrics.Malformed
	}
	if known, ok := r.cfg.Roster.Get(encoded.run.Author()); ok {
		signer = identity.Member{Key: known.Key, Grant: identity.Grant{Name: known.Name, Roles: known.Roles, ReadOnly: known.ReadOnly}}
	} else if signer, err = r.cfg.Replica.Member(batch.Cert); err != nil {
		return batch, signer, metrics.UnknownSender
	}
	if !batch.Verify(encoded.run, signer.Key) {
		return batch, signer, metrics.BadSignature
	}
	return batch, signer, ""
}

// Package broadcast is the fast way of a write, by datagram.
//
// The origin's [Pusher] signs it and sends it. Each member's [Receiver] relays
// it, stores it, and asks again for what it has missed. The [Waiter] tells a
// caller when the members that route by a write have acted on it.
package broadcast

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/antientropy"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// batchSize is where a batch is cut. A larger write travels alone.
	batchSize = 8 * wire.PieceSize
	// maxPush is the most that is pushed at once, about what a receiver's socket
	// holds. More, like all that exceeds pushRate, is only announced, and peers sync it.
	maxPush = 192 << 10
	// pushRate and pushBurst bound the bytes that a node sends a second, all copies counted.
	pushRate  = 32 << 20
	pushBurst = 16 << 20
	// maxKept bounds the memory of the recent batches that are kept to be sent again,
	// and pieceCost is about what a piece takes beside its data.
	maxKept   = 2 << 20
	pieceCost = 160
	// treeLife is how long batches take the same relays, which keeps them in order.
	treeLife = time.Second
)

// headDelays are the pauses before each announcement of the head, once writes have stopped.
// The first goes only to the nodes that route by them.
var headDelays = [...]time.Duration{50 * time.Millisecond, 200 * time.Millisecond, 500 * time.Millisecond}

// Config is what the parts of this package need.
type Config struct {
	Self       *identity.Self
	Replica    *catalog.Replica
	Roster     *roster.Roster
	Socket     *datagram.Socket
	Introduced <-chan struct{} // closed once the roster holds the members
	Removals   *antientropy.Removals
	Syncer     *antientropy.Syncer
	History    *antientropy.History
	Tasks      *task.Group
	Metrics    *metrics.Set
}

// A Pusher sends this node's own writes on their way.
type Pusher struct {
	cfg     Config
	started time.Time
	budget  *rate.Limiter
	salt    uint32
	recent  recent
}

// recent is the batches that are kept to be sent again.
type recent struct {
	mu       sync.Mutex
	kept     [][]wire.Piece // recent batches, oldest first
	keptSize int
}

// NewPusher returns a pusher, which sends nothing until it is run.
func NewPusher(cfg Config) *Pusher {
	p := &Pusher{cfg: cfg, started: time.Now(), budget: rate.NewLimiter(pushRate, pushBurst), salt: rand.Uint32()}
	datagram.HandleMember(cfg.Socket, wire.KindWant, p.onWant)
	return p
}

// Run pushes each local write, until ctx ends. Those that are committed while it is busy share batches.
func (p *Pusher) Run(ctx context.Context) {
	select {
	case <-p.cfg.Introduced: // until then there is nobody to tell, not even of this node's own row
	case <-ctx.Done():
		return
	}
	var (
		head     wire.Head
		direct   []netip.AddrPort
		round    int
		announce <-chan time.Time
	)
	for {
		select {
		case <-p.cfg.Replica.Written():
			head, direct = p.push(head)
			round, announce = 0, time.After(headDelays[0])
		case <-announce:
			p.announce(head, direct, round > 0)
			round++
			if round < len(headDelays) {
				announce = time.After(headDelays[round])
			}
		case <-ctx.Done():
			return
		}
	}
}

// push sends the writes that follow the previous head. It returns the new head, and those who route by the writes.
func (p *Pusher) push(previous wire.Head) (wire.Head, []netip.AddrPort) {
	latest := p.cfg.Replica.Head()
	writes := p.cfg.Replica.Take()
	p.cfg.History.Record(p.cfg.Replica.Digest())
	head := wire.Head{Origin: latest.Origin, Number: latest.Number}
	if previous.Origin == head.Origin {
		head.Number = max(head.Number, previous.Number)
	}
	size, workers := 0, map[string]bool{}
	for _, w := range writes {
		size += len(w.Data)
		if w.Stamp.Origin == head.Origin {
			head.Number = max(head.Number, w.Stamp.Number)
		}
		for _, name := range w.Workers {
			workers[name] = true
		}
	}
	var direct []netip.AddrPort
	for _, member := range p.cfg.Roster.Select(func(other *roster.Peer, live bool) bool {
		return !other.Outdated && (roster.Edges(other, live) || workers[other.Name])
	}) {
		direct = append(direct, member.GossipAddr())
	}
	route := wire.Route{Span: roster.Everyone(), Salt: p.salt + uint32(time.Since(p.started)/treeLife)*saltStep}
	hops := p.firstHops(route, direct)

	if size > maxPush || !p.budget.AllowN(time.Now(), size*(len(direct)+len(hops))) {
		p.cfg.Metrics.Drop(metrics.NotPushed)
		head.Pull = true
		p.announce(head, direct, true)
		return head, direct
	}
	for _, batch := range batches(writes) {
		pieces := sign(p.cfg.Self, batch)
		p.recent.keep(pieces)
		for _, piece := range pieces {
			datagram.Send(p.cfg.Socket, wire.KindPiece, piece, direct...)
			for _, hop := range hops {
				piece.Route = wire.Route{Span: hop.Span, Salt: route.Salt}
				datagram.Send(p.cfg.Socket, wire.KindPiece, piece, hop.To)
			}
		}
		p.cfg.Metrics.Pushed.Add(float64(len(batch)))
	}
	return head, direct
}

// saltStep is odd and large, so that successive trees have little in common.
const saltStep = 2654435761

// firstHops is the top of a tree, without the leaves that are sent their own copy anyway.
func (p *Pusher) firstHops(route wire.Route, direct []netip.AddrPort) []roster.Hop {
	return slices.DeleteFunc(p.cfg.Roster.Relay(route.Span, roster.IDOf(p.cfg.Self.Key), uint64(route.Salt)), func(hop roster.Hop) bool {
		return hop.Span == roster.Span{} && slices.Contains(direct, hop.To)
	})
}

// batches cuts writes into runs of consecutive numbers.
func batches(writes []catalog.Write) (runs [][]catalog.Write) {
	start, size := 0, 0
	for i, w := range writes {
		if i > start && (size+len(w.Data) > batchSize || !follows(w.Stamp, writes[i-1].Stamp)) {
			runs = append(runs, writes[start:i])
			start, size = i, 0
		}
		size += len(w.Data)
	}
	if start < len(writes) {
		runs = append(runs, writes[start:])
	}
	return runs
}

func follows(next, last catalog.Stamp) bool {
	return next.Origin == last.Origin && next.Number == last.Number+1
}

func sign(self *identity.Self, writes []catalog.Write) []wire.Piece {
	first := writes[0].Stamp
	var batch wire.Batch
	for _, w := range writes {
		batch.Writes = append(batch.Writes, w.Data)
		if w.Table == catalog.Nodes || first.Number == 1 {
			batch.Cert = self.Cert
		}
	}
	run := wire.Run{Origin: first.Origin, First: first.Number, Last: writes[len(writes)-1].Stamp.Number}
	return batch.Pieces(run, self.PrivateKey)
}

// announce sends the head to the direct receivers, and if asked down a fresh
// tree, which gets around a relay that lost the batch.
func (p *Pusher) announce(head wire.Head, direct []netip.AddrPort, everyone bool) {
	if head.Number == 0 {
		return
	}
	datagram.Send(p.cfg.Socket, wire.KindHead, head, direct...)
	if !everyone {
		return
	}
	route := wire.Route{Span: roster.Everyone(), Salt: rand.Uint32()}
	for _, hop := range p.firstHops(route, direct) {
		head.Route = wire.Route{Span: hop.Span, Salt: route.Salt}
		datagram.Send(p.cfg.Socket, wire.KindHead, head, hop.To)
	}
}

func sizeOf(batch []wire.Piece) int {
	return (len(batch)-1)*wire.PieceSize + len(batch[len(batch)-1].Data) + len(batch)*pieceCost
}

func (r *recent) keep(batch []wire.Piece) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.kept) > 0 && r.kept[0][0].Run.Origin != batch[0].Run.Origin {
		r.kept, r.keptSize = nil, 0 // recall goes by the numbers alone
	}
	r.kept, r.keptSize = append(r.kept, batch), r.keptSize+sizeOf(batch)
	for r.keptSize > maxKept {
		r.keptSize -= sizeOf(r.kept[0])
		r.kept[0], r.kept = nil, r.kept[1:]
	}
}

// recall returns the pieces of the kept batches that hold the runs, unless some are gone or they are too many.
func (r *recent) recall(runs []wire.Run) (pieces []wire.Piece, ok bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, run := range runs {
		for next := run.First; next <= run.Last; {
			i, found := slices.BinarySearchFunc(r.kept, next, func(batch []wire.Piece, n uint64) int {
				switch {
				case batch[0].Run.Last < n:
					return -1
				case batch[0].Run.First > n:
					return 1
				}
				return 0
			})
			if !found || r.kept[i][0].Run.Origin != run.Origin || len(pieces) > maxPush/wire.PieceSize {
				return nil, false
			}
			pieces, next = append(pieces, r.kept[i]...), r.kept[i][0].Run.Last+1
		}
	}
	return pieces, true
}

// onWant sends batches again, or tells the asker to sync.
func (p *Pusher) onWant(from roster.Member, want wire.Want) {
	if len(want.Runs) == 0 || from.Outdated {
		return
	}
	pieces, ok := p.recent.recall(want.Runs)
	if !ok || !p.budget.AllowN(time.Now(), len(pieces)*wire.PieceSize) {
		last := want.Runs[len(want.Runs)-1]
		datagram.Send(p.cfg.Socket, wire.KindHead, wire.Head{Origin: last.Origin, Number: last.Last, Pull: true}, from.GossipAddr())
		return
	}
	for _, piece := range pieces {
		datagram.Send(p.cfg.Socket, wire.KindPiece, piece, from.GossipAddr())
	}
	p.cfg.Metrics.Resent.Inc()
}

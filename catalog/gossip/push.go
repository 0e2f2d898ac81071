package gossip

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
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

// pushing is the state of an origin's pushes.
type pushing struct {
	budget *rate.Limiter
	salt   uint32

	mu       sync.Mutex
	kept     [][]wire.Piece // recent batches, oldest first
	keptSize int
}

func (m *Mesh) setUpPushing() {
	m.pushing.budget, m.pushing.salt = rate.NewLimiter(pushRate, pushBurst), rand.Uint32()
	m.loops = append(m.loops, m.pushWrites)
	handleMember(m, wire.KindWant, m.onWant)
}

// pushWrites sends each local write on its way. Those that are committed while it is busy share batches.
func (m *Mesh) pushWrites(ctx context.Context) {
	select {
	case <-m.introduced: // until then there is nobody to tell, not even of this node's own row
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
		case <-m.replica.Written():
			head, direct = m.push(head)
			round, announce = 0, time.After(headDelays[0])
		case <-announce:
			m.announce(head, direct, round > 0)
			if round++; round < len(headDelays) {
				announce = time.After(headDelays[round])
			}
		case <-ctx.Done():
			return
		}
	}
}

// push sends the writes that follow the previous head. It returns the new head, and those who route by the writes.
func (m *Mesh) push(previous wire.Head) (wire.Head, []netip.AddrPort) {
	latest := m.replica.Head()
	writes := m.replica.Take()
	m.holdingsChanged()
	head := wire.Head{Origin: latest.Origin, Number: max(latest.Number, previous.Number)}
	size, workers := 0, map[string]bool{}
	for _, w := range writes {
		size += len(w.Data)
		head.Number = max(head.Number, w.Stamp.Number)
		for _, name := range w.Workers {
			workers[name] = true
		}
	}
	direct := gossipAddrs(m.roster.Select(func(p *roster.Peer, live bool) bool { return roster.Edges(p, live) || workers[p.Name] }))
	route := wire.Route{Span: roster.Everyone(), Salt: m.pushing.salt + uint32(time.Since(m.started)/treeLife)*saltStep}
	hops := m.firstHops(route, direct)

	if size > maxPush || !m.pushing.budget.AllowN(time.Now(), size*(len(direct)+len(hops))) {
		m.metrics.drop(dropNotPushed)
		head.Pull = true
		m.announce(head, direct, true)
		return head, direct
	}
	for _, batch := range batches(writes) {
		pieces := m.sign(batch)
		m.keep(pieces)
		for _, piece := range pieces {
			send(m, wire.KindPiece, piece, direct...)
			for _, hop := range hops {
				piece.Route = wire.Route{Span: hop.Span, Salt: route.Salt}
				send(m, wire.KindPiece, piece, hop.To)
			}
		}
		m.metrics.pushed.Add(float64(len(batch)))
	}
	return head, direct
}

// saltStep is odd and large, so that successive trees have little in common.
const saltStep = 2654435761

// firstHops is the top of a tree, without the leaves that are sent their own copy anyway.
func (m *Mesh) firstHops(route wire.Route, direct []netip.AddrPort) []roster.Hop {
	return slices.DeleteFunc(m.roster.Relay(route.Span, m.id, uint64(route.Salt)), func(hop roster.Hop) bool {
		return hop.Span == roster.Span{} && slices.Contains(direct, hop.To)
	})
}

// batches cuts writes into runs of consecutive numbers.
func batches(writes []catalog.Write) (runs [][]catalog.Write) {
	start, size := 0, 0
	for i, w := range writes {
		if i > start && (size+len(w.Data) > batchSize || w.Stamp.Number != writes[i-1].Stamp.Number+1) {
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

func (m *Mesh) sign(writes []catalog.Write) []wire.Piece {
	first := writes[0].Stamp
	var batch wire.Batch
	for _, w := range writes {
		batch.Writes = append(batch.Writes, w.Data)
		if w.Table == catalog.Nodes || first.Number == 1 {
			batch.Cert = m.cfg.Self.Cert
		}
	}
	run := wire.Run{Origin: first.Origin, First: first.Number, Last: writes[len(writes)-1].Stamp.Number}
	return batch.Pieces(run, m.cfg.Self.PrivateKey)
}

// announce sends the head to the direct receivers, and if asked down a fresh
// tree, which gets around a relay that lost the batch.
func (m *Mesh) announce(head wire.Head, direct []netip.AddrPort, everyone bool) {
	if head.Number == 0 {
		return
	}
	send(m, wire.KindHead, head, direct...)
	if !everyone {
		return
	}
	route := wire.Route{Span: roster.Everyone(), Salt: rand.Uint32()}
	for _, hop := range m.firstHops(route, direct) {
		head.Route = wire.Route{Span: hop.Span, Salt: route.Salt}
		send(m, wire.KindHead, head, hop.To)
	}
}

func sizeOf(batch []wire.Piece) int {
	return (len(batch)-1)*wire.PieceSize + len(batch[len(batch)-1].Data) + len(batch)*pieceCost
}

func (m *Mesh) keep(batch []wire.Piece) {
	p := &m.pushing
	p.mu.Lock()
	defer p.mu.Unlock()
	p.kept, p.keptSize = append(p.kept, batch), p.keptSize+sizeOf(batch)
	for p.keptSize > maxKept {
		p.keptSize -= sizeOf(p.kept[0])
		p.kept[0], p.kept = nil, p.kept[1:]
	}
}

// recall returns the pieces of the kept batches that hold the runs, unless some are gone or they are too many.
func (p *pushing) recall(runs []wire.Run) (pieces []wire.Piece, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, run := range runs {
		for next := run.First; next <= run.Last; {
			i, found := slices.BinarySearchFunc(p.kept, next, func(batch []wire.Piece, n uint64) int {
				switch {
				case batch[0].Run.Last < n:
					return -1
				case batch[0].Run.First > n:
					return 1
				}
				return 0
			})
			if !found || p.kept[i][0].Run.Origin != run.Origin || len(pieces) > maxPush/wire.PieceSize {
				return nil, false
			}
			pieces, next = append(pieces, p.kept[i]...), p.kept[i][0].Run.Last+1
		}
	}
	return pieces, true
}

// onWant sends batches again, or tells the asker to sync.
func (m *Mesh) onWant(from roster.Member, want wire.Want) {
	if len(want.Runs) == 0 {
		return
	}
	pieces, ok := m.pushing.recall(want.Runs)
	if !ok || !m.pushing.budget.AllowN(time.Now(), len(pieces)*wire.PieceSize) {
		last := want.Runs[len(want.Runs)-1]
		send(m, wire.KindHead, wire.Head{Origin: last.Origin, Number: last.Last, Pull: true}, from.GossipAddr())
		return
	}
	for _, piece := range pieces {
		send(m, wire.KindPiece, piece, from.GossipAddr())
	}
	m.metrics.resent.Inc()
}

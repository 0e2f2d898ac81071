package gossip

import (
	"context"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	callSync = "sync"

	// maxPulls is how many peers a node connects to at once. It syncs with one at
	// a time, but a peer that cannot be reached must not keep it from the next.
	maxPulls = 3
	// maxSends bounds the syncs that a node serves at once, each of which holds a snapshot.
	maxSends = 8
)

// pulling is the state of this node's syncs.
type pulling struct {
	attempts task.Slots[netip.AddrPort]
	turn     chan struct{} // held by the one sync under way
	syncedAt atomic.Int64  // since the mesh started
	peer     atomic.Pointer[string]
}

func (m *Mesh) setUpPulling() {
	m.pulling.attempts.Limit, m.pulling.turn = maxPulls, make(chan struct{}, 1)
	m.calls[callSync] = callHandler{slots: make(chan struct{}, maxSends), serve: m.serveSync}
}

func (m *Mesh) serveSync(ctx context.Context, from identity.Member, request []byte, s wire.Stream) error {
	return m.replica.Send(ctx, request, func(frame []byte) error {
		if m.ring.Bars(from.Key) {
			return errRemoved
		}
		m.metrics.sent.Add(float64(len(frame)))
		return s.Write(frame)
	})
}

// pullFrom syncs with the member at addr in the background, if that is still needed when its turn comes.
func (m *Mesh) pullFrom(addr netip.AddrPort, needed func() bool) {
	m.pulling.attempts.Go(&m.tasks, addr, func(ctx context.Context) {
		if err := m.pull(ctx, addr, needed); err != nil && ctx.Err() == nil {
			m.metrics.syncs.WithLabelValues("failed").Inc()
			m.noteTrouble(fmt.Errorf("sync with %s: %w", addr, err))
		}
	})
}

func (m *Mesh) pull(ctx context.Context, addr netip.AddrPort, needed func() bool) error {
	p := &m.pulling
	if len(p.turn) > 0 { // a sync is under way, which may well bring the same writes
		if !m.takeTurn(ctx) {
			return nil
		}
		<-p.turn
	}
	if !needed() {
		return nil
	}
	l, err := m.dial(ctx, addr)
	if err != nil {
		return err
	}
	defer l.close()
	if !m.takeTurn(ctx) {
		return nil
	}
	defer func() { <-p.turn }()
	if !needed() {
		return nil
	}
	return m.receiveSync(ctx, l)
}

// takeTurn gives up before the peer would; the next digest starts over.
func (m *Mesh) takeTurn(ctx context.Context) bool {
	select {
	case m.pulling.turn <- struct{}{}:
		return true
	case <-time.After(frameTimeout / 2):
	case <-ctx.Done():
	}
	return false
}

func (m *Mesh) receiveSync(ctx context.Context, l *link) error {
	p, wasReady, began := &m.pulling, m.cfg.Store.Ready(), time.Now()
	if err := m.call(l, callSync, m.replica.Request()); err != nil {
		return err
	}
	p.peer.Store(&l.peer.Name)
	defer p.peer.Store(nil)
	applied, err := m.replica.Receive(ctx, l.peer, func() ([]byte, error) {
		frame, err := l.Read()
		m.metrics.received.Add(float64(len(frame)))
		return frame, err
	})
	m.metrics.count("sync", applied)
	m.holdingsChanged()
	if err != nil {
		return err
	}
	m.metrics.syncs.WithLabelValues("ok").Inc()
	p.syncedAt.Store(int64(time.Since(m.started)))
	m.noteTrouble(nil)
	m.measureFloor()
	if !wasReady && m.cfg.Store.Ready() {
		m.log.Info("first sync done", "peer", l.peer.Name, "writes", applied.Fresh, "took", time.Since(began).Round(time.Millisecond))
	} else if applied.Fresh > 0 && m.quiet() {
		m.spreadNews()
	}
	return nil
}

package session

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A call to an outbound-only worker gets a connection of its own, which the worker opens:
//
//	caller to carrier   "splice", with the worker's ID
//	carrier to worker   a ticket, in the session
//	worker to carrier   "pickup", with that ticket
//	carrier to caller   wire.Spliced; from here on it copies bytes between the two
//
// That takes more round trips than streams inside the session would. But TCP does the
// flow control, and a sync of the whole catalog holds up no heartbeat and no push.
const (
	// maxSplices bounds the calls that a carrier has under way for its workers.
	maxSplices = 1024
	// maxSplicesEach bounds those that one member has asked for. Through all of a worker's carriers that stays below maxPickups.
	maxSplicesEach = 32
	// maxAsked bounds the carriers that one call tries.
	maxAsked = 2 * maxRoutes
	// spliceIdle ends a call whose two ends have both vanished. Either would have given it up by then.
	spliceIdle   = 2 * peer.FrameTimeout
	spliceBuffer = 16 << 10
)

// ErrNoSession means that no carrier could put a call through to an outbound-only worker.
var ErrNoSession = errors.New("it is outbound-only, and has no session to a writer in reach")

// A borrowed connection is the stream of one call, used to carry another.
type borrowed struct {
	net.Conn
	release func()
}

func borrow(conn net.Conn, release func()) net.Conn {
	_ = conn.SetDeadline(time.Time{}) // fails only when closed
	return borrowed{conn, release}
}

func (b borrowed) Close() error {
	b.release()
	return nil
}

// A splicer is a carrier's end of the calls to its workers.
type splicer struct {
	linkTo   func(worker roster.ID) *link
	carriers func(worker roster.ID) []roster.ID

	mu      sync.Mutex
	waiting map[string]*pendingCall // by ticket
}

// A pendingCall waits for its worker.
type pendingCall struct {
	worker    roster.ID
	picked    chan net.Conn
	abandoned chan struct{}
}

func newSplicer(cfg Config, linkTo func(roster.ID) *link, carriers func(roster.ID) []roster.ID) *splicer {
	s := &splicer{linkTo: linkTo, carriers: carriers, waiting: map[string]*pendingCall{}}
	cfg.Port.HandleShared(callSplice, maxSplices, maxSplicesEach, s.splice)
	cfg.Port.Handle(callPickUp, 2*maxSplices, s.pickUp) // this node's own calls are picked up too
	return s
}

// connect returns a connection to the peer port of a worker that has a session with this node.
func (s *splicer) connect(ctx context.Context, worker roster.ID) (net.Conn, error) {
	l := s.linkTo(worker)
	if l == nil {
		return nil, ErrNoSession
	}
	ticket, call := rand.Text(), &pendingCall{worker: worker, picked: make(chan net.Conn), abandoned: make(chan struct{})}
	s.mu.Lock()
	s.waiting[ticket] = call
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.waiting, ticket)
		close(call.abandoned)
	}()
	l.send(wire.Frame{Type: wire.FrameCall, Data: []byte(ticket)})
	select {
	case conn := <-call.picked:
		return conn, nil
	case <-ctx.Done():
		return nil, fmt.Errorf("it is outbound-only, and did not pick up the call: %w", ctx.Err())
	}
}

func (s *splicer) pickUp(ctx context.Context, from identity.Member, ticket []byte, stream wire.Stream) error {
	s.mu.Lock()
	call := s.waiting[string(ticket)]
	s.mu.Unlock()
	if call == nil || call.worker != roster.IDOf(from.Key) {
		return fmt.Errorf("no call waits for %s", from.Name)
	}
	ctx, release := context.WithCancel(ctx)
	defer release()
	select {
	case call.picked <- borrow(stream.Conn, release):
		<-ctx.Done()
	case <-call.abandoned:
	}
	return nil
}

func (s *splicer) splice(ctx context.Context, _ identity.Member, request []byte, stream wire.Stream) error {
	worker, err := wire.Unmarshal[roster.ID](request)
	if err != nil {
		return err
	}
	waiting, cancel := context.WithTimeout(ctx, peer.ConnectTimeout)
	defer cancel()
	callee, err := s.connect(waiting, worker)
	if err != nil {
		return stream.Write(wire.Marshal(wire.Spliced{Try: wire.JoinIDs(s.carriers(worker))}))
	}
	defer callee.Close()
	if err := stream.Write(wire.Marshal(wire.Spliced{OK: true})); err != nil {
		return err
	}
	pipe(borrow(stream.Conn, stream.Cut), callee)
	return nil
}

// pipe copies both ways until one side ends. Calls frame their own ends, so there is no half-close.
func pipe(a, b net.Conn) {
	end := func() { _, _ = a.Close(), b.Close() }
	idle := time.AfterFunc(spliceIdle, end)
	defer idle.Stop()
	pass := func(to, from net.Conn) {
		defer end()
		for buf := make([]byte, spliceBuffer); ; {
			n, errRead := from.Read(buf)
			idle.Reset(spliceIdle)
			if _, errWrite := to.Write(buf[:n]); errRead != nil || errWrite != nil {
				return
			}
		}
	}
	var back sync.WaitGroup
	back.Go(func() { pass(a, b) })
	pass(b, a)
	back.Wait()
}

// dialThrough returns a connection to a worker's peer port, by way of one of the
// given members or of those that they name. Ctx bounds only the dial.
func dialThrough(ctx context.Context, cfg Config, worker roster.ID, carriers []roster.ID) (net.Conn, error) {
	var asked []roster.ID
	for len(asked) < maxAsked && ctx.Err() == nil {
		conn, hangUp := dialFirst(ctx, cfg, carriers)
		if conn == nil {
			break
		}
		stop := context.AfterFunc(ctx, hangUp)
		var answer wire.Spliced
		err := conn.Call(callSplice, wire.Marshal(worker))
		if err == nil {
			answer, err = wire.Receive[wire.Spliced](conn.Stream)
		}
		if stop() && err == nil && answer.OK {
			return borrow(conn.Conn, hangUp), nil
		}
		hangUp()
		asked = append(asked, roster.IDOf(conn.Peer.Key))
		named := answer.Try.List()
		carriers = append(named[:min(len(named), maxRoutes)], carriers...)
		carriers = slices.DeleteFunc(carriers, func(id roster.ID) bool { return slices.Contains(asked, id) })
	}
	return nil, errors.Join(ErrNoSession, ctx.Err())
}

// dialFirst dials some members at once, and keeps the first to shake hands: that is the nearest,
// and a dead one costs no time. The connection outlives ctx. It is nil if none answers.
//
// A connection lasts as long as the context that dialled it, so each dial gets one of its own, detached
// from ctx. While the race is open, its end cancels that context. A dial that returns first detaches
// itself from the race; if it is then the first to succeed, its cancel becomes hangUp.
func dialFirst(ctx context.Context, cfg Config, ids []roster.ID) (first *peer.Conn, hangUp func()) {
	won, win := context.WithCancel(ctx)
	defer win()
	var (
		dials sync.WaitGroup
		once  sync.Once
	)
	for i, id := range ids {
		member, ok := cfg.Roster.Get(id)
		if !ok || member.Outbound() || slices.Index(ids, id) < i {
			continue
		}
		dials.Go(func() {
			life, end := context.WithCancel(context.WithoutCancel(ctx))
			spare := context.AfterFunc(won, end)
			conn, err := cfg.Port.DialMember(life, member.Peer)
			kept := false
			if spare() && err == nil {
				once.Do(func() { first, hangUp, kept = conn, end, true })
				win()
			}
			if !kept {
				end()
			}
		})
	}
	dials.Wait()
	return first, hangUp
}

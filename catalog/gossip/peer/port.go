// Package peer makes and serves the calls between members.
//
// A call is one mTLS connection. Both sides know each other's certificate, no
// removed member gets past its first frame, and every call trades the gossip key.
// A call does not depend on what carries it: [Port.Serve] takes any connection, and
// [Port.Dial] reaches an outbound-only worker through one of its sessions.
//
// Replication's own calls use the [Port]. The node's other parts use [Calls].
package peer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/keyring"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/transport"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
)

// JoinProtocol is the ALPN name under which a node with no certificate reaches [Config.Enrol].
const JoinProtocol = "sandmesh-join/1"

const (
	// ConnectTimeout bounds a dial and its handshake, on either side.
	ConnectTimeout = 5 * time.Second
	// FrameTimeout is how long a call may stall before it is given up.
	FrameTimeout = 15 * time.Second
	// enrolTimeout bounds a joining node's whole conversation.
	enrolTimeout = time.Minute
	// openTimeout is how long a call waits for its kind to open.
	openTimeout = time.Second
	// maxPending bounds the connections that are not yet a member's call.
	maxPending = 512
	// edgeRoom is how many calls of one kind edges may have under way beyond its limit.
	edgeRoom = 256
)

// Why a client was turned away, beside the refusals that are sent to members.
const (
	refusedCrowded   = "crowded"
	refusedHandshake = "handshake"
	refusedStranger  = "other_mesh"
)

// The refusals with which a call can fail.
var (
	ErrRemoved     error = wire.Removed     // the peer says that this node was removed
	ErrBusy        error = wire.Busy        // it serves too many calls of that kind
	ErrUnknownCall error = wire.UnknownCall // it runs a release without that call
)

// ErrNoReply means that a request was sent and may have been acted on. After any other error it was not.
var ErrNoReply = errors.New("no reply")

// errPeerRemoved means that the other end of a connection is no longer a member.
var errPeerRemoved = errors.New("it was removed from the mesh")

// Removals is the part of the catalog that knows who was removed.
type Removals interface {
	// Removal returns the signed proof of a key's removal, or nil.
	Removal(identity.Key) (proof []byte, _ catalog.Stamp, _ error)
	// TakeRemoval checks and stores such a proof.
	TakeRemoval(ctx context.Context, proof []byte) error
}

// Config is what a [Port] needs. Only Enrol and Listener may be nil.
type Config struct {
	Self     *identity.Self
	Network  network.Network
	Listener net.Listener // nil on an outbound-only worker
	Contact  wire.Contact // where this node says that it listens
	Keys     *keyring.Ring
	Removals Removals
	Enrol    func(context.Context, *tls.Conn)
	Metrics  *metrics.Set
}

// A Handler serves one kind of call from a current member.
type Handler func(ctx context.Context, from identity.Member, request []byte, s wire.Stream) error

// A Port is a node's peer port, and the calls that the node makes. It is safe for concurrent use.
type Port struct {
	cfg     Config
	tls     *tls.Config
	pending transport.Pending
	kinds   map[string]*kind // filled before Run, and then only read
	divert  func(context.Context, roster.ID) (net.Conn, error)

	mu sync.Mutex // guards the counts in kinds
}

type kind struct {
	serve          Handler
	open           <-chan struct{} // if set, callers are refused as busy until it is closed
	limit, serving int
	share          int                  // if set, bounds the calls of each member that is no writer
	held           map[identity.Key]int // by those members
}

// opens gives a kind of call that is not open yet a moment to become so.
func (k *kind) opens(ctx context.Context) bool {
	if k.open == nil {
		return true
	}
	select {
	case <-k.open:
		return true
	case <-time.After(openTimeout):
	case <-ctx.Done():
	}
	return false
}

// NewPort returns a port that serves nothing until it is run.
func NewPort(cfg Config) *Port {
	p := &Port{cfg: cfg, pending: transport.Pending{Limit: maxPending}, kinds: map[string]*kind{}}
	p.tls = p.serverTLS()
	return p
}

// Handle serves the calls of a name, up to limit at once. It must be called before Run.
func (p *Port) Handle(name string, limit int, serve Handler) {
	p.kinds[name] = &kind{serve: serve, limit: limit}
}

// HandleShared is [Port.Handle] for calls that last as long as their caller likes.
// So that none can shut the others out, a member that is no writer may have only share of them.
func (p *Port) HandleShared(name string, limit, share int, serve Handler) {
	p.kinds[name] = &kind{serve: serve, limit: limit, share: share, held: map[identity.Key]int{}}
}

// Divert has dial open the connections to outbound-only workers. It must be called before Run.
func (p *Port) Divert(dial func(ctx context.Context, worker roster.ID) (net.Conn, error)) {
	p.divert = dial
}

// Contact is where this node says that it listens.
func (p *Port) Contact() wire.Contact { return p.cfg.Contact }

// Admit decides whether to talk to the holder of a certificate of this mesh.
func (p *Port) Admit(member identity.Member) error {
	proof, _, err := p.cfg.Removals.Removal(member.Key)
	if proof != nil || p.cfg.Keys.Bars(member.Key) {
		return fmt.Errorf("%s: %w", member.Name, errPeerRemoved)
	}
	return err
}

// Run serves the listener until that is closed, and returns when ctx has ended the calls.
func (p *Port) Run(ctx context.Context) {
	if p.cfg.Listener == nil {
		return
	}
	var calls sync.WaitGroup
	defer calls.Wait()
	transport.Accept(ctx, p.cfg.Listener, func(conn net.Conn) {
		calls.Go(func() {
			if err := p.Serve(ctx, conn); err != nil {
				p.cfg.Metrics.Log.Debug("call from a peer failed", "peer", conn.RemoteAddr(), "error", err)
			}
		})
	})
}

// serverTLS asks every client for a certificate, except one that comes to join.
// The certificate is judged after the handshake, so that a refusal can say why.
func (p *Port) serverTLS() *tls.Config {
	members := p.cfg.Self.ServerTLS(nil)
	members.VerifyConnection = nil
	members.NextProtos = []string{wire.Protocol}
	joiners := members.Clone()
	joiners.ClientAuth = tls.NoClientCert
	joiners.NextProtos = []string{JoinProtocol}
	members.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		if p.cfg.Enrol != nil && slices.Contains(hello.SupportedProtos, JoinProtocol) {
			return joiners, nil
		}
		return nil, nil
	}
	return members
}

// Serve serves one connection, from its handshake on, and closes it.
func (p *Port) Serve(ctx context.Context, raw net.Conn) error {
	defer network.CloseWith(ctx, raw)()
	proved, evicted := p.pending.Add(raw)
	defer proved()
	if evicted {
		p.count(refusedCrowded)
	}
	conn := tls.Server(raw, p.tls)
	_ = conn.SetDeadline(time.Now().Add(ConnectTimeout)) // a closed connection fails the handshake too
	if err := conn.HandshakeContext(ctx); err != nil {
		p.count(refusedHandshake)
		return err
	}
	if conn.ConnectionState().NegotiatedProtocol == JoinProtocol {
		_ = conn.SetDeadline(time.Now().Add(enrolTimeout))
		p.cfg.Enrol(ctx, conn)
		return nil
	}
	from, err := p.cfg.Self.Mesh.Peer(conn.ConnectionState())
	if err != nil {
		p.count(refusedStranger)
		return err
	}
	s := wire.Stream{Conn: conn, Timeout: FrameTimeout}
	call, err := wire.Receive[wire.Call](s)
	if err != nil {
		return err
	}
	proved()
	return p.answer(ctx, from, call, s)
}

func (p *Port) answer(ctx context.Context, from identity.Member, call wire.Call, s wire.Stream) error {
	refuse := func(why wire.Refusal) error {
		p.count(string(why))
		answer := wire.Answer{Refusal: why}
		if why == wire.Removed {
			answer.Removal, _, _ = p.cfg.Removals.Removal(from.Key) // the refusal stands without it
		}
		return errors.Join(why, s.Write(wire.Marshal(answer)))
	}
	k := p.kinds[call.Name]
	// Whatever opens a call may also be what tells of the caller's removal, so it is looked at first.
	open := k != nil && k.opens(ctx)
	if err := p.Admit(from); errors.Is(err, errPeerRemoved) {
		return refuse(wire.Removed)
	} else if err != nil {
		return err
	}
	p.takeKey(call.Key)
	offer, err := p.cfg.Keys.Offer(from.Key, time.Now())
	if err != nil {
		return refuse(wire.Removed)
	}
	if k == nil {
		return refuse(wire.UnknownCall)
	}
	if !open || !p.acquire(k, from) {
		return refuse(wire.Busy)
	}
	defer p.release(k, from)
	if err := s.Write(wire.Marshal(wire.Answer{Key: offer, Contact: p.cfg.Contact})); err != nil {
		return err
	}
	return k.serve(ctx, from, call.Request, s)
}

// acquire takes a slot for a call. Edges do not queue behind the rest: they are few, and traffic waits on them.
func (p *Port) acquire(k *kind, from identity.Member) bool {
	limit := k.limit
	if from.Roles.Has(identity.Edge) {
		limit += edgeRoom
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if k.serving >= limit {
		return false
	}
	if k.share > 0 && from.ReadOnly {
		if k.held[from.Key] >= k.share {
			return false
		}
		k.held[from.Key]++
	}
	k.serving++
	return true
}

func (p *Port) release(k *kind, from identity.Member) {
	p.mu.Lock()
	defer p.mu.Unlock()
	k.serving--
	if k.held[from.Key] > 1 {
		k.held[from.Key]--
	} else {
		delete(k.held, from.Key)
	}
}

func (p *Port) count(refusal string) { p.cfg.Metrics.Refused.WithLabelValues(refusal).Inc() }

func (p *Port) takeKey(offer keyring.Offer) {
	if _, err := p.cfg.Keys.Take(offer, time.Now()); err != nil {
		p.cfg.Metrics.Drop(metrics.BadKey)
	}
}

package gossip

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/transport"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// connectTimeout bounds a dial and its handshake, on either side.
	connectTimeout = 5 * time.Second
	// frameTimeout is how long a call may stall before it is given up.
	frameTimeout = 15 * time.Second
	// enrolTimeout bounds a joining node's whole conversation.
	enrolTimeout = time.Minute
	// maxCallers bounds the peer port's connections, handshaken or not.
	maxCallers = 512
)

// A callHandler serves one kind of call on the peer port.
type callHandler struct {
	// slots, if not nil, bounds the calls served at once. Further callers are refused as busy.
	slots chan struct{}
	serve func(ctx context.Context, from identity.Member, request []byte, s wire.Stream) error
}

// errRemoved means that the other end of a connection is no longer a member.
var errRemoved = errors.New("it was removed from the mesh")

// admit decides whether to talk to the holder of a certificate of this mesh.
func (m *Mesh) admit(peer identity.Member) error {
	removed, err := m.cfg.Store.Reader().Removed(peer.Key)
	if removed || m.ring.Bars(peer.Key) {
		return fmt.Errorf("%s: %w", peer.Name, errRemoved)
	}
	return err
}

func (m *Mesh) servePeers(ctx context.Context) {
	config := m.serverTLS()
	callers := task.Slots[net.Conn]{Limit: maxCallers}
	transport.Accept(ctx, m.listener, func(conn net.Conn) {
		admitted := callers.Go(&m.tasks, conn, func(ctx context.Context) {
			defer closeWith(ctx, conn)()
			if err := m.serve(ctx, tls.Server(conn, config)); err != nil {
				m.log.Debug("call from a peer failed", "peer", conn.RemoteAddr(), "error", err)
			}
		})
		if !admitted {
			m.metrics.refuse(refusedCrowded)
			_ = conn.Close()
		}
	})
}

// closeWith closes conn when ctx ends or the result is called. Calls frame their
// own ends, so they need no close_notify, which could block.
func closeWith(ctx context.Context, conn net.Conn) func() {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	return func() {
		stop()
		_ = conn.Close()
	}
}

// serverTLS asks every client for a certificate, except one that comes to join.
// The certificate is judged after the handshake, so that a refusal can say why.
func (m *Mesh) serverTLS() *tls.Config {
	members := m.cfg.Self.ServerTLS(nil)
	members.VerifyConnection = nil
	members.NextProtos = []string{wire.Protocol}
	joiners := members.Clone()
	joiners.ClientAuth = tls.NoClientCert
	joiners.NextProtos = []string{JoinProtocol}
	members.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		if m.cfg.Enrol != nil && slices.Contains(hello.SupportedProtos, JoinProtocol) {
			return joiners, nil
		}
		return nil, nil
	}
	return members
}

func (m *Mesh) serve(ctx context.Context, conn *tls.Conn) error {
	_ = conn.SetDeadline(time.Now().Add(connectTimeout)) // a closed connection fails the handshake too
	if err := conn.HandshakeContext(ctx); err != nil {
		m.metrics.refuse(refusedHandshake)
		return err
	}
	if conn.ConnectionState().NegotiatedProtocol == JoinProtocol {
		_ = conn.SetDeadline(time.Now().Add(enrolTimeout))
		m.cfg.Enrol(ctx, conn)
		return nil
	}
	peer, err := m.cfg.Self.Mesh.Peer(conn.ConnectionState())
	if err != nil {
		m.metrics.refuse(refusedStranger)
		return err
	}
	s := wire.Stream{Conn: conn, Timeout: frameTimeout}
	call, err := wire.Receive[wire.Call](s)
	if err != nil {
		return err
	}
	return m.answer(ctx, peer, call, s)
}

func (m *Mesh) answer(ctx context.Context, peer identity.Member, call wire.Call, s wire.Stream) error {
	refuse := func(why wire.Refusal) error {
		m.metrics.refuse(string(why))
		return errors.Join(why, s.Write(wire.Marshal(wire.Answer{Refusal: why})))
	}
	if err := m.admit(peer); errors.Is(err, errRemoved) {
		return refuse(wire.Removed)
	} else if err != nil {
		return err
	}
	m.takeKey(call.Key)
	offer, err := m.ring.Offer(peer.Key, time.Now())
	if err != nil {
		return refuse(wire.Removed)
	}
	handler, known := m.calls[call.Name]
	if !known {
		return refuse(wire.UnknownCall)
	}
	// Edges never queue behind the rest: they are few, and traffic waits on them.
	if handler.slots != nil && !peer.Roles.Has(identity.Edge) {
		select {
		case handler.slots <- struct{}{}:
			defer func() { <-handler.slots }()
		default:
			return refuse(wire.Busy)
		}
	}
	if err := s.Write(wire.Marshal(wire.Answer{Key: offer, Contact: m.contact()})); err != nil {
		return err
	}
	return handler.serve(ctx, peer, call.Request, s)
}

// A link is a handshaken connection to another member's peer port, good for one call.
type link struct {
	wire.Stream
	peer    identity.Member
	contact wire.Contact // set by call
	close   func()
}

// dial connects to whichever member listens at addr. The link closes when ctx ends.
func (m *Mesh) dial(ctx context.Context, addr netip.AddrPort) (*link, error) {
	connecting, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	raw, err := m.cfg.Network.DialContext(connecting, "tcp", addr.String())
	if err != nil {
		return nil, err
	}
	l := &link{close: closeWith(ctx, raw)}
	config := m.cfg.Self.ClientTLS(func(peer identity.Member) error {
		if l.peer = peer; peer.Key == m.cfg.Self.Key {
			return errors.New("that is this node's own address")
		}
		return m.admit(peer)
	})
	config.NextProtos = []string{wire.Protocol}
	conn := tls.Client(raw, config)
	if err := conn.HandshakeContext(connecting); err != nil {
		l.close()
		return nil, fmt.Errorf("handshake with %s: %w", addr, err)
	}
	l.Stream = wire.Stream{Conn: conn, Timeout: frameTimeout}
	return l, nil
}

// call makes the link's one call. What the handler sends can then be read from the link.
func (m *Mesh) call(l *link, name string, request []byte) error {
	offer, err := m.ring.Offer(l.peer.Key, time.Now())
	if err != nil {
		return err
	}
	if err := l.Write(wire.Marshal(wire.Call{Name: name, Key: offer, Request: request})); err != nil {
		return err
	}
	answer, err := wire.Receive[wire.Answer](l.Stream)
	if err != nil {
		return fmt.Errorf("%s did not answer: %w", l.peer.Name, err)
	}
	if answer.Refusal != "" {
		return fmt.Errorf("%s: %w", l.peer.Name, answer.Refusal)
	}
	m.takeKey(answer.Key)
	l.contact = answer.Contact
	return nil
}

// ask makes a call whose answer is one message, and returns it with the member that gave it.
func ask[T any](ctx context.Context, m *Mesh, addr netip.AddrPort, name string, request []byte) (reply T, from identity.Member, err error) {
	l, err := m.dial(ctx, addr)
	if err != nil {
		return reply, from, err
	}
	defer l.close()
	if err := m.call(l, name, request); err != nil {
		return reply, from, err
	}
	reply, err = wire.Receive[T](l.Stream)
	return reply, l.peer, err
}

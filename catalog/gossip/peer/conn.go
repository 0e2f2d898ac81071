package peer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
)

// A Conn is a handshaken connection to another member's peer port, good for one call.
type Conn struct {
	wire.Stream
	Peer    identity.Member
	Contact wire.Contact // set by Call

	port  *Port
	close func()
}

// Dial connects to whichever other member listens at addr. The connection closes when ctx ends.
func (p *Port) Dial(ctx context.Context, addr netip.AddrPort) (*Conn, error) {
	return p.dial(ctx, addr, func(found identity.Member) error {
		if found.Key == p.cfg.Self.Key {
			return errors.New("that is this node's own address")
		}
		return p.Admit(found)
	})
}

// DialMember is [Port.Dial], but fails if another member listens at that one's address.
func (p *Port) DialMember(ctx context.Context, member roster.Peer) (*Conn, error) {
	return p.dial(ctx, member.PeerAddr(), func(found identity.Member) error {
		if found.Key != member.Key {
			return fmt.Errorf("%s answers at the address of %s", found.Name, member.Name)
		}
		return p.Admit(found)
	})
}

// DialSelf connects to addr if this node's own key answers there.
func (p *Port) DialSelf(ctx context.Context, addr netip.AddrPort) (*Conn, error) {
	return p.DialMember(ctx, roster.Peer{Key: p.cfg.Self.Key, Name: p.cfg.Self.Name, Addr: addr.Addr(), PeerPort: addr.Port()})
}

func (p *Port) dial(ctx context.Context, addr netip.AddrPort, accept func(identity.Member) error) (*Conn, error) {
	connecting, cancel := context.WithTimeout(ctx, ConnectTimeout)
	defer cancel()
	raw, err := p.connect(connecting, addr)
	if err != nil {
		return nil, err
	}
	// Calls frame their own ends, so closing the raw socket will do. A close_notify could block.
	c := &Conn{port: p, close: network.CloseWith(ctx, raw)}
	config := p.cfg.Self.ClientTLS(func(found identity.Member) error {
		c.Peer = found
		return accept(found)
	})
	config.NextProtos = []string{wire.Protocol}
	conn := tls.Client(raw, config)
	if err := conn.HandshakeContext(connecting); err != nil {
		c.Close()
		return nil, fmt.Errorf("handshake with %s: %w", addr, err)
	}
	c.Stream = wire.Stream{Conn: conn, Timeout: FrameTimeout}
	return c, nil
}

func (p *Port) connect(ctx context.Context, addr netip.AddrPort) (net.Conn, error) {
	if worker, outbound := roster.SessionID(addr); outbound {
		return p.divert(ctx, worker)
	}
	return p.cfg.Network.DialContext(ctx, "tcp", addr.String())
}

// Close closes the connection. It may be called again.
func (c *Conn) Close() { c.close() }

// Call makes the connection's one call. What the handler sends can then be read from it.
func (c *Conn) Call(name string, request []byte) error {
	offer, err := c.port.cfg.Keys.Offer(c.Peer.Key, time.Now())
	if err != nil {
		return err
	}
	if err := c.Write(wire.Marshal(wire.Call{Name: name, Key: offer, Request: request})); err != nil {
		return c.noReply(err)
	}
	answer, err := wire.Receive[wire.Answer](c.Stream)
	if err != nil {
		return c.noReply(err)
	}
	if answer.Removal != nil {
		// A refusal is only the peer's word. With the proof this node remembers its removal for good.
		if err := c.port.cfg.Removals.TakeRemoval(context.Background(), answer.Removal); err != nil {
			c.port.cfg.Metrics.Warn("cannot store a removal that "+c.Peer.Name+" sent", err)
		}
	}
	if answer.Refusal != "" {
		return fmt.Errorf("%s: %w", c.Peer.Name, answer.Refusal)
	}
	c.port.takeKey(answer.Key)
	c.Contact = answer.Contact
	return nil
}

// Ask makes a call whose answer is one message, and closes the connection.
func Ask[T any](c *Conn, name string, request []byte) (reply T, err error) {
	defer c.Close()
	if err := c.Call(name, request); err != nil {
		return reply, err
	}
	if reply, err = wire.Receive[T](c.Stream); err != nil {
		return reply, c.noReply(err)
	}
	return reply, nil
}

func (c *Conn) noReply(err error) error {
	return fmt.Errorf("%w from %s: %w", ErrNoReply, c.Peer.Name, err)
}

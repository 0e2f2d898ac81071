package vnet

import (
	"bytes"
	"context"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"
)

const (
	// maxQueued bounds a socket's packets, on their way or unread; more are dropped.
	maxQueued = 8192
	// reorderWindow is how far, beyond twice its link's delay, a packet may be held back.
	reorderWindow = 50 * time.Millisecond

	udpHeader  = 28 // IPv4 and UDP
	udpPayload = 65507
)

type packet struct {
	data []byte
	from netip.AddrPort
	due  time.Time
}

type packetConn struct {
	host     *Host
	at       binding
	inbound  []packet // by due time
	deadline time.Time
	closed   bool
	bell     bell
}

// ListenPacket opens a "udp" socket.
func (h *Host) ListenPacket(_ context.Context, kind, addr string) (net.PacketConn, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	s := &packetConn{host: h}
	var err error
	switch {
	case h.dead:
		err = syscall.ENETDOWN
	case strings.HasPrefix(kind, "udp"):
		s.at, err = bind(h, h.sockets, addr)
	default:
		err = net.UnknownNetworkError(kind)
	}
	if err != nil {
		return nil, opError("listen", kind, s.LocalAddr(), err)
	}
	h.sockets[s.at] = s
	return s, nil
}

func (s *packetConn) LocalAddr() net.Addr { return net.UDPAddrFromAddrPort(s.at.addrPort()) }

func (s *packetConn) ReadFrom(p []byte) (int, net.Addr, error) {
	mu := &s.host.net.mu
	mu.Lock()
	defer mu.Unlock()
	for {
		now, next := time.Now(), s.deadline
		switch {
		case s.closed:
			return 0, nil, s.opError("read", net.ErrClosed)
		case reached(s.deadline, now):
			return 0, nil, s.opError("read", os.ErrDeadlineExceeded)
		case len(s.inbound) > 0:
			head := s.inbound[0]
			if reached(head.due, now) {
				s.inbound[0], s.inbound = packet{}, s.inbound[1:]
				return copy(p, head.data), net.UDPAddrFromAddrPort(head.from), nil
			}
			next = earliest(next, head.due)
		}
		s.bell.wait(mu, next)
	}
}

func (s *packetConn) WriteTo(p []byte, addr net.Addr) (int, error) {
	udp, ok := addr.(*net.UDPAddr)
	if !ok {
		return 0, s.opError("write", syscall.EINVAL)
	}
	s.host.net.mu.Lock()
	defer s.host.net.mu.Unlock()
	switch {
	case s.closed:
		return 0, s.opError("write", net.ErrClosed)
	case len(p) > udpPayload:
		return 0, s.opError("write", syscall.EMSGSIZE)
	}
	from, to := s.host.route(s.at.port, netip.AddrPortFrom(udp.AddrPort().Addr().Unmap(), udp.AddrPort().Port()))
	if s.at.ip.IsValid() && to.host == s.host { // only its own host can answer to an address from AddLocal
		from.addr = s.at.addrPort()
	}
	s.host.net.sendPacket(from, to, p)
	return len(p), nil
}

func (n *Net) sendPacket(from, to endpoint, data []byte) {
	size := int64(len(data) + udpHeader)
	if from.host == to.host {
		size = 0
	}
	from.host.traffic.Sent += size
	if !n.passes("udp", from, to) {
		return
	}
	link, socket := n.link(from.host, to.host), bound(to.host.sockets, to.addr)
	if socket == nil || n.chance(link.Loss) {
		return
	}
	copies := 1
	if n.chance(link.Repeat) {
		copies++
	}
	for range copies {
		delay := n.latency(link)
		if n.chance(link.Reorder) {
			delay += n.latency(Link{Jitter: 2*link.Delay + reorderWindow})
		}
		to.host.traffic.Received += size
		socket.enqueue(packet{bytes.Clone(data), from.addr, time.Now().Add(delay)})
	}
}

func (s *packetConn) enqueue(p packet) {
	if len(s.inbound) >= maxQueued {
		return
	}
	i := len(s.inbound)
	for i > 0 && s.inbound[i-1].due.After(p.due) {
		i--
	}
	s.inbound = slices.Insert(s.inbound, i, p)
	if i == 0 {
		s.bell.ring()
	}
}

func (s *packetConn) Close() error {
	s.host.net.mu.Lock()
	defer s.host.net.mu.Unlock()
	if s.closed {
		return s.opError("close", net.ErrClosed)
	}
	s.close()
	return nil
}

func (s *packetConn) close() {
	s.closed, s.inbound = true, nil
	delete(s.host.sockets, s.at)
	s.bell.ring()
}

func (s *packetConn) SetDeadline(t time.Time) error { return s.SetReadDeadline(t) }

// SetWriteDeadline has nothing to limit: a write never waits.
func (s *packetConn) SetWriteDeadline(time.Time) error { return nil }

func (s *packetConn) SetReadDeadline(t time.Time) error {
	s.host.net.mu.Lock()
	defer s.host.net.mu.Unlock()
	s.deadline = t
	s.bell.ring()
	return nil
}

func (s *packetConn) opError(op string, err error) error {
	return opError(op, "udp", s.LocalAddr(), err)
}

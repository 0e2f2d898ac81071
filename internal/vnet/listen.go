package vnet

import (
	"context"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"time"
)

const (
	// maxBacklog bounds the connections that wait for Accept; more are refused.
	maxBacklog = 4096
	// A dialer repeats its SYN after 1, 2, 4… seconds, and gives up after 127.
	firstSYNTimeout = time.Second
	maxSYNs         = 7
)

type listener struct {
	host    *Host
	at      binding
	addr    net.Addr
	backlog []*conn
	closed  bool
	bell    bell
}

// Listen opens a "tcp" or "unix" listener.
func (h *Host) Listen(_ context.Context, kind, addr string) (net.Listener, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	l := &listener{host: h}
	var err error
	switch {
	case h.dead:
		err = syscall.ENETDOWN
	case kind == "unix":
		l.at, l.addr = binding{path: addr}, &net.UnixAddr{Net: kind, Name: addr}
		if h.listeners[l.at] != nil {
			err = syscall.EADDRINUSE
		}
	case strings.HasPrefix(kind, "tcp"):
		l.at, err = bind(h, h.listeners, addr)
		l.addr = net.TCPAddrFromAddrPort(l.at.addrPort())
	default:
		err = net.UnknownNetworkError(kind)
	}
	if err != nil {
		return nil, opError("listen", kind, l.addr, err)
	}
	h.listeners[l.at] = l
	return l, nil
}

func (l *listener) Addr() net.Addr { return l.addr }

func (l *listener) Accept() (net.Conn, error) {
	mu := &l.host.net.mu
	mu.Lock()
	defer mu.Unlock()
	for !l.closed {
		if len(l.backlog) > 0 {
			c := l.backlog[0]
			l.backlog[0], l.backlog = nil, l.backlog[1:]
			return c, nil
		}
		l.bell.wait(mu, time.Time{})
	}
	return nil, opError("accept", l.addr.Network(), l.addr, net.ErrClosed)
}

func (l *listener) Close() error {
	l.host.net.mu.Lock()
	defer l.host.net.mu.Unlock()
	if l.closed {
		return opError("close", l.addr.Network(), l.addr, net.ErrClosed)
	}
	l.close()
	return nil
}

func (l *listener) close() {
	l.closed = true
	delete(l.host.listeners, l.at)
	for _, c := range l.backlog {
		c.close(reset)
	}
	l.backlog = nil
	l.bell.ring()
}

// DialContext opens a "tcp" or "unix" stream. Between hosts it takes a round
// trip. Where nothing answers, it keeps trying until ctx ends or TCP gives up.
func (h *Host) DialContext(ctx context.Context, kind, addr string) (net.Conn, error) {
	var (
		c      *conn
		remote net.Addr
		err    = ctx.Err()
	)
	switch {
	case err != nil:
	case kind == "unix":
		remote = &net.UnixAddr{Net: kind, Name: addr}
		c, err = h.dialUnix(addr)
	case strings.HasPrefix(kind, "tcp"):
		var b binding
		if b, err = parseAddr(addr); err != nil {
			break
		}
		if !b.ip.IsValid() {
			b.ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		}
		remote = net.TCPAddrFromAddrPort(b.addrPort())
		c, err = h.dialTCP(ctx, b.addrPort())
	default:
		err = net.UnknownNetworkError(kind)
	}
	if err != nil {
		return nil, opError("dial", kind, remote, err)
	}
	return c, nil
}

func (h *Host) dialUnix(path string) (*conn, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	l := h.listeners[binding{path: path}]
	if l == nil {
		return nil, syscall.ENOENT
	}
	return l.connect(endpoint{host: h}, endpoint{host: h})
}

func (h *Host) dialTCP(ctx context.Context, addr netip.AddrPort) (*conn, error) {
	n := h.net
	n.mu.Lock()
	defer n.mu.Unlock()
	port := h.nextPort()
	for attempt := range maxSYNs {
		if h.dead {
			return nil, syscall.ENETDOWN
		}
		from, to := h.route(port, addr)
		rtt, answered := n.handshake(from, to)
		if !answered {
			rtt = firstSYNTimeout << attempt
		}
		if err := n.sleep(ctx, rtt); err != nil {
			return nil, err
		}
		if answered && !h.dead && !to.host.dead {
			l := bound(to.host.listeners, addr)
			if l == nil {
				return nil, syscall.ECONNREFUSED
			}
			return l.connect(from, to)
		}
	}
	return nil, syscall.ETIMEDOUT
}

// handshake sends one SYN, and returns when its answer arrives, if one does.
func (n *Net) handshake(from, to endpoint) (rtt time.Duration, answered bool) {
	if from.host == to.host {
		return 0, true
	}
	for _, leg := range [][2]endpoint{{from, to}, {to, from}} {
		leg[0].host.traffic.Sent += tcpHeader
		if !n.passes("tcp", leg[0], leg[1]) {
			return 0, false
		}
		link := n.link(leg[0].host, leg[1].host)
		if n.chance(link.Loss) {
			return 0, false
		}
		leg[1].host.traffic.Received += tcpHeader
		rtt += n.latency(link)
	}
	return rtt, true
}

// sleep releases the lock for d.
func (n *Net) sleep(ctx context.Context, d time.Duration) error {
	if d == 0 {
		return nil
	}
	n.mu.Unlock()
	defer n.mu.Lock()
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// connect makes both ends of a stream, and returns the dialer's.
func (l *listener) connect(from, to endpoint) (*conn, error) {
	if len(l.backlog) >= maxBacklog {
		return nil, syscall.ECONNREFUSED
	}
	n := l.host.net
	client := &conn{net: n, endpoint: from, at: l.at}
	server := &conn{net: n, endpoint: to, at: l.at, peer: client}
	client.peer = server
	// A real server learns of the stream from the handshake's third segment, so
	// nothing that it says first can arrive within another round trip.
	client.lastDue = time.Now().Add(n.link(from.host, to.host).Delay + n.link(to.host, from.host).Delay)
	from.host.conns[client], to.host.conns[server] = true, true
	client.reviewPath()
	server.reviewPath()
	l.backlog = append(l.backlog, server)
	l.bell.ring()
	return client, nil
}

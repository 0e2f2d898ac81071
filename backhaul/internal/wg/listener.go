package wg

import (
	"fmt"
	"net"
	"net/netip"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv6"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"
)

const (
	backlog = 4096
	// tcpKeepalive is package net's default: the silence before the first probe, and between probes.
	tcpKeepalive = 15 * time.Second
)

// A stackListener accepts connections that act as the kernel's do. Those of
// package gonet cannot be reset, and would never notice that their peer has died.
type stackListener struct {
	endpoint tcpip.Endpoint
	events   waiter.Queue
	addr     net.Addr
}

func listen(s *stack.Stack, at netip.AddrPort) (net.Listener, error) {
	l := new(stackListener)
	var err tcpip.Error
	if l.endpoint, err = s.NewEndpoint(tcp.ProtocolNumber, ipv6.ProtocolNumber, &l.events); err != nil {
		return nil, fmt.Errorf("listen on %s: %s", at, err)
	}
	l.endpoint.SocketOptions().SetReuseAddress(true)
	if err = l.endpoint.Bind(fullAddress(at)); err == nil {
		err = l.endpoint.Listen(backlog)
	}
	if err != nil {
		l.endpoint.Close()
		return nil, fmt.Errorf("listen on %s: %s", at, err)
	}
	bound, _ := l.endpoint.GetLocalAddress() // never fails for TCP
	l.addr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(at.Addr(), bound.Port))
	return l, nil
}

func (l *stackListener) Addr() net.Addr { return l.addr }

func (l *stackListener) Close() error {
	l.endpoint.Close()
	return nil
}

func (l *stackListener) Accept() (net.Conn, error) {
	entry, ready := waiter.NewChannelEntry(waiter.ReadableEvents | waiter.EventHUp)
	l.events.EventRegister(&entry)
	defer l.events.EventUnregister(&entry)
	for {
		endpoint, events, err := l.endpoint.Accept(nil)
		if _, none := err.(*tcpip.ErrWouldBlock); none {
			<-ready
			continue
		} else if err != nil {
			return nil, fmt.Errorf("accept on %s: %w: %s", l.addr, net.ErrClosed, err)
		}
		// These fail only for a value out of range.
		_ = endpoint.SetSockOpt(new(tcpip.KeepaliveIdleOption(tcpKeepalive)))
		_ = endpoint.SetSockOpt(new(tcpip.KeepaliveIntervalOption(tcpKeepalive)))
		endpoint.SocketOptions().SetKeepAlive(true)
		return stackConn{gonet.NewTCPConn(events, endpoint), endpoint}, nil
	}
}

type stackConn struct {
	*gonet.TCPConn
	endpoint tcpip.Endpoint
}

// SetLinger is as on a [net.TCPConn]: after 0, Close resets the connection.
func (c stackConn) SetLinger(seconds int) error {
	c.endpoint.SocketOptions().SetLinger(tcpip.LingerOption{Enabled: seconds >= 0, Timeout: time.Duration(seconds) * time.Second})
	return nil
}

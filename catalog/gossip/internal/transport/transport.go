// Package transport carries memberlist's packets and streams over a
// [network.Network], so that production and the simulator run the same code.
package transport

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// maxDatagram is above all that a member sends. A longer one is cut, and fails to decrypt.
	maxDatagram = 2048
	// socketBuffer holds a burst of pushed batches. The kernel may grant less.
	socketBuffer = 4 << 20
	// maxStreams bounds the inbound streams, which are not yet authenticated when they are accepted.
	maxStreams = 256
	// bindAttempts bounds the search for a port that is free for both TCP and UDP.
	bindAttempts = 16
	// errorPause keeps a failing socket, such as one out of descriptors, from spinning.
	errorPause = 100 * time.Millisecond
)

// A Transport is a [memberlist.NodeAwareTransport].
type Transport struct {
	network   network.Network
	advertise netip.AddrPort
	udp       net.PacketConn
	tcp       net.Listener
	packets   chan *memberlist.Packet
	streams   chan net.Conn
	inbound   Pending

	ctx     context.Context // ends at Shutdown, and with it every stream
	cancel  context.CancelFunc
	readers sync.WaitGroup
}

// Listen binds one port for TCP and UDP. The zero bind address means all
// addresses, and port 0 a free port.
func Listen(nw network.Network, bind, advertise netip.Addr, port uint16) (*Transport, error) {
	t := &Transport{
		network: nw,
		packets: make(chan *memberlist.Packet),
		streams: make(chan net.Conn),
		inbound: Pending{Limit: maxStreams},
	}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	err := t.bind(bind, port)
	for attempt := 1; err != nil && port == 0 && attempt < bindAttempts; attempt++ {
		err = t.bind(bind, port)
	}
	if err != nil {
		t.cancel()
		return nil, err
	}
	t.advertise = netip.AddrPortFrom(advertise, network.PortOf(t.tcp))
	if udp, ok := t.udp.(*net.UDPConn); ok {
		// Smaller buffers only lose packets, which are repaired.
		_, _ = udp.SetReadBuffer(socketBuffer), udp.SetWriteBuffer(socketBuffer)
	}
	t.readers.Go(t.readPackets)
	t.readers.Go(func() { Accept(t.ctx, t.tcp, t.handOver) })
	return t, nil
}

func (t *Transport) bind(addr netip.Addr, port uint16) (err error) {
	if t.tcp, err = t.network.Listen(t.ctx, "tcp", ListenAddr(addr, port)); err != nil {
		return err
	}
	if t.udp, err = t.network.ListenPacket(t.ctx, "udp", ListenAddr(addr, network.PortOf(t.tcp))); err != nil {
		return errors.Join(err, t.tcp.Close())
	}
	return nil
}

// ListenAddr spells an address to listen on. The zero address means all.
func ListenAddr(addr netip.Addr, port uint16) string {
	if !addr.IsValid() {
		return fmt.Sprintf(":%d", port)
	}
	return netip.AddrPortFrom(addr, port).String()
}

// Accept hands each connection of ln to serve, until ln is closed or ctx ends.
func Accept(ctx context.Context, ln net.Listener, serve func(net.Conn)) {
	for {
		conn, err := ln.Accept()
		if err == nil {
			serve(conn)
		} else if !retry(ctx, err) {
			return
		}
	}
}

// retry pauses after a socket's error, and reports whether to go on using the socket.
func retry(ctx context.Context, err error) bool {
	return !errors.Is(err, net.ErrClosed) && wait.Sleep(ctx, errorPause)
}

func (t *Transport) readPackets() {
	buf := make([]byte, maxDatagram)
	for {
		n, from, err := t.udp.ReadFrom(buf)
		if err != nil && !retry(t.ctx, err) {
			return
		} else if err != nil || n == 0 {
			continue
		}
		select {
		case t.packets <- &memberlist.Packet{Buf: bytes.Clone(buf[:n]), From: from, Timestamp: time.Now()}:
		case <-t.ctx.Done():
			return
		}
	}
}

func (t *Transport) handOver(conn net.Conn) {
	done, _ := t.inbound.Add(conn)
	conn = t.own(conn, done)
	select {
	case t.streams <- conn:
	case <-t.ctx.Done():
	}
}

// A stream is a connection that Shutdown closes, which memberlist would not.
type stream struct {
	net.Conn
	release func()
}

func (s *stream) Close() error {
	s.release()
	return s.Conn.Close()
}

func (t *Transport) own(conn net.Conn, closed func()) net.Conn {
	stop := context.AfterFunc(t.ctx, func() { _ = conn.Close() })
	return &stream{conn, sync.OnceFunc(func() { stop(); closed() })}
}

// Addr returns the address at which other members reach this transport.
func (t *Transport) Addr() netip.AddrPort { return t.advertise }

// FinalAdvertiseAddr implements [memberlist.Transport].
func (t *Transport) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return t.advertise.Addr().AsSlice(), int(t.advertise.Port()), nil
}

// WriteTo implements [memberlist.Transport].
func (t *Transport) WriteTo(packet []byte, addr string) (time.Time, error) {
	if t.ctx.Err() != nil {
		return time.Time{}, net.ErrClosed // not a net.OpError, so that a probe gives up at once
	}
	to, err := netip.ParseAddrPort(addr)
	if err == nil {
		_, err = t.udp.WriteTo(packet, net.UDPAddrFromAddrPort(to))
	}
	return time.Now(), err
}

// WriteToAddress implements [memberlist.NodeAwareTransport].
func (t *Transport) WriteToAddress(packet []byte, to memberlist.Address) (time.Time, error) {
	return t.WriteTo(packet, to.Addr)
}

// DialTimeout implements [memberlist.Transport].
func (t *Transport) DialTimeout(addr string, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(t.ctx, timeout)
	defer cancel()
	conn, err := t.network.DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	return t.own(conn, func() {}), nil
}

// DialAddressTimeout implements [memberlist.NodeAwareTransport].
func (t *Transport) DialAddressTimeout(to memberlist.Address, timeout time.Duration) (net.Conn, error) {
	return t.DialTimeout(to.Addr, timeout)
}

// PacketCh implements [memberlist.Transport].
func (t *Transport) PacketCh() <-chan *memberlist.Packet { return t.packets }

// StreamCh implements [memberlist.Transport].
func (t *Transport) StreamCh() <-chan net.Conn { return t.streams }

// Shutdown closes the sockets and every stream. It may be called again.
func (t *Transport) Shutdown() error {
	t.cancel()
	_, _ = t.udp.Close(), t.tcp.Close() // they fail only when closed already
	t.readers.Wait()
	return nil
}

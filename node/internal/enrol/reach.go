package enrol

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/internal/network"
)

// ReasonUnreachable is the refusal of a node whose address the control node cannot reach.
const ReasonUnreachable = "unreachable"

const (
	// maxPorts bounds the ports that one request has tried.
	maxPorts = 8
	// reachTimeout leaves TCP the time for three SYNs, and datagramPause spaces the tries of a UDP port.
	reachTimeout  = 4 * time.Second
	datagramPause = 250 * time.Millisecond
	nonceSize     = 16
)

// A Port is one that other members must be able to reach.
type Port struct {
	Kind   string `json:"kind"` // tcp or udp
	Number uint16 `json:"number"`
}

func (p Port) String() string { return fmt.Sprintf("%d/%s", p.Number, p.Kind) }

// A Reach asks the control node to try a newcomer's ports. Each answers with the nonce,
// so that neither a NAT nor another machine at that address can pass for the newcomer.
type Reach struct {
	Addr  netip.Addr `json:"addr"`
	Ports []Port     `json:"ports"`
	Nonce []byte     `json:"nonce"`
}

// Listen answers on the ports until stop is called. The zero bind address means all.
func Listen(ctx context.Context, nw network.Network, bind, advertise netip.Addr, ports []Port) (_ *Reach, stop func(), err error) {
	reach := &Reach{Addr: advertise, Ports: ports, Nonce: make([]byte, nonceSize)}
	_, _ = rand.Read(reach.Nonce) // documented never to fail
	var (
		sockets   []io.Closer
		answering sync.WaitGroup
		host      string
	)
	stop = func() {
		for _, socket := range sockets {
			socket.Close()
		}
		answering.Wait()
	}
	if bind.IsValid() {
		host = bind.String()
	}
	for _, port := range ports {
		addr := net.JoinHostPort(host, strconv.Itoa(int(port.Number)))
		if port.Kind == "udp" {
			var socket net.PacketConn
			if socket, err = nw.ListenPacket(ctx, port.Kind, addr); err == nil {
				sockets = append(sockets, socket)
				answering.Go(func() { reach.answerDatagrams(socket) })
			}
		} else {
			var ln net.Listener
			if ln, err = nw.Listen(ctx, port.Kind, addr); err == nil {
				sockets = append(sockets, ln)
				answering.Go(func() { reach.answerStreams(ln) })
			}
		}
		if err != nil {
			stop()
			return nil, nil, err
		}
	}
	return reach, stop, nil
}

// answerDatagrams never sends more than it was sent, so a forged source gains nothing.
func (r *Reach) answerDatagrams(socket net.PacketConn) {
	for buf := make([]byte, nonceSize); ; {
		n, from, err := socket.ReadFrom(buf)
		if err != nil {
			return
		}
		if n == nonceSize {
			_, _ = socket.WriteTo(r.Nonce, from) // the control node asks again
		}
	}
}

func (r *Reach) answerStreams(ln net.Listener) {
	for {
		conn, err := ln.Accept()
		if err != nil {
			return
		}
		_, _ = conn.Write(r.Nonce) // if it fails, the port counts as closed
		conn.Close()
	}
}

func (r *Reach) valid() bool {
	return r.Addr.IsValid() && len(r.Nonce) == nonceSize && len(r.Ports) <= maxPorts &&
		!slices.ContainsFunc(r.Ports, func(p Port) bool { return p.Kind != "tcp" && p.Kind != "udp" })
}

// check tries every port, and refuses the newcomer unless all answer.
// It sends nothing but zeros, and tells the newcomer nothing of what else may listen there.
func (r *Reach) check(ctx context.Context, nw network.Network, isWorker bool) error {
	ctx, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	closed := make([]string, len(r.Ports))
	var tries sync.WaitGroup
	for i, port := range r.Ports {
		try := r.tryStream
		if port.Kind == "udp" {
			try = r.tryDatagram
		}
		tries.Go(func() {
			if !try(ctx, nw, netip.AddrPortFrom(r.Addr, port.Number)) {
				closed[i] = port.String()
			}
		})
	}
	tries.Wait()
	if closed = slices.DeleteFunc(closed, func(port string) bool { return port == "" }); len(closed) == 0 {
		return nil
	}
	remedy := "open these ports to the other nodes, or give --advertise the address at which they reach this machine"
	if isWorker {
		remedy += "; a worker behind NAT, or one that is to accept no connection, joins with --outbound-only instead"
	}
	return &Refusal{ReasonUnreachable, fmt.Sprintf("the control node cannot reach this node at %s on %s: %s", r.Addr, strings.Join(closed, ", "), remedy)}
}

func (r *Reach) tryStream(ctx context.Context, nw network.Network, addr netip.AddrPort) bool {
	conn, err := nw.DialContext(ctx, "tcp", addr.String())
	if err != nil {
		return false
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	answer := make([]byte, nonceSize)
	_, err = io.ReadFull(conn, answer)
	return err == nil && bytes.Equal(answer, r.Nonce)
}

func (r *Reach) tryDatagram(ctx context.Context, nw network.Network, addr netip.AddrPort) bool {
	socket, err := nw.ListenPacket(ctx, "udp", ":0")
	if err != nil {
		return false
	}
	defer socket.Close()
	for ctx.Err() == nil {
		buf := make([]byte, nonceSize)
		if _, err := socket.WriteTo(buf, net.UDPAddrFromAddrPort(addr)); err != nil {
			return false
		}
		_ = socket.SetReadDeadline(time.Now().Add(datagramPause)) // fails only when closed
		if n, _, err := socket.ReadFrom(buf); err == nil {
			return bytes.Equal(buf[:n], r.Nonce)
		}
	}
	return false
}

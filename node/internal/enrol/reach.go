package enrol

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// A newcomer finds out whether the mesh reaches it by listening on its ports, and having the control
// node send a probe to each. The newcomer judges by what arrives, and hangs up once all has.
//
// The control node only sends. The address is the newcomer's word, and may be anything on the control
// node's own network. So it reads no answer, takes the same time whatever listens there, and sends
// bytes that nobody can choose. Nor does the check then depend on the address from which
// a host with several would answer, which a firewall might drop.
const (
	// maxPorts bounds the ports of one request.
	maxPorts = 8
	// maxProbing bounds the requests whose probes are being sent. Others wait.
	maxProbing = 64
	// maxCallers bounds the connections from which a newcomer awaits the probe, on each port.
	maxCallers = 16
	// reachTimeout leaves TCP the time for three SYNs, and datagramPause spaces the probes of a UDP port.
	reachTimeout  = 4 * time.Second
	datagramPause = 250 * time.Millisecond
	nonceSize     = 16
)

// ReasonUnreachable is the refusal of a node whose address the control node cannot reach.
const ReasonUnreachable = "unreachable"

// A Port is one that other members must be able to reach.
type Port struct {
	Kind   string `json:"kind"` // tcp or udp
	Number uint16 `json:"number"`
}

func (p Port) String() string { return fmt.Sprintf("%d/%s", p.Number, p.Kind) }

// A reach asks the control node to probe a newcomer's ports.
type reach struct {
	Addr  netip.Addr `json:"addr"`
	Ports []Port     `json:"ports"`
	Nonce []byte     `json:"nonce"`
}

func (r *reach) valid() bool {
	return r.Addr.IsValid() && len(r.Nonce) == nonceSize && len(r.Ports) <= maxPorts &&
		!slices.ContainsFunc(r.Ports, func(p Port) bool { return p.Kind != "tcp" && p.Kind != "udp" })
}

func (r *reach) probe() []byte {
	sum := sha256.Sum256(r.Nonce)
	return sum[:]
}

// CheckPorts fails with [ReasonUnreachable] unless the control node reaches the ports at the advertised
// address. The zero bind address means all. A control node of the first release sends no probe, and all pass.
func (n Newcomer) CheckPorts(ctx context.Context, nw network.Network, bind, advertise netip.Addr, ports []Port) error {
	r := &reach{Addr: advertise, Ports: ports, Nonce: make([]byte, nonceSize)}
	_, _ = rand.Read(r.Nonce) // documented never to fail
	ctx, stop := context.WithCancel(ctx)
	var (
		listening sync.WaitGroup
		mu        sync.Mutex // guards missing
		missing   = slices.Clone(ports)
	)
	defer listening.Wait()
	defer stop()
	for _, port := range ports {
		await, err := r.listen(ctx, nw, bind, port)
		if err != nil {
			return fmt.Errorf("open this node's ports, to see whether the mesh reaches them: %w", err)
		}
		listening.Go(func() {
			if !await() {
				return
			}
			mu.Lock()
			defer mu.Unlock()
			missing = slices.DeleteFunc(missing, func(p Port) bool { return p == port })
			if len(missing) == 0 {
				stop()
			}
		})
	}
	answer, err := n.exchange(ctx, request{DryRun: true, Reach: r})
	stop()
	listening.Wait()
	switch {
	case len(missing) == 0:
		return nil
	case err != nil || answer.Preview == nil:
		return err
	}
	return unreachable(advertise, missing, answer.Preview)
}

func unreachable(addr netip.Addr, ports []Port, preview *Preview) *Refusal {
	names := make([]string, len(ports))
	for i, port := range ports {
		names[i] = port.String()
	}
	remedy := "open these ports to the other nodes, or give --advertise the address at which they reach this machine"
	if preview.Roles == identity.Worker {
		remedy += "; a worker behind NAT, or one that is to accept no connection, joins with --outbound-only instead"
	}
	return &Refusal{ReasonUnreachable, fmt.Sprintf("the control node cannot reach this node at %s on %s: %s", addr, strings.Join(names, ", "), remedy)}
}

// listen opens a port. Await reports whether the probe arrives before ctx ends, and closes the port.
func (r *reach) listen(ctx context.Context, nw network.Network, bind netip.Addr, port Port) (await func() bool, err error) {
	host := ""
	if bind.IsValid() {
		host = bind.String()
	}
	addr := net.JoinHostPort(host, strconv.Itoa(int(port.Number)))
	if port.Kind == "udp" {
		socket, err := nw.ListenPacket(ctx, port.Kind, addr)
		return func() bool { return r.awaitDatagram(ctx, socket) }, err
	}
	ln, err := nw.Listen(ctx, port.Kind, addr)
	return func() bool { return r.awaitStream(ctx, ln) }, err
}

func (r *reach) awaitDatagram(ctx context.Context, socket net.PacketConn) bool {
	defer network.CloseWith(ctx, socket)()
	for buf := make([]byte, sha256.Size); ; {
		n, _, err := socket.ReadFrom(buf)
		if err != nil || bytes.Equal(buf[:n], r.probe()) {
			return err == nil
		}
	}
}

func (r *reach) awaitStream(ctx context.Context, ln net.Listener) bool {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer network.CloseWith(ctx, ln)()
	var (
		callers errgroup.Group
		arrived atomic.Bool
	)
	callers.SetLimit(maxCallers)
	for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
		callers.Go(func() error {
			defer network.CloseWith(ctx, conn)()
			buf := make([]byte, sha256.Size)
			if _, err := io.ReadFull(conn, buf); err == nil && bytes.Equal(buf, r.probe()) {
				arrived.Store(true)
				cancel()
			}
			return nil
		})
	}
	_ = callers.Wait() // none fails
	return arrived.Load()
}

// mayProbe keeps a newcomer from naming what only the control node's machine or link can reach, unless it is there too.
func mayProbe(addr, newcomer, control netip.Addr) bool {
	addr = addr.Unmap()
	switch {
	case addr.IsLoopback():
		return newcomer.IsLoopback() || newcomer == control
	case addr.IsLinkLocalUnicast():
		return newcomer.IsLinkLocalUnicast()
	}
	return addr.IsGlobalUnicast()
}

// sendProbes serves a reach, until its time is over or ctx ends. Conn is the newcomer's.
func (s *Server) sendProbes(ctx context.Context, r *reach, conn net.Conn) error {
	if !mayProbe(r.Addr, network.AddrOf(conn.RemoteAddr()), network.AddrOf(conn.LocalAddr())) {
		return &Refusal{ReasonUnreachable, fmt.Sprintf("no other machine can reach this node at %s: give --advertise the address at which they do", r.Addr)}
	}
	select {
	case s.probing <- struct{}{}:
		defer func() { <-s.probing }()
	case <-ctx.Done():
		return nil
	}
	socket, err := s.Network.ListenPacket(ctx, "udp", ":0")
	if err != nil {
		return err
	}
	defer socket.Close()
	ctx, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	var sends sync.WaitGroup
	defer sends.Wait()
	for _, port := range r.Ports {
		to := netip.AddrPortFrom(r.Addr, port.Number)
		sends.Go(func() { // a probe that fails is one that the newcomer misses
			if port.Kind == "udp" {
				for ok := true; ok; ok = wait.Sleep(ctx, datagramPause) {
					_, _ = socket.WriteTo(r.probe(), net.UDPAddrFromAddrPort(to))
				}
			} else if conn, err := s.Network.DialContext(ctx, "tcp", to.String()); err == nil {
				defer network.CloseWith(ctx, conn)()
				_, _ = conn.Write(r.probe())
			}
		})
	}
	<-ctx.Done()
	return nil
}

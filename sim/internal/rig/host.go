package rig

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os/exec"
	"strconv"
	"strings"
	"sync"

	"github.com/sandmesh/sandmesh/internal/network"
)

// A Host is one machine. As a [network.Network] it opens sockets there for the calling process.
type Host struct {
	Name        string
	Addr, Addr6 netip.Addr

	rig    *Rig
	ns     *namespace
	index  int
	faulty bool // has rules for Heal to remove
}

// AddSandbox adds a machine that only h can reach, at a private address.
// On loopback it is just another name for 127.0.0.1.
func (h *Host) AddSandbox(name string) (*Host, error) {
	box, err := h.rig.AddIsland(name)
	if err != nil || h.rig.hub == nil {
		return box, err
	}
	hi, lo := 8+byte(box.index>>8), byte(box.index)
	gateway := netip.AddrFrom4([4]byte{10, hi, lo, 1})
	box.Addr = gateway.Next()
	return box, h.Link(box, []netip.Prefix{netip.PrefixFrom(gateway, 30)}, []netip.Prefix{netip.PrefixFrom(box.Addr, 30)})
}

// Link lays a cable between two hosts and gives each end its addresses.
// Each end is named as [Host.LinkName] says.
func (h *Host) Link(peer *Host, here, there []netip.Prefix) error {
	if err := h.ns.link(peer.ns, h.LinkName(peer), peer.LinkName(h), here, there); err != nil {
		return fmt.Errorf("link %s to %s: %w", h.Name, peer.Name, err)
	}
	return nil
}

// LinkName is the name of h's interface towards a linked peer. The underlay is eth0.
func (h *Host) LinkName(peer *Host) string { return "to" + strconv.Itoa(peer.index) }

// Listen implements [network.Network].
func (h *Host) Listen(ctx context.Context, kind, addr string) (net.Listener, error) {
	return within(h.ns, func() (net.Listener, error) { return new(network.System).Listen(ctx, kind, addr) })
}

// ListenPacket implements [network.Network].
func (h *Host) ListenPacket(ctx context.Context, kind, addr string) (net.PacketConn, error) {
	return within(h.ns, func() (net.PacketConn, error) { return new(network.System).ListenPacket(ctx, kind, addr) })
}

// DialContext implements [network.Network], for literal addresses.
func (h *Host) DialContext(ctx context.Context, kind, addr string) (net.Conn, error) {
	return within(h.ns, func() (net.Conn, error) { return new(network.System).DialContext(ctx, kind, addr) })
}

// DialFrom opens a TCP connection from one of the host's addresses.
func (h *Host) DialFrom(ctx context.Context, from netip.Addr, to netip.AddrPort) (net.Conn, error) {
	dialer := net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(from, 0))}
	return within(h.ns, func() (net.Conn, error) { return dialer.DialContext(ctx, "tcp", to.String()) })
}

// Run runs a program on the host to its end, and returns what it wrote to stdout.
// An error includes what it wrote to stderr.
func (h *Host) Run(ctx context.Context, program string, args ...string) (string, error) {
	return h.RunCommand(exec.CommandContext(ctx, program, args...))
}

// RunCommand is [Host.Run] for a command with its own input or environment.
func (h *Host) RunCommand(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := h.ns.start(cmd)
	if err == nil {
		err = cmd.Wait()
	}
	if err != nil {
		err = fmt.Errorf("%s on %s: %w: %s", strings.Join(cmd.Args, " "), h.Name, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return stdout.String(), err
}

// handedOut is shared by all rigs, as loopback is: a port may lie unused for a while.
var handedOut sync.Map

// FreePort returns a loopback port that is free for TCP and UDP. It lies below
// the ephemeral range, so no outgoing connection takes it before it is used.
func (r *Rig) FreePort() int {
	for {
		port := 10_000 + rand.IntN(22_000)
		if _, taken := handedOut.LoadOrStore(port, true); !taken && isFree(port) {
			return port
		}
	}
}

func isFree(port int) bool {
	addr := net.JoinHostPort("127.0.0.1", strconv.Itoa(port))
	tcp, err := net.Listen("tcp", addr)
	if err != nil {
		return false
	}
	defer tcp.Close()
	udp, err := net.ListenPacket("udp", addr)
	if err != nil {
		return false
	}
	defer udp.Close()
	return true
}

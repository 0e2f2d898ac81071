// Package backhaul is the private network between edges and workers: a WireGuard
// device, and peers that follow the catalog's nodes table.
//
// [Backhaul.Run] keeps the device. In every mode but [Netstack], Dial and Listen use
// ordinary sockets, so they work in any process, before Run starts and after it ends.
package backhaul

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/backhaul/internal/wg"
	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
)

const (
	minMTU      = 1280  // the least that IPv6 allows
	maxMTU      = 65000 // leaves room for the headers in one UDP datagram
	defaultMTU  = 1420  // fits a 1,500-byte underlay, IPv6 too
	loopbackMTU = 16000 // fits the loopback device of Linux and of macOS
)

// Config is what a Backhaul needs. Reader and Signal are only for Run.
type Config struct {
	Self *identity.Self
	Mode Mode       // default Auto
	Bind netip.Addr // for Direct's listener and Netstack's socket; default all addresses
	Port uint16     // WireGuard's UDP port; 0 takes a free one
	MTU  int        // the device's, which a narrower route lowers; default 1420, or 16000 for Netstack bound to loopback

	OutboundOnly bool // this worker opens the way to every edge, and keeps it open
	// Locate lets Direct stand in for WireGuard in the simulator. It returns where an outbound-only worker is.
	Locate func(worker string) netip.Addr

	Reader  *catalog.Reader
	Signal  catalog.Signal
	Network network.Network // the underlay of Direct and Netstack; default the host's
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// A Backhaul is one node's end of the overlay.
type Backhaul struct {
	config  Config
	overlay netip.Addr
	stack   *wg.Netstack // nil unless the mode is Netstack

	mu       sync.Mutex // guards the fields below; never held across I/O
	mode     Mode       // as configured, until Run resolves Auto
	device   wg.Device  // nil while Run is not running
	peers    peerSet    // as last given to the device; replaced, never changed
	notReady string     // why it is not ready
	mtu      int        // as last fitted to the routes
}

// New checks the configuration. It touches nothing on the host, except that in
// Netstack mode it binds the UDP port, which Close releases.
func New(config Config) (*Backhaul, error) {
	config.Mode = cmp.Or(config.Mode, Auto)
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	if config.Network == nil {
		config.Network = new(network.System)
	}
	if config.MTU == 0 && config.Mode == Netstack && config.Bind.IsLoopback() {
		config.MTU = loopbackMTU
	}
	config.MTU = cmp.Or(config.MTU, defaultMTU)
	if config.MTU < minMTU || config.MTU > maxMTU {
		return nil, fmt.Errorf("backhaul.mtu is %d: use %d to %d", config.MTU, minMTU, maxMTU)
	}
	b := &Backhaul{config: config, overlay: config.Self.Mesh.ID.Overlay(config.Self.Key), mode: config.Mode, mtu: config.MTU, notReady: notRunning}
	switch config.Mode {
	case Auto, Kernel, Tun:
	case Direct:
		b.notReady = ""
	case Netstack:
		socket, err := config.Network.ListenPacket(context.Background(), "udp", b.bindAddr(config.Port))
		if err != nil {
			return nil, fmt.Errorf("open backhaul.port: %w", err)
		}
		if b.stack, err = wg.NewNetstack(b.deviceConfig(), socket); err != nil {
			return nil, fmt.Errorf("start the userspace network stack: %w", err)
		}
		b.config.Port = b.stack.Port()
	default:
		return nil, fmt.Errorf("unknown backhaul.mode %q: use auto, kernel, tun, netstack or direct", config.Mode)
	}
	return b, nil
}

func (b *Backhaul) bindAddr(port uint16) string {
	if !b.config.Bind.IsValid() {
		return fmt.Sprintf(":%d", port)
	}
	return netip.AddrPortFrom(b.config.Bind, port).String()
}

func (b *Backhaul) deviceConfig() wg.Config {
	private, _ := b.config.Self.WireGuard()
	return wg.Config{
		// Named for the node, so that a restart finds it again and two nodes on a host differ.
		Name:       "sandmesh" + hex.EncodeToString(b.config.Self.Key[:3]),
		PrivateKey: private,
		Port:       b.config.Port,
		MTU:        b.config.MTU,
		Addr:       netip.PrefixFrom(b.overlay, b.config.Self.Mesh.ID.OverlayPrefix().Bits()),
		DialsSelf:  b.config.Self.Roles.Has(identity.Edge) && b.config.Self.Roles.Has(identity.Worker),
		Log:        b.config.Log,
	}
}

// Port returns the UDP port. In Netstack mode it is the one bound, where Config.Port was 0.
func (b *Backhaul) Port() uint16 { return b.config.Port }

// Close ends a Netstack's connections and releases its port. In other modes there is nothing to do.
func (b *Backhaul) Close() error {
	if b.stack == nil {
		return nil
	}
	return b.stack.Close()
}

// Dial connects to a worker's forwarder.
func (b *Backhaul) Dial(ctx context.Context, worker catalog.Node) (net.Conn, error) {
	if worker.OutboundOnly && b.config.Locate != nil {
		worker.Advertise = b.config.Locate(worker.Name)
	}
	return b.dial(ctx, worker, "forwarder", worker.ForwarderPort)
}

// DialEdge connects to the port on which an edge takes workers' tunnels.
func (b *Backhaul) DialEdge(ctx context.Context, edge catalog.Node) (net.Conn, error) {
	return b.dial(ctx, edge, "egress", edge.EgressPort)
}

func (b *Backhaul) dial(ctx context.Context, n catalog.Node, kind string, port uint16) (net.Conn, error) {
	if direct := b.config.Mode == Direct; direct != (Mode(n.BackhaulMode) == Direct) {
		return nil, fmt.Errorf("%s has backhaul.mode %q and this node %q: use direct on both or on neither", n.Name, n.BackhaulMode, b.config.Mode)
	}
	if port == 0 {
		return nil, fmt.Errorf("%s has announced no %s port", n.Name, kind)
	}
	to := netip.AddrPortFrom(b.config.Self.Mesh.ID.Overlay(n.Key), port)
	switch b.config.Mode {
	case Direct:
		return b.config.Network.DialContext(ctx, "tcp", netip.AddrPortFrom(n.Advertise, port).String())
	case Netstack:
		return b.stack.Dial(ctx, to)
	default:
		return wg.Dial(ctx, b.overlay, to)
	}
}

// Listen opens a port on which this node's peers dial it: its forwarder's, or its edge's for workers.
func (b *Backhaul) Listen(ctx context.Context, port uint16) (net.Listener, error) {
	underlay := b.config.Network
	if system, ok := underlay.(*network.System); ok {
		plain := *system
		plain.ListenConfig.SetMultipathTCP(false) // an MPTCP socket takes no kernel TLS
		underlay = &plain
	}
	switch at := netip.AddrPortFrom(b.overlay, port); b.config.Mode {
	case Direct:
		return underlay.Listen(ctx, "tcp", b.bindAddr(port))
	case Netstack:
		return b.stack.Listen(at)
	default:
		return wg.Listen(ctx, at)
	}
}

// Package node sets up and runs one member of a mesh. It owns the config, the
// keys, the sockets and the locks, and hands each service what it needs.
//
// [Init] founds a mesh; [Invite] and [Join] grow it. [Run] runs a node's
// services inside any program, on any network and clock. [RunProcess] is Run for
// a process of its own: it drains, hands over, and talks to systemd.
package node

import (
	"context"
	"log/slog"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/node/internal/handover"
)

// Options says what to run. Only Dir is required.
type Options struct {
	Dir      string
	Services []string // of node, backhaul, edge, forwarder and egress; nil is all that the roles need
	Environ  []string // SANDMESH_*=value entries that override the config file

	Network network.Network  // nil is the host's
	Now     func() time.Time // the wall clock; nil is time.Now
	Log     *slog.Logger     // nil logs to stderr as the config says

	Ready func() // called once, when all the services are ready

	// The rest is for programs that run many nodes in one process.

	// PlainPort gives the port at which another of the nodes serves sandboxes without TLS, for the dashboard's links.
	PlainPort func() uint16
	// Pending says what else the program has yet to start, or "". Until then the node's status is not ready.
	Pending  func() string
	Opened   func(*catalog.Store) // called before gossip starts
	Volatile bool                 // do not wait for the disk
	Proofs   *catalog.ProofCache  // shared by the nodes of the process

	// Locate is for the simulator, in which direct mode stands in for WireGuard. It returns
	// where an outbound-only worker is, as an edge would learn from that worker's packets.
	Locate func(worker string) netip.Addr
}

// Run runs the services until one fails or ctx ends, which cuts their streams at once.
func Run(ctx context.Context, options Options) error {
	p, err := newProcess(options, new(handover.Process))
	if err != nil {
		return err
	}
	defer p.close()
	if err := p.start(ctx); err != nil {
		return err
	}
	if options.Ready != nil && p.awaitReady(ctx) {
		options.Ready()
	}
	for {
		select {
		case <-p.damaged:
			p.restartNode(ctx)
		case <-p.failed.Done():
			return context.Cause(p.failed)
		case <-ctx.Done():
			return nil
		}
	}
}

func networkOr(nw network.Network) network.Network {
	if nw == nil {
		return new(network.System)
	}
	return nw
}

// Package forwarder is the last hop. It admits tunnels from edges, checks each
// against its own catalog, dials the app, and from then on only moves and counts bytes.
package forwarder

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/internal/ktls"
	"github.com/sandmesh/sandmesh/forwarder/internal/meter"
	"github.com/sandmesh/sandmesh/forwarder/internal/service"
	"github.com/sandmesh/sandmesh/forwarder/internal/target"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
)

// Config is what a Forwarder needs. Self, Reader, Signal and Listener are required.
type Config struct {
	Self     *identity.Self
	Reader   *catalog.Reader
	Signal   catalog.Signal
	Listener net.Listener // from the backhaul; closed by Drain, or when Run ends

	// KTLS requires kernel TLS and splice. Without it the relay runs in userspace.
	KTLS bool

	Networks  []netip.Prefix               // where targets may lie; default: behind the veths and taps of the host
	OwnPorts  []uint16                     // this node's services, which no row may open
	HostAddrs func() ([]netip.Addr, error) // default: those of the host's interfaces
	Dial      network.DialFunc             // to apps; default: the host's

	Report func(context.Context, catalog.UsageReport) error // hands byte counts to the node
	Wake   func(context.Context, catalog.WakeRequest) error // asks the node to wake a sandbox
	Dir    string                                           // keeps the last counts, if Report fails when Run ends

	Log     *slog.Logger
	Now     func() time.Time
	Metrics prometheus.Registerer
}

// A Forwarder serves one worker's tunnels.
type Forwarder struct {
	config     Config
	tls        *tls.Config
	metrics    *metrics
	ledger     *meter.Ledger
	owners     *target.Owners
	targets    *Targets
	placed     placements
	tunnels    table
	handshakes handshakes

	intake *service.Intake
	conns  sync.WaitGroup // from accept until the sockets are closed
	wakers sync.WaitGroup
}

// CheckKernelTLS says what this kernel lacks for [Config.KTLS].
func CheckKernelTLS() error { return ktls.Probe() }

// New checks that the path asked for works on this kernel.
func New(config Config) (*Forwarder, error) {
	if config.Self == nil || config.Reader == nil || config.Listener == nil {
		return nil, errors.New("a forwarder needs Self, Reader and Listener")
	}
	if config.KTLS {
		if _, kernel := config.Listener.(syscall.Conn); !kernel {
			return nil, errors.New(`kernel TLS needs the kernel's sockets, which backhaul.mode netstack does not use: choose another mode, or set forwarder.ktls = "off"`)
		}
		if err := CheckKernelTLS(); err != nil {
			return nil, fmt.Errorf("%w: load it with `modprobe tls`, or set forwarder.ktls = \"off\" to relay in userspace", err)
		}
	}
	f := &Forwarder{config: config.withDefaults(), targets: NewTargets(config), intake: service.NewIntake()}
	f.tls = config.Self.ServerTLS(f.admitEdge)
	f.metrics = newMetrics(config.Metrics, f.path(), f.tunnels.size)
	f.owners = target.NewOwners(func(addr netip.Addr) ([]*catalog.Sandbox, error) {
		return config.Reader.OnTarget(config.Self.Name, addr)
	})
	f.ledger = meter.NewLedger(meter.Config{
		Report: f.config.Report, Dir: config.Dir, Now: f.config.Now, Log: f.config.Log, Failed: f.metrics.reportsFailed.Inc,
	})
	return f, nil
}

func (c Config) withDefaults() Config {
	c.Log = cmp.Or(c.Log, slog.New(slog.DiscardHandler))
	if c.Now == nil {
		c.Now = time.Now
	}
	if c.Dial == nil {
		c.Dial = new(net.Dialer).DialContext
	}
	if c.HostAddrs == nil {
		c.HostAddrs = interfaceAddrs
	}
	if c.Report == nil {
		c.Report = func(context.Context, catalog.UsageReport) error { return nil }
	}
	if c.Wake == nil {
		c.Wake = func(context.Context, catalog.WakeRequest) error { return nil }
	}
	return c
}

// Run serves until ctx ends. It then cuts the tunnels that are left, and reports their bytes.
func (f *Forwarder) Run(ctx context.Context) error {
	f.config.Log.Info("forwarder is listening", "address", f.config.Listener.Addr(), "path", f.path())
	stopCounting := f.ledger.Start(ctx)
	defer stopCounting()

	serving, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var loops sync.WaitGroup
	loops.Go(func() {
		stop(f.config.Reader.Follow(serving, f.config.Signal, func(changes []catalog.Change) { f.apply(serving, changes) }))
	})
	loops.Go(func() {
		if err := f.accept(serving); err != nil {
			stop(err)
		}
		f.conns.Wait()
		f.intake.MarkDrained()
	})
	<-serving.Done()
	f.closeListener()
	for _, t := range f.tunnels.all() {
		t.cut(endShutdown)
	}
	loops.Wait()
	f.wakers.Wait()
	if ctx.Err() != nil {
		return nil
	}
	return context.Cause(serving)
}

func (f *Forwarder) closeListener() {
	f.intake.Stop()
	_ = f.config.Listener.Close() // its owner may have closed it first
}

func (f *Forwarder) accept(ctx context.Context) error {
	admit := func(conn net.Conn) {
		f.conns.Add(1)
		go f.serve(ctx, conn, f.handshakes.add(conn))
	}
	exhausted := func() { f.metrics.refused.WithLabelValues(refusedOverloaded.reason).Inc() }
	if err := f.intake.Accept(f.config.Listener, admit, exhausted); err != nil {
		return fmt.Errorf("accept tunnels: %w", err)
	}
	return nil
}

// Drain stops accepting, and returns when the open tunnels have ended or ctx does.
// Run goes on following the catalog and counting bytes.
func (f *Forwarder) Drain(ctx context.Context) error {
	f.closeListener()
	if err := f.intake.Wait(ctx); err != nil {
		return fmt.Errorf("%d tunnels are still open: %w", f.tunnels.size(), err)
	}
	return nil
}

// Status is what an operator wants to know of a forwarder.
type Status struct {
	Ready   bool   `json:"ready"`
	Reason  string `json:"reason,omitempty"` // why it is not ready
	Path    string `json:"path"`             // "ktls" or "userspace"
	Tunnels int    `json:"tunnels"`
}

// Status reports whether a new tunnel would be served.
func (f *Forwarder) Status() Status {
	reason := f.intake.WhyNotReady(f.config.Reader.Ready, nil)
	return Status{Ready: reason == "", Reason: reason, Path: f.path(), Tunnels: f.tunnels.size()}
}

func (f *Forwarder) path() string {
	if f.config.KTLS {
		return "ktls"
	}
	return "userspace"
}

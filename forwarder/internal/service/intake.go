// Package service holds what a worker's two services, the forwarder and egress, do alike:
// how they accept and drain, when they are ready, and how they name their metrics.
package service

import (
	"context"
	"net"
	"time"

	"github.com/sandmesh/sandmesh/internal/network"
)

// acceptBackoff is the pause after the process has run out of descriptors.
const acceptBackoff = 50 * time.Millisecond

// An Intake says whether a service takes new work. It is open at first, then stopped
// while the work that it has taken goes on, and drained when that has ended.
type Intake struct {
	open    context.Context
	stop    context.CancelFunc
	drained chan struct{}
}

// NewIntake returns an open Intake.
func NewIntake() *Intake {
	open, stop := context.WithCancel(context.Background())
	return &Intake{open: open, stop: stop, drained: make(chan struct{})}
}

// Context ends at [Intake.Stop].
func (in *Intake) Context() context.Context { return in.open }

// Stop comes before the service closes its listeners, so that their errors are not taken for failures.
func (in *Intake) Stop() { in.stop() }

// Stopped reports whether [Intake.Stop] has been called.
func (in *Intake) Stopped() bool { return in.open.Err() != nil }

// MarkDrained is called once, when no work is left and none can come.
func (in *Intake) MarkDrained() { close(in.drained) }

// Wait returns nil after [Intake.MarkDrained], or the error of ctx if that ends first.
func (in *Intake) Wait(ctx context.Context) error {
	select {
	case <-in.drained:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Accept hands each connection to admit, which must not block, until the listener fails. After [Intake.Stop]
// it then returns nil. While the host has no descriptors to give, it calls exhausted and tries again.
func (in *Intake) Accept(listener net.Listener, admit func(net.Conn), exhausted func()) error {
	for {
		conn, err := listener.Accept()
		switch {
		case err == nil:
			admit(conn)
		case in.Stopped():
			return nil
		case network.Exhausted(err):
			exhausted()
			time.Sleep(acceptBackoff)
		default:
			return err
		}
	}
}

// WhyNotReady says why new work would not be served, or returns "" if it would.
// synced is the catalog reader's Ready, and fault is the service's own, if it has one.
func (in *Intake) WhyNotReady(synced func() (bool, error), fault error) string {
	ready, err := synced()
	switch {
	case in.Stopped():
		return "draining"
	case fault != nil:
		return fault.Error()
	case err != nil:
		return "cannot read the catalog: " + err.Error()
	case !ready:
		return "waiting for the catalog's first sync"
	}
	return ""
}

package forwarder

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/sandmesh/sandmesh/forwarder/internal/target"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/network"
)

const (
	// dialTimeout leaves the status time to reach the edge within preamble.MaxAnswerTime.
	dialTimeout = 4 * time.Second
	// An app that was placed within startupTime gets listenWait to begin listening.
	startupTime = 5 * time.Second
	listenWait  = 2 * time.Second
	listenPoll  = 20 * time.Millisecond
	// rowWait is how long a tunnel waits for its row, if another row claims its target.
	rowWait = 1500 * time.Millisecond
)

var (
	localhost4 = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	localhost6 = netip.IPv6Loopback()
)

// open judges a tunnel that is in the table, and dials its app. The error holds a [refusal].
func (f *Forwarder) open(ctx context.Context, t *tunnel) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if err := f.awaitVerdict(ctx, t); err != nil {
		return nil, err
	}
	app, err := f.dial(ctx, t)
	for giveUp := time.Now().Add(listenWait); isStarting(err) && f.mayWait(t.route) && time.Now().Before(giveUp); {
		select {
		case <-ctx.Done():
			return nil, dialRefusal(err)
		case <-time.After(listenPoll):
		}
		if t.takeDirty() {
			if err := f.judge(ctx, t); err != nil {
				return nil, err
			}
		}
		app, err = f.dial(ctx, t)
	}
	if err != nil {
		return nil, dialRefusal(err)
	}
	// The row may have changed during the dial, and the app be another tenant's by now.
	for !t.commit() {
		if err := f.judge(ctx, t); err != nil {
			_ = app.Close()
			return nil, err
		}
	}
	return app, nil
}

// judge returns nil if the tunnel's target may be dialled.
func (f *Forwarder) judge(ctx context.Context, t *tunnel) error {
	ready, errReady := f.config.Reader.Ready()
	removed, errRemoved := f.config.Reader.Removed(t.edge)
	v, errView := f.view(t.route)
	guard, errGuard := f.targets.guard()
	switch err := errors.Join(errReady, errRemoved, errView, errGuard); {
	case network.Exhausted(err):
		return fmt.Errorf("%w: %w", refusedOverloaded, err)
	case err != nil:
		return fmt.Errorf("%w: %w", refusedNotReady, err)
	case !ready:
		return refusedNotReady
	case removed:
		return refusedRemoved
	}
	if why := verdict(t.route, f.config.Self.Name, v); why != nil {
		return why
	}
	claim := claimOf(t.route, v, guard)
	if !guard.Allows(claim.Target) {
		return refusedTarget
	}
	if err := f.judgeClaim(ctx, t.route, v, claim); err != nil {
		return err
	}
	if v.knowsPlacement(t.route) {
		t.device, t.mac = v.row.Placement.Device, v.row.Placement.MAC
	}
	t.learn(v)
	return nil
}

// errUnknownClaim refuses a route that this worker has yet to learn of, to a target that one of its own rows claims.
var errUnknownClaim = fmt.Errorf("%w: by a row that this worker holds, and the route's has not arrived", refusedTaken)

// judgeClaim returns nil if the route's sandbox owns its target.
//
// Only a claim's own row says whether it has displaced its rivals, so a route that is ahead of
// this worker can seldom be judged against them. That row is most often on its way, and worth waiting for.
func (f *Forwarder) judgeClaim(ctx context.Context, r preamble.Route, v view, claim target.Claim) error {
	taken, err := f.owners.Taken(ctx, claim)
	if err == nil && (taken || v.hasLost(r)) {
		return refusedTaken
	}
	if err == nil && !v.knowsClaim(r) {
		claim.Unseen = true
		taken, err = f.owners.Taken(ctx, claim)
	}
	switch {
	case err != nil:
		return fmt.Errorf("%w: %w", refusedNotReady, err)
	case taken:
		return errUnknownClaim
	}
	return nil
}

// awaitVerdict is judge, but gives a row that has yet to arrive some time to.
func (f *Forwarder) awaitVerdict(ctx context.Context, t *tunnel) error {
	err := f.judge(ctx, t)
	for giveUp := time.Now().Add(rowWait); errors.Is(err, errUnknownClaim) && time.Now().Before(giveUp); {
		select {
		case <-ctx.Done():
			return err
		case <-time.After(listenPoll):
		}
		err = f.judge(ctx, t)
	}
	return err
}

func (f *Forwarder) view(r preamble.Route) (view, error) {
	entry, err := f.config.Reader.Lookup(r.Sandbox, r.Placement.Stamp)
	return viewOf(r.Life, entry), err
}

// claimOf takes the edge's word for when the target was claimed only where the local row cannot say.
func claimOf(r preamble.Route, v view, guard *target.Guard) target.Claim {
	claim := target.Claim{
		Sandbox: r.Sandbox, Target: netip.AddrPortFrom(r.Target, r.TargetPort), Shared: guard.IsHost(r.Target),
		Address: r.TargetClaimed, Port: r.PortClaimed,
	}
	if v.knowsPlacement(r) && v.samePlace(r) {
		claim.Address = v.row.Placement.Claimed
	}
	if v.knowsAccess(r) {
		if port, ok := v.row.Port(r.Port); ok && port.TargetPort == r.TargetPort {
			claim.Port = port.Claimed
		}
	}
	return claim
}

func (f *Forwarder) mayWait(r preamble.Route) bool {
	if r.Probe || r.NoWait {
		return false
	}
	since, known := f.placed.since(r.Sandbox, r.Placement)
	return !known || f.config.Now().Sub(since) < startupTime
}

// dial connects to the target, and if the row names a device, only through that.
func (f *Forwarder) dial(ctx context.Context, t *tunnel) (net.Conn, error) {
	if err := f.targets.checkRoute(t.route.Target); err != nil {
		return nil, err
	}
	if t.device == "" {
		return f.connect(ctx, t.route)
	}
	device, err := target.FindDevice(t.device, t.mac, t.route.Target)
	if err != nil {
		return nil, deviceError(t.route.Target, err)
	}
	app, err := f.connect(ctx, t.route)
	if err != nil {
		return nil, err
	}
	if err := device.Answered(); err != nil {
		_ = app.Close()
		return nil, deviceError(t.route.Target, err)
	}
	return app, nil
}

// connect dials the route's address. Dev servers told to listen on localhost often take
// only ::1, so that stands in for 127.0.0.1, unless another row has the port there.
func (f *Forwarder) connect(ctx context.Context, r preamble.Route) (net.Conn, error) {
	app, err := f.config.Dial(ctx, "tcp", netip.AddrPortFrom(r.Target, r.TargetPort).String())
	if r.Target != localhost4 || !errors.Is(err, syscall.ECONNREFUSED) {
		return app, err
	}
	twin := netip.AddrPortFrom(localhost6, r.TargetPort)
	if taken, errTaken := f.owners.Taken(ctx, target.Claim{Sandbox: r.Sandbox, Target: twin, Shared: true}); taken || errTaken != nil {
		return nil, err
	}
	if app, errTwin := f.config.Dial(ctx, "tcp", twin.String()); errTwin == nil {
		return app, nil
	}
	return nil, err
}

// isStarting reports whether a dial failed as it does while an app, or its network, comes up.
func isStarting(err error) bool {
	return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.ENETUNREACH) ||
		errors.Is(err, ErrTargetNotAllowed) // it has no device yet
}

func dialRefusal(err error) error {
	why := refusedClosed
	switch netErr, _ := errors.AsType[net.Error](err); {
	case errors.Is(err, ErrTargetNotAllowed):
		why = refusedTarget
	case network.Exhausted(err), errors.Is(err, syscall.EADDRNOTAVAIL):
		why = refusedOverloaded
	case netErr != nil && netErr.Timeout():
		why = refusedTimeout
	}
	return fmt.Errorf("%w: %w", why, err)
}

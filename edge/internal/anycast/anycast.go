// Package anycast holds addresses on the loopback interface as leases. A routing
// daemon announces an address while it exists, and the kernel removes it when the
// edge stops renewing, so a crashed or hung edge withdraws without anyone's help.
package anycast

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// lifetime is how long an address outlasts its last renewal. The kernel counts
	// whole seconds and may be one late, which keeps a withdrawal under five.
	lifetime = 3 * time.Second
	// renewEvery lets several renewals in a row be late.
	renewEvery = lifetime / 6
)

// A Lease holds a set of addresses while it is wanted.
type Lease struct {
	addrs   []netip.Addr
	log     *slog.Logger
	wanted  atomic.Bool
	changed wait.Signal
	failure atomic.Pointer[error]

	hold, release func(netip.Addr) error // the kernel's, except in tests
}

// New checks that this process may hold the addresses. It adds none.
func New(addrs []netip.Addr, log *slog.Logger) (*Lease, error) {
	for _, addr := range addrs {
		if !addr.IsGlobalUnicast() || addr.Is4In6() || addr.Zone() != "" {
			return nil, fmt.Errorf("edge.anycast_ips: %s is not a plain unicast address", addr)
		}
	}
	if err := permitted(); err != nil {
		return nil, fmt.Errorf("edge.anycast_ips: %w", err)
	}
	return &Lease{addrs: addrs, log: log, changed: wait.NewSignal(), hold: hold, release: release}, nil
}

// Want says whether the addresses should be held. It does not block.
func (l *Lease) Want(wanted bool) {
	if l.wanted.Swap(wanted) != wanted {
		l.changed.Raise()
	}
}

// Err returns why the last renewal or release failed, or nil.
func (l *Lease) Err() error {
	if err := l.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// Run renews the addresses while they are wanted, and removes them when that ends.
// It removes none when it starts or returns: in a handover they are another process's too.
func (l *Lease) Run(ctx context.Context) {
	for held := false; ; {
		var renewIn time.Duration
		wanted := l.wanted.Load()
		switch {
		case wanted:
			l.each("hold", l.hold)
			renewIn = renewEvery
		case held:
			l.each("release", l.release)
		}
		held = wanted
		if !l.changed.Wait(ctx, renewIn) {
			return
		}
	}
}

func (l *Lease) each(verb string, act func(netip.Addr) error) {
	var all error
	for _, addr := range l.addrs {
		if err := act(addr); err != nil {
			all = errors.Join(all, fmt.Errorf("%s anycast address %s on lo: %w", verb, addr, err))
		}
	}
	if all != nil && l.Err() == nil {
		l.log.Error("anycast lease failed", "err", all)
	}
	l.failure.Store(&all)
}

// Package meter counts the bytes of each life of a sandbox, and reports them to the node.
package meter

import (
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
)

// A Meter holds one life's totals since this process started. Its tunnels share it.
type Meter struct {
	In, Out atomic.Uint64

	lastActive  atomic.Int64 // Unix nanoseconds; 0 is never
	idleTimeout atomic.Int64
	silence     atomic.Pointer[Silence]

	sandbox string
	life    catalog.Stamp

	// Guarded by the Ledger's mutex.
	tunnels  int
	ended    bool
	settled  bool // reported since it ended
	reported catalog.Usage
}

// A Silence is a time without bytes that was long enough to be called idle.
type Silence struct {
	From  time.Time // zero if this process saw no byte before it
	Until time.Time
}

// SetIdleTimeout says how long a silence must be for [Meter.LastSilence]; 0 is never.
func (m *Meter) SetIdleTimeout(d time.Duration) { m.idleTimeout.Store(int64(d)) }

// Touch notes bytes that keep the sandbox awake.
func (m *Meter) Touch(now time.Time) {
	last := m.lastActive.Swap(now.UnixNano())
	if timeout := m.idleTimeout.Load(); timeout > 0 && (last == 0 || now.UnixNano()-last >= timeout) {
		m.silence.Store(&Silence{From: fromNanos(last), Until: now})
	}
}

// LastActive returns the time of the last Touch, or zero.
func (m *Meter) LastActive() time.Time { return fromNanos(m.lastActive.Load()) }

// LastSilence returns the latest silence that bytes have ended, or the zero one.
func (m *Meter) LastSilence() Silence {
	if s := m.silence.Load(); s != nil {
		return *s
	}
	return Silence{}
}

func (m *Meter) usage(egress bool) catalog.Usage {
	usage := catalog.Usage{Sandbox: m.sandbox, Life: m.life, LastActive: m.LastActive()}
	if egress {
		usage.EgressIn, usage.EgressOut = m.In.Load(), m.Out.Load()
	} else {
		usage.BytesIn, usage.BytesOut = m.In.Load(), m.Out.Load()
	}
	return usage
}

func fromNanos(n int64) time.Time {
	if n == 0 {
		return time.Time{}
	}
	return time.Unix(0, n)
}

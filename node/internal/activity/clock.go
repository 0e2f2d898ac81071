package activity

import (
	"time"

	"github.com/sandmesh/sandmesh/catalog"
)

// A clock counts one running sandbox's silence.
type clock struct {
	sandbox *catalog.Sandbox
	since   time.Time // the last byte or touch, or when it began running
	idleAt  time.Time // zero unless it has been declared idle
}

// stir notes activity.
func (c *clock) stir(at time.Time) {
	if at.After(c.since) {
		c.since = at
	}
}

type verdict int

const (
	unchanged verdict = iota
	fellIdle
	stirred // an idle sandbox moved bytes again
)

// judge decides by the horizon, the time up to which every byte is known, and
// never by the present: a late report must not look like silence. Nothing is
// known of the time before heardFrom.
func (c *clock) judge(heardFrom, horizon time.Time) verdict {
	timeout := c.sandbox.Settings.IdleTimeout
	switch {
	case !c.idleAt.IsZero():
		if timeout == 0 || c.since.After(c.idleAt) {
			return stirred
		}
	case timeout > 0 && horizon.Sub(c.since) >= timeout && horizon.Sub(heardFrom) >= timeout:
		return fellIdle
	}
	return unchanged
}

// maxLeap is how far the wall clock may gain between two reports without having been set.
const maxLeap = time.Second

// A wallClock is the last reading of the wall clock, and of the monotonic one beside it.
type wallClock struct{ wall, monotonic time.Time }

// leapt takes a new reading, and reports whether the clock was set forward since the last.
func (c *wallClock) leapt(now time.Time) bool {
	last := *c
	*c = wallClock{now, time.Now()}
	return now.Round(0).Sub(last.wall)-c.monotonic.Sub(last.monotonic) > maxLeap
}

// counterTimeout is how long a forwarder process may be silent before it counts
// as dead. Until then it holds the horizon back.
const counterTimeout = 10 * time.Second

// counters tracks the forwarder processes of this worker. Two overlap in a handover.
type counters struct {
	asOf map[uint64]time.Time
	// heardFrom is the start of the time that reports cover without a gap.
	// A forwarder that dies takes its last second of traffic with it.
	heardFrom time.Time
}

// hear notes a report and returns the horizon.
func (cs *counters) hear(report catalog.UsageReport) (horizon time.Time) {
	if report.AsOf.IsZero() { // left on disk by a forwarder that ended while this node was down
		return time.Time{}
	}
	if len(cs.asOf) == 0 {
		cs.asOf, cs.heardFrom = map[uint64]time.Time{}, report.AsOf
	}
	cs.asOf[report.Counter] = report.AsOf
	horizon = report.AsOf
	for counter, asOf := range cs.asOf {
		switch {
		case report.AsOf.Sub(asOf).Abs() > counterTimeout:
			delete(cs.asOf, counter)
			cs.heardFrom = report.AsOf
		case asOf.Before(horizon):
			horizon = asOf
		}
	}
	if report.Final {
		delete(cs.asOf, report.Counter)
	}
	return horizon
}

// outbound tracks the egress processes of this worker. Their reports can only delay a verdict of
// idle, and never bring one about. While none runs, no sandbox can send, so there is nothing to wait for.
type outbound struct {
	counters counters
	horizon  time.Time
}

func (o *outbound) hear(report catalog.UsageReport) {
	if horizon := o.counters.hear(report); len(o.counters.asOf) == 0 {
		o.horizon = time.Time{}
	} else if !horizon.IsZero() {
		o.horizon = horizon
	}
}

// holdBack returns the time up to which the bytes of both directions are known, given that of the forwarder's.
func (o *outbound) holdBack(horizon time.Time) time.Time {
	if o.horizon.Before(horizon) && horizon.Sub(o.horizon) <= counterTimeout {
		return o.horizon
	}
	return horizon
}

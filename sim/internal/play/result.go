package play

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/ledger"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

// LagBuckets is how finely a result divides its time, for charts.
const LagBuckets = 300

// A Result is all that a run found. Times count from when the mesh had formed.
type Result struct {
	Scenario *scenario.Scenario
	Duration time.Duration
	Timeline []Entry
	Broken   []ledger.Check
	Lab      bool     // played on real processes, in real time
	Ignored  []string // what of the scenario the lab could not honour

	Writes                       int
	Propagation, EdgePropagation Percentiles
	Heals                        []Heal
	Cuts, Downtimes              []Span
	Requests                     []Request

	BytesSent []int64           // by node
	Lag       [][]time.Duration // by node and bucket: the age of the oldest write that it lacked
}

// OK reports whether every expectation and check held.
func (r *Result) OK() bool {
	return !slices.ContainsFunc(r.Timeline, func(e Entry) bool { return e.Failed })
}

// A Kind says what an [Entry] is about.
type Kind string

// The kinds of entry.
const (
	Action      Kind = "action" // a write, or another harmless step
	Fault       Kind = "fault"
	Repair      Kind = "repair"
	Probe       Kind = "observation"
	Expectation Kind = "expectation"
	Check       Kind = "check"
)

// An Entry is one line of the timeline.
type Entry struct {
	At     time.Duration
	Kind   Kind
	Line   int // in the scenario, if it is an expectation or a write
	Text   string
	Failed bool
}

// A Span is a time during which a fault held some nodes.
type Span struct {
	From, To time.Duration
	Nodes    []int
	Text     string
}

// A Heal says how long the running nodes took to exchange what they had missed.
type Heal struct {
	At        time.Duration
	Converged bool // before the next fault
	After     time.Duration
}

// A Request is one HTTPS request to an edge.
type Request struct {
	At, Took time.Duration
	Edge     int
	Sandbox  string
	Probe    bool   // the simulator's own look, and no step of the scenario
	Outcome  string // "200", or such as "503 worker_unreachable"
}

// Failed reports whether anything but the app's page came back.
func (r Request) Failed() bool { return r.Outcome != "200" }

// Percentiles summarise durations. All are zero without samples.
type Percentiles struct {
	P50, P99, Max time.Duration
	Samples       int
}

func percentiles(sorted []time.Duration) Percentiles {
	if len(sorted) == 0 {
		return Percentiles{}
	}
	rank := func(percent int) time.Duration { return sorted[(len(sorted)*percent+99)/100-1] }
	return Percentiles{rank(50), rank(99), rank(100), len(sorted)}
}

func (p Percentiles) String() string {
	return fmt.Sprintf("p50 %v, p99 %v, max %v", Round(p.P50), Round(p.P99), Round(p.Max))
}

// Round keeps the digits of d that a reader needs.
func Round(d time.Duration) time.Duration {
	switch abs := d.Abs(); {
	case abs < 10*time.Millisecond:
		return d.Round(100 * time.Microsecond)
	case abs < time.Second:
		return d.Round(time.Millisecond)
	case abs < time.Minute:
		return d.Round(10 * time.Millisecond)
	}
	return d.Round(100 * time.Millisecond)
}

func (p *player) result() *Result {
	end, all, sent := p.now(), indexes(p.members()), p.sample()
	r := &Result{
		Scenario: p.Scenario, Duration: end, Writes: p.ledger.Writes(),
		Propagation:     percentiles(p.ledger.Propagation(0, end, all)),
		EdgePropagation: percentiles(p.ledger.Propagation(0, end, p.Edges(nil))),
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	r.Timeline, r.Cuts, r.Downtimes, r.Requests = slices.Clone(p.timeline), p.cuts, p.downtimes, p.requests
	for node := range p.Nodes {
		r.BytesSent = append(r.BytesSent, sent[node].Sent-p.sentAtStart[node].Sent)
		r.Lag = append(r.Lag, p.ledger.Lag(node, end, LagBuckets))
	}
	for _, h := range p.heals {
		done, ok := p.ledger.CaughtUp(h.at, h.running)
		interrupts := func(s Span) bool { return h.at <= s.From && s.From < done }
		if !ok || slices.ContainsFunc(p.cuts, interrupts) || slices.ContainsFunc(p.downtimes, interrupts) {
			r.Heals = append(r.Heals, Heal{At: h.at})
			continue
		}
		r.Heals = append(r.Heals, Heal{h.at, true, done - h.at})
		r.Timeline = append(r.Timeline, Entry{At: done, Kind: Repair, Text: fmt.Sprintf("converged, %v after the heal", Round(done-h.at))})
	}
	for _, check := range ledger.Checks() {
		if p.violations[check] > 0 {
			r.Broken = append(r.Broken, check)
		}
	}
	slices.SortStableFunc(r.Timeline, func(a, b Entry) int { return cmp.Compare(a.At, b.At) })
	return r
}

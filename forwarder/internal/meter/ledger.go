package meter

import (
	"context"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	reportEvery   = time.Second
	reportTimeout = 3 * time.Second
	spoolEvery    = time.Minute // a predecessor may end long after the handover
	maxReport     = 2048        // lives in one report
)

// Config is what a Ledger needs. Dir and Egress may be left out.
type Config struct {
	Report func(context.Context, catalog.UsageReport) error
	Dir    string // where the counts wait while the node is down
	Egress bool   // the meters count connections that the sandboxes opened
	Now    func() time.Time
	Log    *slog.Logger
	Failed func() // called for each report that the node did not take
}

// A Ledger keeps each life's meter until the life has ended and the node has its totals.
type Ledger struct {
	config  Config
	counter uint64
	needed  wait.Signal // wakes run from its rest
	urgent  wait.Signal // asks for a report now
	asOf    time.Time   // of the last accepted report; run's own
	spooled spoolFile   // run's own

	mu        sync.Mutex // guards the fields below; never held across I/O
	meters    map[string][]*Meter
	active    map[*Meter]bool // those with tunnels, or with counts that the node lacks
	heartbeat bool
}

// NewLedger returns an empty ledger.
func NewLedger(config Config) *Ledger {
	return &Ledger{
		config: config, counter: rand.Uint64(),
		needed: wait.NewSignal(), urgent: wait.NewSignal(),
		meters: map[string][]*Meter{}, active: map[*Meter]bool{},
	}
}

// Open returns the meter for a new tunnel, which must later Close it.
func (l *Ledger) Open(sandbox string, life catalog.Stamp) *Meter {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.IndexFunc(l.meters[sandbox], func(m *Meter) bool { return m.life == life })
	if i < 0 {
		i = len(l.meters[sandbox])
		l.meters[sandbox] = append(l.meters[sandbox], &Meter{sandbox: sandbox, life: life})
	}
	m := l.meters[sandbox][i]
	m.tunnels++
	l.active[m] = true
	l.needed.Raise()
	return m
}

// Close says that a tunnel will count no more.
func (l *Ledger) Close(m *Meter) {
	l.mu.Lock()
	defer l.mu.Unlock()
	m.tunnels--
	if m.tunnels == 0 && m.ended {
		l.urgent.Raise()
	}
}

// Sandboxes lists the ids that have a meter.
func (l *Ledger) Sandboxes() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.meters))
}

// Retire reports once more, and then forgets, the lives of a sandbox that have ended.
func (l *Ledger) Retire(sandbox string, hasEnded func(life catalog.Stamp) bool) {
	l.mu.Lock()
	meters := slices.Clone(l.meters[sandbox])
	l.mu.Unlock()
	for _, m := range meters {
		if hasEnded(m.life) {
			l.mu.Lock()
			m.ended, l.active[m] = true, true
			l.mu.Unlock()
			l.needed.Raise()
			l.urgent.Raise()
		}
	}
}

// SetHeartbeat says whether the node needs to hear of silence too, as it does to call a sandbox idle.
func (l *Ledger) SetHeartbeat(on bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.heartbeat = on
	if on {
		l.needed.Raise()
	}
}

// Start reports in the background until stop is called, which must be after the last tunnel has ended.
// That is later than the end of ctx, which is therefore ignored. stop reports once more before it returns.
func (l *Ledger) Start(ctx context.Context) (stop func()) {
	counting, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	running.Go(func() { l.run(counting) })
	return func() {
		cancel()
		running.Wait()
	}
}

func (l *Ledger) run(ctx context.Context) {
	defer l.finish(context.WithoutCancel(ctx))
	leftovers, failing := l.config.Dir != "", false
	for lastLook := time.Now(); ; {
		if !leftovers && l.atRest() {
			select {
			case <-ctx.Done():
				return
			case <-l.needed:
				continue
			}
		}
		urgent := l.urgent
		if failing {
			urgent = nil
		}
		select {
		case <-ctx.Done():
			return
		case <-urgent:
		case <-time.After(reportEvery):
		}
		err := l.report(ctx, false)
		if err == nil && (leftovers || failing || time.Since(lastLook) > spoolEvery) {
			err, lastLook = l.sendSpooled(ctx), time.Now()
			leftovers = err != nil
		}
		if err != nil && ctx.Err() == nil {
			l.config.Failed()
			l.checkpoint()
			if !failing {
				l.config.Log.Warn("the node takes no usage reports; keeping the totals until it does", "err", err)
			}
		}
		failing = err != nil
	}
}

func (l *Ledger) atRest() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return !l.heartbeat && len(l.active) == 0
}

func (l *Ledger) finish(ctx context.Context) {
	if l.atRest() && l.asOf.IsZero() {
		return // the node has never heard of this counter
	}
	err := l.report(ctx, true)
	if _, counts, _ := l.pending(); err != nil && len(counts) > 0 {
		if errSpool := l.spool(counts); errSpool != nil {
			l.config.Log.Error("the last byte counts are lost", "lives", len(counts), "report", err, "spool", errSpool)
		}
	}
}

// report sends what has changed since the last report that the node accepted.
func (l *Ledger) report(ctx context.Context, final bool) error {
	asOf := l.config.Now() // before the meters are read, so that no earlier byte is missed
	meters, counts, heartbeat := l.pending()
	if len(counts) == 0 && !heartbeat && !final {
		return nil
	}
	for {
		n := min(len(counts), maxReport)
		report := catalog.UsageReport{Counter: l.counter, AsOf: l.asOf, Usage: counts[:n]}
		if n == len(counts) {
			report.AsOf, report.Final = asOf, final
		}
		if err := l.send(ctx, report); err != nil {
			return err
		}
		l.accepted(meters[:n], counts[:n])
		meters, counts = meters[n:], counts[n:]
		if len(counts) == 0 {
			l.asOf = asOf
			return nil
		}
	}
}

func (l *Ledger) send(ctx context.Context, report catalog.UsageReport) error {
	ctx, cancel := context.WithTimeout(ctx, reportTimeout)
	defer cancel()
	report.Egress = l.config.Egress
	return l.config.Report(ctx, report)
}

// pending returns what the node has not heard, and drops the meters that have no more to say.
func (l *Ledger) pending() (meters []*Meter, counts []catalog.Usage, heartbeat bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for m := range l.active {
		switch usage := m.usage(l.config.Egress); {
		case usage != m.reported || m.ended && m.tunnels == 0 && !m.settled:
			meters, counts = append(meters, m), append(counts, usage)
		case m.tunnels == 0:
			l.rest(m)
		}
	}
	return meters, counts, l.heartbeat
}

func (l *Ledger) rest(m *Meter) {
	delete(l.active, m)
	if !m.ended {
		return
	}
	l.meters[m.sandbox] = slices.DeleteFunc(l.meters[m.sandbox], func(other *Meter) bool { return other == m })
	if len(l.meters[m.sandbox]) == 0 {
		delete(l.meters, m.sandbox)
	}
}

func (l *Ledger) accepted(meters []*Meter, usage []catalog.Usage) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, m := range meters {
		m.reported, m.settled = usage[i], m.ended && m.tunnels == 0
	}
}

// Package activity is a worker's watch over its own sandboxes. It decides when
// one is idle, and runs the operator's hook on idle and wake.
//
// Only the owner decides, and only when its forwarder reports, so a worker that
// cannot hear its forwarder declares nothing idle.
package activity

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/catalog"
)

// Config is what a [Watch] needs.
type Config struct {
	Store  *catalog.Store
	Worker string // this node's name

	Dir         string                                                        // the hook's SANDMESH_DIR
	Hook        string                                                        // the program of worker.hook; empty for none
	HookTimeout time.Duration                                                 // for one run; 0 is a minute
	HookFunc    func(ctx context.Context, event, id string, row []byte) error // stands in for the program
	Row         func(id string) ([]byte, error)                               // a sandbox as the API shows it

	Now     func() time.Time
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// A Watch follows the sandboxes that the catalog places on this worker.
type Watch struct {
	Config
	reader *catalog.Reader
	hooks  *hooks

	// turn guards the rest. It is a channel because its holder writes to the catalog.
	turn     chan struct{}
	clocks   map[string]*clock
	counters counters
	outbound outbound
	wall     wallClock
}

// New returns a watch that is ready for reports.
func New(config Config) *Watch {
	return &Watch{
		Config: config, reader: config.Store.Reader(), hooks: newHooks(config),
		turn: make(chan struct{}, 1), clocks: map[string]*clock{}, wall: wallClock{config.Now(), time.Now()},
	}
}

// Run follows the catalog and runs hooks until ctx ends.
func (w *Watch) Run(ctx context.Context) error {
	defer w.hooks.wait()
	for cursor := int64(lost); ctx.Err() == nil; w.Store.Wait(ctx, cursor) {
		var err error
		if cursor, err = w.catchUp(ctx, cursor); err != nil {
			w.Log.Warn("cannot follow this worker's sandboxes", "err", err)
			select {
			case <-time.After(firstRetry):
			case <-ctx.Done():
			}
		}
	}
	return nil
}

// lost is the cursor of a watch that must read everything again.
const lost = -1

// catchUp acts on a batch of the feed, and returns the cursor to go on from.
func (w *Watch) catchUp(ctx context.Context, cursor int64) (int64, error) {
	defer w.takeTurn()()
	changes, err := w.Store.Changes(cursor, 0)
	if errors.Is(err, catalog.ErrCursor) {
		changes = []catalog.Change{{Cursor: w.Store.Cursor(), Table: catalog.Everything}}
	} else if err != nil {
		return lost, err
	}
	for _, change := range changes {
		if err := w.apply(ctx, change); err != nil {
			return lost, err
		}
		cursor = change.Cursor
	}
	return cursor, nil
}

func (w *Watch) takeTurn() (release func()) {
	w.turn <- struct{}{}
	return func() { <-w.turn }
}

func (w *Watch) apply(ctx context.Context, change catalog.Change) error {
	switch {
	case change.Table == catalog.Everything:
		return w.reload(ctx)
	case change.Table == catalog.Sandboxes:
		return w.refresh(change.Key)
	case change.Event == catalog.TouchEvent:
		if c := w.clocks[change.Key]; c != nil {
			c.stir(w.Now()) // the toucher's clock may be wrong
			return w.judge(ctx, time.Time{}, map[string]*clock{change.Key: c})
		}
	case change.Event == catalog.IdleEvent, change.Event == catalog.WakeEvent:
		sandbox, err := w.own(change.Key)
		if sandbox != nil {
			w.hooks.check(ctx, sandbox.ID)
		}
		return err
	}
	return nil
}

// reload starts over from the catalog, and picks up the hooks that a restart cut short.
func (w *Watch) reload(ctx context.Context) error {
	sandboxes, err := w.reader.OnWorker(w.Worker)
	if err != nil {
		return err
	}
	for id := range w.clocks {
		err = errors.Join(err, w.refresh(id))
	}
	for _, sandbox := range sandboxes {
		err = errors.Join(err, w.refresh(sandbox.ID))
		w.hooks.check(ctx, sandbox.ID)
	}
	return err
}

// refresh keeps a clock for the sandbox exactly while it runs here. Each new placement starts it anew.
func (w *Watch) refresh(id string) error {
	sandbox, err := w.own(id)
	if sandbox == nil || sandbox.Placement.Paused {
		delete(w.clocks, id)
		return err
	}
	if c := w.clocks[id]; c != nil && c.sandbox.Life == sandbox.Life && c.sandbox.Placement.Version == sandbox.Placement.Version {
		c.sandbox = sandbox
		return nil
	}
	known, err := w.reader.Activity(id)
	if err != nil {
		return err
	}
	c := &clock{sandbox: sandbox, since: w.Now()}
	if !known.IdleSince.IsZero() { // declared before a restart, and still true unless bytes came since
		c.idleAt, c.since = known.IdleSince, known.LastActive
	}
	w.clocks[id] = c
	return nil
}

// own returns the sandbox if it is placed on this worker, else nil.
func (w *Watch) own(id string) (*catalog.Sandbox, error) {
	sandbox, err := w.reader.Sandbox(id)
	switch {
	case errors.Is(err, catalog.ErrNotFound):
		return nil, nil
	case err != nil || sandbox.Placement.Worker != w.Worker:
		return nil, err
	}
	return sandbox, nil
}

// Report stores a forwarder's totals, and decides which sandboxes are idle now.
// The forwarder repeats what a failed report held.
func (w *Watch) Report(ctx context.Context, report catalog.UsageReport) error {
	if err := w.Store.RecordUsage(ctx, report); err != nil {
		return fmt.Errorf("record usage: %w", err)
	}
	defer w.takeTurn()()
	for _, usage := range report.Usage {
		if c := w.clocks[usage.Sandbox]; c != nil && c.sandbox.Life == usage.Life {
			c.stir(usage.LastActive)
		}
	}
	if w.wall.leapt(w.Now()) {
		// The time skipped was no silence, and this report may be from either side of it.
		w.counters, w.outbound = counters{}, outbound{}
		return nil
	}
	if report.Egress {
		w.outbound.hear(report)
		return w.judge(ctx, time.Time{}, w.clocks)
	}
	return w.judge(ctx, w.outbound.holdBack(w.counters.hear(report)), w.clocks)
}

func (w *Watch) judge(ctx context.Context, horizon time.Time, clocks map[string]*clock) error {
	var news []catalog.Idleness
	for _, c := range clocks {
		switch c.judge(w.counters.heardFrom, horizon) {
		case fellIdle:
			news = append(news, catalog.Idleness{Sandbox: c.sandbox, Since: horizon})
		case stirred:
			news = append(news, catalog.Idleness{Sandbox: c.sandbox, Since: c.idleAt, Ended: true})
		}
	}
	if len(news) == 0 {
		return nil
	}
	if err := w.Store.SetIdle(ctx, news); err != nil {
		return fmt.Errorf("record idle sandboxes: %w", err)
	}
	for _, n := range news {
		c := clocks[n.Sandbox.ID]
		c.idleAt = n.Since
		if n.Ended {
			c.idleAt = time.Time{}
		}
	}
	return nil
}

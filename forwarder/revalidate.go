package forwarder

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/internal/relay"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// wakeTimeout is how long a tunnel that was spared from a pause waits for the sandbox to run again.
	wakeTimeout = time.Minute
	wakeEvery   = time.Second
	// revalidateRetry is the pause before a catalog that could not be read is read again.
	revalidateRetry = time.Second
)

// apply acts on one batch of the feed. It does not return before it has, because a
// skipped change could leave a tunnel open that its row no longer allows.
func (f *Forwarder) apply(ctx context.Context, changes []catalog.Change) {
	for logged := false; ; logged = true {
		err := f.tryApply(ctx, changes)
		if err == nil || ctx.Err() != nil {
			return
		}
		if !logged {
			f.config.Log.Warn("cannot read the catalog; open tunnels stay as they are until it can", "err", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(revalidateRetry):
		}
		changes = []catalog.Change{{Table: catalog.Everything}}
	}
}

func (f *Forwarder) tryApply(ctx context.Context, changes []catalog.Change) error {
	defer func() { f.ledger.SetHeartbeat(f.placed.anyTimed()) }()
	has := func(table catalog.Table) bool {
		return slices.ContainsFunc(changes, func(c catalog.Change) bool { return c.Table == table })
	}
	everything := has(catalog.Everything)
	if everything || has(catalog.Nodes) {
		f.targets.membersChanged()
		if err := f.revalidateEdges(); err != nil {
			return err
		}
	}
	if everything {
		return f.revalidateEverything(ctx)
	}
	for _, c := range changes {
		if c.Table == catalog.Sandboxes {
			if err := f.revalidateSandbox(ctx, c.Key); err != nil {
				return fmt.Errorf("revalidate %s: %w", c.Key, err)
			}
		}
	}
	return nil
}

// revalidateEdges cuts the tunnels of edges that were removed from the mesh.
func (f *Forwarder) revalidateEdges() error {
	removed := map[identity.Key]bool{}
	for _, t := range f.tunnels.all() {
		if _, asked := removed[t.edge]; !asked {
			var err error
			if removed[t.edge], err = f.config.Reader.Removed(t.edge); err != nil {
				return err
			}
		}
		if removed[t.edge] && !t.markDirty() {
			t.cut(endRemoved)
		}
	}
	return nil
}

func (f *Forwarder) revalidateEverything(ctx context.Context) error {
	f.owners.Forget()
	// A catalog that is refilling lacks rows that still exist. The feed says when it is whole.
	if ready, err := f.config.Reader.Ready(); err != nil || !ready {
		return err
	}
	if err := f.revalidate(ctx, f.tunnels.all()); err != nil {
		return err
	}
	for _, id := range f.ledger.Sandboxes() {
		f.retireMeters(id)
	}
	rows, err := f.config.Reader.OnWorker(f.config.Self.Name)
	if err == nil {
		f.placed.reload(rows, f.config.Now())
	}
	return err
}

func (f *Forwarder) revalidateSandbox(ctx context.Context, id string) error {
	row, err := f.config.Reader.Sandbox(id)
	if errors.Is(err, catalog.ErrNotFound) || err == nil && row.Placement.Worker != f.config.Self.Name {
		row = nil
	} else if err != nil {
		return err
	}
	f.owners.Update(id, row)
	f.placed.put(id, row, f.config.Now())
	affected := f.tunnels.ofSandbox(id)
	if row != nil {
		rivals, err := f.rivalsOf(row)
		if err != nil {
			return err
		}
		affected = append(affected, rivals...)
	}
	if err := f.revalidate(ctx, affected); err != nil {
		return err
	}
	f.retireMeters(id)
	return nil
}

// rivalsOf returns the tunnels of other sandboxes whose target the row names.
func (f *Forwarder) rivalsOf(row *catalog.Sandbox) ([]*tunnel, error) {
	tunnels := f.tunnels.toTarget(row.Placement.Target.Unmap())
	if len(tunnels) == 0 {
		return nil, nil
	}
	guard, err := f.targets.guard()
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(tunnels, func(t *tunnel) bool { return !claimOf(t.route, view{}, guard).Meets(row) }), nil
}

func (f *Forwarder) retireMeters(id string) {
	f.ledger.Retire(id, func(life catalog.Stamp) bool {
		entry, err := f.config.Reader.Lookup(id, life)
		return err == nil && viewOf(life, entry).gone
	})
}

// revalidate decides whether each tunnel may stay open. Those on one route share the reading.
func (f *Forwarder) revalidate(ctx context.Context, tunnels []*tunnel) error {
	byRoute := map[preamble.Route][]*tunnel{}
	for _, t := range tunnels {
		if !t.markDirty() {
			byRoute[t.route] = append(byRoute[t.route], t)
		}
	}
	for route, tunnels := range byRoute {
		v, reason, err := f.recheck(ctx, route)
		if err != nil {
			return err
		}
		if reason == endPaused {
			f.pause(ctx, v, tunnels)
			continue
		}
		for _, t := range tunnels {
			switch reason {
			case stillAllowed:
				t.learn(v)
				t.cancelClose()
			case endMoved:
				t.scheduleClose(preamble.MoveGrace, reason)
			default:
				t.cut(reason)
			}
		}
	}
	return nil
}

func (f *Forwarder) recheck(ctx context.Context, route preamble.Route) (view, relay.Reason, error) {
	v, errView := f.view(route)
	guard, errGuard := f.targets.guard()
	if err := errors.Join(errView, errGuard); err != nil {
		return v, stillAllowed, err
	}
	taken, err := f.owners.Taken(ctx, claimOf(route, v, guard))
	if (taken || v.hasLost(route)) && !v.gone {
		return v, endTaken, err
	}
	return v, closeReason(route, v), err
}

// pause cuts the tunnels of one route, except those whose request raced with the pause.
func (f *Forwarder) pause(ctx context.Context, v view, tunnels []*tunnel) {
	route, m := tunnels[0].route, tunnels[0].meter
	p := pause{
		at: f.config.Now(), runningSince: f.placed.runningSince(route.Sandbox),
		idleTimeout: v.row.Settings.IdleTimeout, lastActive: m.LastActive(), silence: m.LastSilence(),
	}
	port, _ := v.row.Port(route.Port)
	wakes := port.Wake && v.samePlace(route)
	if wakes && port.KeepsAwake {
		p.lastIdle, _ = f.config.Reader.LastIdle(route.Sandbox, route.Life) // if that is unknown, the pause stands
	}
	var spared []*tunnel
	for _, t := range tunnels {
		switch {
		case wakes && t.awaitsWake():
		case p.racesWith(t.opened, time.Unix(0, t.lastByte.Load())):
			t.scheduleClose(wakeTimeout, endUnwoken)
			spared = append(spared, t)
		default:
			t.cut(endPaused)
		}
	}
	if len(spared) > 0 {
		f.wakers.Go(func() { f.requestWake(ctx, route, spared) })
	}
}

// requestWake asks for a wake for as long as one of the tunnels waits for it.
func (f *Forwarder) requestWake(ctx context.Context, route preamble.Route, tunnels []*tunnel) {
	for slices.ContainsFunc(tunnels, (*tunnel).awaitsWake) {
		// A wake request names one paused placement, and the row may be paused anew.
		if v, err := f.view(route); err == nil && v.row != nil && v.row.Placement.Paused {
			attempt, cancel := context.WithTimeout(ctx, wakeEvery)
			err := f.config.Wake(attempt, catalog.WakeRequest{Sandbox: route.Sandbox, Life: route.Life, Placement: v.row.Placement.Version})
			cancel()
			if err != nil {
				f.config.Log.Debug("could not ask for a wake", "sandbox", route.Sandbox, "err", err)
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(wakeEvery):
		}
	}
}

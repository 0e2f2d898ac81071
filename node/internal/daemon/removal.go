package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/enrol"
)

// removeByName is `sandmesh nodes rm`.
func (d *Daemon) removeByName(ctx context.Context, name string) (client.Removal, error) {
	switch {
	case d.Self.Authority == nil:
		return client.Removal{}, refuse(client.CodeForbidden, "%s is not a control node: run this on one", d.Self.Name)
	case name == d.Self.Name:
		return client.Removal{}, refuse(client.CodeConflict, "a control node cannot remove itself: run this on another")
	}
	key, err := d.keyOf(name)
	if err != nil {
		return client.Removal{}, err
	}
	// A client that hangs up must not leave the node removed and the gossip key as it was.
	ctx = context.WithoutCancel(ctx)
	paused, err := d.remove(ctx, name, key)
	if err != nil {
		return client.Removal{}, err
	}
	if err := d.mesh.RotateKey(ctx, key); err != nil {
		return client.Removal{}, fmt.Errorf("%s is removed, but the gossip key was not rotated: %w", name, err)
	}
	return client.Removal{Paused: paused, Spread: d.awaitEdges(ctx)}, nil
}

// keyOf also knows a node that this one admitted and that never ran, which holds its name all the same.
func (d *Daemon) keyOf(name string) (identity.Key, error) {
	n, err := d.reader.Node(name)
	if !errors.Is(err, catalog.ErrNotFound) {
		return n.Key, err
	}
	if label, err := config.ParseLabel(name); err != nil || label != name {
		return identity.Key{}, d.noSuchNode(name)
	}
	key, err := enrol.Book{Dir: d.Dir}.Holder(name)
	if errors.Is(err, fs.ErrNotExist) {
		return key, d.noSuchNode(name)
	} else if err != nil {
		return key, err
	}
	removed, err := d.reader.Removed(key)
	if removed {
		return key, refuse(client.CodeNotFound, "%s was removed already", name)
	}
	return key, err
}

// remove revokes a key, and returns how many running sandboxes that paused.
func (d *Daemon) remove(ctx context.Context, name string, key identity.Key) (paused int64, err error) {
	sandboxes, err := d.reader.OnWorker(name)
	if err != nil {
		return 0, err
	}
	for _, sandbox := range sandboxes {
		if !sandbox.Placement.Paused {
			paused++
		}
	}
	if err := d.store.RemoveKey(ctx, name, key); err != nil {
		return 0, err
	}
	d.Log.Info("removed a node", "name", name, "key", key, "sandboxes_paused", paused)
	return paused, nil
}

// minSweepPause spaces the looks at the members, whose round trips change all the time.
const minSweepPause = time.Second

// removeEphemerals removes, on a control node, those that have been dead for their time.
func (d *Daemon) removeEphemerals(ctx context.Context) {
	if d.Self.Authority == nil {
		return
	}
	var sweep sweeper
	for sleep(ctx, minSweepPause) {
		changed := d.mesh.Changed()
		due, next := sweep.look(d.mesh.Members(), d.lifetime, time.Now())
		d.outnumbered.Store(sweep.blocked)
		for _, m := range due {
			if _, err := d.remove(ctx, m.Name, m.Key); err != nil && ctx.Err() == nil {
				d.Log.Warn("cannot remove a dead ephemeral node", "name", m.Name, "err", err)
			}
		}
		if len(due) > 0 {
			continue
		}
		var timer <-chan time.Time
		if !next.IsZero() {
			timer = time.After(time.Until(next))
		}
		select {
		case <-changed:
		case <-timer:
		case <-ctx.Done():
		}
	}
}

// lifetime is how long a member may be dead; 0 is for ever.
func (d *Daemon) lifetime(name string) time.Duration {
	n, _ := d.reader.Node(name) // an unreadable row removes nobody
	return n.Ephemeral
}

// A sweeper decides which ephemeral nodes are dead, as against out of this node's sight.
type sweeper struct {
	seeingSince time.Time // since when most members have been live; zero while they are not
	blocked     bool      // an ephemeral node is down, and would be on its way out but for that
}

// look returns the members to remove now, and when the next one will be due.
// Time counts only while this node sees most of the other members, so that
// neither its own isolation nor the slow end of a partition removes anyone.
func (s *sweeper) look(members []gossip.Member, lifetime func(name string) time.Duration, now time.Time) (due []gossip.Member, next time.Time) {
	dead := slices.DeleteFunc(slices.Clone(members), func(m gossip.Member) bool { return m.Live })
	live := len(members) - len(dead)
	if seesMost := 2*live > len(members)-1; !seesMost { // the one that is judged has no vote
		s.seeingSince = time.Time{}
	} else if s.seeingSince.IsZero() {
		s.seeingSince = now
	}
	s.blocked = false
	for _, m := range dead {
		limit := lifetime(m.Name)
		if limit == 0 {
			continue
		}
		if s.seeingSince.IsZero() {
			s.blocked = true
			break
		}
		since := m.Since
		if since.Before(s.seeingSince) {
			since = s.seeingSince
		}
		if at := since.Add(limit); !at.After(now) {
			due = append(due, m)
		} else if next.IsZero() || at.Before(next) {
			next = at
		}
	}
	return due, next
}

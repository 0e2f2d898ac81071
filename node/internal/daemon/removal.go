package daemon

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/durable"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/node/internal/enrol"
)

// removingPrefix and a member's key name an empty file, which stands from before that
// member's removal commits until a gossip key that bars it is on disk.
const removingPrefix = "removing-"

// A remover takes members out of the mesh, at an operator's word or when an ephemeral one has died.
type remover struct {
	self    *identity.Self
	dir     datadir.Dir
	store   *catalog.Store
	reader  *catalog.Reader
	mesh    *gossip.Node
	secrets *secretKeeper
	log     *slog.Logger

	outnumbered atomic.Bool // dead ephemeral nodes are due, but this node sees too few members to remove them
}

// removeByName is `sandmesh nodes rm`.
func (r *remover) removeByName(ctx context.Context, name string) (client.Removal, error) {
	switch {
	case r.self.Authority == nil:
		return client.Removal{}, refuse(client.CodeForbidden, "%s is not a control node: run this on one", r.self.Name)
	case name == r.self.Name:
		return client.Removal{}, refuse(client.CodeConflict, "a control node cannot remove itself: run this on another")
	}
	key, err := r.keyOf(name)
	if err != nil {
		return client.Removal{}, err
	}
	// A client that hangs up must not leave the node removed and the gossip key as it was.
	ctx = context.WithoutCancel(ctx)
	if err := durable.WriteFile(r.dir.Path(removingPrefix+key.String()), nil, 0o600); err != nil {
		return client.Removal{}, fmt.Errorf("%s is not removed: %w", name, err)
	}
	heldVault := r.secrets.mayHoldVault(name)
	paused, err := r.remove(ctx, name, key)
	if err != nil {
		return client.Removal{}, err
	}
	if err := r.rotateAgainst(key); err != nil {
		return client.Removal{}, fmt.Errorf("%s is removed, but the gossip key's rotation did not finish: %w; mend that and restart this node", name, err)
	}
	vaultKey := r.secrets.rotateVault(ctx, heldVault)
	removal := client.Removal{Paused: paused, VaultKey: vaultKey}
	var spreading sync.WaitGroup
	spreading.Go(func() { removal.Spread = awaitEdges(ctx, r.store, r.mesh) })
	delivering, cancel := context.WithTimeout(ctx, maxSpread)
	defer cancel()
	removal.Unconfirmed, err = r.mesh.Removals.Deliver(delivering, key)
	spreading.Wait()
	return removal, err
}

// rotateAgainst is the second half of a removal by name.
func (r *remover) rotateAgainst(key identity.Key) error {
	if err := r.mesh.RotateKey(key); err != nil {
		return err
	}
	_ = os.Remove(r.dir.Path(removingPrefix + key.String())) // if it stays, the next start rotates once more
	return nil
}

// finishRemovals rotates the gossip key for each removal that an earlier run left half done.
// The file of one that has not committed stays, since a retry may be under way.
func (r *remover) finishRemovals(ctx context.Context) error {
	// A catalog that was lost or restored has yet to learn which of them committed.
	for head := r.store.Cursor(); !r.store.Ready() && ctx.Err() == nil; head = r.store.Cursor() {
		r.store.Wait(ctx, head)
	}
	files, failed := os.ReadDir(r.dir.Path())
	for _, file := range files {
		text, marks := strings.CutPrefix(file.Name(), removingPrefix)
		raw, err := hex.DecodeString(text)
		if !marks || err != nil || len(raw) != len(identity.Key{}) {
			continue
		}
		key := identity.Key(raw)
		removed, err := r.reader.Removed(key)
		if removed {
			r.log.Info("finishing an interrupted removal", "key", key)
			err = r.rotateAgainst(key)
		}
		failed = errors.Join(failed, err)
	}
	return failed
}

// keyOf also knows a node that this one admitted and that never ran, which holds its name all the same.
func (r *remover) keyOf(name string) (identity.Key, error) {
	n, err := r.reader.Node(name)
	if !errors.Is(err, catalog.ErrNotFound) {
		return n.Key, err
	}
	if label, err := config.ParseLabel(name); err != nil || label != name {
		return identity.Key{}, noSuchNode(r.store, r.mesh, name)
	}
	key, err := enrol.Store{Dir: r.dir}.Holder(name)
	if errors.Is(err, fs.ErrNotExist) {
		return key, noSuchNode(r.store, r.mesh, name)
	} else if err != nil {
		return key, err
	}
	removed, err := r.reader.Removed(key)
	if removed {
		return key, refuse(client.CodeNotFound, "%s was removed already", name)
	}
	return key, err
}

// remove revokes a key, and returns how many running sandboxes that paused.
func (r *remover) remove(ctx context.Context, name string, key identity.Key) (paused int64, err error) {
	sandboxes, err := r.reader.OnWorker(name)
	if err != nil {
		return 0, err
	}
	for _, sandbox := range sandboxes {
		if !sandbox.Placement.Paused {
			paused++
		}
	}
	if err := r.store.RemoveKey(ctx, name, key); err != nil {
		return 0, err
	}
	r.log.Info("removed a node", "name", name, "key", key, "sandboxes_paused", paused)
	return paused, nil
}

// removeReplaced removes a dead ephemeral node whose name a newcomer takes.
func (d *Daemon) removeReplaced(ctx context.Context, name string, key identity.Key) error {
	_, err := d.remover.remove(ctx, name, key)
	return err
}

// minSweepPause spaces the looks at the members, whose round trips change all the time.
const minSweepPause = time.Second

// removeEphemerals removes, on a control node, those that have been dead for their time.
// First it finishes the removals that were interrupted.
func (r *remover) removeEphemerals(ctx context.Context) {
	if r.self.Authority == nil {
		return
	}
	if err := r.finishRemovals(ctx); err != nil && ctx.Err() == nil {
		r.log.Error("cannot rotate the gossip key after an interrupted removal; the next start tries again", "err", err)
	}
	var sweep sweeper
	for wait.Sleep(ctx, minSweepPause) {
		changed := r.mesh.Members.Changed()
		due, next := sweep.look(r.mesh.Members.List(), r.lifetime, time.Now())
		r.outnumbered.Store(sweep.blocked)
		for _, m := range due {
			if _, err := r.remove(ctx, m.Name, m.Key); err != nil && ctx.Err() == nil {
				r.log.Warn("cannot remove a dead ephemeral node", "name", m.Name, "err", err)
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
func (r *remover) lifetime(name string) time.Duration {
	n, _ := r.reader.Node(name) // an unreadable row removes nobody
	return n.Ephemeral
}

// A sweeper decides which ephemeral nodes are dead, as against out of this node's sight.
type sweeper struct {
	seeingSince time.Time // since when enough members have been live; zero while they are not
	blocked     bool      // an ephemeral node is down, and would be on its way out but for that
}

// look returns the members to remove now, and when the next one will be due.
//
// Time counts only while this node has reason to think that it is not the one who is
// cut off: it sees most of the other members, or it sees some, and all that are missing
// are ephemeral. Those come and go together, and are often the most.
func (s *sweeper) look(members []membership.Member, lifetime func(name string) time.Duration, now time.Time) (due []membership.Member, next time.Time) {
	dead := slices.DeleteFunc(slices.Clone(members), func(m membership.Member) bool { return m.Live })
	live := len(members) - len(dead)
	seesMost := 2*live > len(members)-1 // the one that is judged has no vote
	seesTheRest := live > 1 && !slices.ContainsFunc(dead, func(m membership.Member) bool { return lifetime(m.Name) == 0 })
	if !seesMost && !seesTheRest {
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

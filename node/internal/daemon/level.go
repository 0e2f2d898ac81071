package daemon

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// levelPoll is the pause between two looks at the levels while an upgrade is under way. It
// also gives a service that still drains after a handover the time to find a restarted node.
const levelPoll = 2 * time.Second

// firstLevel is what the node announces before it has heard from its services: what it
// announced last. A node that has never run has no old service beside it.
func (a *announcer) firstLevel() catalog.Level {
	if own, err := a.reader.Node(a.self.Name); err == nil {
		return min(own.Level, catalog.TopLevel)
	}
	return catalog.TopLevel
}

// watchLevel sends each change of the lowest level among this node's running services, until ctx ends.
//
// The level falls as soon as an old service opens a session. It rises only after
// a pause, and once every service either has a session or is known not to run: one
// that is silent may be an old one, which still serves from the file.
func (a *announcer) watchLevel(ctx context.Context, level catalog.Level, changes chan<- catalog.Level) {
	for ctx.Err() == nil {
		if level < catalog.TopLevel && !wait.Sleep(ctx, levelPoll) {
			return
		}
		lowest, heard, next := a.hub.Level()
		if lowest < level || lowest > level && a.othersAreStopped(ctx, heard) {
			level = lowest
			select {
			case changes <- level:
			case <-ctx.Done():
			}
		}
		if level == catalog.TopLevel {
			select {
			case <-next:
			case <-ctx.Done():
			}
		}
	}
}

// othersAreStopped reports whether no service runs but this one and those that were heard.
func (a *announcer) othersAreStopped(ctx context.Context, heard []string) bool {
	ctx, cancel := context.WithTimeout(ctx, levelPoll)
	defer cancel()
	for _, service := range a.siblings {
		if slices.Contains(heard, service) {
			continue
		}
		if err := a.prober.Ask(ctx, service, http.MethodGet, "/v1/status", nil, nil); !errors.Is(err, datadir.ErrNotRunning) {
			return false
		}
	}
	return true
}

// raiseLevel has a control node sign the raise, once every member announces the top level.
func (d *Daemon) raiseLevel(ctx context.Context) {
	for running := d.Self.Authority != nil; running; running = wait.Sleep(ctx, levelPoll) {
		err := d.reader.RequireLevel(catalog.TopLevel, "the raise")
		if err == nil {
			return
		}
		if held, ok := errors.AsType[*catalog.LevelError](err); ok && len(held.Nodes) == 0 && d.store.RaiseLevel(ctx) == nil {
			d.Log.Info("every member is upgraded: raised the mesh's level", "level", catalog.TopLevel)
			return
		}
	}
}

// levelStatus returns the mesh's level, or 0 if that is not known, and a warning unless all is at the top.
func (d *Daemon) levelStatus() (level catalog.Level, warning string) {
	level, err := d.reader.Level()
	if err != nil || !d.store.Ready() {
		return 0, ""
	}
	if err := d.reader.RequireLevel(catalog.TopLevel, "what is new in this release"); err != nil {
		return level, err.Error()
	}
	nodes, _ := d.reader.Nodes() // a failed read shows as the store's fault
	var old []string
	for _, n := range nodes {
		if n.Level < level {
			old = append(old, n.Name)
		}
	}
	if len(old) > 0 {
		warning = fmt.Sprintf("a build below the mesh's level runs on %s, and cannot sync: upgrade it", some(old))
	}
	return level, warning
}

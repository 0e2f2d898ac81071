package daemon

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/internal/version"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
	"github.com/sandmesh/sandmesh/node/internal/probe"
)

// Status is the state of the node service alone.
func (d *Daemon) Status() client.Service { return d.ownStatus(d.mesh.Status()) }

func (d *Daemon) ownStatus(mesh gossip.Status) client.Service {
	s := client.Service{Name: ipc.Node, PID: os.Getpid(), Version: version.Current().Version, Listeners: d.Listeners, ReloadError: d.ReloadError()}
	switch {
	case mesh.Removed:
		s.Detail = mesh.Problem
	case !mesh.Ready:
		s.Detail = d.whyNotSynced(mesh)
	case !d.announcer.announced.Load():
		s.Detail = "writing its own row"
	case mesh.Connecting:
		s.Detail = "opening its sessions"
	default:
		s.Ready, s.Detail = true, fmt.Sprintf("%d of %d members up", mesh.Live, mesh.Members)
		if len(mesh.Carriers) > 0 {
			s.Detail += "; outbound-only, through " + strings.Join(mesh.Carriers, " and ")
		}
	}
	return s
}

func (d *Daemon) whyNotSynced(mesh gossip.Status) string {
	why := "waiting for its first sync"
	switch {
	case mesh.Sync != nil:
		why = fmt.Sprintf("syncing from %s: %d of %d writes", mesh.Sync.Peer, mesh.Sync.Done, mesh.Sync.Total)
	case mesh.Problem != "":
		why += ": " + mesh.Problem
	}
	if d.lostCatalog != "" {
		why = d.lostCatalog + "; " + why
	}
	return why
}

// services asks all that the roles need, wherever they run.
func (d *Daemon) services(ctx context.Context) []client.Service {
	others := d.prober.Statuses(ctx, d.siblings)
	d.announcer.awaitAnnouncement(others)
	return append([]client.Service{d.Status()}, others...)
}

// maxNamed is how many members a warning lists.
const maxNamed = 5

func (d *Daemon) fullStatus(ctx context.Context) client.Status {
	mesh, store := d.mesh.Status(), d.store.Status()
	d.mesh.PortCheck.Refresh()
	status := client.Status{
		Name: d.Self.Name, Region: d.Settings.Region, Roles: d.Self.Roles.Names(), ReadOnly: d.Self.ReadOnly, Confined: d.Self.Confined, Project: d.Self.Project,
		Version: version.Current().Version, Services: d.services(ctx),
		Members: mesh.Members, LiveMembers: mesh.Live, FloorHeldBy: mesh.HeldUpBy,
		Lag: mesh.Lag.Writes, LagAgeMillis: ageOf(mesh.Lag.At), BlockedPorts: d.portNames(mesh.Blocked),
		InvalidRows: store.Unserved,
	}
	if own := &status.Services[0]; own.Ready && d.Pending != nil {
		if why := d.Pending(); why != "" {
			own.Ready, own.Detail = false, why
		}
	}
	status.Ready = !slices.ContainsFunc(status.Services, func(s client.Service) bool { return !s.Ready })
	status.Warnings = probe.ReloadWarnings(status.Services)
	warn := func(holds bool, format string, args ...any) {
		if holds {
			status.Warnings = append(status.Warnings, fmt.Sprintf(format, args...))
		}
	}
	warn(mesh.Ready && d.lostCatalog != "", "%s", d.lostCatalog)
	status.Warnings = append(status.Warnings, d.replicationWarnings(mesh, store)...)
	level, behind := d.levelStatus()
	status.Level = int(level)
	warn(behind != "", "%s", behind)
	for _, c := range store.Contests[:min(len(store.Contests), maxNamed)] {
		warn(true, "%s and %s claim one target, so neither is served there: delete one, or PATCH the right one's target", c.Sandbox, c.Rival)
	}
	warn(len(store.Contests) > maxNamed, "more targets are contested than these")
	ungoverned := d.announcer.ungovernedWarning()
	warn(ungoverned != "", "%s", ungoverned)
	warn(store.PinnedWAL > 0, "catalog.db-wal has grown to %d MiB, since a program keeps a read open on catalog.db: end its transaction", store.PinnedWAL>>20)
	warn(store.Fault != nil, "the last write failed: %v", store.Fault)
	warn(store.Unserved > 0, "%d rows fail this build's checks; they are relayed but not served: upgrade this node", store.Unserved)
	warn(len(mesh.HeldUpBy) > 0, "tombstones are not collected while %s lags: bring it back, or use `sandmesh nodes rm`", some(mesh.HeldUpBy))
	warn(d.remover.outnumbered.Load(), "dead ephemeral nodes stay while most members are down: use `sandmesh nodes rm` for those that are gone")
	return status
}

func some(names []string) string {
	if len(names) > maxNamed {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:maxNamed], ", "), len(names)-maxNamed)
	}
	return strings.Join(names, ", ")
}

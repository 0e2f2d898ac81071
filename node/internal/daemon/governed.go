package daemon

// The catalog accepts a policy only on a worker that announces that it governs the target. So the
// announcement must rest on rules that are installed, and not on a config that no service may have read.
//
// An egress service says what it governs once its tables are in place. The node goes on announcing that
// if the service dies, since the tables outlive it and then let nothing out. They do not outlive a
// reboot, so a node that starts takes nothing over from its last run, unless a service is there to confirm it.

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/policy"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// egressGrace is how long a node that starts waits to hear from an egress service that is running.
const egressGrace = 5 * time.Second

// governed is [ipc.Hub.Governed], but does not listen to a service that the config has dropped, and that is about to drain.
func (a *announcer) governed() (*policy.Worker, <-chan struct{}) {
	if !slices.Contains(a.siblings, ipc.Egress) {
		return nil, nil
	}
	return a.hub.Governed()
}

// firstGoverned is what the node announces at its start. Last is what it announced before.
func (a *announcer) firstGoverned(ctx context.Context, last policy.Worker) policy.Worker {
	if !slices.Contains(a.siblings, ipc.Egress) {
		return policy.Worker{}
	}
	ctx, cancel := context.WithTimeout(ctx, egressGrace)
	defer cancel()
	err := a.prober.Ask(ctx, ipc.Egress, http.MethodGet, "/v1/status", nil, nil)
	if errors.Is(err, datadir.ErrNotRunning) {
		return policy.Worker{}
	}
	for {
		governed, next := a.hub.Governed()
		if governed != nil {
			return *governed
		}
		select {
		case <-next:
		case <-ctx.Done():
			return last
		}
	}
}

// awaitAnnouncement keeps an egress service from counting as ready while rows that need it would be refused.
func (a *announcer) awaitAnnouncement(services []client.Service) {
	for i, s := range services {
		if s.Name == ipc.Egress && s.Ready && !a.governs.Load() {
			services[i].Ready, services[i].Detail = false, "waiting for the node to announce what it governs"
		}
	}
}

// ungovernedWarning names this worker's sandboxes that nothing holds to their policy, or is "".
func (a *announcer) ungovernedWarning() string {
	ids, _ := a.reader.Ungoverned(a.self.Name) // a failed read shows as the store's fault
	if len(ids) == 0 {
		return ""
	}
	return fmt.Sprintf("nothing enforces the egress policy, ceiling or network of %s: govern their targets with egress.networks and the egress service, or pause them", some(ids))
}

package node

import (
	"context"
	"errors"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/link"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/node/internal/probe"
)

const (
	maxStatusWait = 10 * time.Second // for a node that hangs
	statusPoll    = 100 * time.Millisecond
)

// StatusOptions says whose status is wanted.
type StatusOptions struct {
	Dir     string
	Environ []string        // as for [Options]
	Wait    time.Duration   // how long to keep asking a node that is not ready
	Network network.Network // nil is the host's
}

// Status reports on a node's services. Unlike the API, it also works while the node service is down.
func Status(ctx context.Context, options StatusOptions) (client.Status, error) {
	dir, err := datadir.Open(options.Dir)
	if err != nil {
		return client.Status{}, err
	}
	nw := networkOr(options.Network)
	api := client.New(client.Config{Socket: datadir.APISocket, Dial: link.Dialer(dir, nw, datadir.APISocket)})
	defer api.Close()
	for deadline := time.Now().Add(options.Wait); ; {
		askCtx, cancel := context.WithTimeout(ctx, maxStatusWait)
		status, err := api.Status(askCtx)
		cancel()
		if !status.Ready && time.Now().Before(deadline) {
			select {
			case <-time.After(statusPoll):
				continue
			case <-ctx.Done():
			}
		}
		if errors.Is(err, client.ErrNoAnswer) && ctx.Err() == nil {
			return statusWithoutNode(ctx, options, err)
		}
		return status, err
	}
}

func statusWithoutNode(ctx context.Context, options StatusOptions, why error) (client.Status, error) {
	dir, self, c, err := load(options.Dir, options.Environ)
	if err != nil {
		return client.Status{}, err
	}
	others := probe.Prober{Dir: dir, Network: networkOr(options.Network)}.Statuses(ctx, probe.Needed(self.Roles, c.Backhaul.Mode)[1:])
	return client.Status{
		Name: self.Name, Region: c.Region, Roles: self.Roles.Names(), ReadOnly: self.ReadOnly,
		Services: append([]client.Service{probe.Silent(link.Node, why)}, others...),
	}, nil
}

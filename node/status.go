package node

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
	"github.com/sandmesh/sandmesh/node/internal/probe"
)

const (
	maxStatusWait = 10 * time.Second // for a node that hangs
	statusPoll    = 100 * time.Millisecond
)

// StatusOptions says whose status is wanted.
type StatusOptions struct {
	Dir     string          // empty is the installed node, or else the running dev mesh
	Environ []string        // as for [Options]
	Wait    time.Duration   // how long to keep asking a node that is not ready
	Network network.Network // nil is the host's
}

// Status reports on a node's services. Unlike the API, it also works while the node service is down.
func Status(ctx context.Context, options StatusOptions) (client.Status, error) {
	for deadline := time.Now().Add(options.Wait); ; {
		dir, err := datadir.Find(options.Dir) // each time, as a dev mesh may still be setting it up
		var status client.Status
		if err == nil {
			status, err = askNode(ctx, dir, networkOr(options.Network))
		}
		if !status.Ready && time.Now().Before(deadline) && !errors.Is(err, fs.ErrPermission) {
			wait.Sleep(ctx, statusPoll)
			if ctx.Err() == nil {
				continue
			}
		}
		if errors.Is(err, client.ErrNoAnswer) && ctx.Err() == nil {
			options.Dir = string(dir)
			return statusWithoutNode(ctx, options, err)
		}
		return status, err
	}
}

func askNode(ctx context.Context, dir datadir.Dir, nw network.Network) (client.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, maxStatusWait)
	defer cancel()
	api := probe.Prober{Dir: dir, Network: nw}.Client(ipc.Node)
	defer api.Close()
	return api.Status(ctx)
}

func statusWithoutNode(ctx context.Context, options StatusOptions, why error) (client.Status, error) {
	dir, self, c, err := load(options.Dir, options.Environ)
	if err != nil {
		return client.Status{}, err
	}
	prober := probe.Prober{Dir: dir, Network: networkOr(options.Network)}
	others := prober.Statuses(ctx, probe.Needed(self.Roles, c)[1:])
	return client.Status{
		Name: self.Name, Region: c.Region, Roles: self.Roles.Names(), ReadOnly: self.ReadOnly, Confined: self.Confined, Project: self.Project,
		Services: append([]client.Service{prober.Silent(ipc.Node, why)}, others...), Warnings: probe.ReloadWarnings(others),
	}, nil
}

package daemon

import (
	"context"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/node/internal/api"
	"github.com/sandmesh/sandmesh/node/internal/confine"
	"github.com/sandmesh/sandmesh/node/internal/lookup"
)

// wireWrites sets up the API, and the ways by which its writes reach the catalog.
func (d *Daemon) wireWrites() {
	d.lookup = lookup.New(lookup.Config{Self: d.Self, Store: d.store, Gossip: d.mesh, Prober: d.prober})
	c := api.Config{
		Store: d.store, Self: d.Self, Fetch: d.lookup.Sandbox, Await: d.await, Unserved: d.lookup.Unserved, Touch: d.store.Touch,
		Logs: d.logs.Read, Log: d.Log, Now: d.Now, Metrics: d.Metrics,
	}
	switch {
	case d.Self.Confined:
		d.proxy = confine.NewProxy(confine.ProxyConfig{Self: d.Self, Region: d.Settings.Region, Store: d.store, Gossip: d.mesh, Log: d.Log})
		c.Writer = d.proxy
	case !d.Self.ReadOnly:
		server := confine.NewServer(confine.ServerConfig{Store: d.store, CatchUp: d.lookup.Rows, Log: d.Log, Metrics: d.Metrics})
		d.mesh.Calls.HandleAfter(d.mesh.Removals.Known(), confine.Topic, confine.MaxServed, server.Serve)
	}
	d.api = api.New(c)
}

// redo is handed to gossip, which is made before the proxy.
func (d *Daemon) redo(ctx context.Context, e catalog.Edit) error { return d.proxy.Redo(ctx, e) }

// await waits for a write. A move must also reach every live writer, since the old worker may propose its writes to any of them.
func (d *Daemon) await(ctx context.Context, write catalog.Result) (pending, unreachable []string) {
	if write.Moved {
		return d.mesh.Waiter.AwaitWriters(ctx, write)
	}
	return d.mesh.Waiter.Await(ctx, write)
}

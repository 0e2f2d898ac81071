package daemon

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/typed"
)

type nodeList struct {
	Nodes []client.Node `json:"nodes"`
}

func (d *Daemon) listNodes(r *http.Request) (nodeList, error) {
	nodes, err := d.nodes(r.Context())
	return nodeList{nodes}, err
}

// nodes pings the members, so that their round trips and lag are fresh.
func (d *Daemon) nodes(ctx context.Context) ([]client.Node, error) {
	if !d.store.Ready() {
		return nil, catalog.ErrNotReady
	}
	seen := map[string]membership.Member{}
	for _, m := range d.mesh.Members.Survey(ctx) {
		seen[m.Name] = m
	}
	rows, err := d.reader.Nodes()
	nodes := make([]client.Node, len(rows))
	for i, n := range rows {
		m := seen[n.Name]
		nodes[i] = client.Node{
			Name: n.Name, Region: n.Region, Roles: n.Roles.Names(), OutboundOnly: n.OutboundOnly, Status: "down",
			Self: n.Name == d.Self.Name, ReadOnly: n.ReadOnly, Confined: n.Confined, Ephemeral: n.Ephemeral > 0, Draining: n.Draining,
			Serving: n.Serving, Lag: m.Lag, LagAgeMillis: ageOf(m.LagAt), RTTAgeMillis: ageOf(m.RTTAt),
			Version: n.Version, Level: int(n.Level), EgressNetworks: n.Egress.Networks,
			ClockOffsetMillis: m.ClockOffset.Round(time.Millisecond).Milliseconds(),
		}
		if n.Advertise.IsValid() {
			nodes[i].Address = n.Advertise.String()
		}
		if nodes[i].RTTAgeMillis != nil {
			nodes[i].RTTMillis = m.RTT.Seconds() * 1000
		}
		if nodes[i].Self {
			nodes[i].LagAgeMillis = new(int64(0))
		}
		if m.Live {
			nodes[i].Status = "up"
		}
	}
	return nodes, err
}

func (d *Daemon) getNode(r *http.Request) (client.Node, error) {
	name := r.PathValue("name")
	nodes, err := d.nodes(r.Context())
	if err != nil {
		return client.Node{}, err
	}
	if i := slices.IndexFunc(nodes, func(n client.Node) bool { return n.Name == name }); i >= 0 {
		return nodes[i], nil
	}
	return client.Node{}, noSuchNode(d.store, d.mesh, name)
}

func (d *Daemon) patchNode(r *http.Request, patch client.NodePatch) (client.Spread, error) {
	name := r.PathValue("name")
	n, err := d.reader.Node(name)
	switch {
	case patch.Draining == nil:
		return client.Spread{}, &client.Error{Code: client.CodeInvalid, Field: "draining", Message: "draining: give true or false"}
	case errors.Is(err, catalog.ErrNotFound):
		return client.Spread{}, noSuchNode(d.store, d.mesh, name)
	case err != nil:
		return client.Spread{}, err
	case !n.Roles.Has(identity.Edge):
		return client.Spread{}, refuse(client.CodeConflict, "%s is not an edge, and only edges are drained: see `sandmesh nodes`", name)
	}
	if err := d.store.SetDraining(r.Context(), name, *patch.Draining); err != nil {
		return client.Spread{}, err
	}
	return awaitEdges(r.Context(), d.store, d.mesh), nil
}

func noSuchNode(store *catalog.Store, mesh *gossip.Node, name string) error {
	if !store.Ready() {
		return catalog.ErrNotReady
	}
	var names []string
	for _, m := range mesh.Members.List() {
		names = append(names, m.Name)
	}
	if guess, edits := typed.Nearest(name, names); edits <= len(guess)/3 {
		return refuse(client.CodeNotFound, "no node is called %q; did you mean %q?", name, guess)
	}
	return refuse(client.CodeNotFound, "no node is called %.70q: see `sandmesh nodes`", name)
}

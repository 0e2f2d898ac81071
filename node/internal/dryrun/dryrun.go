// Package dryrun judges a connection that a sandbox might make, for `sandmesh explain --to`. It works from
// this node's catalog, with the code that workers enforce by. It sends nothing, and looks up no name.
package dryrun

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/secrets"
	"github.com/sandmesh/sandmesh/internal/policy"
)

// A Destination is a name or an address, and a port.
type Destination struct {
	Name string // as [policy.Name] returns it
	Addr netip.Addr
	Port uint16
}

// Judge returns the verdict that a connection would get.
func Judge(reader *catalog.Reader, from *catalog.Sandbox, to Destination) (client.Verdict, error) {
	nodes, err := reader.Nodes()
	if err != nil {
		return client.Verdict{}, err
	}
	place := from.Placement
	var worker policy.Worker
	if i := slices.IndexFunc(nodes, func(n catalog.Node) bool { return n.Name == place.Worker }); i >= 0 {
		worker = nodes[i].Egress
	}
	peer, private := policy.PrivateName(to.Name)
	project, err := reader.Project(from.Project)
	loss, lost := from.Lost(0)
	switch {
	case !place.Paused && !worker.Governs(place.Target):
		detail := "not governed, so sandmesh neither stops nor carries what it sends: " + catalog.WhyUngoverned(place.Worker, worker, place.Target)
		return client.Verdict{Allowed: !private, By: string(policy.ByWorker), Detail: detail}, nil
	case errors.Is(err, catalog.ErrNotFound) || from.Misnamed:
		return refusedBy(policy.ByProject, "its project is unknown, or another has its name"), nil
	case err != nil:
		return client.Verdict{}, err
	case lost && !place.Paused && loss.Contested:
		return refusedBy(policy.ByRow, "another sandbox claims its target too"), nil
	case lost && !place.Paused:
		return refusedBy(policy.ByRow, "another sandbox has taken its target"), nil
	}
	var verdict client.Verdict
	if private {
		verdict, err = judgePrivate(reader, from, peer, to.Port)
	} else {
		verdict, err = judgePublic(reader, from, catalog.JudgeOf(from, project, worker, catalog.MembersOf(nodes, place.Worker)), to)
	}
	if place.Paused {
		verdict.Detail = "once it runs, " + verdict.Detail
	}
	return verdict, err
}

func judgePublic(reader *catalog.Reader, from *catalog.Sandbox, judge policy.Judge, to Destination) (client.Verdict, error) {
	v := judge.Host(to.Name, to.Port)
	if to.Addr.IsValid() {
		v = judge.Connect(policy.Conn{To: netip.AddrPortFrom(to.Addr, to.Port)})
	}
	verdict := client.Verdict{Allowed: v.Allowed, Reported: v.Reported, By: string(v.By), Rule: v.Rule, Add: v.Add, Detail: v.String()}
	if !v.Allowed || judge.Row == nil || to.Port != secrets.Port {
		return verdict, nil
	}
	for _, name := range judge.Row.Secrets {
		switch secret, err := secrets.Describe(reader, from.Project, name); {
		case errors.Is(err, catalog.ErrNotFound):
			verdict.Detail += fmt.Sprintf("; the policy names the secret %s, which the project %s does not have", name, from.Project)
		case err != nil:
			return verdict, err
		case secret.Covers(to.Name):
			verdict.Secrets = append(verdict.Secrets, name)
			verdict.Detail += fmt.Sprintf("; an edge sets %s from the secret %s", secret.Header, name)
		}
	}
	return verdict, nil
}

// judgePrivate says the same of another project's sandbox as of none.
func judgePrivate(reader *catalog.Reader, from *catalog.Sandbox, name string, port uint16) (client.Verdict, error) {
	const byNetwork policy.Source = "network"
	network := from.Egress.Network
	if network == "" {
		return refusedBy(byNetwork, "%s is in no network", from.ID), nil
	}
	peers, err := reader.Network(from.Project, network)
	peers = slices.DeleteFunc(peers, func(p *catalog.Sandbox) bool { return p.Access.App != name && (p.ID != name || p.Shadowed) })
	if err != nil || len(peers) == 0 {
		return refusedBy(byNetwork, "the network %s has no sandbox or app %s", network, name), err
	}
	for _, peer := range peers {
		if _, published := peer.Port(port); published {
			return client.Verdict{Allowed: true, By: string(byNetwork), Detail: fmt.Sprintf("allowed by the network %s, by way of an edge", network)}, nil
		}
	}
	return refusedBy(byNetwork, "%s does not publish port %d", name, port), nil
}

func refusedBy(by policy.Source, format string, args ...any) client.Verdict {
	return client.Verdict{By: string(by), Detail: "refused: " + fmt.Sprintf(format, args...)}
}

package api

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/secrets"
	"github.com/sandmesh/sandmesh/internal/policy"
)

// A destination is what a sandbox is asked about: a name or an address, and a port.
type destination struct {
	name string
	addr netip.Addr
	port uint16
}

func parseDestination(to string) (destination, error) {
	host, port, _ := net.SplitHostPort(to) // an error leaves the port empty
	number, err := strconv.ParseUint(port, 10, 16)
	d := destination{port: uint16(number)}
	d.addr, _ = netip.ParseAddr(host)
	d.name, _ = policy.Name(host)
	if err != nil || d.port == 0 || d.name == "" && !d.addr.IsValid() {
		return d, invalid("to", "must be a host and a port, such as pypi.org:443, 198.51.100.7:5432 or [2001:db8::1]:22")
	}
	return d, nil
}

// explainEgress judges a connection from this node's catalog, with the code that workers enforce by. It sends nothing, and looks up no name.
func (s *Server) explainEgress(w http.ResponseWriter, r *http.Request) error {
	id := r.PathValue("id")
	to, err := parseDestination(r.URL.Query().Get("to"))
	if err != nil {
		return err
	}
	from, err := s.reader.Sandbox(id)
	if err == nil && !callerOf(r).sees(from.Project) {
		err = catalog.ErrNotFound
	}
	if err != nil {
		return named(err, "sandbox", id)
	}
	verdict, err := s.judgeEgress(from, to)
	if err == nil {
		WriteJSON(w, http.StatusOK, verdict)
	}
	return err
}

func refusedBy(by policy.Source, format string, args ...any) client.Verdict {
	return client.Verdict{By: string(by), Detail: "refused: " + fmt.Sprintf(format, args...)}
}

func (s *Server) judgeEgress(from *catalog.Sandbox, to destination) (client.Verdict, error) {
	nodes, err := s.reader.Nodes()
	if err != nil {
		return client.Verdict{}, err
	}
	place := from.Placement
	var worker policy.Worker
	if i := slices.IndexFunc(nodes, func(n catalog.Node) bool { return n.Name == place.Worker }); i >= 0 {
		worker = nodes[i].Egress
	}
	peer, private := policy.PrivateName(to.name)
	project, err := s.reader.Project(from.Project)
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
		verdict, err = s.judgePrivate(from, peer, to.port)
	} else {
		verdict, err = s.judgePublic(from, catalog.JudgeOf(from, project, worker, catalog.MembersOf(nodes, place.Worker)), to)
	}
	if place.Paused {
		verdict.Detail = "once it runs, " + verdict.Detail
	}
	return verdict, err
}

func (s *Server) judgePublic(from *catalog.Sandbox, judge policy.Judge, to destination) (client.Verdict, error) {
	v := judge.Host(to.name, to.port)
	if to.addr.IsValid() {
		v = judge.Connect(policy.Conn{To: netip.AddrPortFrom(to.addr, to.port)})
	}
	verdict := client.Verdict{Allowed: v.Allowed, Reported: v.Reported, By: string(v.By), Rule: v.Rule, Add: v.Add, Detail: v.String()}
	if !v.Allowed || judge.Row == nil || to.port != secrets.Port {
		return verdict, nil
	}
	for _, name := range judge.Row.Secrets {
		switch secret, err := secrets.Describe(s.reader, from.Project, name); {
		case errors.Is(err, catalog.ErrNotFound):
			verdict.Detail += fmt.Sprintf("; the policy names the secret %s, which the project %s does not have", name, from.Project)
		case err != nil:
			return verdict, err
		case secret.Covers(to.name):
			verdict.Secrets = append(verdict.Secrets, name)
			verdict.Detail += fmt.Sprintf("; an edge sets %s from the secret %s", secret.Header, name)
		}
	}
	return verdict, nil
}

// judgePrivate says the same of another project's sandbox as of none.
func (s *Server) judgePrivate(from *catalog.Sandbox, name string, port uint16) (client.Verdict, error) {
	const byNetwork policy.Source = "network"
	network := from.Egress.Network
	if network == "" {
		return refusedBy(byNetwork, "%s is in no network", from.ID), nil
	}
	peers, err := s.reader.Network(from.Project, network)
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

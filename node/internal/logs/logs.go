// Package logs gathers recent log entries from the whole mesh.
//
// Each edge and egress service keeps its own in a ring, and nothing is shipped until somebody asks. The node
// that is asked calls the others over their peer ports, and each of those reads the rings on its services' sockets.
package logs

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/logring"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
	"github.com/sandmesh/sandmesh/node/internal/probe"
)

// Config is what a [Mesh] needs.
type Config struct {
	Self     *identity.Self
	Reader   *catalog.Reader
	Calls    *peer.Calls // not yet running
	Live     func(name string) bool
	Prober   probe.Prober
	Services []string // that this node runs
}

// A Mesh reads the rings of all nodes, and answers those that ask for this one's.
type Mesh struct{ Config }

// New returns a Mesh.
func New(config Config) *Mesh {
	m := &Mesh{config}
	m.Calls.Handle(topic, maxAsked, m.serve)
	return m
}

func hasRing(service string) bool { return service == ipc.Edge || service == ipc.Egress }

// Read returns the newest entries that match a query, whose limit must be set.
func (m *Mesh) Read(ctx context.Context, q client.LogQuery) (client.Logs, error) {
	return m.ReadNear(ctx, q, "")
}

// ReadNear is [Mesh.Read] for a caller that asks again and again. Of the workers it asks only the one named, if one is.
func (m *Mesh) ReadNear(ctx context.Context, q client.LogQuery, worker string) (client.Logs, error) {
	from, err := parseCursor(q.After)
	if err != nil {
		return client.Logs{}, &catalog.FieldError{Field: "after", Reason: err.Error()}
	}
	nodes, err := m.Reader.Nodes()
	if err != nil {
		return client.Logs{}, err
	}
	nodes = slices.DeleteFunc(nodes, func(n catalog.Node) bool {
		mayHaveEgress := n.Roles.Has(identity.Worker) && q.Kind != client.LogRequest && (worker == "" || worker == n.Name)
		return !n.Roles.Has(identity.Edge) && !mayHaveEgress
	})
	g := gathering{
		query: logring.Query{Kind: q.Kind, Project: q.Project, Sandbox: q.Sandbox, RequestID: q.RequestID, Errors: q.Errors, Limit: q.Limit},
		logs:  client.Logs{Entries: []client.LogEntry{}}, next: cursor{},
	}
	for _, n := range nodes {
		for service, at := range from[n.Name] {
			g.next.set(n.Name, service, at)
		}
	}
	g.logs.Reasons = m.askAll(ctx, nodes, func(node string) question { return question{Query: g.query, After: from[node]} }, g.take)
	g.logs.Unreachable = append([]string{}, slices.Sorted(maps.Keys(g.logs.Reasons))...)
	g.logs.Cursor = g.next.String()
	return g.logs, nil
}

// A gathering merges the nodes' answers, and never holds more than one of them beside the result.
type gathering struct {
	query logring.Query
	logs  client.Logs
	next  cursor
}

func (g *gathering) take(node catalog.Node, a answer) {
	for service, ring := range a.Rings {
		if !hasRing(service) {
			continue
		}
		for _, e := range ring.Entries[:min(len(ring.Entries), g.query.Limit)] {
			if e.Node = node.Name; g.query.Matches(&e) && mayReport(node, &e) {
				g.logs.Entries = append(g.logs.Entries, client.LogEntry(e))
				g.next.set(node.Name, service, ring.Cursor)
			}
		}
		g.logs.More = g.logs.More || ring.More
	}
	slices.SortStableFunc(g.logs.Entries, func(a, b client.LogEntry) int { return cmp.Or(b.Time.Compare(a.Time), cmp.Compare(a.Node, b.Node)) })
	if len(g.logs.Entries) > g.query.Limit {
		g.logs.Entries, g.logs.More = g.logs.Entries[:g.query.Limit], true
	}
}

// mayReport keeps a worker from making up visitors' requests, or the entries of a project that it is not invited to.
func mayReport(node catalog.Node, e *logring.Entry) bool {
	return node.Roles.Has(identity.Edge) || e.Kind == logring.Egress && (node.Project == "" || node.Project == e.Project)
}

// A Tally counts failures of one kind, on all the edges that had them.
type Tally struct {
	logring.Tally
	Edges []string `json:"edges"`
}

// Failures sums up a stretch of time, as far as the rings still have it.
type Failures struct {
	Tallies []Tally           `json:"tallies"` // the latest first
	Reasons map[string]string `json:"reasons"` // by the edges that did not answer
}

// Failures sums up the requests that have failed within the last stretch of time, on every edge.
func (m *Mesh) Failures(ctx context.Context, within time.Duration) (Failures, error) {
	nodes, err := m.Reader.Nodes()
	if err != nil {
		return Failures{}, err
	}
	nodes = slices.DeleteFunc(nodes, func(n catalog.Node) bool { return !n.Roles.Has(identity.Edge) })
	q := question{Query: logring.Query{Kind: logring.Request}, TallySeconds: int(within.Seconds())}
	sums := map[logring.Tally]*Tally{}
	f := Failures{Tallies: []Tally{}}
	f.Reasons = m.askAll(ctx, nodes, func(string) question { return q }, func(node catalog.Node, a answer) {
		for _, t := range a.Rings[ipc.Edge].Tallies {
			key := logring.Tally{Sandbox: t.Sandbox, Port: t.Port, Status: t.Status, Error: t.Error, Hop: t.Hop}
			sum := sums[key]
			if sum == nil {
				sums[key] = &Tally{t, []string{node.Name}}
				continue
			}
			sum.Count, sum.Edges = sum.Count+t.Count, append(sum.Edges, node.Name)
			if t.AgoMillis < sum.AgoMillis {
				sum.AgoMillis, sum.Recovered = t.AgoMillis, t.Recovered
			}
		}
	})
	for _, sum := range sums {
		slices.Sort(sum.Edges)
		f.Tallies = append(f.Tallies, *sum)
	}
	slices.SortFunc(f.Tallies, func(a, b Tally) int { return cmp.Compare(a.AgoMillis, b.AgoMillis) })
	f.Tallies = f.Tallies[:min(len(f.Tallies), logring.MaxLimit)]
	return f, nil
}

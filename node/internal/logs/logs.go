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

// Read returns the newest entries that match a query, whose limit must be set. Since is as in a [logring.Query].
func (m *Mesh) Read(ctx context.Context, q client.LogQuery, since int64) (client.Logs, error) {
	return m.read(ctx, q, since, "")
}

// ReadNear is [Mesh.Read] for a caller that asks again and again. Of the workers it asks only the one named, if one is.
func (m *Mesh) ReadNear(ctx context.Context, q client.LogQuery, worker string) (client.Logs, error) {
	return m.read(ctx, q, 0, worker)
}

func (m *Mesh) read(ctx context.Context, q client.LogQuery, since int64, worker string) (client.Logs, error) {
	from, err := parseCursor(q.After)
	if err != nil {
		return client.Logs{}, &catalog.FieldError{Field: "after", Reason: err.Error()}
	}
	nodes, err := m.Reader.Nodes()
	if err != nil {
		return client.Logs{}, err
	}
	holder, _ := m.placed(q.Sandbox)
	wantsEgress := q.Kind != client.LogRequest && q.RequestID == "" // a worker's entries have no id
	nodes = slices.DeleteFunc(nodes, func(n catalog.Node) bool {
		mayHaveEgress := n.Roles.Has(identity.Worker) && wantsEgress && (worker == "" || worker == n.Name) &&
			(!n.ReadOnly || holder == "" || holder == n.Name) // else it would not be believed
		return !n.Roles.Has(identity.Edge) && !mayHaveEgress
	})
	g := gathering{
		query: logring.Query{Kind: q.Kind, Project: q.Project, Sandbox: q.Sandbox, RequestID: q.RequestID, Errors: q.Errors, Since: since, Limit: q.Limit},
		logs:  client.Logs{Entries: []client.LogEntry{}}, next: cursor{}, placed: m.placed,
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

// placed returns a sandbox's worker and project, or nothing if it has no row.
func (m *Mesh) placed(id string) (worker, project string) {
	row, err := m.Reader.Sandbox(id)
	if err != nil {
		return "", ""
	}
	return row.Placement.Worker, row.Project
}

// A gathering merges the nodes' answers, and never holds more than one of them beside the result.
type gathering struct {
	query  logring.Query
	logs   client.Logs
	next   cursor
	placed func(id string) (worker, project string)
}

// take believes an edge. It believes a worker only of the outbound connections of its own sandboxes.
func (g *gathering) take(node catalog.Node, a answer) {
	hosted := map[[2]string]bool{} // by sandbox and project, to spare the catalog
	mayReport := func(e *logring.Entry) bool {
		key := [2]string{e.Sandbox, e.Project}
		if _, known := hosted[key]; !known {
			hosted[key] = g.mayHaveHosted(node, e)
		}
		return e.Kind == logring.Egress && e.Worker == node.Name && hosted[key]
	}
	for service, ring := range a.Rings.byService() {
		for _, e := range ring.Entries[:min(len(ring.Entries), g.query.Limit)] {
			e = e.Cut()
			e.Node = node.Name
			if g.query.Matches(&e) && (node.Roles.Has(identity.Edge) || mayReport(&e)) {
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

// mayHaveHosted keeps a worker that runs strangers' code from making up the entries of another's sandbox.
//
// The catalog does not say where a sandbox has been. So of one that is on no worker now, which is usually
// one that was deleted, a worker is believed unless its invite names another project.
func (g *gathering) mayHaveHosted(node catalog.Node, e *logring.Entry) bool {
	if !node.ReadOnly {
		return true // it could place any sandbox on itself
	}
	switch worker, project := g.placed(e.Sandbox); {
	case worker == node.Name && project == e.Project:
		return true
	case worker != node.Name && worker != "":
		return false
	}
	return node.Project == "" || node.Project == e.Project
}

// A Tally counts failures of one kind, on all the edges that had them.
type Tally struct {
	logring.Tally
	Edges []string `json:"edges"`
}

// Failures sums up a stretch of time, as far as the rings still have it.
type Failures struct {
	Tallies []Tally           `json:"tallies"` // in the order of [logring.Foremost]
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
	keyOf := func(t logring.Tally) logring.Tally {
		return logring.Tally{Sandbox: t.Sandbox, Port: t.Port, Status: t.Status, Error: t.Error, Hop: t.Hop}
	}
	sums := map[logring.Tally]*Tally{}
	f := Failures{Tallies: []Tally{}}
	f.Reasons = m.askAll(ctx, nodes, func(string) question { return q }, func(node catalog.Node, a answer) {
		for _, t := range a.Rings.Edge.Tallies {
			sum := sums[keyOf(t)]
			if sum == nil {
				sums[keyOf(t)] = &Tally{t, []string{node.Name}}
				continue
			}
			sum.Count, sum.Edges = sum.Count+t.Count, append(sum.Edges, node.Name)
			if t.AgoMillis < sum.AgoMillis {
				sum.AgoMillis, sum.Recovered = t.AgoMillis, t.Recovered
			}
		}
	})
	var all []logring.Tally
	for _, sum := range sums {
		all = append(all, sum.Tally)
	}
	for _, t := range logring.Foremost(all) {
		f.Tallies = append(f.Tallies, Tally{t, slices.Sorted(slices.Values(sums[keyOf(t)].Edges))})
	}
	return f, nil
}

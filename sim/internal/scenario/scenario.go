// Package scenario reads the files that describe a simulated mesh and what
// happens to it. It refuses, with its line, whatever could not be played.
// docs/reference/simulator.md is the format's manual.
package scenario

import (
	"fmt"
	"net/netip"
	"slices"
	"time"
)

// The limits of a scenario.
const (
	formatVersion = 1

	maxFileSize  = 1 << 20
	maxRegions   = 50
	maxNodes     = 1000
	maxSteps     = 10_000
	maxDuration  = 7 * 24 * time.Hour
	maxDelay     = 5 * time.Second
	maxSkew      = 20 * 365 * 24 * time.Hour
	maxRate      = 10_000 // writes or requests per second
	maxRequests  = 2_000_000
	maxLabelSize = 1 << 20
	// maxSightings bounds writes times nodes: a run notes when each write reached each node.
	maxSightings = 20_000_000

	// defaultWindow is what Linux lets a TCP socket's send buffer grow to.
	defaultWindow = 4 << 20
	minWindow     = 1 << 10
)

// Targets holds every address that a simulated sandbox may have.
var Targets = netip.MustParsePrefix("10.0.0.0/8")

// A Scenario is a mesh, its network, and the steps to play on them.
type Scenario struct {
	Name  string // of the file or the built-in
	Nodes []Node // region by region, edges first; the first founds the mesh

	Version      int           `toml:"version"`
	Description  string        `toml:"description"`
	Seed         int           `toml:"seed"`
	Probe        Duration      `toml:"probe"` // how often edges are asked for the published sandboxes; 0 is never
	Anycast      bool          `toml:"anycast"`
	Network      Network       `toml:"network"`
	Orchestrator *Orchestrator `toml:"orchestrator"`
	Regions      []Region      `toml:"regions"`
	Steps        []Step        `toml:"steps"` // in order of time

	lines lines
}

// Network describes the links between regions. Within one, only LocalDelay applies.
type Network struct {
	Delay      Duration `toml:"delay"`
	LocalDelay Duration `toml:"local_delay"`
	Jitter     Duration `toml:"jitter"`
	Loss       float64  `toml:"loss"`
	Repeat     float64  `toml:"repeat"`
	Reorder    float64  `toml:"reorder"`
	Window     int      `toml:"window"` // bytes that a stream holds for its reader before its writer waits
	Links      []Link   `toml:"links"`
}

// A Link sets one pair of regions apart from the rest.
type Link struct {
	Between []string  `toml:"between,required"`
	Delay   *Duration `toml:"delay"`
	Loss    *float64  `toml:"loss"`
}

// Between returns the network as it is between two regions.
func (n Network) Between(a, b string) Network {
	if a == b {
		return Network{Delay: n.LocalDelay}
	}
	for _, l := range n.Links {
		if !slices.Contains(l.Between, a) || !slices.Contains(l.Between, b) {
			continue
		}
		if l.Delay != nil {
			n.Delay = *l.Delay
		}
		if l.Loss != nil {
			n.Loss = *l.Loss
		}
	}
	n.Links = nil
	return n
}

// An Orchestrator on each worker pauses its sandboxes on `idle` and resumes them on `wake`.
type Orchestrator struct {
	Resume Duration `toml:"resume"` // how long resuming takes
}

// A Region is a group of nodes close to each other.
type Region struct {
	Name     string `toml:"name,required"`
	Edges    int    `toml:"edges"`
	Workers  int    `toml:"workers"`
	Confined int    `toml:"confined"` // how many of the workers, counted from the last; the others are writers

	OutboundOnly int `toml:"outbound_only"` // how many of the workers, counted from the last
}

// A Node is one member of the mesh.
type Node struct {
	Name         string
	Region       string
	Edge         bool // else a worker
	Confined     bool // a worker that may write only its own sandboxes
	OutboundOnly bool // a worker that accepts no connection
	Governs      bool // a worker with the egress service
	Overwritten  bool // a step restores its catalog while it runs
	Freezes      bool // a step freezes one of its services, so each runs as a process of its own
}

// Services lists what can be frozen on the node.
func (n Node) Services() []string {
	switch {
	case n.Edge:
		return []string{"node", "edge"}
	case n.Governs:
		return []string{"node", "forwarder", "egress"}
	}
	return []string{"node", "forwarder"}
}

// Role is the node's role, as `sandmesh invite` spells it.
func (n Node) Role() string {
	if n.Edge {
		return "edge"
	}
	return "worker"
}

// Select returns the indexes in Nodes of the named nodes, and of all in the named regions.
func (s *Scenario) Select(names ...string) []int {
	var selected []int
	for i, n := range s.Nodes {
		if slices.Contains(names, n.Name) || slices.Contains(names, n.Region) {
			selected = append(selected, i)
		}
	}
	return selected
}

// Index returns the index in Nodes of the named node, or -1.
func (s *Scenario) Index(name string) int {
	return slices.IndexFunc(s.Nodes, func(n Node) bool { return n.Name == name })
}

// Edges returns the indexes of the named edges, or of all edges if none is named.
func (s *Scenario) Edges(names Names) []int { return s.withRole(true, names) }

// Workers is like [Scenario.Edges].
func (s *Scenario) Workers(names Names) []int { return s.withRole(false, names) }

func (s *Scenario) withRole(edge bool, names Names) []int {
	if len(names) == 0 {
		names = s.regionNames()
	}
	return slices.DeleteFunc(s.Select(names...), func(i int) bool { return s.Nodes[i].Edge != edge })
}

func (s *Scenario) regionNames() []string {
	var names []string
	for _, r := range s.Regions {
		names = append(names, r.Name)
	}
	return names
}

// Duration is the time at which the last step, load, traffic or freeze ends.
func (s *Scenario) Duration() time.Duration {
	var end time.Duration
	for _, step := range s.Steps {
		var lasts Duration
		switch {
		case step.Load != nil:
			lasts = step.Load.For
		case step.Traffic != nil:
			lasts = step.Traffic.For
		case step.Freeze != nil:
			lasts = step.Freeze.For
		}
		end = max(end, step.At.Duration+lasts.Duration)
	}
	return end
}

// A Step does one thing: exactly one field after MayFail is set.
type Step struct {
	Line    int
	Kind    string   // the key of that field
	At      Duration `toml:"at,required"`
	MayFail bool     `toml:"may_fail"` // a refused write does not fail the run

	Publish   *Publish `toml:"publish,action"`
	Unpublish *Change  `toml:"unpublish,action"`
	Move      *Move    `toml:"move,action"`
	Pause     *Change  `toml:"pause,action"`
	Resume    *Change  `toml:"resume,action"`
	SQL       *SQL     `toml:"sql,action"`
	Load      *Load    `toml:"load,action"`
	Traffic   *Traffic `toml:"traffic,action"`

	Partition []Names `toml:"partition,action"`
	Cut       *Cut    `toml:"cut,action"`
	Block     Names   `toml:"block,action"`
	Heal      bool    `toml:"heal,action"`
	Kill      Names   `toml:"kill,action"`
	Restart   Names   `toml:"restart,action"`
	Freeze    *Freeze `toml:"freeze,action"`
	Skew      *Skew   `toml:"skew,action"`
	Backup    string  `toml:"backup,action"`
	Restore   string  `toml:"restore,action"`
	Overwrite string  `toml:"overwrite,action"`
	Lie       string  `toml:"lie,action"`
	Wipe      string  `toml:"wipe,action"`
	Readdress string  `toml:"readdress,action"`

	Measure bool    `toml:"measure,action"`
	Expect  *Expect `toml:"expect,action"`
}

// Publish starts an app and writes its row.
type Publish struct {
	ID          string     `toml:"id,required"`
	Worker      Names      `toml:"worker,required"` // several take turns, with Count
	On          string     `toml:"on"`              // empty is the worker
	Count       int        `toml:"count"`           // publishes id-1 to id-Count instead
	Target      netip.Addr `toml:"target"`          // evicts the app that had the address
	Token       string     `toml:"token"`           // makes it private
	IdleTimeout Duration   `toml:"idle_timeout"`
	Wake        bool       `toml:"wake"`
	Upsert      bool       `toml:"upsert"` // a plain PUT, for which a node that lacks the id asks the others
	LabelBytes  int        `toml:"label_bytes"`
	Network     string     `toml:"network"`
	Egress      string     `toml:"egress"`   // a policy, in JSON
	Internal    bool       `toml:"internal"` // its port is for its network alone
}

// IDs lists the sandboxes that p publishes.
func (p *Publish) IDs() []string {
	if p.Count == 0 {
		return []string{p.ID}
	}
	ids := make([]string, p.Count)
	for i := range ids {
		ids[i] = fmt.Sprintf("%s-%d", p.ID, i+1)
	}
	return ids
}

// A Change names a sandbox, and the node to write to.
type Change struct {
	ID string `toml:"id,required"`
	On string `toml:"on"` // Parse fills in the sandbox's worker
}

// Move starts the app on another worker and points the row at it.
type Move struct {
	ID     string `toml:"id,required"`
	Worker string `toml:"worker,required"`
	On     string `toml:"on"` // Parse fills in Worker, or the founder if that is confined
}

// SQL runs a statement through a node's API.
type SQL struct {
	On        string `toml:"on,required"`
	Statement string `toml:"statement,required"`
}

// Load publishes, moves and unpublishes sandboxes of its own, in the background.
type Load struct {
	WritesPerSecond float64  `toml:"writes_per_second,required"`
	For             Duration `toml:"for,required"`
	On              Names    `toml:"on"` // empty is every running node
}

// Traffic sends requests in the background.
type Traffic struct {
	Sandbox           string   `toml:"sandbox,required"` // or the id of a publish with a count, for each in turn
	RequestsPerSecond float64  `toml:"requests_per_second,required"`
	For               Duration `toml:"for,required"`
	Edge              Names    `toml:"edge"`   // empty is every running edge
	Method            string   `toml:"method"` // GET or POST
}

// Cut drops what some nodes send to others.
type Cut struct {
	From Names `toml:"from,required"`
	To   Names `toml:"to,required"`
}

// Freeze stops one service for a time, as SIGSTOP does.
type Freeze struct {
	Node    string   `toml:"node,required"`
	Service string   `toml:"service,required"`
	For     Duration `toml:"for,required"`
}

// Skew sets how far a node's wall clock is from true time.
type Skew struct {
	Node string `toml:"node,required"`
	By   Offset `toml:"by,required"`
}

// An Expect states one thing that must hold: exactly one of its action fields is set.
type Expect struct {
	Kind   string   // the key of that field
	Within Duration `toml:"within"` // keep trying for this long

	Status     int      `toml:"status,action"`
	Sandbox    string   `toml:"sandbox"`
	Edge       string   `toml:"edge"`
	Client     string   `toml:"client"` // a region whose client asks the anycast address
	Token      string   `toml:"token"`
	Error      string   `toml:"error"`
	Worker     string   `toml:"worker"`
	FasterThan Duration `toml:"faster_than"`

	// A host that Sandbox sends a request to.
	Reaches     string `toml:"reaches,action"`
	CannotReach string `toml:"cannot_reach,action"`

	Converged  *bool    `toml:"converged,action"`
	Served     bool     `toml:"served,action"`
	Query      string   `toml:"query,action"`
	Rows       [][]Cell `toml:"rows"`
	Ready      *bool    `toml:"ready,action"`
	Tombstones *int     `toml:"tombstones,action"`
	On         Names    `toml:"on"` // empty is every running node

	// Upper bounds on what happened since the last measure step.
	PropagationP99     Duration `toml:"propagation_p99,action"`
	EdgePropagationP99 Duration `toml:"edge_propagation_p99,action"`
	BytesPerSecond     int      `toml:"bytes_per_second,action"`
	FailedRequests     *int     `toml:"failed_requests,action"`
	DeclaredDead       *int     `toml:"declared_dead,action"`

	Wakes          *int     `toml:"wakes,action"`
	IdleWithin     Duration `toml:"idle_within,action"`
	ActivityWithin Duration `toml:"activity_within,action"`
	TotalsExact    bool     `toml:"totals_exact,action"`
}

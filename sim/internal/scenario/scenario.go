// Package scenario reads the files that describe a simulated mesh and what
// happens to it. It refuses, with its line, whatever could not be played.
// docs/simulator.md is the format's manual.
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
)

// A Scenario is a mesh, its network, and the steps to play on them.
type Scenario struct {
	Name  string // of the file or the built-in
	Nodes []Node // region by region, edges first; the first founds the mesh

	Version      int           `toml:"version"`
	Description  string        `toml:"description"`
	Seed         int           `toml:"seed"`
	Probe        time.Duration `toml:"probe"` // how often edges are asked for the published sandboxes; 0 is never
	Anycast      bool          `toml:"anycast"`
	Network      Network       `toml:"network"`
	Orchestrator *Orchestrator `toml:"orchestrator"`
	Regions      []Region      `toml:"regions"`
	Steps        []Step        `toml:"steps"` // in order of time

	lines lines
}

// Network describes the links between regions. Within one, only LocalDelay applies.
type Network struct {
	Delay      time.Duration `toml:"delay"`
	LocalDelay time.Duration `toml:"local_delay"`
	Jitter     time.Duration `toml:"jitter"`
	Loss       float64       `toml:"loss"`
	Repeat     float64       `toml:"repeat"`
	Reorder    float64       `toml:"reorder"`
	Links      []Link        `toml:"links"`
}

// A Link sets one pair of regions apart from the rest.
type Link struct {
	Between []string       `toml:"between,required"`
	Delay   *time.Duration `toml:"delay"`
	Loss    *float64       `toml:"loss"`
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
	Resume time.Duration `toml:"resume"` // how long resuming takes
}

// A Region is a group of nodes close to each other.
type Region struct {
	Name    string `toml:"name,required"`
	Edges   int    `toml:"edges"`
	Workers int    `toml:"workers"`
}

// A Node is one member of the mesh.
type Node struct {
	Name   string
	Region string
	Edge   bool // else a worker
}

// Role is the node's role, as `sandmesh invite` spells it.
func (n Node) Role() string {
	if n.Edge {
		return "edge"
	}
	return "worker"
}

// Names is a list of nodes and regions. A file may give one without brackets.
type Names []string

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

// Duration is the time at which the last step, load or traffic ends.
func (s *Scenario) Duration() time.Duration {
	var end time.Duration
	for _, step := range s.Steps {
		switch {
		case step.Load != nil:
			step.At += step.Load.For
		case step.Traffic != nil:
			step.At += step.Traffic.For
		}
		end = max(end, step.At)
	}
	return end
}

// A Step does one thing: exactly one field after MayFail is set.
type Step struct {
	Line    int
	Kind    string        // the key of that field
	At      time.Duration `toml:"at,required"`
	MayFail bool          `toml:"may_fail"` // a refused write does not fail the run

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
	Heal      bool    `toml:"heal,action"`
	Kill      Names   `toml:"kill,action"`
	Restart   Names   `toml:"restart,action"`
	Skew      *Skew   `toml:"skew,action"`
	Backup    string  `toml:"backup,action"`
	Restore   string  `toml:"restore,action"`
	Wipe      string  `toml:"wipe,action"`
	Readdress string  `toml:"readdress,action"`

	Measure bool    `toml:"measure,action"`
	Expect  *Expect `toml:"expect,action"`
}

// Publish starts an app and writes its row.
type Publish struct {
	ID          string        `toml:"id,required"`
	Worker      Names         `toml:"worker,required"` // several take turns, with Count
	On          string        `toml:"on"`              // empty is the worker
	Count       int           `toml:"count"`           // publishes id-1 to id-Count instead
	Target      netip.Addr    `toml:"target"`          // evicts the app that had the address
	Token       string        `toml:"token"`           // makes it private
	IdleTimeout time.Duration `toml:"idle_timeout"`
	Wake        bool          `toml:"wake"`
	LabelBytes  int           `toml:"label_bytes"`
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
	On     string `toml:"on"` // Parse fills in Worker
}

// SQL runs a statement through a node's API.
type SQL struct {
	On        string `toml:"on,required"`
	Statement string `toml:"statement,required"`
}

// Load publishes, moves and unpublishes sandboxes of its own, in the background.
type Load struct {
	WritesPerSecond float64       `toml:"writes_per_second,required"`
	For             time.Duration `toml:"for,required"`
	On              Names         `toml:"on"` // empty is every running node
}

// Traffic sends requests in the background.
type Traffic struct {
	Sandbox           string        `toml:"sandbox,required"` // or the id of a publish with a count, for each in turn
	RequestsPerSecond float64       `toml:"requests_per_second,required"`
	For               time.Duration `toml:"for,required"`
	Edge              Names         `toml:"edge"`   // empty is every running edge
	Method            string        `toml:"method"` // GET or POST
}

// Cut drops what some nodes send to others.
type Cut struct {
	From Names `toml:"from,required"`
	To   Names `toml:"to,required"`
}

// Skew sets how far a node's wall clock is from true time.
type Skew struct {
	Node string        `toml:"node,required"`
	By   time.Duration `toml:"by,required,signed"`
}

// An Expect states one thing that must hold: exactly one of its action fields is set.
type Expect struct {
	Kind   string        // the key of that field
	Within time.Duration `toml:"within"` // keep trying for this long

	Status     int           `toml:"status,action"`
	Sandbox    string        `toml:"sandbox"`
	Edge       string        `toml:"edge"`
	Client     string        `toml:"client"` // a region whose client asks the anycast address
	Token      string        `toml:"token"`
	Error      string        `toml:"error"`
	Worker     string        `toml:"worker"`
	FasterThan time.Duration `toml:"faster_than"`

	Converged  *bool    `toml:"converged,action"`
	Served     bool     `toml:"served,action"`
	Query      string   `toml:"query,action"`
	Rows       [][]Cell `toml:"rows"`
	Ready      *bool    `toml:"ready,action"`
	Tombstones *int     `toml:"tombstones,action"`
	On         Names    `toml:"on"` // empty is every running node

	// Upper bounds on what happened since the last measure step.
	PropagationP99     time.Duration `toml:"propagation_p99,action"`
	EdgePropagationP99 time.Duration `toml:"edge_propagation_p99,action"`
	BytesPerSecond     int           `toml:"bytes_per_second,action"`
	FailedRequests     *int          `toml:"failed_requests,action"`
	DeclaredDead       *int          `toml:"declared_dead,action"`

	Wakes          *int          `toml:"wakes,action"`
	IdleWithin     time.Duration `toml:"idle_within,action"`
	ActivityWithin time.Duration `toml:"activity_within,action"`
	TotalsExact    bool          `toml:"totals_exact,action"`
}

// A Cell is a value in a query's result, as text.
type Cell string

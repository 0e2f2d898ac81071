package scenario

import (
	"fmt"
	"regexp"
	"slices"
	"time"
)

const minProbe = 10 * time.Millisecond

var regionName = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,18}[a-z0-9])?$`)

// checkMesh checks all but the steps, and names the nodes.
func (f *faults) checkMesh() {
	s := f.scenario
	f.checkRegions()
	if len(f.found) > 0 {
		return
	}
	for _, r := range s.Regions {
		for i := range r.Edges {
			s.Nodes = append(s.Nodes, Node{Name: fmt.Sprintf("%s-edge-%d", r.Name, i+1), Region: r.Name, Edge: true})
		}
		for i := range r.Workers {
			s.Nodes = append(s.Nodes, Node{
				Name: fmt.Sprintf("%s-worker-%d", r.Name, i+1), Region: r.Name,
				Confined: i >= r.Workers-r.Confined, OutboundOnly: i >= r.Workers-r.OutboundOnly,
			})
		}
	}
	for i, r := range s.Regions {
		if s.Index(r.Name) >= 0 {
			f.add(join("regions", i), "%s is also the name of a node: rename the region", r.Name)
		}
	}
	if s.Probe.Duration != 0 && s.Probe.Duration < minProbe {
		f.add("probe", `probe must be at least %v, or "0s" for none`, minProbe)
	}
	if s.Orchestrator != nil {
		f.atMost("orchestrator.resume", s.Orchestrator.Resume, time.Hour)
	}
	f.checkNetwork()
}

func (f *faults) checkRegions() {
	s, nodes := f.scenario, 0
	if len(s.Regions) == 0 || len(s.Regions) > maxRegions {
		f.add("regions", "a scenario needs 1 to %d [[regions]], each with a name, edges and workers; this has %d", maxRegions, len(s.Regions))
		return
	}
	for i, r := range s.Regions {
		path := join("regions", i)
		nodes += min(r.Edges, maxNodes+1) + min(r.Workers, maxNodes+1)
		switch {
		case !regionName.MatchString(r.Name):
			f.add(join(path, "name"), "a region's name is 1 to 20 of a-z, 0-9 and inner hyphens, not %q", r.Name)
		case slices.Index(s.regionNames(), r.Name) < i:
			f.add(join(path, "name"), "there is already a region named %s", r.Name)
		case r.Edges == 0 && r.Workers == 0:
			f.add(path, "region %s has no nodes: give it edges or workers", r.Name)
		case r.Confined > r.Workers:
			f.add(join(path, "confined"), "confined says how many of the region's %d workers are confined, and cannot be %d", r.Workers, r.Confined)
		case i == 0 && r.Edges == 0 && r.Confined == r.Workers:
			f.add(join(path, "confined"), "the first node founds the mesh, and cannot be confined: give %s an edge, or another worker", r.Name)
		case r.OutboundOnly > r.Workers:
			f.add(join(path, "outbound_only"), "outbound_only says how many of the region's %d workers accept no connection, and cannot be %d", r.Workers, r.OutboundOnly)
		case i == 0 && r.Edges == 0 && r.OutboundOnly == r.Workers:
			f.add(join(path, "outbound_only"), "the first node founds the mesh, and cannot be outbound-only: give %s an edge, or another worker", r.Name)
		case nodes > maxNodes:
			f.add(path, "region %s takes the mesh beyond the limit of %d nodes", r.Name, maxNodes)
			return
		}
	}
}

func (f *faults) checkNetwork() {
	n := f.scenario.Network
	f.atMost("network.delay", n.Delay, maxDelay)
	f.atMost("network.local_delay", n.LocalDelay, maxDelay)
	f.atMost("network.jitter", n.Jitter, maxDelay)
	if n.Window < minWindow {
		f.add("network.window", "window must be at least %d bytes", minWindow)
	}
	f.chance("network.loss", n.Loss)
	f.chance("network.repeat", n.Repeat)
	f.chance("network.reorder", n.Reorder)
	for i, l := range n.Links {
		path := join("network.links", i)
		if len(l.Between) != 2 || l.Between[0] == l.Between[1] {
			f.add(join(path, "between"), "between must name two different regions")
		}
		for _, name := range l.Between {
			f.region(join(path, "between"), name)
		}
		if l.Delay != nil {
			f.atMost(join(path, "delay"), *l.Delay, maxDelay)
		}
		if l.Loss != nil {
			f.chance(join(path, "loss"), *l.Loss)
		}
	}
}

func (f *faults) region(path, name string) {
	if regions := f.scenario.regionNames(); !slices.Contains(regions, name) {
		f.add(path, "unknown region %q: %s", name, suggest(name, regions))
	}
}

func (f *faults) atMost(path string, d Duration, limit time.Duration) {
	if d.Abs() > limit {
		f.add(path, "%s is %v, beyond the limit of %v", keyOf(path), d, limit)
	}
}

func (f *faults) chance(path string, p float64) {
	if p >= 1 {
		f.add(path, "%s is a fraction below 1, such as 0.05 for 5%%, not %v", keyOf(path), p)
	}
}

package scenario

import (
	"cmp"
	"maps"
	"net/http"
	"reflect"
	"regexp"
	"slices"
	"time"
)

var sandboxID = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,55}[a-z0-9])?$`)

// A rehearsal walks the steps in order of time, and knows just enough of the
// mesh's state to tell a step that cannot work.
type rehearsal struct {
	*faults
	*Scenario
	dead, backedUp   map[string]bool
	workerOf         map[string]string // each sandbox's latest worker
	counted          map[string]bool   // the ids of publishes with a count
	ranSQL           bool              // so any id may exist
	writes, requests float64
	sentTraffic      bool
}

func (f *faults) checkSteps() {
	s := f.scenario
	if len(s.Steps) > maxSteps {
		f.add(join("steps", maxSteps), "this step is beyond the limit of %d", maxSteps)
		return
	}
	s.markGoverning()
	order := make([]int, len(s.Steps))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(s.Steps[a].At.Duration, s.Steps[b].At.Duration) })
	r := &rehearsal{faults: f, Scenario: s, dead: map[string]bool{}, backedUp: map[string]bool{}, workerOf: map[string]string{}, counted: map[string]bool{}}
	steps := make([]Step, 0, len(order))
	for _, i := range order {
		step := s.Steps[i]
		step.Kind = s.actions(join("steps", i), reflect.TypeFor[Step]())[0]
		path := join(join("steps", i), step.Kind)
		if step.Expect != nil {
			step.Expect.Kind = s.actions(path, reflect.TypeFor[Expect]())[0]
		}
		step.Line = s.lines.of(path)
		f.atMost(join(join("steps", i), "at"), step.At, maxDuration)
		r.step(path, step)
		if !r.withinLimits(path) {
			return
		}
		steps = append(steps, step)
	}
	s.Steps = steps
}

func (r *rehearsal) withinLimits(path string) bool {
	switch {
	case r.writes*float64(len(r.Nodes)) > maxSightings:
		r.add(path, "this makes %.0f writes in all, and the limit for %d nodes is %d", r.writes, len(r.Nodes), maxSightings/len(r.Nodes))
	case r.requests > maxRequests:
		r.add(path, "this makes %.0f requests in all, and the limit is %d", r.requests, maxRequests)
	default:
		return true
	}
	return false
}

func (r *rehearsal) step(path string, step Step) {
	switch step.Kind {
	case "publish":
		r.publish(path, step.Publish)
	case "unpublish", "pause", "resume":
		c := cmp.Or(step.Unpublish, step.Pause, step.Resume)
		if r.sandbox(join(path, "id"), c.ID) {
			c.On = cmp.Or(c.On, r.workerOf[c.ID])
			r.writeTo(path, c.On)
		}
	case "move":
		m := step.Move
		if r.sandbox(join(path, "id"), m.ID) && r.role(join(path, "worker"), m.Worker, false) {
			if m.On == "" && r.Nodes[r.Index(m.Worker)].Confined {
				m.On = r.Nodes[0].Name
			}
			m.On, r.workerOf[m.ID] = cmp.Or(m.On, m.Worker), m.Worker
			r.writeTo(path, m.On)
		}
	case "sql":
		r.ranSQL = true
		r.writeTo(path, step.SQL.On)
	case "load":
		r.names(join(path, "on"), step.Load.On)
		r.writes += r.volume(path, "writes_per_second", step.Load.WritesPerSecond, step.Load.For)
		if len(r.Workers(nil)) == 0 {
			r.add(path, "load publishes sandboxes, and the mesh has no worker")
		}
	case "traffic":
		r.traffic(path, step.Traffic)
	case "heal", "measure":
		if !step.Heal && !step.Measure {
			r.add(path, "%s = false does nothing: remove the step", step.Kind)
		}
	case "expect":
		r.expect(path, step.Expect)
	default:
		r.fault(path, step)
	}
}

func (r *rehearsal) fault(path string, step Step) {
	switch step.Kind {
	case "partition":
		if len(step.Partition) < 2 {
			r.add(path, `a partition needs two sides or more, as in [["ams"], ["sjc"]]`)
		}
		r.apart(path, step.Partition...)
	case "cut":
		r.apart(path, step.Cut.From, step.Cut.To)
	case "block":
		r.names(path, step.Block)
	case "freeze":
		r.freeze(path, step.Freeze)
	case "kill":
		nodes := r.names(path, step.Kill)
		if len(nodes) > 0 && !slices.ContainsFunc(nodes, func(i int) bool { return !r.dead[r.Nodes[i].Name] }) {
			r.add(path, "%s is already dead at that time: restart it first", step.Kill[0])
		}
		for _, i := range nodes {
			r.dead[r.Nodes[i].Name] = true
		}
	case "restart":
		for _, i := range r.names(path, step.Restart) {
			delete(r.dead, r.Nodes[i].Name)
		}
	case "skew":
		r.node(join(path, "node"), step.Skew.Node)
		r.atMost(join(path, "by"), Duration(step.Skew.By), maxSkew)
	case "backup":
		r.backedUp[step.Backup] = r.running(path, step.Backup)
	default:
		name := cmp.Or(step.Restore, step.Overwrite, step.Wipe, step.Lie, step.Readdress)
		if step.Overwrite != "" && r.running(path, name) {
			r.Nodes[r.Index(name)].Overwritten = true
		}
		switch {
		case !r.node(path, name):
		case step.Restore+step.Overwrite != "" && !r.backedUp[name]:
			r.add(path, "%s has no backup to restore: add a backup step before this one", name)
		case step.Readdress == "" && len(r.Nodes) == 1:
			r.add(path, "%s would have no peer to catch up from: add a node", name)
		}
		delete(r.dead, name)
	}
}

func (r *rehearsal) freeze(path string, f *Freeze) {
	r.atMost(join(path, "for"), f.For, maxDuration)
	if !r.running(join(path, "node"), f.Node) {
		return
	}
	node := &r.Nodes[r.Index(f.Node)]
	if !slices.Contains(node.Services(), f.Service) {
		r.add(join(path, "service"), "%s has no service %q: %s", f.Node, f.Service, suggest(f.Service, node.Services()))
	}
	node.Freezes = true
}

func (r *rehearsal) publish(path string, p *Publish) {
	workers := r.Workers(p.Worker)
	if len(r.names(join(path, "worker"), p.Worker)) == 0 {
		return
	}
	r.writes += float64(p.Count)
	switch {
	case len(workers) == 0:
		r.add(join(path, "worker"), "%s has no worker role: %s", p.Worker[0], suggest(p.Worker[0], r.nodeNames(r.Workers(nil))))
		return
	case r.writes*float64(len(r.Nodes)) > maxSightings:
		return
	case r.Has(join(path, "target")) && !Targets.Contains(p.Target):
		r.add(join(path, "target"), "target must be an address in %v", Targets)
	case p.Target.IsValid() && p.Count > 1:
		r.add(join(path, "target"), "%d sandboxes cannot share one target: remove target or count", p.Count)
	case p.LabelBytes > maxLabelSize:
		r.add(join(path, "label_bytes"), "label_bytes is beyond the limit of %d", maxLabelSize)
	case p.IdleTimeout.Duration%time.Second != 0:
		r.add(join(path, "idle_timeout"), "idle_timeout must be whole seconds, not %v", p.IdleTimeout)
	}
	r.egressOf(path, p)
	ids := p.IDs()
	if id := ids[len(ids)-1]; !sandboxID.MatchString(id) {
		r.add(join(path, "id"), "an id is 1 to 57 of a-z, 0-9 and inner hyphens, not %q", id)
	}
	r.counted[p.ID] = p.Count > 0
	for i, id := range ids {
		r.workerOf[id] = r.Nodes[workers[i%len(workers)]].Name
		if i == 0 || i < len(workers) && p.On == "" {
			r.writeTo(path, cmp.Or(p.On, r.workerOf[id]))
		}
	}
}

func (r *rehearsal) traffic(path string, t *Traffic) {
	r.sentTraffic = true
	if !r.counted[t.Sandbox] {
		r.sandbox(join(path, "sandbox"), t.Sandbox)
	}
	if len(r.names(join(path, "edge"), t.Edge)) >= min(len(t.Edge), 1) && len(r.Edges(t.Edge)) == 0 {
		r.add(join(path, "edge"), "traffic needs an edge to send its requests to")
	}
	t.Method = cmp.Or(t.Method, http.MethodGet)
	if t.Method != http.MethodGet && t.Method != http.MethodPost {
		r.add(join(path, "method"), "method must be GET or POST, not %q", t.Method)
	}
	r.requests += r.volume(path, "requests_per_second", t.RequestsPerSecond, t.For)
}

// volume checks a rate and its duration, and returns their product.
func (r *rehearsal) volume(path, key string, rate float64, d Duration) float64 {
	r.atMost(join(path, "for"), d, maxDuration)
	switch n := rate * d.Seconds(); {
	case rate > maxRate:
		r.add(join(path, key), "%s is %v, beyond the limit of %d", key, rate, maxRate)
	case n < 1:
		r.add(path, "%s = %v for %v comes to nothing: raise one of them", key, rate, d)
	default:
		return n
	}
	return 0
}

// qualifiers lists the keys that may stand beside each kind of expectation, besides within.
var qualifiers = map[string][]string{
	"status":           {"sandbox", "edge", "client", "token", "error", "worker", "faster_than"},
	"reaches":          {"sandbox", "worker", "faster_than"},
	"cannot_reach":     {"sandbox", "faster_than"},
	"query":            {"rows", "on"},
	"ready":            {"on"},
	"tombstones":       {"on"},
	"bytes_per_second": {"on"},
	"wakes":            {"sandbox"},
	"idle_within":      {"sandbox"},
}

func (r *rehearsal) expect(path string, e *Expect) {
	for _, key := range append([]string{"rows", "on"}, qualifiers["status"]...) {
		if r.Has(join(path, key)) && !slices.Contains(qualifiers[e.Kind], key) {
			r.add(join(path, key), "%s does not go with %s", key, e.Kind)
		}
	}
	r.atMost(join(path, "within"), e.Within, maxDuration)
	r.atMost(join(path, "activity_within"), e.ActivityWithin, maxDuration)
	for _, i := range r.names(join(path, "on"), e.On) {
		r.running(join(path, "on"), r.Nodes[i].Name)
	}
	switch {
	case slices.Contains(qualifiers[e.Kind], "sandbox") && e.Sandbox == "":
		r.add(path, "expect lacks sandbox")
	case e.Kind == "status":
		r.request(path, e)
	case e.Kind == "reaches", e.Kind == "cannot_reach":
		r.outbound(path, e)
	case e.Kind == "failed_requests" && !r.sentTraffic:
		r.add(path, "failed_requests counts the requests of traffic steps, and none comes before it: add one")
	case e.Kind == "query" && e.Rows == nil:
		r.add(path, "expect lacks rows: give the query's result, or [] for none")
	case e.Kind == "totals_exact" && !e.TotalsExact, e.Kind == "served" && !e.Served:
		r.add(path, "%s can only be true", e.Kind)
	case e.Sandbox != "":
		r.sandbox(join(path, "sandbox"), e.Sandbox)
	}
}

// errorCodes are what an edge can answer in X-Sandmesh-Error. A test holds them to docs/reference/errors.md.
var errorCodes = []string{
	"address_not_allowed", "app_failed", "bad_host", "bad_request", "egress_refused", "headers_too_large", "host_failed", "link_expired",
	"moved", "not_ready", "path_reserved", "paused", "port_closed", "port_not_published", "rate_limited", "request_timeout", "target_not_allowed",
	"target_taken", "target_timeout", "token_invalid", "token_required", "too_many_connections", "unknown_sandbox", "wake_timeout", "worker_unreachable",
}

func (r *rehearsal) request(path string, e *Expect) {
	if e.Error != "" && !slices.Contains(errorCodes, e.Error) {
		r.add(join(path, "error"), "the edge has no error %q: %s", e.Error, suggest(e.Error, errorCodes))
	}
	switch {
	case e.Status < 200 || e.Status > 599:
		r.add(join(path, "status"), "status must be an HTTP status from 200 to 599, not %d", e.Status)
	case !sandboxID.MatchString(e.Sandbox) && e.Status != http.StatusBadRequest:
		r.add(join(path, "sandbox"), "an id is 1 to 57 of a-z, 0-9 and inner hyphens, not %q", e.Sandbox)
	case e.Status != http.StatusNotFound && e.Error != "not_ready":
		r.sandbox(join(path, "sandbox"), e.Sandbox)
	}
	if e.Worker != "" {
		r.role(join(path, "worker"), e.Worker, false)
	}
	switch {
	case e.Client != "" && !r.Anycast:
		r.add(join(path, "client"), "a client asks the anycast address: set anycast = true at the top of the file")
	case e.Client != "":
		r.region(join(path, "client"), e.Client)
		if e.Edge != "" {
			r.role(join(path, "edge"), e.Edge, true)
		}
	case e.Edge == "":
		r.add(path, "expect lacks edge")
	case r.role(join(path, "edge"), e.Edge, true):
		r.running(join(path, "edge"), e.Edge)
	}
}

func (r *rehearsal) sandbox(path, id string) bool {
	if _, ok := r.workerOf[id]; ok || r.ranSQL {
		return true
	}
	r.add(path, "no earlier step publishes %q: %s", id, suggest(id, slices.Sorted(maps.Keys(r.workerOf))))
	return false
}

func (r *rehearsal) writeTo(path, name string) {
	r.writes++
	if name == "" {
		r.add(path, "no publish step says which worker holds this sandbox: name a node with on")
		return
	}
	r.running(join(path, "on"), name)
}

// apart requires that no node is on two sides.
func (r *rehearsal) apart(path string, sides ...Names) {
	placed := map[int]bool{}
	for _, side := range sides {
		for _, i := range r.names(path, side) {
			if placed[i] {
				r.add(path, "%s is on both sides: name it, or its region, on one only", r.Nodes[i].Name)
				return
			}
			placed[i] = true
		}
	}
}

// names returns the nodes that names stands for, or none if a name is unknown.
func (r *rehearsal) names(path string, names Names) []int {
	for _, name := range names {
		if len(r.Select(name)) == 0 {
			known := append(r.regionNames(), r.nodeNames(r.Select(r.regionNames()...))...)
			r.add(path, "unknown node or region %q: %s", name, suggest(name, known))
			return nil
		}
	}
	return r.Select(names...)
}

func (r *rehearsal) node(path, name string) bool {
	if r.Index(name) >= 0 {
		return true
	}
	r.add(path, "unknown node %q: %s", name, suggest(name, r.nodeNames(r.Select(r.regionNames()...))))
	return false
}

func (r *rehearsal) role(path, name string, edge bool) bool {
	if !r.node(path, name) {
		return false
	}
	if r.Nodes[r.Index(name)].Edge != edge {
		r.add(path, "%s has no %s role: %s", name, Node{Edge: edge}.Role(), suggest(name, r.nodeNames(r.withRole(edge, nil))))
		return false
	}
	return true
}

func (r *rehearsal) running(path, name string) bool {
	if r.dead[name] {
		r.add(path, "%s is dead at that time: restart it first, or name another node", name)
	}
	return r.node(path, name) && !r.dead[name]
}

func (r *rehearsal) nodeNames(indexes []int) []string {
	names := make([]string, len(indexes))
	for i, index := range indexes {
		names[i] = r.Nodes[index].Name
	}
	return names
}

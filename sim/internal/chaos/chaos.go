// Package chaos writes random scenarios: small meshes on bad networks, where a
// few sandboxes are fought over while anything that can fail does.
package chaos

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"
)

const (
	minSteps, maxSteps = 30, 50
	// collectWithin is how long a whole mesh may take to collect its tombstones.
	collectWithin = "10m"
)

// sandboxes are few, so that writes collide.
var sandboxes = []string{"red", "green", "blue"}

type generator struct {
	*rand.Rand
	text bytes.Buffer
	now  time.Duration

	regions, nodes, workers, confined, outbound []string
	// anchor is a writer that keeps its catalog and its address, and can be reached. Without one a mesh
	// needs an operator: to restore with --alone, or to name a new seed.
	anchor string
	// landlord is the worker that gives one address to one tenant after another. It keeps its catalog
	// too: a tenant whose row was lost with it could not be told from the one before.
	landlord                      string
	tenants                       int
	dead, backedUp, skewed, lying map[string]bool
	targets                       int
}

// Scenario returns the scenario file of a seed. A seed always gives the same file.
func Scenario(seed int) []byte {
	g := &generator{
		Rand: rand.New(rand.NewPCG(uint64(seed), 2)),
		dead: map[string]bool{}, backedUp: map[string]bool{}, skewed: map[string]bool{}, lying: map[string]bool{},
	}
	fmt.Fprintf(&g.text, "description = \"Chaos seed %d\"\nseed = %[1]d\nprobe = \"3s\"\n", seed)
	g.mesh()
	for _, id := range sandboxes {
		g.try("publish = { id = %q, worker = %q }", id, pick(g, g.workers))
	}
	for _, node := range g.nodes {
		if node != g.anchor && node != g.landlord && g.IntN(2) == 0 { // a backup that will be old
			g.backedUp[node] = true
			g.try("backup = %q", node)
		}
	}
	for range minSteps + g.IntN(maxSteps-minSteps) {
		g.now += g.pause()
		if g.IntN(5) < 3 {
			g.write()
		} else {
			g.fault()
		}
	}
	g.now += 5 * time.Second
	g.step("heal = true")
	for _, node := range g.nodes {
		if g.lying[node] && slices.Contains(g.confined, node) {
			g.step("wipe = %q", node)
		} else if g.dead[node] || g.lying[node] {
			g.step("restart = %q", node)
		}
		// An edge that is a year ahead makes certificates that no client takes yet.
		if g.skewed[node] && !slices.Contains(g.workers, node) {
			g.step("skew = { node = %q, by = \"0s\" }", node)
		}
	}
	g.step("expect = { converged = true, within = \"1m\" }")
	g.step("expect = { served = true, within = \"30s\" }")
	g.step("expect = { tombstones = 0, within = %q }", collectWithin)
	return g.text.Bytes()
}

func pick[T any](g *generator, from []T) T { return from[g.IntN(len(from))] }

func (g *generator) mesh() {
	fmt.Fprintf(&g.text, "\n[network]\ndelay = \"%dms\"\njitter = \"%dms\"\nloss = %v\nrepeat = %v\nreorder = %v\nwindow = %d\n",
		5+g.IntN(120), g.IntN(40), pick(g, []float64{0, 0.01, 0.05, 0.15}), pick(g, []float64{0, 0.1}), pick(g, []float64{0, 0.2}),
		pick(g, []int{1 << 10, 16 << 10, 4 << 20}))
	g.regions = []string{"ams", "sjc", "syd"}[:2+g.IntN(2)]
	for i, region := range g.regions {
		edges, workers := 1, 1
		if i > 0 {
			edges = g.IntN(2)
		} else {
			workers += g.IntN(2)
		}
		confined, outbound := g.IntN(workers+1), g.IntN(workers+1)
		fmt.Fprintf(&g.text, "\n[[regions]]\nname = %q\nedges = %d\nworkers = %d\nconfined = %d\noutbound_only = %d\n", region, edges, workers, confined, outbound)
		for n := range edges {
			g.nodes = append(g.nodes, fmt.Sprintf("%s-edge-%d", region, n+1))
		}
		for n := range workers {
			name := fmt.Sprintf("%s-worker-%d", region, n+1)
			g.nodes, g.workers = append(g.nodes, name), append(g.workers, name)
			if n >= workers-confined {
				g.confined = append(g.confined, name)
			}
			if n >= workers-outbound {
				g.outbound = append(g.outbound, name)
			}
		}
	}
	writers := slices.DeleteFunc(slices.Clone(g.nodes), func(node string) bool {
		return slices.Contains(g.confined, node) || slices.Contains(g.outbound, node)
	})
	g.anchor, g.landlord = pick(g, writers), pick(g, g.workers)
}

// pause is mostly shorter than a message's trip or than failure detection, and
// now and then long enough for tombstones to be collected.
func (g *generator) pause() time.Duration {
	limit := pick(g, []time.Duration{1, 50, 50, 300, 300, 2000, 2000, 2000, 8000})
	if g.IntN(25) == 0 {
		limit = 150_000
	}
	return time.Duration(g.Int64N(int64(limit))) * time.Millisecond
}

func (g *generator) step(format string, args ...any) {
	fmt.Fprintf(&g.text, "\n[[steps]]\nat = %q\n%s\n", g.now, fmt.Sprintf(format, args...))
}

// try adds a step that the node may refuse: it may lack the row, or not be ready.
func (g *generator) try(format string, args ...any) { g.step(format+"\nmay_fail = true", args...) }

func (g *generator) running() []string {
	return slices.DeleteFunc(slices.Clone(g.nodes), func(node string) bool { return g.dead[node] })
}

func (g *generator) write() {
	id, on, worker := pick(g, sandboxes), pick(g, g.running()), pick(g, g.workers)
	sql := func(format string, args ...any) {
		g.try("sql = { on = %q, statement = %q }", on, fmt.Sprintf(format, args...))
	}
	publish := func(on string) {
		g.try("publish = { id = %q, worker = %q, on = %q, label_bytes = %d, upsert = %t%s }",
			id, worker, on, pick(g, []int{0, 0, 0, 3000}), g.IntN(3) > 0, g.token())
	}
	switch g.IntN(18) {
	case 0, 1, 2:
		publish(on)
	case 3, 4, 5:
		g.try("unpublish = { id = %q, on = %q }", id, on)
	case 6, 7:
		g.try("move = { id = %q, worker = %q, on = %q }", id, worker, on)
	case 8:
		g.try("%s = { id = %q, on = %q }", pick(g, []string{"pause", "resume"}), id, on)
	case 9:
		sql("UPDATE sandboxes SET labels = json_object('n', %d) WHERE id <= '%s'", g.IntN(1000), id)
	case 10:
		sql("UPDATE sandboxes SET access = '%s' WHERE id = '%s'", pick(g, []string{"private", "public"}), id)
	case 11:
		g.targets++
		sql("REPLACE INTO sandboxes (id, worker, target, ports, access) VALUES ('%s', '%s', '10.1.0.%d', '[3000]', 'public')", id, worker, g.targets)
	case 12:
		sql("REPLACE INTO links (token_sha256, sandbox, port, expires) VALUES ('%064x', '%s', 3000, 4102444800000)", g.IntN(4), id)
	case 13:
		g.step("load = { writes_per_second = %d, for = \"2s\" }", 1+g.IntN(10))
	case 14: // the second node has yet to hear of the first write
		publish(on)
		publish(pick(g, g.running()))
	default:
		g.tenant(on)
	}
}

func (g *generator) token() string { return pick(g, []string{"", `, token = "chaos-secret"`}) }

// tenant gives the landlord's address to a new sandbox. The rows of earlier ones are mostly forgotten.
func (g *generator) tenant(on string) {
	g.tenants++
	g.try(`publish = { id = "tenant-%d", worker = %q, on = %q, target = "10.9.0.2"%s }`, g.tenants, g.landlord, on, g.token())
	if g.tenants > 1 && g.IntN(4) == 0 {
		g.try(`unpublish = { id = "tenant-%d", on = %q }`, 1+g.IntN(g.tenants-1), pick(g, g.running()))
	}
}

func (g *generator) fault() {
	node, running := pick(g, g.nodes), g.running()
	switch choice := g.IntN(20); {
	case choice < 3:
		order := slices.Clone(pick(g, [][]string{g.regions, g.nodes}))
		g.Shuffle(len(order), func(i, j int) { order[i], order[j] = order[j], order[i] })
		split := 1 + g.IntN(len(order)-1)
		g.step("partition = [%s, %s]", quoted(order[:split]), quoted(order[split:]))
	case choice < 4:
		others := slices.DeleteFunc(slices.Clone(g.nodes), func(other string) bool { return other == node })
		g.step("cut = { from = %q, to = %q }", node, pick(g, others))
	case choice < 5:
		g.step("block = %q", node)
	case choice < 8:
		g.step("heal = true")
	case choice < 10:
		g.skewed[node] = true
		g.step("skew = { node = %q, by = %q }", node, pick(g, []string{"-1h", "-30s", "-3s", "0s", "3s", "30s", "1h", "365d"}))
	case g.dead[node] || choice < 11:
		g.revive("restart = %q", node)
	case choice < 12:
		g.freeze(node)
	case choice < 14 && len(running) > 1:
		g.dead[node] = true
		g.step("kill = %q", node)
	case node == g.anchor:
		g.step("heal = true")
	case node == g.landlord:
		g.revive("readdress = %q", node)
	case choice == 14:
		g.revive(pick(g, []string{"wipe = %q", "readdress = %q"}), node)
	case choice == 15:
		g.lie(node)
	case g.backedUp[node] && g.IntN(2) == 0:
		g.try("overwrite = %q", node)
	case g.backedUp[node]:
		g.revive("restore = %q\nmay_fail = true", node)
	default:
		g.backedUp[node] = true
		g.try("backup = %q", node)
	}
}

// lie makes a node lie in its syncs. A writer's lie is about signed rows, so another node then needs them all.
func (g *generator) lie(node string) {
	g.lying[node] = true
	g.revive("lie = %q", node)
	if victim := pick(g, g.nodes); !slices.Contains(g.confined, node) && !slices.Contains([]string{node, g.anchor, g.landlord}, victim) {
		g.revive("wipe = %q", victim)
	}
}

func (g *generator) freeze(node string) {
	service := "edge"
	if slices.Contains(g.workers, node) {
		service = "forwarder"
	}
	g.step("freeze = { node = %q, service = %q, for = \"%ds\" }", node, pick(g, []string{"node", service}), 1+g.IntN(20))
}

func (g *generator) revive(format, node string) {
	delete(g.dead, node)
	g.step(format, node)
}

func quoted(names []string) string { return `["` + strings.Join(names, `", "`) + `"]` }

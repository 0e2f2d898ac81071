// Package bench holds the benchmarks of `sandmesh-sim bench`. Each runs real
// processes in real time, and reports ratios taken within one run.
package bench

import (
	"context"
	"io"
)

// Options are what the command line gives every benchmark.
type Options struct {
	Args   []string  // the words after its name
	Quick  bool      // a short run, which shows that it works and little more
	Rounds int       // how often each contender runs; 0 leaves that to the benchmark
	Size   float64   // multiplies the loads of a benchmark that is Sized; 0 is 1
	JSON   bool      // write one JSON document instead of a table
	Out    io.Writer // results
	Log    io.Writer // progress
}

// A Benchmark is one subcommand of `sandmesh-sim bench`.
type Benchmark struct {
	Name    string
	Summary string // empty hides it: a helper process that a benchmark starts
	Sized   bool   // it takes Options.Size
	Run     func(context.Context, Options) error
}

// All lists the benchmarks.
func All() []Benchmark {
	return []Benchmark{
		{Name: "catalog", Summary: "a million sandboxes, a million deletes, and one large transaction: [bulk] [size] [churn]", Run: runCatalog},
		{Name: "served", Summary: "time from a write until another node's edge serves it, at rest and under load", Run: runServed},
		{Name: "writes", Summary: "durable, replicated writes through the API, against bare SQLite", Run: runWrites},
		{Name: "hop", Summary: "bulk transfers through the last hop, beside HAProxy and an L7 proxy", Run: benchHop},
		{Name: "hop-l7", Run: serveL7Hop},
		{Name: "tunnels", Summary: "what idle tunnels cost the forwarder (argument: how many)", Run: benchTunnels},
		{Name: "requests", Summary: "small requests through edge and forwarder, beside nginx, HAProxy and Caddy (arguments: which workloads)", Run: benchRequests},
		{Name: "spread", Summary: "small requests to many sandboxes of a large catalog (argument: its rows)", Run: benchSpread},
		{Name: "path", Summary: "a download along the whole path on tun, beside nginx and the bare link (root)", Run: benchPath},
		{Name: "sockets", Summary: "what idle WebSockets cost the edge", Run: benchSockets},
		{Name: "abuse", Summary: "hostile loads on an edge with little memory, beside honest visitors (arguments: which loads)", Sized: true, Run: benchAbuse},
		{Name: "egress", Summary: "sandboxes' own connections, beside HAProxy and the bare route (root; arguments: which workloads)", Run: benchEgress},
		{Name: "chart", Summary: "draw an SVG chart from files that --json wrote", Run: drawChart},
	}
}

package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/bench/chain"
)

const (
	meshChain = "edge to forwarder"

	requestRate   = "requests/s"
	requestP99    = "p99 ms"
	firstCost     = "first hop CPU µs"
	secondCost    = "second hop CPU µs"
	bothCost      = "both hops' CPU µs"
	requestMedian = "median µs"
	directMedian  = "directly µs"
	addedMedian   = "added µs"
	p99Beside     = "p99 ms beside a download"
	p99Growth     = "times as long"
	bulkBeside    = "the download's GB/s"

	smallResponse = 100
)

// A rival is a chain under its name, or the reason that there is none.
type rival struct {
	name, gap string
	chain     *chain.Chain
}

// rivals starts the peers that are installed, beside the mesh.
func rivals(ctx context.Context, b *chain.Bench, peers ...chain.Peer) ([]rival, error) {
	all := []rival{{name: meshChain, chain: b.Mesh}}
	for _, peer := range peers {
		program, gap := findPeer(peer.Program)
		r := rival{name: peer.Name, gap: gap}
		if gap == "" {
			var err error
			if r.chain, err = b.Start(ctx, peer, program); err != nil {
				return nil, fmt.Errorf("start %s: %w", peer.Name, err)
			}
		}
		all = append(all, r)
	}
	return all, nil
}

func contenders(all []rival, run func(context.Context, *chain.Chain) (Sample, error)) (cs []Contender) {
	for _, r := range all {
		cs = append(cs, Contender{Name: r.name, Gap: r.gap, Run: func(ctx context.Context) (Sample, error) { return run(ctx, r.chain) }})
	}
	return cs
}

func measureAll(ctx context.Context, o Options, name string, comparisons ...Comparison) error {
	var tables []Table
	for _, c := range comparisons {
		table, err := c.Measure(ctx, o)
		if err != nil {
			return err
		}
		tables = append(tables, table)
	}
	return o.Print(name, tables...)
}

func roundTime(o Options) time.Duration {
	if o.Quick {
		return 500 * time.Millisecond
	}
	return time.Second
}

// A workload is one table of bench requests.
type workload struct {
	name, title string
	peers       []chain.Peer
	metrics     []string
	ratios      []Ratio
	run         func(context.Context, *chain.Chain) (Sample, error)
}

func atLeast(bound float64, metric string, peer chain.Peer) Ratio {
	return Ratio{Metric: metric, Of: meshChain, To: peer.Name, AtLeast: bound}
}

func atMost(bound float64, metric string, peer chain.Peer) Ratio {
	return Ratio{Metric: metric, Of: meshChain, To: peer.Name, AtMost: bound}
}

func against(metric string, peer chain.Peer) Ratio { return atLeast(0, metric, peer) }

func workloads(o Options, app *chain.Chain) []workload {
	var (
		length  = roundTime(o)
		haproxy = []chain.Peer{chain.HAProxy, chain.HAProxyHTTP2}
		costs   = []string{requestRate, requestP99, firstCost, secondCost, bothCost}
		size    = int64(length.Seconds() * (384 << 20))
	)
	// A headline has every peer and a goal for the rate. A variant changes one thing about the requests.
	headline := func(name, title string, goal float64, load smallRequests) workload {
		load.length = length
		return workload{name, "100-byte responses, " + title, append([]chain.Peer{chain.Nginx, chain.Caddy}, haproxy...), costs, []Ratio{
			atLeast(goal, requestRate, chain.HAProxy), atMost(1, bothCost, chain.HAProxy), atMost(1, requestP99, chain.HAProxy),
			atLeast(1, requestRate, chain.Nginx), atMost(1, requestP99, chain.Nginx), atLeast(3, requestRate, chain.Caddy),
			against(requestRate, chain.HAProxyHTTP2),
		}, load.run}
	}
	variant := func(name, title string, goal float64, load smallRequests) workload {
		load.length = length
		return workload{name, title, haproxy, costs, []Ratio{atLeast(goal, requestRate, chain.HAProxy), against(requestRate, chain.HAProxyHTTP2)}, load.run}
	}
	return []workload{
		headline("http1", "64 connections, HTTP/1.1", 1.05, smallRequests{connections: 64}),
		headline("http2", "64 connections, HTTP/2", 1, smallRequests{connections: 64, http2: true}),
		headline("streams", "4 connections of 16 streams, HTTP/2", 1.1, smallRequests{connections: 4, streams: 16, http2: true}),
		variant("browser", "a browser's headers, 64 connections, HTTP/2", 0, smallRequests{connections: 64, http2: true, request: chain.Request{Browser: true}}),
		variant("post", "a POST of 1 KiB, 64 connections, HTTP/1.1", 0, smallRequests{connections: 64, request: chain.Request{Upload: 1 << 10}}),
		variant("closing", "an app that closes after each response, 64 connections", 3, smallRequests{connections: 64, request: chain.Request{Closing: true}}),
		variant("connect", "a new connection for each request, 16 at a time", 0, smallRequests{connections: 16, reconnect: true}),
		{
			"single", "one connection, beside the app reached directly", haproxy, []string{requestMedian, directMedian, addedMedian, bothCost},
			[]Ratio{atMost(1, addedMedian, chain.HAProxy), against(addedMedian, chain.HAProxyHTTP2)},
			smallRequests{connections: 1, length: length / 2}.beyond(app),
		},
		{
			"beside", "4 connections to one sandbox, alone and beside a download from another", haproxy[:1], []string{requestP99, p99Beside, p99Growth, bulkBeside},
			[]Ratio{atMost(0.5, p99Beside, chain.HAProxy), atLeast(1, bulkBeside, chain.HAProxy), against(p99Growth, chain.HAProxy)},
			smallRequests{connections: 4, length: length / 2}.besideBulk,
		},
		{
			"download", fmt.Sprintf("one download of %d MiB, HTTP/2", size>>20), []chain.Peer{chain.HAProxy, chain.HAProxyBulk}, []string{pathSpeed, firstBulk, secondBulk, bothBulk},
			[]Ratio{atMost(0.8, bothBulk, chain.HAProxy), against(bothBulk, chain.HAProxyBulk)},
			func(ctx context.Context, c *chain.Chain) (Sample, error) { return download(ctx, c, size, true) },
		},
	}
}

// choose returns the workloads with the given names, or all if there is none.
func choose(all []workload, names []string) (chosen []workload, err error) {
	var known []string
	for _, w := range all {
		known = append(known, w.name)
		if len(names) == 0 || slices.Contains(names, w.name) {
			chosen = append(chosen, w)
		}
	}
	for _, name := range names {
		if !slices.Contains(known, name) {
			return nil, fmt.Errorf("bench requests has no workload %q: name any of %s", name, strings.Join(known, ", "))
		}
	}
	return chosen, nil
}

// benchRequests measures small requests through both hops.
func benchRequests(ctx context.Context, o Options) error {
	if _, err := choose(workloads(o, nil), o.Args); err != nil { // before anything is started
		return err
	}
	b, err := chain.New(ctx, false)
	if err != nil {
		return err
	}
	defer b.Close()
	chosen, _ := choose(workloads(o, b.Bare()), o.Args)
	var comparisons []Comparison
	for _, w := range chosen {
		all, err := rivals(ctx, b, w.peers...)
		if err != nil {
			return err
		}
		comparisons = append(comparisons, Comparison{Title: w.title, Metrics: w.metrics, Contenders: contenders(all, w.run), Rounds: speedRounds(o), Ratios: w.ratios})
	}
	return measureAll(ctx, o, "requests", comparisons...)
}

// benchSpread measures what it costs that requests go to many sandboxes, on a large catalog.
func benchSpread(ctx context.Context, o Options) (err error) {
	rows, busy := 1_000_000, 10_000
	if o.Quick {
		rows, busy = 10_000, 1000
	}
	if len(o.Args) > 0 {
		if rows, err = strconv.Atoi(o.Args[0]); err != nil || rows < 1 || len(o.Args) > 1 {
			return errors.New("bench spread takes one argument, the number of rows in the catalog")
		}
	}
	busy = min(busy, rows, mostTunnels())
	b, err := chain.New(ctx, false)
	if err != nil {
		return err
	}
	defer b.Close()
	for done := 0; done < rows; {
		done = min(rows, done+50_000)
		if err := b.Publish(ctx, done); err != nil {
			return err
		}
		fmt.Fprintf(o.Log, "published %d of %d sandboxes\n", done, rows)
	}
	one, many := "one sandbox", fmt.Sprintf("%d sandboxes", busy)
	contender := func(name string, sandboxes int) Contender {
		load := smallRequests{connections: 64, sandboxes: sandboxes, stride: rows / sandboxes, length: roundTime(o)}
		return Contender{Name: name, Run: func(ctx context.Context) (Sample, error) { return load.run(ctx, b.Mesh) }}
	}
	return measureAll(ctx, o, "spread", Comparison{
		Title:      fmt.Sprintf("100-byte responses, 64 connections, HTTP/1.1, a catalog of %d", rows),
		Metrics:    []string{requestRate, requestP99, firstCost, secondCost},
		Rounds:     speedRounds(o),
		Contenders: []Contender{contender(one, 1), contender(many, busy)},
		Ratios:     []Ratio{{Metric: requestRate, Of: many, To: one, AtLeast: 0.7}},
	})
}

// mostTunnels is how many a process can hold, at two descriptors each.
func mostTunnels() int {
	const others = 500
	limit := syscall.Rlimit{Cur: 1 << 20}
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) // then running out says so
	return (int(min(limit.Cur, 1<<20)) - others) / 2
}

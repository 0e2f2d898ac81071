package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/sim/internal/bench/chain"
)

const (
	meshChain = "edge to forwarder"

	requestRate = "requests/s"
	requestP99  = "p99 ms"
	firstCost   = "first hop CPU µs"
	secondCost  = "second hop CPU µs"
	p99Beside   = "p99 ms beside a download"
	p99Growth   = "times as long"
	bulkBeside  = "the download's GB/s"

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

// benchRequests measures small requests through both hops.
func benchRequests(ctx context.Context, o Options) error {
	b, err := chain.New(ctx, false)
	if err != nil {
		return err
	}
	defer b.Close()
	all, err := rivals(ctx, b, chain.Nginx, chain.HAProxy, chain.Caddy)
	if err != nil {
		return err
	}
	var comparisons []Comparison
	for _, version := range []string{"HTTP/1.1", "HTTP/2"} {
		load := smallRequests{connections: 64, sandboxes: 1, http2: version == "HTTP/2", length: roundTime(o)}
		comparisons = append(comparisons, Comparison{
			Title: "100-byte responses, 64 connections, " + version, Metrics: []string{requestRate, requestP99, firstCost, secondCost},
			Contenders: contenders(all, load.run), Rounds: speedRounds(o),
			Ratios: []Ratio{
				{Metric: requestRate, Of: meshChain, To: chain.Caddy.Name, AtLeast: 3},
				{Metric: requestRate, Of: meshChain, To: chain.Nginx.Name, AtLeast: 1},
				{Metric: requestP99, Of: meshChain, To: chain.Nginx.Name, AtMost: 1},
				{Metric: requestRate, Of: meshChain, To: chain.HAProxy.Name},
			},
		})
	}
	light := smallRequests{connections: 4, sandboxes: 1, length: roundTime(o) / 2}
	return measureAll(ctx, o, "requests", append(comparisons, Comparison{
		Title: "4 connections to one sandbox, alone and beside a download from another", Metrics: []string{requestP99, p99Beside, p99Growth, bulkBeside},
		Rounds:     speedRounds(o),
		Contenders: contenders(slices.DeleteFunc(all, func(r rival) bool { return r.name != meshChain && r.name != chain.HAProxy.Name }), light.besideBulk),
		Ratios:     []Ratio{{Metric: p99Beside, Of: meshChain, To: chain.HAProxy.Name, AtMost: 2}, {Metric: p99Growth, Of: meshChain, To: chain.HAProxy.Name, AtMost: 2}},
	})...)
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

// smallRequests is a load of connections that each ask again as soon as they are answered.
type smallRequests struct {
	connections int
	sandboxes   int // asked in turn
	stride      int // between their numbers
	http2       bool
	length      time.Duration
}

func (l smallRequests) run(ctx context.Context, c *chain.Chain) (Sample, error) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	clients := make([]chain.Client, l.connections)
	for i := range clients {
		var err error
		if clients[i], err = c.Connect(ctx, l.http2); err != nil {
			return nil, err
		}
	}
	// Every pool is filled before the clock starts.
	if _, err := l.ask(clients, func(asked int64) bool { return asked <= int64(max(l.sandboxes, 10*l.connections)) }); err != nil {
		return nil, err
	}
	first, second := c.CPU()
	began := time.Now()
	times, err := l.ask(clients, func(int64) bool { return time.Since(began) < l.length })
	elapsed := time.Since(began)
	if err != nil || len(times) == 0 {
		return nil, cmp.Or(err, errors.New("no request was made"))
	}
	slices.Sort(times)
	sample := Sample{requestRate: float64(len(times)) / elapsed.Seconds(), requestP99: times[len(times)*99/100].Seconds() * 1000}
	if firstNow, secondNow := c.CPU(); firstNow > 0 {
		sample[firstCost] = float64((firstNow - first).Microseconds()) / float64(len(times))
		sample[secondCost] = float64((secondNow - second).Microseconds()) / float64(len(times))
	}
	return sample, nil
}

// ask keeps all clients busy for as long as goOn says, and returns how long each request took.
func (l smallRequests) ask(clients []chain.Client, goOn func(asked int64) bool) ([]time.Duration, error) {
	var (
		asked atomic.Int64
		group errgroup.Group
		times = make([][]time.Duration, len(clients))
	)
	for i, client := range clients {
		group.Go(func() error {
			for n := asked.Add(1); goOn(n); n = asked.Add(1) {
				began := time.Now()
				if err := client.Get(int(n)%l.sandboxes*l.stride, smallResponse); err != nil {
					return err
				}
				times[i] = append(times[i], time.Since(began))
			}
			return nil
		})
	}
	err := group.Wait()
	return slices.Concat(times...), err
}

func (l smallRequests) besideBulk(ctx context.Context, c *chain.Chain) (Sample, error) {
	alone, err := l.run(ctx, c)
	if err != nil {
		return nil, err
	}
	bulk, stop := context.WithCancel(ctx)
	defer stop()
	var received atomic.Int64
	began, ended := time.Now(), make(chan error, 1)
	go func() { ended <- c.Download(bulk, 1, &received) }()
	beside, err := l.run(ctx, c)
	// A download that crawls disturbs nobody, so its speed belongs beside the p99.
	speed := float64(received.Load()) / 1e9 / time.Since(began).Seconds()
	select {
	case err := <-ended:
		return nil, fmt.Errorf("the download: %w", err)
	default:
	}
	stop()
	<-ended //nolint:errcheck // it was cut on purpose
	if err == nil && speed == 0 {
		err = errors.New("the download never began")
	}
	return Sample{
		requestP99: alone[requestP99], p99Beside: beside[requestP99], p99Growth: beside[requestP99] / alone[requestP99], bulkBeside: speed,
	}, err
}

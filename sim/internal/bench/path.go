package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/sim/internal/bench/chain"
)

const (
	bareLink   = "bare link, no proxy, no TLS"
	pathSpeed  = "GB/s"
	firstBulk  = "first hop CPU s/GB"
	secondBulk = "second hop CPU s/GB"
	bothBulk   = "both hops' CPU s/GB"
)

// benchPath measures a download along the whole path, WireGuard included.
func benchPath(ctx context.Context, o Options) error {
	if runtime.GOOS != "linux" || os.Geteuid() != 0 {
		return errors.New("bench path makes network namespaces and tun devices: run it as root on Linux")
	}
	size := int64(384 << 20)
	if o.Quick {
		size = 64 << 20
	}
	b, err := chain.New(ctx, true)
	if err != nil {
		return err
	}
	defer b.Close()
	all, err := rivals(ctx, b, chain.Nginx, chain.HAProxy)
	if err != nil {
		return err
	}
	return measureAll(ctx, o, "path", Comparison{
		Title:   fmt.Sprintf("one download of %d MiB over wireguard-go on tun", size>>20),
		Metrics: []string{pathSpeed, firstBulk, secondBulk},
		Rounds:  speedRounds(o),
		Contenders: contenders(append(all, rival{name: bareLink, chain: b.Bare()}), func(ctx context.Context, c *chain.Chain) (Sample, error) {
			return download(ctx, c, size, false)
		}),
		Ratios: []Ratio{
			{Metric: pathSpeed, Of: meshChain, To: chain.Nginx.Name, AtLeast: 1},
			{Metric: pathSpeed, Of: meshChain, To: chain.HAProxy.Name},
			{Metric: pathSpeed, Of: meshChain, To: bareLink},
		},
	})
}

func download(ctx context.Context, c *chain.Chain, size int64, http2 bool) (Sample, error) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	client, err := c.Connect(ctx, http2)
	if err != nil {
		return nil, err
	}
	first, second := c.CPU()
	began := time.Now()
	if err := chain.Get(client, 0, size); err != nil {
		return nil, err
	}
	gigabytes := float64(size) / 1e9
	sample := Sample{pathSpeed: gigabytes / time.Since(began).Seconds()}
	if firstNow, secondNow := c.CPU(); firstNow > 0 {
		sample[firstBulk], sample[secondBulk] = (firstNow-first).Seconds()/gigabytes, (secondNow-second).Seconds()/gigabytes
		sample[bothBulk] = sample[firstBulk] + sample[secondBulk]
	}
	return sample, nil
}

// benchSockets measures what idle WebSockets cost the edge.
func benchSockets(ctx context.Context, o Options) error {
	const tenthCost, fullCost = "KiB each at a tenth", "KiB each"
	count := min(10_000, mostTunnels())
	if o.Quick {
		count = min(count, 1000)
	}
	run := func(ctx context.Context) (Sample, error) {
		b, err := chain.New(ctx, false) // a new process each round, since memory is rarely given back
		if err != nil {
			return nil, err
		}
		defer b.Close()
		growth, err := idleSockets(ctx, b.Mesh, count/100, count/10, count)
		if err != nil {
			return nil, err
		}
		return Sample{tenthCost: growth[0] / 1024, fullCost: growth[1] / 1024}, nil
	}
	return measureAll(ctx, o, "sockets", Comparison{
		Title: fmt.Sprintf("%d idle WebSockets over TLS", count), Metrics: []string{tenthCost, fullCost},
		Contenders: []Contender{{Name: "edge", Run: run}}, Ratios: []Ratio{{Metric: fullCost, Of: "edge", AtMost: 64}},
	})
}

// idleSockets opens sockets up to each count in turn. The first count pays for what a process
// needs once. For each later one it returns how much the first hop has grown since, per socket.
func idleSockets(ctx context.Context, c *chain.Chain, counts ...int) (growth []float64, err error) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	sockets := make([]chain.Socket, counts[len(counts)-1])
	var base int64
	for step, count := range counts {
		var group errgroup.Group
		group.SetLimit(8)
		for i := range count {
			group.Go(func() (err error) {
				if sockets[i] == (chain.Socket{}) {
					if sockets[i], err = c.Upgrade(ctx); err != nil {
						return err
					}
				}
				return sockets[i].Ping()
			})
		}
		if err := group.Wait(); err != nil {
			return nil, err
		}
		usage, err := c.First.Usage()
		if err != nil {
			return nil, err
		}
		if step == 0 {
			base = usage.Resident
		} else {
			growth = append(growth, float64(usage.Resident-base)/float64(count-counts[0]))
		}
	}
	return growth, nil
}

package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/sim/internal/bench/outbound"
)

const (
	bareWay    = "bare route"
	haproxyWay = "HAProxy, TCP mode with splice"
	fewWay     = "egress, 50 sandboxes"
	manyWay    = "egress, 5,000 sandboxes"

	copiedBytes = "bytes copied"
	connRate    = "connections/s"
	connCost    = "CPU µs each"
	changeTime  = "ms each"
	honestTime  = "median µs"
	honestWorst = "slowest µs"
	honestFails = "failed"

	// parallelDials keeps both cores busy.
	parallelDials = 10
)

// egressWorkloads names the comparisons, in their order.
var egressWorkloads = []string{"download", "connections", "change", "flood"}

type egressWay struct {
	name, gap string
	*outbound.Way
}

// benchEgress measures sandboxes' own connections, which all take the direct way.
func benchEgress(ctx context.Context, o Options) error {
	if runtime.GOOS != "linux" || os.Geteuid() != 0 {
		return errors.New("bench egress makes network namespaces and nftables tables in them: run it as root on Linux")
	}
	size, conns, changes, visits := int64(2<<30), 8000, 100, 500
	if o.Quick {
		size, conns, changes, visits = 256<<20, 1000, 20, 100
	}
	for _, name := range o.Args {
		if !slices.Contains(egressWorkloads, name) {
			return fmt.Errorf("no workload is named %q: choose from %s", name, strings.Join(egressWorkloads, ", "))
		}
	}
	b, err := outbound.New(ctx)
	if err != nil {
		return err
	}
	defer b.Close()
	haproxy, haproxyGap := findPeer("haproxy")
	ways := []egressWay{{name: bareWay}, {name: haproxyWay, gap: haproxyGap}, {name: fewWay}, {name: manyWay}}
	for i, start := range []func() (*outbound.Way, error){
		func() (*outbound.Way, error) { return b.Bare(ctx) },
		func() (*outbound.Way, error) { return b.HAProxy(ctx, haproxy) },
		func() (*outbound.Way, error) { return b.Governed(ctx, outbound.Active) },
		func() (*outbound.Way, error) { return b.Governed(ctx, 5000) },
	} {
		if ways[i].gap == "" {
			if ways[i].Way, err = start(); err != nil {
				return fmt.Errorf("start %s: %w", ways[i].name, err)
			}
		}
	}
	each := func(ways []egressWay, run func(context.Context, egressWay) (Sample, error)) (all []Contender) {
		for _, w := range ways {
			all = append(all, Contender{Name: w.name, Gap: w.gap, Run: func(ctx context.Context) (Sample, error) { return run(ctx, w) }})
		}
		return all
	}
	few := ways[2]
	beside := func(name string, flood func(context.Context)) Contender {
		return Contender{Name: name, Run: func(ctx context.Context) (Sample, error) { return few.honest(ctx, visits, flood), nil }}
	}
	all := []Comparison{{
		Title: fmt.Sprintf("one download of %d MiB", size>>20), Metrics: []string{hopSpeed, hopCost, copiedBytes}, Rounds: speedRounds(o),
		Contenders: each(ways[:3], func(ctx context.Context, w egressWay) (Sample, error) { return w.download(ctx, size) }),
		Ratios:     []Ratio{{Metric: hopCost, Of: fewWay, To: haproxyWay, AtMost: 1}, {Metric: hopSpeed, Of: fewWay, To: bareWay}},
	}, {
		Title: "new connections, each with one small request", Metrics: []string{connRate, connCost},
		Contenders: each(ways, func(ctx context.Context, w egressWay) (Sample, error) { return w.connect(ctx, conns) }),
		Ratios:     []Ratio{{Metric: connCost, Of: fewWay, To: haproxyWay, AtMost: 1}, {Metric: connCost, Of: manyWay, To: fewWay, AtMost: 2}},
	}, {
		Title: "a PATCH of one policy, until it is enforced", Metrics: []string{changeTime},
		Contenders: each(ways[2:], func(ctx context.Context, w egressWay) (Sample, error) { return w.change(ctx, changes) }),
		Ratios:     []Ratio{{Metric: changeTime, Of: manyWay, To: fewWay, AtMost: 2}},
	}, {
		Title: "a query and a new connection of honest sandboxes", Metrics: []string{honestTime, honestWorst, honestFails},
		Contenders: []Contender{
			beside("alone", func(context.Context) {}),
			beside("beside a flood of connections", few.FloodConnections), beside("beside a flood of queries", few.FloodQueries),
		},
	}}
	var chosen []Comparison
	for i, c := range all {
		if len(o.Args) == 0 || slices.Contains(o.Args, egressWorkloads[i]) {
			chosen = append(chosen, c)
		}
	}
	return measureAll(ctx, o, "egress", chosen...)
}

// cpu is 0 for the bare route.
func (w egressWay) cpu() time.Duration {
	if w.Process == nil {
		return 0
	}
	usage, _ := w.Process.Usage() // if it has died, the workload fails
	return usage.CPU
}

func (w egressWay) download(ctx context.Context, size int64) (Sample, error) {
	cpu, began, gigabytes := w.cpu(), time.Now(), float64(size)/1e9
	if err := w.Fetch(ctx, 0, size); err != nil {
		return nil, err
	}
	sample := Sample{hopSpeed: gigabytes / time.Since(began).Seconds()}
	if w.Process != nil {
		sample[hopCost] = (w.cpu() - cpu).Seconds() / gigabytes
	}
	var err error
	if w.name == fewWay {
		sample[copiedBytes], err = w.Copied()
	}
	return sample, err
}

func (w egressWay) connect(ctx context.Context, count int) (Sample, error) {
	cpu, began := w.cpu(), time.Now()
	var group errgroup.Group
	for first := range parallelDials {
		group.Go(func() error {
			for i := first; i < count; i += parallelDials {
				if err := w.Fetch(ctx, i%outbound.Active, 100); err != nil {
					return err
				}
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	sample := Sample{connRate: float64(count) / time.Since(began).Seconds()}
	if w.Process != nil {
		sample[connCost] = float64((w.cpu() - cpu).Microseconds()) / float64(count)
	}
	return sample, nil
}

// change takes an even count, and so leaves the policy as it was.
func (w egressWay) change(ctx context.Context, count int) (Sample, error) {
	api, began := w.API(), time.Now()
	defer api.Close()
	for i := range count {
		if err := w.ChangePolicy(ctx, api, i%2 == 1); err != nil {
			return nil, err
		}
	}
	return Sample{changeTime: time.Since(began).Seconds() * 1000 / float64(count)}, nil
}

func (w egressWay) honest(ctx context.Context, visits int, flood func(context.Context)) Sample {
	const headStart, pause, timeout = 500 * time.Millisecond, 2 * time.Millisecond, time.Second
	flooding, stop := context.WithCancel(ctx)
	var flooder sync.WaitGroup
	defer flooder.Wait()
	defer stop()
	flooder.Go(func() { flood(flooding) })
	wait.Sleep(ctx, headStart)

	took, failed := make([]float64, visits), 0.0
	for i := range took {
		sandbox, began := i%outbound.Flooder, time.Now()
		if w.LookUp(ctx, sandbox, timeout) != nil || w.Fetch(ctx, sandbox, 100) != nil {
			failed++
		}
		took[i] = float64(time.Since(began).Microseconds())
		wait.Sleep(ctx, pause)
	}
	slices.Sort(took)
	return Sample{honestTime: took[visits/2], honestWorst: took[visits-1], honestFails: failed}
}

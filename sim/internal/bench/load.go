package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/sim/internal/bench/chain"
)

// smallRequests is a load of connections that each ask again as soon as they are answered.
type smallRequests struct {
	request     chain.Request
	connections int
	streams     int // under way on each connection; more than one needs http2
	sandboxes   int // asked in turn
	stride      int // between their numbers
	http2       bool
	reconnect   bool // for each request
	length      time.Duration
}

func (l smallRequests) run(ctx context.Context, c *chain.Chain) (Sample, error) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	l.request.Size, l.streams, l.sandboxes = smallResponse, max(l.streams, 1), max(l.sandboxes, 1)
	clients := make([]chain.Client, l.connections)
	for i := range clients {
		var err error
		if l.reconnect {
			clients[i] = c.Reconnecting(ctx)
		} else if clients[i], err = c.Connect(ctx, l.http2); err != nil {
			return nil, err
		}
	}
	// Every pool is filled before the clock starts.
	if _, err := l.ask(clients, func(asked int64) bool { return asked <= int64(max(l.sandboxes, 10*l.connections*l.streams)) }); err != nil {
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
	sample := Sample{
		requestRate:   float64(len(times)) / elapsed.Seconds(),
		requestMedian: times[len(times)/2].Seconds() * 1e6,
		requestP99:    times[len(times)*99/100].Seconds() * 1e3,
	}
	if firstNow, secondNow := c.CPU(); firstNow > 0 {
		sample[firstCost] = float64((firstNow - first).Microseconds()) / float64(len(times))
		sample[secondCost] = float64((secondNow - second).Microseconds()) / float64(len(times))
		sample[bothCost] = sample[firstCost] + sample[secondCost]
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
			for request, due := l.request, 0; ; due-- {
				for ; due < l.streams; due++ {
					n := asked.Add(1)
					if !goOn(n) {
						break
					}
					request.Sandbox = int(n) % l.sandboxes * l.stride
					if err := client.Send(request); err != nil {
						return err
					}
				}
				if due == 0 {
					return nil
				}
				took, err := client.Receive()
				if err != nil {
					return err
				}
				times[i] = append(times[i], took)
			}
		})
	}
	err := group.Wait()
	return slices.Concat(times...), err
}

// beyond also runs the load on the app itself, and says how much longer a request takes through the chain.
func (l smallRequests) beyond(app *chain.Chain) func(context.Context, *chain.Chain) (Sample, error) {
	return func(ctx context.Context, c *chain.Chain) (Sample, error) {
		direct, err := l.run(ctx, app)
		if err != nil {
			return nil, err
		}
		sample, err := l.run(ctx, c)
		if err == nil {
			sample[directMedian], sample[addedMedian] = direct[requestMedian], sample[requestMedian]-direct[requestMedian]
		}
		return sample, err
	}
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

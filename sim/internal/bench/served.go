package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

const (
	backgroundWrites = 1000 // a second
	// askEvery is the pause between requests for a URL that is not yet served, and so the measurement's grain.
	askEvery = 250 * time.Microsecond
)

// runServed measures the time from sending a write to one node until an edge on another acts on it.
func runServed(ctx context.Context, o Options) error {
	samples := 100
	if o.Quick {
		samples = 5
	}
	return withWrittenMesh(ctx, nil, func(m *writtenMesh) error {
		beside := func(rate int) func(context.Context) (Sample, error) {
			return func(ctx context.Context) (Sample, error) { return m.measureServed(ctx, samples, rate) }
		}
		table, err := Comparison{
			Title:      fmt.Sprintf("From a write on a worker until another node's edge acts on it, %d writes a round", samples),
			Metrics:    []string{"other writes/s", "on disk p50 ms", "served p50 ms", "served p99 ms", "deleted p50 ms", "deleted p99 ms"},
			Contenders: []Contender{{Name: "at rest", Run: beside(0)}, {Name: "under load", Run: beside(backgroundWrites)}},
		}.Measure(ctx, o)
		if err != nil {
			return err
		}
		return o.Print("served", table)
	})
}

func percentileMillis(times []time.Duration, percent int) float64 {
	slices.Sort(times)
	return times[(len(times)*percent+99)/100-1].Seconds() * 1000
}

func (m *writtenMesh) measureServed(ctx context.Context, samples, rate int) (_ Sample, err error) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	app := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Host) })}
	go app.Serve(ln) //nolint:errcheck // it ends at Close
	defer app.Close()
	visitor, err := m.edge.Transport(m.edge.Host)
	if err != nil {
		return nil, err
	}
	defer visitor.CloseIdleConnections()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		load    errgroup.Group
		written atomic.Int64
	)
	start := time.Now()
	load.Go(func() error { return m.writeAt(ctx, rate, &written) })

	var acknowledged, served, gone []time.Duration
	for i := 0; i < samples && err == nil; i++ {
		time.Sleep(rand.N(20 * time.Millisecond)) // so that no timer in the mesh can fall into step with us
		sandbox := client.Sandbox{
			ID: m.newRow().ID, Worker: m.worker.Name, Target: "127.0.0.1", Access: client.Public,
			Ports: []client.Port{{Port: 80, TargetPort: ln.Addr().(*net.TCPAddr).Port}},
		}
		ack, up, errPut := timeWrite(ctx, visitor, sandbox.ID, http.StatusOK, func() error {
			_, err := m.api.Put(ctx, sandbox, client.IfAbsent())
			return err
		})
		_, down, errDelete := timeWrite(ctx, visitor, sandbox.ID, http.StatusNotFound, func() error {
			_, err := m.api.Delete(ctx, sandbox.ID)
			return err
		})
		acknowledged, served, gone, err = append(acknowledged, ack), append(served, up), append(gone, down), errors.Join(errPut, errDelete)
	}
	sample := Sample{
		"other writes/s": float64(written.Load()) / time.Since(start).Seconds(),
		"on disk p50 ms": percentileMillis(acknowledged, 50),
		"served p50 ms":  percentileMillis(served, 50), "served p99 ms": percentileMillis(served, 99),
		"deleted p50 ms": percentileMillis(gone, 50), "deleted p99 ms": percentileMillis(gone, 99),
	}
	cancel()
	return sample, errors.Join(err, load.Wait())
}

// writeAt publishes new rows on a fixed schedule, whether or not the mesh keeps up, until ctx ends.
func (m *writtenMesh) writeAt(ctx context.Context, rate int, written *atomic.Int64) error {
	var writers errgroup.Group
	writers.SetLimit(apiClients)
	for due := time.Now(); rate > 0 && ctx.Err() == nil; due = due.Add(time.Second / time.Duration(rate)) {
		time.Sleep(time.Until(due))
		writers.Go(func() error {
			if _, err := m.api.Put(ctx, m.newRow(), client.IfAbsent()); err != nil && ctx.Err() == nil {
				return err
			}
			written.Add(1)
			return nil
		})
	}
	return writers.Wait()
}

// timeWrite makes a write, and then asks the edge for a sandbox until it answers with the status.
func timeWrite(ctx context.Context, edge http.RoundTripper, id string, status int, write func() error) (acknowledged, seen time.Duration, err error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	// Asking first leaves the old answer in the edge's cache, which the write must then displace.
	if _, err := askEdge(ctx, edge, id); err != nil {
		return 0, 0, err
	}
	start := time.Now()
	if err := write(); err != nil {
		return 0, 0, err
	}
	acknowledged = time.Since(start)
	for {
		if got, err := askEdge(ctx, edge, id); err != nil || got == status {
			return acknowledged, time.Since(start), err
		}
		time.Sleep(askEvery)
	}
}

func askEdge(ctx context.Context, edge http.RoundTripper, id string) (status int, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, rig.URL(id, 80), nil)
	if err != nil {
		return 0, err
	}
	resp, err := edge.RoundTrip(req)
	if err != nil {
		return 0, fmt.Errorf("ask the edge for %s: %w", id, err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode == http.StatusOK && string(body) != req.Host {
		err = errors.New("the app answered " + strconv.Quote(string(body)) + " for " + req.Host)
	}
	return resp.StatusCode, err
}

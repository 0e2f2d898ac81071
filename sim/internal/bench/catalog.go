package bench

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// catalogPatience bounds each wait of the catalog's benchmarks.
const catalogPatience = 10 * time.Minute

// runCatalog measures the catalog at size, on real nodes. Its arguments name the parts to run.
func runCatalog(ctx context.Context, o Options) error {
	parts := map[string]func(context.Context, Options) ([]Table, error){"bulk": measureBulk, "size": measureSize, "churn": measureChurn}
	names := o.Args
	if len(names) == 0 {
		names = []string{"bulk", "size", "churn"}
	}
	if i := slices.IndexFunc(names, func(name string) bool { return parts[name] == nil }); i >= 0 {
		return fmt.Errorf("bench catalog has no part %q: use bulk, size or churn", names[i])
	}
	var tables []Table
	for _, name := range names {
		more, err := parts[name](ctx, o)
		if err != nil {
			return err
		}
		tables = append(tables, more...)
	}
	return o.Print("catalog", tables...)
}

// fullRunTarget is a target that only a full run is held to.
func fullRunTarget(o Options, target float64) float64 {
	if o.Quick {
		return 0
	}
	return target
}

// catalogScale shrinks a count for a quick run.
func catalogScale(o Options, full int) int {
	if o.Quick {
		return full / 1000
	}
	return full
}

// insertRows is SQL that publishes private sandboxes with random ids, each at an address of its own.
func insertRows(count int) string {
	return fmt.Sprintf(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < %d)
		INSERT INTO sandboxes (id, worker, target, ports, token_sha256)
		SELECT lower(hex(randomblob(10))), 'elsewhere', printf('10.%%d.%%d.%%d', i >> 16, i >> 8 & 255, i & 255), '[3000]', lower(hex(randomblob(32)))
		FROM n`, count)
}

// pollUntil polls a condition, and returns how long it took to hold.
func pollUntil(ctx context.Context, what string, pause time.Duration, done func() bool) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, catalogPatience)
	defer cancel()
	start := time.Now()
	for !done() {
		select {
		case <-ctx.Done():
			return 0, fmt.Errorf("wait until %s: %w", what, ctx.Err())
		case <-time.After(pause):
		}
	}
	return time.Since(start), nil
}

// A probeSandbox is a public sandbox with a real app behind it.
type probeSandbox struct {
	app     *http.Server
	visitor *http.Transport
}

func publishProbe(ctx context.Context, api *client.Client, worker, edge *rig.Node) (*probeSandbox, error) {
	visitor, err := edge.Transport(edge.Host)
	if err != nil {
		return nil, err
	}
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	p := &probeSandbox{&http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Host) })}, visitor}
	go p.app.Serve(ln) //nolint:errcheck // it ends at Close
	_, err = api.Put(ctx, client.Sandbox{
		ID: "probe", Worker: worker.Name, Target: "127.0.0.1", Access: client.Public,
		Ports: []client.Port{{Port: 80, TargetPort: ln.Addr().(*net.TCPAddr).Port}},
	})
	if err == nil {
		_, err = pollUntil(ctx, "the probe is served", 10*time.Millisecond, func() bool { return p.served(ctx) })
	}
	if err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

func (p *probeSandbox) served(ctx context.Context) bool {
	status, err := askEdge(ctx, p.visitor, "probe")
	return err == nil && status == http.StatusOK
}

func (p *probeSandbox) close() {
	p.visitor.CloseIdleConnections()
	p.app.Close()
}

// measureBulk commits many rows at once with the stock sqlite3, while a visitor keeps asking the other node's edge.
func measureBulk(ctx context.Context, o Options) ([]Table, error) {
	const (
		committed  = "s in sqlite3"
		replicated = "s more until replicated"
		requests   = "requests"
		slowest    = "slowest, ms"
	)
	rows := catalogScale(o, 100_000)
	sqlite3, gap := findPeer("sqlite3")
	round := func(m *writtenMesh) (Sample, error) {
		p, err := publishProbe(ctx, m.api, m.worker, m.edge)
		if err != nil {
			return nil, err
		}
		defer p.close()
		visiting, stop := context.WithCancel(ctx)
		defer stop()
		var visitor errgroup.Group
		var times []time.Duration
		visitor.Go(func() error {
			for ; visiting.Err() == nil; time.Sleep(5 * time.Millisecond) {
				start := time.Now()
				if !p.served(ctx) {
					return errors.New("a request failed while the rows spread")
				}
				times = append(times, time.Since(start))
			}
			return nil
		})
		edge := client.Local(m.edge.Dir)
		defer edge.Close()

		start := time.Now()
		_, err = m.worker.Run(ctx, sqlite3, "-cmd", ".timeout 10000", catalogPath(m.worker), insertRows(rows))
		commit, spread := time.Since(start), time.Duration(0)
		if err == nil {
			spread, err = pollUntil(ctx, "the edge has every row", 100*time.Millisecond, func() bool {
				got, _ := countSandboxes(ctx, edge) // an error is no count
				return got == fmt.Sprint(rows+1)
			})
		}
		stop()
		if err = errors.Join(err, visitor.Wait()); err != nil {
			return nil, err
		}
		return Sample{
			committed: commit.Seconds(), replicated: spread.Seconds(),
			requests: float64(len(times)), slowest: slices.Max(times).Seconds() * 1000,
		}, nil
	}
	table, err := Comparison{
		Title:   fmt.Sprintf("One sqlite3 transaction of %d rows, with no failed request", rows),
		Metrics: []string{committed, replicated, requests, slowest},
		Rounds:  1,
		Contenders: []Contender{{Name: "two nodes", Gap: gap, Run: func(ctx context.Context) (sample Sample, err error) {
			err = withWrittenMesh(ctx, nil, func(m *writtenMesh) error {
				sample, err = round(m)
				return err
			})
			return sample, err
		}}},
	}.Measure(ctx, o)
	return []Table{table}, err
}

func catalogPath(n *rig.Node) string { return filepath.Join(n.Dir, "catalog.db") }

// measureChurn publishes and deletes as fast as two nodes allow, and watches the larger of their files.
func measureChurn(ctx context.Context, o Options) ([]Table, error) {
	const (
		batch = 500
		size  = "MB with its WAL"
		rate  = "cycles/s"
	)
	var table Table
	// The first node is a control node too, and would grow with each delete for as long as it keeps usage.
	err := withWrittenMesh(ctx, map[string]string{"usage.retention": "0s"}, func(m *writtenMesh) (err error) {
		done := 0
		upTo := func(cycles int) Contender {
			return Contender{Name: fmt.Sprintf("after %d cycles", cycles), Run: func(ctx context.Context) (Sample, error) {
				start, from := time.Now(), done
				for ; done < cycles; done += batch {
					for _, sql := range []string{insertRows(batch), `DELETE FROM sandboxes WHERE worker = 'elsewhere'`} {
						if _, err := m.api.SQL(ctx, []client.Statement{{SQL: sql}}); err != nil {
							return nil, err
						}
					}
				}
				if err := m.settle(ctx); err != nil {
					return nil, err
				}
				worker, errWorker := catalogSize(m.worker)
				edge, errEdge := catalogSize(m.edge)
				sample := Sample{size: float64(max(worker, edge)) / 1e6, rate: float64(done-from) / time.Since(start).Seconds()}
				fmt.Fprintf(o.Log, "%d cycles: %.1f MB\n", done, sample[size])
				return sample, errors.Join(errWorker, errEdge)
			}}
		}
		first, last := upTo(catalogScale(o, 100_000)), upTo(catalogScale(o, 1_000_000))
		table, err = Comparison{
			Title: "The catalog file under publish-and-delete cycles", Metrics: []string{size, rate}, Rounds: 1,
			Contenders: []Contender{first, last},
			Ratios:     []Ratio{{Metric: size, Of: last.Name, To: first.Name, AtMost: fullRunTarget(o, 2)}},
		}.Measure(ctx, o)
		return err
	})
	return []Table{table}, err
}

func catalogSize(n *rig.Node) (total int64, err error) {
	for _, suffix := range []string{"", "-wal"} {
		info, err := os.Stat(catalogPath(n) + suffix)
		if err != nil {
			return 0, err
		}
		total += info.Size()
	}
	return total, nil
}

package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/bench/abuse"
)

const (
	abusePeak     = "peak MiB"
	abuseEvicted  = "evictions"
	abuseVisits   = "visits"
	abuseFailed   = "failed"
	abuseSlowest  = "slowest ms"
	abuseSockets  = "WebSockets lost"
	abuseOpenings = "connections"
)

// benchAbuse puts each hostile load on an edge, while honest clients use it.
// Its bounds do not depend on the machine's speed, so one that is broken is an error.
func benchAbuse(ctx context.Context, o Options) error {
	loads, err := abuse.Loads(o.Args)
	if err != nil {
		return err
	}
	if o.Size < 0 {
		return errors.New("--size may not be negative")
	}
	size, hold := cmp.Or(o.Size, 1), 12*time.Second // longer than the edge waits for a client
	small, large := abuse.Settings{MemoryMiB: 256}, abuse.Settings{MemoryMiB: 512, WebSockets: 5000}
	few := abuse.Settings{MemoryMiB: 256, MaxConnections: 20}
	passes := []abuse.Settings{small, large, few}
	if o.Quick {
		size, hold = size/5, 0
		passes = []abuse.Settings{{MemoryMiB: 64, WebSockets: 100}}
	}
	var (
		tables []Table
		broken []error
	)
	for _, settings := range passes {
		settings.Size, settings.Hold = size, hold
		chosen := slices.DeleteFunc(slices.Clone(loads), func(l abuse.Load) bool { return settings.MaxConnections != 0 && !l.Anonymous })
		if len(chosen) == 0 {
			continue
		}
		table, faults, err := abusePass(ctx, o, settings, chosen)
		if err != nil {
			return err
		}
		tables, broken = append(tables, table), append(broken, faults...)
	}
	return errors.Join(o.Print("abuse", tables...), errors.Join(broken...))
}

// abusePass runs the loads in turn on one edge.
func abusePass(ctx context.Context, o Options, settings abuse.Settings, loads []abuse.Load) (_ Table, broken []error, err error) {
	m, err := abuse.Start(ctx, settings)
	if err != nil {
		return Table{}, nil, err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	c := Comparison{
		Title: settings.String(), Rounds: 1,
		Metrics: []string{abuseOpenings, abusePeak, abuseEvicted, abuseVisits, abuseFailed, abuseSlowest, abuseSockets},
	}
	for _, load := range loads {
		c.Contenders = append(c.Contenders, Contender{Name: load.Name, Run: func(ctx context.Context) (Sample, error) {
			r, err := m.Run(ctx, load)
			fmt.Fprintf(o.Log, "  %s: %d MiB\n", load.Name, r.Peak>>20)
			for _, fault := range r.Broken {
				broken = append(broken, fmt.Errorf("%s: %s: %w", settings, load.Name, fault))
			}
			return Sample{
				abuseOpenings: float64(r.Connections), abusePeak: float64(r.Peak) / (1 << 20), abuseEvicted: r.Evictions, abuseVisits: float64(r.Visits),
				abuseFailed: float64(r.Failed), abuseSlowest: r.Slowest.Seconds() * 1000, abuseSockets: float64(r.SocketsLost),
			}, err
		}})
	}
	table, err := c.Measure(ctx, o)
	if err != nil {
		return Table{}, nil, err
	}
	if err := m.AwaitBaseline(ctx); err != nil {
		broken = append(broken, fmt.Errorf("%s: %w", settings, err))
	}
	return table, broken, nil
}

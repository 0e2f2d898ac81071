package bench

import (
	"context"
	"fmt"
	"net"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/forwarder"
	"github.com/sandmesh/sandmesh/sim/internal/bench/hop"
)

// The last hops that are compared.
const (
	noHop        = "no proxy, no TLS"
	l7Hop        = "L7 Go proxy"
	haproxyHop   = "HAProxy, TCP mode"
	userspaceHop = "forwarder, userspace"
	ktlsHop      = "forwarder, kTLS"
)

const (
	hopSpeed = "GB/s"
	hopCost  = "CPU s/GB"
)

// A stage is a hop that can be started, unless it has a gap.
type stage struct {
	name, gap string
	start     func(context.Context) (*hop.Hop, error)
}

// tunnelStages lists the hops that relay bytes without parsing them.
func tunnelStages(b *hop.Bench, connections int) []stage {
	haproxy, haproxyGap := findPeer("haproxy")
	ktlsGap := ""
	if err := forwarder.CheckKernelTLS(); err != nil {
		ktlsGap = err.Error()
	}
	return []stage{
		{haproxyHop, haproxyGap, func(ctx context.Context) (*hop.Hop, error) { return b.HAProxy(ctx, haproxy, connections) }},
		{userspaceHop, "", func(ctx context.Context) (*hop.Hop, error) { return b.Forwarder(ctx, "off") }},
		{ktlsHop, ktlsGap, func(ctx context.Context) (*hop.Hop, error) { return b.Forwarder(ctx, "require") }},
	}
}

func serveL7Hop(ctx context.Context, o Options) error { return hop.ServeL7(ctx, o.Args) }

// benchHop measures bulk transfers through one hop.
func benchHop(ctx context.Context, o Options) error {
	size := int64(768 << 20)
	if o.Quick {
		size = 128 << 20
	}
	b, err := hop.New()
	if err != nil {
		return err
	}
	defer b.Close()
	stages := append([]stage{
		{noHop, "", func(context.Context) (*hop.Hop, error) { return b.None(), nil }},
		{l7Hop, "", func(ctx context.Context) (*hop.Hop, error) { return b.L7(ctx, "bench", "hop-l7") }},
	}, tunnelStages(b, 100)...)
	hops := make([]*hop.Hop, len(stages))
	for i, s := range stages {
		if s.gap == "" {
			if hops[i], err = s.start(ctx); err != nil {
				return fmt.Errorf("start %s: %w", s.name, err)
			}
		}
	}
	var tables []Table
	for _, load := range []bulk{
		{"download, 1 connection", 1, 0, size}, {"download, 8 connections", 8, 0, size / 8},
		{"upload, 1 connection", 1, size, 0}, {"upload, 8 connections", 8, size / 8, 0},
	} {
		c := Comparison{Title: load.title, Metrics: []string{hopSpeed, hopCost}, Rounds: speedRounds(o), Ratios: []Ratio{
			{Metric: hopSpeed, Of: userspaceHop, To: haproxyHop, AtLeast: 1.3},
			{Metric: hopCost, Of: userspaceHop, To: haproxyHop, AtMost: 0.75},
			{Metric: hopSpeed, Of: userspaceHop, To: l7Hop, AtLeast: 1.5},
			{Metric: hopSpeed, Of: ktlsHop, To: userspaceHop},
		}}
		for i, s := range stages {
			c.Contenders = append(c.Contenders, Contender{Name: s.name, Gap: s.gap, Run: func(ctx context.Context) (Sample, error) {
				return load.run(ctx, hops[i])
			}})
		}
		table, err := c.Measure(ctx, o)
		if err != nil {
			return err
		}
		tables = append(tables, table)
	}
	return o.Print("hop", tables...)
}

// A bulk load is one exchange on each of some connections.
type bulk struct {
	title       string
	connections int
	up, down    int64
}

func (l bulk) run(ctx context.Context, h *hop.Hop) (Sample, error) {
	conns := make([]net.Conn, l.connections)
	for i := range conns {
		conn, err := h.Dial(ctx)
		if err != nil {
			return nil, err
		}
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { conn.Close() })()
		conns[i] = conn
	}
	cpuBefore, measured := cpuOf(h)
	start := time.Now()
	var group errgroup.Group
	for _, conn := range conns {
		group.Go(func() error { return hop.Exchange(conn, l.up, l.down) })
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	gigabytes := float64(l.connections) * float64(l.up+l.down) / 1e9
	sample := Sample{hopSpeed: gigabytes / time.Since(start).Seconds()}
	if cpuAfter, ok := cpuOf(h); ok && measured {
		sample[hopCost] = (cpuAfter - cpuBefore).Seconds() / gigabytes
	}
	return sample, nil
}

// cpuOf reports false where there is no proxy, or no /proc to ask.
func cpuOf(h *hop.Hop) (time.Duration, bool) {
	if h.Process == nil {
		return 0, false
	}
	usage, err := h.Process.Usage()
	return usage.CPU, err == nil
}

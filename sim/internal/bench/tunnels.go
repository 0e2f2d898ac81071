package bench

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/sim/internal/bench/hop"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

const (
	memoryAtTenth = "KiB each at a tenth"
	memoryAtAll   = "KiB each"
	memoryGrowth  = "times that at a tenth"
	descriptors   = "descriptors each"
	pipesInAll    = "pipes in all"
	idleCPU       = "% of a core"

	// spareDescriptors is what a process needs beside its tunnels.
	spareDescriptors = 200
)

// benchTunnels measures what idle tunnels cost.
func benchTunnels(ctx context.Context, o Options) error {
	load := idleTunnels{count: 10_000, rest: 10 * time.Second}
	if o.Quick {
		load = idleTunnels{count: 1000, rest: time.Second}
	}
	if len(o.Args) > 0 {
		var err error
		if load.count, err = strconv.Atoi(o.Args[0]); err != nil || load.count < 100 || len(o.Args) > 1 {
			return errors.New("bench tunnels takes one argument, the number of tunnels, from 100")
		}
	}
	title := fmt.Sprintf("%d idle tunnels", load.count)
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err == nil && limit.Cur < uint64(2*load.count+spareDescriptors) {
		load.count = (int(limit.Cur) - spareDescriptors) / 2
		title = fmt.Sprintf("%d idle tunnels, the most that a limit of %d descriptors allows", load.count, limit.Cur)
	}
	b, err := hop.New()
	if err != nil {
		return err
	}
	defer b.Close()
	c := Comparison{Title: title, Metrics: []string{memoryAtTenth, memoryAtAll, memoryGrowth, descriptors, pipesInAll, idleCPU}}
	c.Ratios = slices.Concat(idleGoals(userspaceHop, 24), idleGoals(ktlsHop, 16), []Ratio{{Metric: memoryAtAll, Of: userspaceHop, To: haproxyHop}})
	for _, s := range tunnelStages(b, load.count+10) {
		c.Contenders = append(c.Contenders, Contender{Name: s.name, Gap: s.gap, Run: func(ctx context.Context) (Sample, error) {
			h, err := s.start(ctx) // a new process each round, since memory is rarely given back
			if err != nil {
				return nil, err
			}
			defer h.Process.Kill()
			return load.run(ctx, h)
		}})
	}
	table, err := c.Measure(ctx, o)
	if err != nil {
		return err
	}
	return o.Print("tunnels", table)
}

// idleGoals bounds what a relay's idle tunnels may cost.
func idleGoals(relay string, kibibytes float64) []Ratio {
	return []Ratio{
		{Metric: memoryAtAll, Of: relay, AtMost: kibibytes},
		{Metric: memoryGrowth, Of: relay, AtMost: 1.1},
		{Metric: descriptors, Of: relay, AtMost: 2.05}, // two sockets and the few pooled pipes; a pipe each would make four
		{Metric: idleCPU, Of: relay, AtMost: 1},
	}
}

// idleTunnels is a load of tunnels that each carry one request, rest, and carry another.
type idleTunnels struct {
	count int
	rest  time.Duration
}

func (l idleTunnels) run(ctx context.Context, h *hop.Hop) (Sample, error) {
	conns := make([]net.Conn, l.count)
	defer func() {
		for _, conn := range conns {
			if conn != nil {
				conn.Close()
			}
		}
	}()
	// The first hundredth pays for what a process needs once, such as its code and its
	// first heap. A tunnel's cost is how much the process grows from there.
	first, tenth := l.count/100, l.count/10
	var usage [3]rig.Usage
	for i, step := range [][]net.Conn{conns[:first], conns[first:tenth], conns[tenth:]} {
		err := useEach(ctx, h, step)
		if err == nil {
			usage[i], err = h.Process.Usage()
		}
		if err != nil {
			return nil, err
		}
	}
	select {
	case <-time.After(l.rest):
	case <-ctx.Done():
	}
	rested, err := h.Process.Usage()
	pipes := countPipes(h.Process)
	if err := errors.Join(err, useEach(ctx, h, conns)); err != nil {
		return nil, err
	}
	each := func(growth int64, count int) float64 { return float64(growth) / float64(count-first) }
	sample := Sample{
		memoryAtTenth: each(usage[1].Resident-usage[0].Resident, tenth) / 1024,
		memoryAtAll:   each(max(usage[2].Resident, rested.Resident)-usage[0].Resident, l.count) / 1024,
		descriptors:   each(int64(rested.Descriptors-usage[0].Descriptors), l.count),
		pipesInAll:    float64(pipes),
		idleCPU:       100 * (rested.CPU - usage[2].CPU).Seconds() / l.rest.Seconds(),
	}
	if sample[memoryAtTenth] > 0 { // a few tunnels may fit in what the process had
		sample[memoryGrowth] = sample[memoryAtAll] / sample[memoryAtTenth]
	}
	return sample, nil
}

// useEach makes a request on each connection, after opening those that are nil.
func useEach(ctx context.Context, h *hop.Hop, conns []net.Conn) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(8)
	for i := range conns {
		group.Go(func() (err error) {
			if err = ctx.Err(); err == nil && conns[i] == nil {
				conns[i], err = h.Dial(ctx)
			}
			if err != nil {
				return err
			}
			return hop.Exchange(conns[i], 1000, 1000)
		})
	}
	return group.Wait()
}

func countPipes(p *rig.Process) int {
	fds, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p.PID)) // the pattern is valid
	pipes := map[string]bool{}
	for _, fd := range fds {
		if name, err := os.Readlink(fd); err == nil && strings.HasPrefix(name, "pipe:") {
			pipes[name] = true
		}
	}
	return len(pipes)
}

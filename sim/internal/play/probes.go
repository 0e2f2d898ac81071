package play

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// maxProbes bounds one round of probes. Pairs of edge and sandbox beyond it take turns.
const maxProbes = 32

// A probe asks one edge for one sandbox, again and again.
type probe struct {
	edge    int
	sandbox string
	from    time.Duration
	pooled  bool // among many: a connection for each would outweigh the mesh
	busy    atomic.Bool
	last    string // outcome and worker; guarded by busy
}

// probe shows what a visitor would see, by noting each change in what an edge
// answers. It leaves alone the sandboxes that a request would keep awake.
func (p *player) probe(ctx context.Context) {
	var probes []*probe
	seen := map[string]bool{}
	for _, step := range p.Steps {
		if s := step.Publish; s != nil && s.Count == 0 && s.IdleTimeout.Duration == 0 && !s.Wake && !seen[s.ID] {
			seen[s.ID] = true
			for _, edge := range p.Edges(nil) {
				probes = append(probes, &probe{edge: edge, sandbox: s.ID, from: step.At.Duration})
			}
		}
	}
	if p.Probe.Duration == 0 || len(probes) == 0 {
		return
	}
	for _, pr := range probes {
		pr.pooled = len(probes) > maxProbes
	}
	var sent sync.WaitGroup
	defer sent.Wait()
	// Rounds fall between whole multiples of the interval, where most steps are.
	for at, turn := p.Probe.Duration/2, 0; p.sleepUntil(ctx, at); at += p.Probe.Duration {
		for range min(len(probes), maxProbes) {
			pr := probes[turn%len(probes)]
			turn++
			if edge := p.member(pr.edge); edge != nil && pr.from < at && pr.busy.CompareAndSwap(false, true) {
				sent.Go(func() { p.probeOnce(ctx, edge, pr) })
			}
		}
	}
}

func (p *player) probeOnce(ctx context.Context, edge *member, pr *probe) {
	defer pr.busy.Store(false)
	at := p.now()
	a := p.ask(ctx, edge, request{sandbox: pr.sandbox, token: p.lastPublish(pr.sandbox, at).Token, pooled: pr.pooled, probe: true})
	if now := a.outcome() + a.worker; now != pr.last && ctx.Err() == nil && edge.ctx.Err() == nil {
		pr.last = now
		p.record(Entry{At: at, Kind: Probe, Text: fmt.Sprintf("%s → %s: %v", edge.name, pr.sandbox, a)})
	}
}

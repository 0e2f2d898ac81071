package play

import (
	"context"
	"maps"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/ledger"
)

const (
	// maxAudited is the largest mesh whose nodes are asked how current they are.
	maxAudited = 16
	// auditGap is the least time between two audits.
	auditGap = time.Second
	// transit is how much older than its age a node's evidence may be, from its time on the way.
	transit = 5 * time.Second
)

// An auditor holds what nodes say of their lag against what the ledger has seen. Only the goroutine that plays the steps changes it.
type auditor struct {
	last  time.Duration
	cut   map[[2]int]time.Duration // since when, by sender and receiver
	dead  map[int]time.Duration    // since when
	thaws map[int]time.Duration    // when the node's last freeze ends
	lying []atomic.Bool            // by node; writers read it too
}

func newAuditor(nodes int) auditor {
	return auditor{cut: map[[2]int]time.Duration{}, dead: map[int]time.Duration{}, thaws: map[int]time.Duration{}, lying: make([]atomic.Bool, nodes)}
}

func (a *auditor) noteCut(at time.Duration, from, to []int) {
	for _, f := range from {
		for _, t := range to {
			if _, already := a.cut[[2]int{f, t}]; !already {
				a.cut[[2]int{f, t}] = at
			}
		}
	}
}

// audit asks each node for its lag. One that says 0, on evidence of some age, must hold all
// that some other writer held that long ago, and that writer must have been able to tell it.
func (p *player) audit(ctx context.Context) {
	now := p.now()
	if len(p.Nodes) > maxAudited || now-p.auditor.last < auditGap {
		return
	}
	p.auditor.last = now
	cut, dead := maps.Clone(p.auditor.cut), maps.Clone(p.auditor.dead)
	for _, m := range p.members() {
		if p.auditor.lying[m.node].Load() {
			continue
		}
		p.background.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, auditGap)
			defer cancel()
			overwrites := m.overwrites.Load()
			status, err := m.API.Status(ctx)
			if err != nil || !status.Ready || status.Lag > 0 || status.LagAgeMillis == nil {
				return
			}
			age := time.Duration(*status.LagAgeMillis) * time.Millisecond
			behindAll := func() bool {
				then, others := now-age-transit, 0
				for other, n := range p.Nodes {
					if other == m.node || n.Confined {
						continue
					}
					others++
					cutSince, isCut := cut[[2]int{other, m.node}]
					isCut = isCut && !n.OutboundOnly && !p.Nodes[m.node].OutboundOnly // a carrier may go round the cut
					deadSince, isDead := dead[other]
					silent := isCut && cutSince < then || isDead && deadSince < then
					if !silent && !p.ledger.Behind(m.node, other, then) {
						return false
					}
				}
				return others > 0
			}
			if !behindAll() {
				return
			}
			for _, id := range p.ledger.IDs() { // the feed shows no tombstone of a row that the node never served
				p.look(m, id)
			}
			if behindAll() && m.ctx.Err() == nil && m.overwrites.Load() == overwrites {
				p.violatef(ledger.Currency, "%s says that it was current %v ago, but was behind every writer that it could hear", m.name, age)
			}
		})
	}
}

package play

import (
	"fmt"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

// listeners returns, by node, whether a scenario needs its events.
func listeners(s *scenario.Scenario) []bool {
	asks := func(kinds ...string) bool {
		return slices.ContainsFunc(s.Steps, func(step scenario.Step) bool {
			return step.Expect != nil && slices.Contains(kinds, step.Expect.Kind)
		})
	}
	all, workers := asks("declared_dead"), s.Orchestrator != nil || asks("wakes", "idle_within")
	hears := make([]bool, len(s.Nodes))
	for i, n := range s.Nodes {
		hears[i] = all || workers && !n.Edge
	}
	return hears
}

// hear follows a node's events until it is killed.
func (p *player) hear(m *member) {
	for cursor := ""; m.ctx.Err() == nil; wait.Sleep(m.ctx, retryInterval) {
		events, err := m.API.Events(m.ctx, cursor)
		if err != nil {
			cursor = "" // too old, if the node answered at all
			continue
		}
		for event, err := events.Next(); err == nil; event, err = events.Next() {
			p.react(m, event)
		}
		cursor = events.Cursor()
		events.Close()
	}
}

// react notes an event, and does what a worker's orchestrator would about it.
func (p *player) react(m *member, e client.Event) {
	now := p.now()
	if e.Type == client.EventNodeDown {
		if node := p.Index(e.Node); node >= 0 && p.member(node) != nil {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.deaths = append(p.deaths, incident{now, fmt.Sprintf("%s declared %s dead", m.name, e.Node)})
		}
		return
	}
	if e.Type != client.EventIdle && e.Type != client.EventWake || e.Row == nil || e.Row.Worker != m.name {
		return
	}
	idle := e.Type == client.EventIdle
	deadline := p.apps.quietSince(e.Sandbox) + time.Duration(e.Row.IdleTimeout)*time.Second
	p.mu.Lock()
	p.signals = append(p.signals, signal{at: now, sandbox: e.Sandbox, idle: idle, late: now - deadline})
	p.mu.Unlock()
	p.record(Entry{At: now, Kind: Probe, Text: fmt.Sprintf("%s reports %s for %s", m.name, e.Type, e.Sandbox)})
	if p.Orchestrator == nil {
		return
	}
	m.tasks.Go(func() {
		if !idle && !wait.Sleep(m.ctx, p.Orchestrator.Resume.Duration) {
			return
		}
		if err := p.setPaused(m.ctx, m.node, e.Sandbox, idle); err != nil && m.ctx.Err() == nil {
			p.note(Probe, "the orchestrator on %s cannot act on %s for %s: %v", m.name, e.Type, e.Sandbox, err)
		}
	})
}

package play

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

// tryFigure judges the expectations that are about a stretch of time.
func (p *player) tryFigure(ctx context.Context, e *scenario.Expect, since mark) (want string, v verdict) {
	switch e.Kind {
	case "propagation_p99":
		return p.propagation("every node", indexes(p.members()), since, e.PropagationP99.Duration)
	case "edge_propagation_p99":
		return p.propagation("the edges", p.Edges(nil), since, e.EdgePropagationP99.Duration)
	case "bytes_per_second":
		return p.bandwidth(e.On, since, e.BytesPerSecond)
	case "activity_within":
		totals := p.apps.totals()
		wait.Sleep(ctx, e.ActivityWithin.Duration)
		return fmt.Sprintf("activity shows on every node within %v", e.ActivityWithin.Duration), p.activity(ctx, totals, false)
	case "totals_exact":
		return "every node has the apps' exact byte totals", p.activity(ctx, p.apps.totals(), true)
	case "failed_requests":
		p.waitForAnswers() // a request that hangs has yet to fail
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch e.Kind {
	case "failed_requests":
		return fmt.Sprintf("at most %d requests of the traffic fail", *e.FailedRequests), atMost(*e.FailedRequests, p.failedTraffic, since)
	case "declared_dead":
		return fmt.Sprintf("a running node is declared dead at most %d times", *e.DeclaredDead), atMost(*e.DeclaredDead, p.deaths, since)
	}
	signals := slices.DeleteFunc(slices.Clone(p.signals), func(s signal) bool {
		return s.at < since.at || s.sandbox != e.Sandbox || s.idle != (e.Kind == "idle_within")
	})
	if e.Kind == "wakes" {
		return fmt.Sprintf("%d wake events for %s", *e.Wakes, e.Sandbox), verdict{len(signals) == *e.Wakes, strconv.Itoa(len(signals))}
	}
	return fmt.Sprintf("idle for %s comes within %v of its deadline, and not before", e.Sandbox, e.IdleWithin.Duration), punctual(signals, e.IdleWithin.Duration)
}

func (p *player) propagation(to string, nodes []int, since mark, limit time.Duration) (string, verdict) {
	want := fmt.Sprintf("writes reach %s within %v at p99", to, limit)
	took := percentiles(p.ledger.Propagation(since.at, p.now(), nodes))
	if took.Samples == 0 {
		return want, verdict{saw: "no write to measure"}
	}
	return want, verdict{took.P99 <= limit, took.String()}
}

func (p *player) bandwidth(on scenario.Names, since mark, limit int) (string, verdict) {
	want := fmt.Sprintf("under %d bytes of gossip a second, sent and received, on %s", limit, where(on))
	seconds := (p.now() - since.at).Seconds()
	if seconds == 0 {
		return want, verdict{saw: "no time to measure"}
	}
	var busiest int
	var most, sum float64
	nodes, sampled := indexes(p.members(p.Select(on...)...)), p.sample()
	for _, node := range nodes {
		rate := float64(sampled[node].gossip()-since.traffic[node].gossip()) / seconds
		sum += rate
		if rate > most {
			busiest, most = node, rate
		}
	}
	saw := fmt.Sprintf("%.0f on average and %.0f on %s", sum/float64(len(nodes)), most, p.Nodes[busiest].Name)
	return want, verdict{most < float64(limit), saw}
}

func atMost(limit int, all []incident, since mark) verdict {
	recent := slices.DeleteFunc(slices.Clone(all), func(i incident) bool { return i.at < since.at })
	if len(recent) == 0 {
		return verdict{true, "none"}
	}
	return verdict{len(recent) <= limit, fmt.Sprintf("%d, such as at %v: %s", len(recent), Round(recent[0].at), recent[0].text)}
}

func punctual(idles []signal, limit time.Duration) verdict {
	if len(idles) == 0 {
		return verdict{saw: "no idle event"}
	}
	earliest, latest := idles[0].late, idles[0].late
	for _, s := range idles {
		earliest, latest = min(earliest, s.late), max(latest, s.late)
	}
	return verdict{earliest >= 0 && latest <= limit, fmt.Sprintf("%d, from %v to %v after it", len(idles), Round(earliest), Round(latest))}
}

// activity requires that every running node shows at least, or exactly, the bytes that the apps counted.
func (p *player) activity(ctx context.Context, totals map[string]usage, exact bool) verdict {
	compared := 0
	v := p.onEach(nil, func(m *member) error {
		rows, err := m.table(ctx, "activity", "sandbox", "bytes_in, bytes_out")
		if err != nil {
			return err
		}
		compared = 0
		for id, app := range totals {
			var in, out int64
			if row := rows[id]; row != nil {
				in, _ = strconv.ParseInt(row[0], 10, 64) // NULL is none
				out, _ = strconv.ParseInt(row[1], 10, 64)
			} else if !p.ledger.View(m.node, id).Live() {
				continue
			}
			if in < app.in || out < app.out-app.unsent || exact && (in != app.in || out > app.out) {
				return fmt.Errorf("%d bytes in and %d out for %s on %s, where the app counted %d and %d", in, out, id, m.name, app.in, app.out)
			}
			if app.in > 0 {
				compared++
			}
		}
		return nil
	})
	if v.held {
		v = verdict{compared > 0, fmt.Sprintf("%d sandboxes with traffic", compared)}
	}
	return v
}

package play

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/sim/internal/ledger"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

// A verdict is one try at an expectation.
type verdict struct {
	held bool
	saw  string // may be empty if it held
}

func verdictOf(err error) verdict {
	if err != nil {
		return verdict{saw: err.Error()}
	}
	return verdict{held: true}
}

// expect judges an expectation, and records what it saw.
func (p *player) expect(ctx context.Context, step scenario.Step) {
	e := step.Expect
	p.mu.Lock()
	since := p.mark
	p.mu.Unlock()
	start, tried := p.now(), time.Duration(0)
	var want string
	var v verdict
	_ = eventually(ctx, e.Within.Duration, func() error { // v keeps the outcome
		if want != "" {
			tried = p.now() - start
		}
		want, v = p.try(ctx, e, since)
		if !v.held {
			return errors.New(v.saw)
		}
		return nil
	})
	text := want
	if !v.held {
		text = "expected " + want
	}
	if e.Within.Duration > 0 && !v.held {
		text += fmt.Sprintf(" within %v", e.Within.Duration)
	}
	if v.saw != "" {
		text += "; saw " + v.saw
	}
	if tried > 0 && v.held {
		text += fmt.Sprintf(", after %v of trying", Round(tried))
	}
	p.record(Entry{At: start, Kind: Expectation, Line: step.Line, Text: text, Failed: !v.held})
}

// try returns what an expectation wants, in words, and whether it holds now.
func (p *player) try(ctx context.Context, e *scenario.Expect, since mark) (want string, v verdict) {
	switch e.Kind {
	case "status":
		return p.tryRequest(ctx, e)
	case "reaches", "cannot_reach":
		return p.tryOutbound(ctx, e)
	case "converged":
		err := p.agree(ctx)
		if *e.Converged {
			return "all running nodes agree", verdictOf(err)
		} else if err == nil {
			return "the nodes disagree", verdict{saw: "the same rows on all"}
		}
		return "the nodes disagree", verdict{true, err.Error()}
	case "served":
		return "every edge answers for every sandbox as its catalog says", p.served(ctx)
	case "query":
		return fmt.Sprintf("%.80s gives %v on %s", e.Query, e.Rows, where(e.On)), p.onEach(e.On, func(m *member) error {
			rows, err := m.query(ctx, e.Query)
			same := func(got []string, want []scenario.Cell) bool {
				return slices.EqualFunc(got, want, func(a string, b scenario.Cell) bool { return a == string(b) })
			}
			if err == nil && !slices.EqualFunc(rows, e.Rows, same) {
				err = fmt.Errorf("%.200s on %s", fmt.Sprint(rows), m.name)
			}
			return err
		})
	case "ready":
		return fmt.Sprintf("ready = %t on %s", *e.Ready, where(e.On)), p.onEach(e.On, func(m *member) error {
			status, err := m.API.Status(ctx)
			if err == nil && status.Ready != *e.Ready {
				err = fmt.Errorf("%t on %s", status.Ready, m.name)
			}
			return err
		})
	case "tombstones":
		return fmt.Sprintf("%d tombstones on %s", *e.Tombstones, where(e.On)), p.onEach(e.On, func(m *member) error {
			n, err := p.tombstones(m)
			if err == nil && n != *e.Tombstones {
				err = fmt.Errorf("%d on %s", n, m.name)
			}
			return err
		})
	}
	return p.tryFigure(ctx, e, since)
}

// tombstones counts the deleted sandboxes that a node still remembers.
func (p *player) tombstones(m *member) (n int, err error) {
	for _, id := range p.ledger.IDs() {
		entry, err := m.Reader.Lookup(id, catalog.Stamp{})
		if err != nil {
			return 0, fmt.Errorf("on %s: %w", m.name, err)
		}
		if ledger.StateOf(entry).Ended {
			n++
		}
	}
	return n, nil
}

func where(on scenario.Names) string { return cmp.Or(list(on), "every node") }

func (p *player) onEach(on scenario.Names, try func(*member) error) verdict {
	members := p.members(p.Select(on...)...)
	if len(members) == 0 {
		return verdict{saw: "no running node"}
	}
	for _, m := range members {
		if err := try(m); err != nil {
			return verdictOf(err)
		}
	}
	return verdict{held: true}
}

// anycastTimeout bounds one try at the anycast address, so that a route to nowhere is soon tried again.
const anycastTimeout = time.Second

func (p *player) tryRequest(ctx context.Context, e *scenario.Expect) (string, verdict) {
	want := fmt.Sprintf("%s → %s: %s", cmp.Or(e.Edge, "anycast"), e.Sandbox, answer{status: e.Status, code: e.Error}.outcome())
	if e.Worker != "" {
		want += " from " + e.Worker
	}
	if e.FasterThan.Duration > 0 {
		want += fmt.Sprintf(" in under %v", e.FasterThan.Duration)
	}
	v := request{sandbox: e.Sandbox, token: e.Token}
	var a answer
	if e.Client != "" {
		want = fmt.Sprintf("a client in %s → %s", e.Client, want)
		via := p.transport(func(ctx context.Context) (net.Conn, error) {
			ctx, cancel := context.WithTimeout(ctx, anycastTimeout)
			defer cancel()
			return p.world.DialAnycast(ctx, e.Client)
		})
		via.DisableKeepAlives, via.TLSHandshakeTimeout = true, anycastTimeout
		a = p.send(ctx, via, v)
	} else if edge := p.member(p.Index(e.Edge)); edge != nil {
		a = p.ask(ctx, edge, v)
	} else {
		return want, verdict{saw: "that the edge is dead"}
	}
	saw := a.String()
	if e.Client != "" && a.edge != "" {
		saw += " through " + a.edge
	}
	if trips := p.roundTrips(a); e.FasterThan.Duration > 0 && trips > 0 {
		saw += fmt.Sprintf(", %.1f round trips to the worker", trips)
	}
	is := func(got, want string) bool { return want == "" || got == want }
	return want, verdict{saw: saw, held: a.err == nil && a.status == e.Status &&
		is(a.code, e.Error) && is(a.worker, e.Worker) && is(a.edge, e.Edge) && (e.FasterThan.Duration == 0 || a.took < e.FasterThan.Duration)}
}

// lossyTries is how often served asks over a lossy network, where one of many requests is bound to time out.
const lossyTries = 3

// served asks every running edge for every sandbox that there has been, without a token.
func (p *player) served(ctx context.Context) verdict {
	asked := 0
	for _, edge := range slices.DeleteFunc(p.members(), func(m *member) bool { return m.web == nil }) {
		for _, id := range p.ledger.IDs() {
			want := answer{status: http.StatusOK}
			row, err := edge.Reader.Sandbox(id)
			switch {
			case errors.Is(err, catalog.ErrNotFound):
				want.status, want.code = http.StatusNotFound, "unknown_sandbox"
			case err != nil:
				return verdictOf(fmt.Errorf("on %s: %w", edge.name, err))
			case !row.Access.Public:
				want.status, want.code = http.StatusUnauthorized, "token_required"
			case slices.ContainsFunc(row.Access.Ports, func(port catalog.Port) bool { return port.Internal }):
				want.status, want.code = http.StatusUnauthorized, "token_required"
			case row.Placement.Paused && !row.Settings.Wake:
				want.status, want.code = http.StatusServiceUnavailable, "paused"
			case !row.Placement.Paused && slices.Contains(row.Losses, catalog.Loss{}): // it left its address by a write that was lost
				want.status, want.code = http.StatusBadGateway, "target_taken"
			default:
				want.worker = row.Placement.Worker
			}
			a := p.ask(ctx, edge, request{sandbox: id, pooled: true})
			for try := 1; try < lossyTries && p.Network.Loss > 0 && a.code == "worker_unreachable"; try++ {
				a = p.ask(ctx, edge, request{sandbox: id, pooled: true})
			}
			// Which of an address's rows is served is the catalog's to say. The apps see to it that it is no wrong one.
			contested, runs := p.apps.contested(id, p.ledger.View(edge.node, id).Placement.Value)
			if contested && (a.code == "target_taken" || a.code == "app_failed" && !runs) {
				want = a
			}
			if a.outcome() != want.outcome() || a.worker != want.worker {
				return verdict{saw: fmt.Sprintf("%v for %s on %s, not %s", a, id, edge.name, strings.TrimSpace(want.outcome()+" "+want.worker))}
			}
			asked++
		}
	}
	return verdict{asked > 0, fmt.Sprintf("%d answers", asked)}
}

// roundTrips is an answer's time in round trips between its edge and its worker, or 0.
func (p *player) roundTrips(a answer) float64 {
	edge, worker := p.Index(a.edge), p.Index(a.worker)
	if edge < 0 || worker < 0 {
		return 0
	}
	delay := p.Network.Between(p.Nodes[edge].Region, p.Nodes[worker].Region).Delay.Duration
	if delay == 0 {
		return 0
	}
	return float64(a.took) / float64(2*delay)
}

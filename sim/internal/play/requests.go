package play

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/ledger"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

const (
	// requestTimeout is longer than any wait of the edge's own.
	requestTimeout = time.Minute
	maxAnswer      = 4 << 10
)

// A request is what a simulated client asks of an edge.
type request struct {
	sandbox, token string
	post           string // a name for a POST; empty for a GET
	pooled         bool   // share connections with requests for other sandboxes
	probe          bool
}

// An answer is what came of a request.
type answer struct {
	status       int    // 0 without one
	code         string // the edge's name for its error
	edge, worker string
	took         time.Duration
	err          error
}

// outcome names an answer, in few enough ways to count them.
func (a answer) outcome() string {
	switch {
	case errors.Is(a.err, context.DeadlineExceeded):
		return "no answer"
	case a.err != nil:
		return "connection failed"
	}
	return strings.TrimSpace(fmt.Sprint(a.status, " ", a.code))
}

func (a answer) String() string {
	switch {
	case a.err != nil:
		return fmt.Sprintf("%s after %v: %v", a.outcome(), Round(a.took), a.err)
	case a.worker != "":
		return fmt.Sprintf("%s from %s in %v", a.outcome(), a.worker, Round(a.took))
	}
	return fmt.Sprintf("%s in %v", a.outcome(), Round(a.took))
}

func (p *player) send(ctx context.Context, via *http.Transport, v request) (a answer) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	start := time.Now()
	defer func() { a.took = time.Since(start) }()
	method, body := http.MethodGet, io.Reader(nil)
	if v.post != "" {
		method, body = http.MethodPost, strings.NewReader(v.post)
	}
	req, err := http.NewRequestWithContext(ctx, method, fmt.Sprintf("https://%d-%s.%s/", AppPort, v.sandbox, Domain), body)
	if err != nil {
		return answer{err: err}
	}
	if v.pooled {
		req.URL.Host = "any." + Domain
	}
	for name, value := range map[string]string{wantHeader: v.sandbox, postHeader: v.post, "X-Sandmesh-Token": v.token} {
		if value != "" {
			req.Header.Set(name, value)
		}
	}
	resp, err := via.RoundTrip(req)
	if err != nil {
		return answer{err: err}
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(io.LimitReader(resp.Body, maxAnswer))
	if err != nil {
		return answer{err: err}
	}
	a = answer{status: resp.StatusCode, code: resp.Header.Get("X-Sandmesh-Error"), edge: resp.Header.Get("X-Sandmesh-Edge"), worker: resp.Header.Get(workerHeader)}
	if a.status == http.StatusOK && string(text) != v.sandbox {
		a.err = fmt.Errorf("the 200 came from %.60q", text)
		p.violatef(ledger.Routing, "%s answered a request for %s with the page of %.60q", a.edge, v.sandbox, text)
	}
	return a
}

// ask sends a request to an edge, and keeps the outcome for the report.
func (p *player) ask(ctx context.Context, edge *member, v request) answer {
	at := p.now()
	a := p.send(ctx, edge.web, v)
	if ctx.Err() == nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.requests = append(p.requests, Request{At: at, Took: a.took, Edge: edge.node, Sandbox: v.sandbox, Probe: v.probe, Outcome: a.outcome()})
	}
	return a
}

// lastPublish returns the latest step, up to a time, that publishes an id or a count of them.
func (p *player) lastPublish(id string, at time.Duration) *scenario.Publish {
	for _, step := range slices.Backward(p.Steps) {
		if step.At.Duration <= at && step.Publish != nil && step.Publish.ID == id {
			return step.Publish
		}
	}
	return &scenario.Publish{ID: id}
}

func (p *player) traffic(ctx context.Context, step scenario.Step) {
	t := step.Traffic
	spec := p.lastPublish(t.Sandbox, step.At.Duration)
	ids, among := spec.IDs(), p.Edges(t.Edge)
	var total, failed atomic.Int64
	p.repeat(ctx, step.At.Duration, t.RequestsPerSecond, t.For.Duration, func(n int) {
		at, edges := p.now(), p.members(among...)
		defer p.await()()
		total.Add(1)
		fail := func(text string) {
			failed.Add(1)
			p.mu.Lock()
			defer p.mu.Unlock()
			p.failedTraffic = append(p.failedTraffic, incident{at, text})
		}
		if len(edges) == 0 {
			fail("no running edge to ask for " + t.Sandbox)
			return
		}
		v := request{sandbox: ids[n%len(ids)], token: spec.Token, pooled: len(ids) > 1}
		if t.Method == http.MethodPost {
			v.post = fmt.Sprint(p.serial.Add(1))
		}
		edge := edges[n%len(edges)]
		if a := p.ask(ctx, edge, v); a.status != http.StatusOK {
			fail(fmt.Sprintf("%s for %s: %v", edge.name, v.sandbox, a))
		}
	})
	p.note(Action, "the traffic to %s ends: %d of %d requests failed", t.Sandbox, failed.Load(), total.Load())
}

// await notes that a request of some traffic is under way, until done is called.
func (p *player) await() (done func()) {
	answered := make(chan struct{})
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unanswered[answered] = true
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.unanswered, answered)
		close(answered)
	}
}

// waitForAnswers returns once the traffic's requests that are now under way have ended, as each does within requestTimeout.
func (p *player) waitForAnswers() {
	p.mu.Lock()
	unanswered := maps.Clone(p.unanswered)
	p.mu.Unlock()
	for answered := range unanswered {
		<-answered
	}
}

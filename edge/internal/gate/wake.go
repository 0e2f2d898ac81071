package gate

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/catalog"
)

const (
	// wakeEvery is how often a wake request is repeated, and how long the node may take to accept one.
	wakeEvery = time.Second
	// pollEvery is how often the port of a woken sandbox is tried until it accepts.
	pollEvery = 25 * time.Millisecond
	// maxPollEvery is what that interval grows to.
	maxPollEvery = 500 * time.Millisecond
)

// A waker holds the requests to paused sandboxes, and asks for their wake.
type waker struct {
	cfg    *Config
	leases *registry
	held   atomic.Int64
	sent   *prometheus.CounterVec
}

func newWaker(cfg *Config, leases *registry) *waker {
	w, metrics := &waker{cfg: cfg, leases: leases}, promauto.With(cfg.Metrics)
	w.sent = metrics.NewCounterVec(prometheus.CounterOpts{
		Name: "sandmesh_edge_wake_wishes_total", Help: "Requests to wake a sandbox, by whether the node took them.",
	}, []string{"result"})
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "sandmesh_edge_held_requests", Help: "Requests that wait for a wake.",
	}, func() float64 { return float64(w.held.Load()) })
	return w
}

// hold keeps a request whose lease is on a paused sandbox waiting until there is news.
func (w *waker) hold(r *Request) (failure *Error, again bool) {
	l := &r.lease
	row := l.Backend.Row
	w.held.Add(1)
	defer w.held.Add(-1)
	began := time.Now()
	defer func() { r.waited += time.Since(began) }()
	if r.heldSince.IsZero() {
		r.heldSince = began
	}
	wake := catalog.WakeRequest{Sandbox: row.ID, Life: row.Life, Placement: row.Placement.Version}
	for left := w.timeLeft(r); left > 0; left = w.timeLeft(r) {
		if l.Err() == nil && w.leases.claimWake(l, wake, wakeEvery) {
			w.request(wake)
		}
		news := l.awaitNews(min(left, wakeEvery))
		if news || r.Target.App != "" { // of an app, another replica may have come up meanwhile
			return nil, true
		}
	}
	return WakeTimeout.At(Edge, "the sandbox did not wake within %s: try again, or check the orchestrator", w.cfg.WakeTimeout), false
}

func (w *waker) timeLeft(r *Request) time.Duration {
	return w.cfg.WakeTimeout - time.Since(r.heldSince)
}

// request asks for a wake. It outlasts the lease that sends it, as it speaks for all that wait.
func (w *waker) request(wake catalog.WakeRequest) {
	ctx, cancel := context.WithTimeout(context.Background(), wakeEvery)
	defer cancel()
	if err := w.cfg.Node.Wake(ctx, wake); err != nil {
		w.sent.WithLabelValues("failed").Inc()
		w.cfg.Log.Warn("cannot ask for a wake", "sandbox", wake.Sandbox, "err", err)
		return
	}
	w.sent.WithLabelValues("sent").Inc()
}

// poll waits before a woken sandbox's port is tried again, the longer the longer it has taken.
func (w *waker) poll(r *Request) (again bool) {
	left := w.timeLeft(r)
	if left > 0 {
		r.lease.awaitNews(min(left, maxPollEvery, max(pollEvery, (time.Since(r.heldSince)-r.waited)/8)))
	}
	return left > 0
}

package edge

import (
	"context"
	"log/slog"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

type metrics struct {
	requests    [6]prometheus.Counter // by the first digit of the status; 0 is a raw stream
	firstByte   prometheus.Histogram
	errors      *prometheus.CounterVec
	drops       *prometheus.CounterVec
	retries     *prometheus.CounterVec
	wishes      *prometheus.CounterVec
	tunnels     *prometheus.CounterVec
	cacheMisses prometheus.Counter
	logFailures prometheus.Counter
}

func newMetrics(e *Edge) *metrics {
	const prefix = "sandmesh_edge_"
	with := promauto.With(e.cfg.Metrics)
	counters := func(name, label, help string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: prefix + name, Help: help}, []string{label})
	}
	gauge := func(name, help string, value func() int) {
		with.NewGaugeFunc(prometheus.GaugeOpts{Name: prefix + name, Help: help}, func() float64 { return float64(value()) })
	}
	gauge("connections", "Open connections from clients.", func() int { return e.front.Connections() })
	gauge("streams", "Requests and raw streams under way.", e.streams.open.Count)
	gauge("held_requests", "Requests that wait for a wake.", func() int { return int(e.held.Load()) })
	gauge("idle_tunnels", "Pooled HTTP/1.1 tunnels.", func() int { return e.apps.Idle() })
	m := &metrics{
		errors:  counters("errors_total", "code", "Requests and streams that were refused or cut, by error code."),
		drops:   counters("dropped_connections_total", "reason", "Client connections that were closed unserved, by reason."),
		retries: counters("retries_total", "code", "Attempts that failed and were made again, by error code."),
		wishes:  counters("wake_wishes_total", "result", "Wishes to wake a sandbox, by whether the node took them."),
		tunnels: counters("tunnels_opened_total", "connection", "Tunnels opened, by whether a warm connection was ready."),
		cacheMisses: with.NewCounter(prometheus.CounterOpts{
			Name: prefix + "route_cache_misses_total", Help: "Look-ups that had to read the catalog.",
		}),
		logFailures: with.NewCounter(prometheus.CounterOpts{
			Name: prefix + "access_log_failures_total", Help: "Lines that could not be written to the access log.",
		}),
		firstByte: with.NewHistogram(prometheus.HistogramOpts{
			Name: prefix + "first_byte_seconds", Help: "Time from a request's headers to its response's.",
			Buckets: []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30},
		}),
	}
	requests := counters("requests_total", "status", "Finished requests by class of status, and raw streams.")
	m.requests[0] = requests.WithLabelValues("raw")
	for class := 1; class < len(m.requests); class++ {
		m.requests[class] = requests.WithLabelValues(strconv.Itoa(class) + "xx")
	}
	return m
}

func (m *metrics) opened(warm bool) {
	if warm {
		m.tunnels.WithLabelValues("warm").Inc()
	} else {
		m.tunnels.WithLabelValues("cold").Inc()
	}
}

// An entry is what is counted and logged of one request or raw stream. It holds
// neither the query nor the host name, as either may carry a token.
type entry struct {
	began, answered time.Time
	id, client      string
	protocol        string
	method, path    string
	status          int
	bytesOut        int64  // of an HTTP body
	fault           *fault // why it was refused or cut
}

// relay carries a raw stream to its end.
func (n *entry) relay(s *stream, client, app pipe.Conn) {
	if pipe.Relay(s.ctx, client, app) != nil {
		n.fault = s.fault() // a reset from either end is no fault of the mesh's
	}
}

func (e *Edge) record(n *entry, j *journey) {
	m := e.metrics
	m.requests[min(n.status/100, len(m.requests)-1)].Inc()
	if n.fault != nil {
		m.errors.WithLabelValues(n.fault.name).Inc()
	}
	if !n.answered.IsZero() {
		m.firstByte.Observe(n.answered.Sub(n.began).Seconds())
	}
	if e.accessLog == nil {
		return
	}
	line := slog.NewRecord(e.cfg.Now(), slog.LevelInfo, "access", 0)
	text := func(key, value string) {
		if value != "" {
			line.AddAttrs(slog.String(key, value))
		}
	}
	number := func(key string, value int64) {
		if value != 0 {
			line.AddAttrs(slog.Int64(key, value))
		}
	}
	millis := func(key string, d time.Duration) {
		line.AddAttrs(slog.Float64(key, float64(d.Microseconds())/1000))
	}
	text("request_id", n.id)
	text("client", n.client)
	text("protocol", n.protocol)
	text("method", n.method)
	text("path", n.path)
	text("app", j.visit.app)
	if row := j.at.row; row != nil {
		text("sandbox", row.ID)
		text("worker", row.Placement.Worker)
		number("port", int64(j.at.door.Port))
	} else {
		text("sandbox", j.visit.id)
		number("port", int64(j.visit.addr.Port))
	}
	number("status", int64(n.status))
	if n.fault != nil {
		text("error", n.fault.name)
		text("hop", n.fault.hop)
	}
	number("bytes_out", n.bytesOut)
	number("retries", int64(j.retries))
	if j.waited > 0 {
		millis("wake_ms", j.waited)
	}
	if !n.answered.IsZero() {
		millis("first_byte_ms", n.answered.Sub(n.began))
	}
	millis("duration_ms", time.Since(n.began))
	if e.accessLog.Handle(context.Background(), line) != nil {
		m.logFailures.Inc()
	}
}

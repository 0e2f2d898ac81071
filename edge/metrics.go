package edge

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
)

// metrics are those of the parts that only report to a function. The others register their own.
type metrics struct {
	drops       *prometheus.CounterVec
	evictions   *prometheus.CounterVec
	tunnels     *prometheus.CounterVec
	cacheMisses prometheus.Counter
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
	gauge("connections", "Open connections from clients.", func() int { return e.listener.Connections() })
	gauge("budget_bytes", "Memory that connections and requests are charged with.", func() int { return int(e.budget.Used(budget.Memory)) })
	gauge("idle_tunnels", "Pooled HTTP/1.1 tunnels.", func() int { return e.upstream.Idle() })
	gauge("healthy", "1 while the edge attracts clients; 0 while it is starting, drained, cut off or stopping.", func() int {
		if e.discovery.unfit() != nil || e.draining.Err() != nil {
			return 0
		}
		return 1
	})
	return &metrics{
		drops:     counters("dropped_connections_total", "reason", "Client connections that were closed unserved, by reason."),
		evictions: counters("evictions_total", "resource", "Connections and requests that gave way, by what had run short."),
		tunnels:   counters("tunnels_opened_total", "connection", "Tunnels opened, by whether a warm connection was ready."),
		cacheMisses: with.NewCounter(prometheus.CounterOpts{
			Name: prefix + "route_cache_misses_total", Help: "Look-ups that had to read the catalog.",
		}),
	}
}

func (m *metrics) dropped(reason string) { m.drops.WithLabelValues(reason).Inc() }

func (m *metrics) evicted(r budget.Resource) { m.evictions.WithLabelValues(r.String()).Inc() }

func (m *metrics) opened(warm bool) {
	if warm {
		m.tunnels.WithLabelValues("warm").Inc()
	} else {
		m.tunnels.WithLabelValues("cold").Inc()
	}
}

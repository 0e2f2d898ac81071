package service

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// Metrics makes and registers metrics that are named sandmesh_SERVICE_NAME.
type Metrics struct {
	Service    string
	Registerer prometheus.Registerer // with nil, they count but are not exported
}

func (m Metrics) opts(name, help string) prometheus.Opts {
	return prometheus.Opts{Namespace: "sandmesh", Subsystem: m.Service, Name: name, Help: help}
}

// Counter returns a counter with no label.
func (m Metrics) Counter(name, help string) prometheus.Counter {
	return promauto.With(m.Registerer).NewCounter(prometheus.CounterOpts(m.opts(name, help)))
}

// Counters returns a counter for each value of a label.
func (m Metrics) Counters(name, help, label string) *prometheus.CounterVec {
	return promauto.With(m.Registerer).NewCounterVec(prometheus.CounterOpts(m.opts(name, help)), []string{label})
}

// Gauge exports what value returns at each scrape.
func (m Metrics) Gauge(name, help string, value func() int) {
	promauto.With(m.Registerer).NewGaugeFunc(prometheus.GaugeOpts(m.opts(name, help)), func() float64 { return float64(value()) })
}

// Info exports a gauge that is always 1, for the sake of its label.
func (m Metrics) Info(help, label, value string) {
	promauto.With(m.Registerer).NewGaugeVec(prometheus.GaugeOpts(m.opts("info", help)), []string{label}).WithLabelValues(value).Set(1)
}

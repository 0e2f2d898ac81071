package forwarder

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	handshakes, opened prometheus.Counter
	refused, closed    *prometheus.CounterVec
	bytesIn, bytesOut  prometheus.Counter
	copied             prometheus.Counter
	reportsFailed      prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer, path string, tunnels func() int) *metrics {
	with := promauto.With(registerer)
	named := func(name, help string) prometheus.Opts {
		return prometheus.Opts{Namespace: "sandmesh", Subsystem: "forwarder", Name: name, Help: help}
	}
	counter := func(name, help string) prometheus.Counter {
		return with.NewCounter(prometheus.CounterOpts(named(name, help)))
	}
	counters := func(name, help, label string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts(named(name, help)), []string{label})
	}
	with.NewGaugeVec(prometheus.GaugeOpts(named("info", "The relay in use, ktls or userspace; always 1.")), []string{"path"}).WithLabelValues(path).Set(1)
	with.NewGaugeFunc(prometheus.GaugeOpts(named("tunnels", "Tunnels that are open or opening.")), func() float64 { return float64(tunnels()) })
	bytes := counters("bytes_total", "Payload bytes; in is towards the app.", "direction")
	return &metrics{
		handshakes:    counter("handshakes_total", "TLS handshakes with edges. One connection carries many tunnels, in turn."),
		opened:        counter("opened_total", "Tunnels opened."),
		refused:       counters("refused_total", "Connections that did not become tunnels, by reason.", "reason"),
		closed:        counters("closed_total", "Tunnels that ended, by reason.", "reason"),
		bytesIn:       bytes.WithLabelValues("in"),
		bytesOut:      bytes.WithLabelValues("out"),
		copied:        counter("ktls_copied_bytes_total", "Payload that the kTLS relay copied, for want of a pipe that is large enough."),
		reportsFailed: counter("reports_failed_total", "Usage reports that the node did not take, and that will be sent again."),
	}
}

package forwarder

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/forwarder/internal/service"
)

type metrics struct {
	handshakes, opened prometheus.Counter
	refused, closed    *prometheus.CounterVec
	bytesIn, bytesOut  prometheus.Counter
	copied             prometheus.Counter
	reportsFailed      prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer, path string, tunnels func() int) *metrics {
	m := service.Metrics{Service: "forwarder", Registerer: registerer}
	m.Info("The relay in use, ktls or userspace; always 1.", "path", path)
	m.Gauge("tunnels", "Tunnels that are open or opening.", tunnels)
	bytes := m.Counters("bytes_total", "Payload bytes; in is towards the app.", "direction")
	return &metrics{
		handshakes:    m.Counter("handshakes_total", "TLS handshakes with edges. One connection carries many tunnels, in turn."),
		opened:        m.Counter("opened_total", "Tunnels opened."),
		refused:       m.Counters("refused_total", "Connections that did not become tunnels, by reason.", "reason"),
		closed:        m.Counters("closed_total", "Tunnels that ended, by reason.", "reason"),
		bytesIn:       bytes.WithLabelValues("in"),
		bytesOut:      bytes.WithLabelValues("out"),
		copied:        m.Counter("ktls_copied_bytes_total", "Payload that the kTLS relay copied, for want of a pipe that is large enough."),
		reportsFailed: m.Counter("reports_failed_total", "Usage reports that the node did not take, and that will be sent again."),
	}
}

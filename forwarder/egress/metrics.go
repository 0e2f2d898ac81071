package egress

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/forwarder/internal/service"
)

// The outcomes that are not a failure's code.
const (
	outcomeAllowed     = "allowed"
	outcomeReported    = "reported"
	outcomeMalformed   = "malformed"
	outcomeEdgeRefused = "edge_refused"
)

type metrics struct {
	connections, queries      *prometheus.CounterVec
	bytesIn, bytesOut         prometheus.Counter
	addCopied                 func(n int)
	reportsFailed, logDropped prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer, s *Service) *metrics {
	m := service.Metrics{Service: "egress", Registerer: registerer}
	m.Gauge("sandboxes", "Running sandboxes that own a governed address.", func() int { return s.roster.size() })
	m.Gauge("open_connections", "Connections of sandboxes that are open or opening.", s.connSlots.inUse)
	if registerer != nil {
		const name, help = "sandmesh_egress_stopped_packets_total", "Packets that nftables dropped or rejected, by reason."
		registerer.MustRegister(kernelCounters{s, prometheus.NewDesc(name, help, []string{"reason"}, nil)})
	}
	bytes := m.Counters("bytes_total", "Bytes of sandboxes' own connections and datagrams; in is towards the sandbox.", "direction")
	copied := m.Counter("copied_bytes_total", "Payload of direct connections that was copied, for want of a pipe.")
	return &metrics{
		connections:   m.Counters("connections_total", "Connections that have ended, by outcome.", "outcome"),
		queries:       m.Counters("queries_total", "DNS queries, by outcome.", "outcome"),
		bytesIn:       bytes.WithLabelValues("in"),
		bytesOut:      bytes.WithLabelValues("out"),
		addCopied:     func(n int) { copied.Add(float64(n)) },
		reportsFailed: m.Counter("reports_failed_total", "Usage reports that the node did not take, and that will be sent again."),
		logDropped:    m.Counter("log_dropped_lines_total", "Lines that egress.log did not take."),
	}
}

// countConnection keeps the codes that edges send from becoming labels.
func (m *metrics) countConnection(outcome string) {
	switch outcome {
	case outcomeAllowed, outcomeReported, codeRefused, codeRevoked, codeNoRow, codeUnreachable, codeNoEdge:
	default:
		outcome = outcomeEdgeRefused
	}
	m.connections.WithLabelValues(outcome).Inc()
}

// kernelCounters reads the tables' counters at each scrape.
type kernelCounters struct {
	service *Service
	desc    *prometheus.Desc
}

func (k kernelCounters) Describe(to chan<- *prometheus.Desc) { to <- k.desc }

func (k kernelCounters) Collect(to chan<- prometheus.Metric) {
	if k.service.tables == nil {
		return
	}
	for reason, packets := range k.service.tables.Stopped() {
		to <- prometheus.MustNewConstMetric(k.desc, prometheus.CounterValue, float64(packets), reason)
	}
}

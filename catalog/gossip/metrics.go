package gossip

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
)

// Why a datagram or a batch was dropped.
const (
	dropOtherMesh     = "other_mesh"
	dropOtherKey      = "other_key"
	dropVersion       = "other_version"
	dropUnknownKind   = "unknown_kind"
	dropUnknownSender = "unknown_sender"
	dropMalformed     = "malformed"
	dropBadSignature  = "bad_signature"
	dropBadKey        = "bad_key"
	dropRemoved       = "removed"
	dropQueueFull     = "queue_full"
	dropNotStored     = "not_stored"
	dropNotPushed     = "not_pushed"
	dropOversize      = "oversize"
	dropSendFailed    = "send_failed"
)

// Why the peer port turned a client away, beside the refusals that it sends.
const (
	refusedCrowded   = "crowded"
	refusedHandshake = "handshake"
	refusedStranger  = "other_mesh"
)

type metrics struct {
	sent, received prometheus.Counter
	pushed, resent prometheus.Counter
	collections    prometheus.Counter
	writes         *prometheus.CounterVec
	syncs          *prometheus.CounterVec
	dropped        *prometheus.CounterVec
	refused        *prometheus.CounterVec
}

func newMetrics(m *Mesh) (*metrics, error) {
	var err error
	register := func(c prometheus.Collector) {
		if m.cfg.Metrics != nil {
			err = errors.Join(err, m.cfg.Metrics.Register(c))
		}
	}
	opts := func(name, help string) prometheus.Opts {
		return prometheus.Opts{Namespace: "sandmesh", Subsystem: "gossip", Name: name, Help: help}
	}
	vec := func(name, help string, labels ...string) *prometheus.CounterVec {
		c := prometheus.NewCounterVec(prometheus.CounterOpts(opts(name, help)), labels)
		register(c)
		return c
	}
	gauge := func(name, help string, value func() int) {
		register(prometheus.NewGaugeFunc(prometheus.GaugeOpts(opts(name, help)), func() float64 { return float64(value()) }))
	}
	gauge("members", "Members of the mesh, this node included.", func() int { return m.roster.Count(roster.Any) + 1 })
	gauge("live_members", "Members that are live, this node included.", func() int { return m.roster.Count(roster.Live) + 1 })
	gauge("key_epoch", "Epoch of the newest gossip key.", func() int { return int(m.ring.ID().Epoch) })
	gauge("queued_bytes", "Pushed batches that wait for the disk.", func() int {
		m.receiving.mu.Lock()
		defer m.receiving.mu.Unlock()
		return m.receiving.queuedSize
	})
	bytes := vec("bytes_total", "Bytes of datagrams and syncs, without memberlist's own and before encryption.", "direction")
	return &metrics{
		sent:        bytes.WithLabelValues("sent"),
		received:    bytes.WithLabelValues("received"),
		pushed:      vec("pushed_writes_total", "Local writes that were pushed.").WithLabelValues(),
		resent:      vec("resends_total", "Requests for lost batches that were served.").WithLabelValues(),
		collections: vec("collections_total", "Times that tombstones were collected.").WithLabelValues(),
		writes:      vec("received_writes_total", "Other nodes' writes, by how they came and what became of them.", "via", "outcome"),
		syncs:       vec("syncs_total", "Syncs that this node began.", "outcome"),
		dropped:     vec("dropped_total", "Datagrams and batches that were dropped.", "reason"),
		refused:     vec("refused_total", "Clients that the peer port turned away.", "reason"),
	}, err
}

func (m *metrics) drop(reason string)   { m.dropped.WithLabelValues(reason).Inc() }
func (m *metrics) refuse(reason string) { m.refused.WithLabelValues(reason).Inc() }

func (m *metrics) count(via string, applied catalog.Applied) {
	m.writes.WithLabelValues(via, "stored").Add(float64(applied.Fresh))
	m.writes.WithLabelValues(via, "refused").Add(float64(applied.Refused))
}

// Package metrics is what the parts of gossip report: their counters, and the
// warnings that tend to repeat.
package metrics

import (
	"errors"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"

	"github.com/sandmesh/sandmesh/catalog"
)

// A Drop is why a datagram or a batch was dropped.
type Drop string

// The reasons for a drop.
const (
	OtherMesh     Drop = "other_mesh"
	OtherKey      Drop = "other_key"
	OtherVersion  Drop = "other_version"
	UnknownKind   Drop = "unknown_kind"
	UnknownSender Drop = "unknown_sender"
	Malformed     Drop = "malformed"
	BadSignature  Drop = "bad_signature"
	BadKey        Drop = "bad_key"
	Removed       Drop = "removed"
	QueueFull     Drop = "queue_full"
	NotStored     Drop = "not_stored"
	NotPushed     Drop = "not_pushed"
	Oversize      Drop = "oversize"
	SendFailed    Drop = "send_failed"
	NoSession     Drop = "no_session"
)

// warnInterval is the least time between two warnings.
const warnInterval = 10 * time.Second

// A Set is one node's metrics. It is safe for concurrent use.
type Set struct {
	Log            *slog.Logger
	Sent, Received prometheus.Counter
	Pushed, Resent prometheus.Counter
	Collections    prometheus.Counter
	Syncs          *prometheus.CounterVec // by outcome
	Refused        *prometheus.CounterVec // by reason

	writes, dropped *prometheus.CounterVec
	all             []prometheus.Collector
	warnings        rate.Sometimes
}

// New returns a set that is not yet registered.
func New(log *slog.Logger) *Set {
	s := &Set{Log: log, warnings: rate.Sometimes{Interval: warnInterval}}
	bytes := s.counter("bytes_total", "Bytes of datagrams and syncs, without memberlist's own and before encryption.", "direction")
	s.Sent, s.Received = bytes.WithLabelValues("sent"), bytes.WithLabelValues("received")
	s.Pushed = s.counter("pushed_writes_total", "Local writes that were pushed.").WithLabelValues()
	s.Resent = s.counter("resends_total", "Requests for lost batches that were served.").WithLabelValues()
	s.Collections = s.counter("collections_total", "Times that tombstones were collected.").WithLabelValues()
	s.writes = s.counter("received_writes_total", "Other nodes' writes, by how they came and what became of them.", "via", "outcome")
	s.Syncs = s.counter("syncs_total", "Syncs that this node began.", "outcome")
	s.dropped = s.counter("dropped_total", "Datagrams and batches that were dropped.", "reason")
	s.Refused = s.counter("refused_total", "Clients that the peer port turned away.", "reason")
	return s
}

func opts(name, help string) prometheus.Opts {
	return prometheus.Opts{Namespace: "sandmesh", Subsystem: "gossip", Name: name, Help: help}
}

func (s *Set) counter(name, help string, labels ...string) *prometheus.CounterVec {
	c := prometheus.NewCounterVec(prometheus.CounterOpts(opts(name, help)), labels)
	s.all = append(s.all, c)
	return c
}

// Gauge adds a gauge. It must be called before Register.
func (s *Set) Gauge(name, help string, value func() int) {
	s.all = append(s.all, prometheus.NewGaugeFunc(prometheus.GaugeOpts(opts(name, help)), func() float64 { return float64(value()) }))
}

// Register hands the set to a registry, unless that is nil.
func (s *Set) Register(registry prometheus.Registerer) (err error) {
	if registry == nil {
		return nil
	}
	for _, c := range s.all {
		err = errors.Join(err, registry.Register(c))
	}
	return err
}

// Drop counts one datagram or batch that was dropped.
func (s *Set) Drop(reason Drop) { s.dropped.WithLabelValues(string(reason)).Inc() }

// Applied counts the writes that came via a push or a sync.
func (s *Set) Applied(via string, applied catalog.Applied) {
	s.writes.WithLabelValues(via, "stored").Add(float64(applied.Fresh))
	s.writes.WithLabelValues(via, "refused").Add(float64(applied.Refused))
}

// Warn logs a fault that tends to repeat, at most once in warnInterval.
func (s *Set) Warn(msg string, err error) {
	s.warnings.Do(func() { s.Log.Warn(msg, "error", err) })
}

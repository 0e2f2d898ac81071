package engine

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"
)

// Metrics counts what an engine and its users do.
type Metrics struct {
	commits, jobs, local, remote, collected prometheus.Counter
	refusals                                *prometheus.CounterVec
	ready                                   prometheus.GaugeFunc
}

func newMetrics(ready func() bool) *Metrics {
	options := func(name, help string) prometheus.CounterOpts {
		return prometheus.CounterOpts{Namespace: "sandmesh", Subsystem: "catalog", Name: name, Help: help}
	}
	m := &Metrics{
		commits:   prometheus.NewCounter(options("commits_total", "Transactions committed.")),
		jobs:      prometheus.NewCounter(options("commit_jobs_total", "Requests that shared those transactions.")),
		local:     prometheus.NewCounter(options("local_writes_total", "Writes that began on this node.")),
		remote:    prometheus.NewCounter(options("remote_writes_total", "Rows changed by other nodes' writes.")),
		collected: prometheus.NewCounter(options("collected_tombstones_total", "Tombstones dropped under the floor.")),
		refusals:  prometheus.NewCounterVec(options("refusals_total", "Writes and rows refused or set aside, by reason."), []string{"reason"}),
		ready: prometheus.NewGaugeFunc(prometheus.GaugeOpts(options("ready", "1 once the first sync is done.")), func() float64 {
			if ready() {
				return 1
			}
			return 0
		}),
	}
	// An alert on the increase would miss the first fault of a series that began with it.
	for _, reason := range []string{"locked", "disk_full", "damaged", "storage_error"} {
		m.refusals.WithLabelValues(reason)
	}
	return m
}

// Register adds the metrics to a registry, which may be nil.
func (m *Metrics) Register(r prometheus.Registerer) (err error) {
	if r == nil {
		return nil
	}
	for _, c := range []prometheus.Collector{m.commits, m.jobs, m.local, m.remote, m.collected, m.refusals, m.ready} {
		err = errors.Join(err, r.Register(c))
	}
	return err
}

// Refused counts a write or a row that was refused or set aside.
func (m *Metrics) Refused(reason string) { m.refusals.WithLabelValues(reason).Inc() }

// Merged counts a row that another node's write has changed.
func (m *Metrics) Merged() { m.remote.Inc() }

func (m *Metrics) committed(jobs int) {
	m.commits.Inc()
	m.jobs.Add(float64(jobs))
}

func (m *Metrics) wrote(writes, unqueued int) {
	m.local.Add(float64(writes))
	if unqueued > 0 {
		m.refusals.WithLabelValues("outbox_full").Add(float64(unqueued))
	}
}

func (m *Metrics) failed(err error) {
	switch {
	case errors.Is(err, ErrLocked):
		m.Refused("locked")
	case errors.Is(err, ErrDiskFull):
		m.Refused("disk_full")
	case errors.Is(err, ErrDamaged):
		m.Refused("damaged")
	default:
		m.Refused("storage_error")
	}
}

package catalog

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"
)

type metrics struct {
	commits, jobs, local, remote, collected prometheus.Counter
	refusals                                *prometheus.CounterVec
	ready                                   prometheus.GaugeFunc
}

func newMetrics(s *Store) *metrics {
	options := func(name, help string) prometheus.CounterOpts {
		return prometheus.CounterOpts{Namespace: "sandmesh", Subsystem: "catalog", Name: name, Help: help}
	}
	m := &metrics{
		commits:   prometheus.NewCounter(options("commits_total", "Transactions committed.")),
		jobs:      prometheus.NewCounter(options("commit_jobs_total", "Requests that shared those transactions.")),
		local:     prometheus.NewCounter(options("local_writes_total", "Writes that began on this node.")),
		remote:    prometheus.NewCounter(options("remote_writes_total", "Rows changed by other nodes' writes.")),
		collected: prometheus.NewCounter(options("collected_tombstones_total", "Tombstones dropped under the floor.")),
		refusals:  prometheus.NewCounterVec(options("refusals_total", "Writes and rows refused or set aside, by reason."), []string{"reason"}),
		ready: prometheus.NewGaugeFunc(prometheus.GaugeOpts(options("ready", "1 once the first sync is done.")), func() float64 {
			if s.Ready() {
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

func (m *metrics) register(r prometheus.Registerer) (err error) {
	if r == nil {
		return nil
	}
	for _, c := range []prometheus.Collector{m.commits, m.jobs, m.local, m.remote, m.collected, m.refusals, m.ready} {
		err = errors.Join(err, r.Register(c))
	}
	return err
}

func (m *metrics) refused(reason string) { m.refusals.WithLabelValues(reason).Inc() }

func (m *metrics) committed(jobs int) {
	m.commits.Inc()
	m.jobs.Add(float64(jobs))
}

func (m *metrics) wrote(writes, unqueued int) {
	m.local.Add(float64(writes))
	if unqueued > 0 {
		m.refusals.WithLabelValues("outbox_full").Add(float64(unqueued))
	}
}

func (m *metrics) failed(err error) {
	switch {
	case errors.Is(err, ErrLocked):
		m.refused("locked")
	case errors.Is(err, ErrDiskFull):
		m.refused("disk_full")
	case errors.Is(err, ErrDamaged):
		m.refused("damaged")
	default:
		m.refused("storage_error")
	}
}

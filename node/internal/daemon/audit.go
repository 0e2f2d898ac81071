package daemon

import (
	"io"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/internal/logqueue"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// queueAuditLog keeps a slow disk from holding up writes. The log is nil if it is off.
func (d *Daemon) queueAuditLog() (log io.Writer, flush func()) {
	if d.AuditLog == nil {
		return nil, func() {}
	}
	dropped := promauto.With(d.Metrics).NewCounter(prometheus.CounterOpts{
		Name: "sandmesh_api_audit_lines_dropped_total", Help: "Lines that api.audit_log did not take.",
	})
	queue := logqueue.New(d.AuditLog, func(lines int) { dropped.Add(float64(lines)) })
	return queue, func() { _ = queue.Close() } // it never fails
}

// auditSocket leaves out the byte counts and wake requests of the node's own services.
func (d *Daemon) auditSocket(log io.Writer, next http.Handler) http.HandlerFunc {
	audited := d.api.Audit(log, false, next)
	return func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == ipc.UsagePath || r.URL.Path == ipc.WakePath {
			next.ServeHTTP(w, r)
		} else {
			audited.ServeHTTP(w, r)
		}
	}
}

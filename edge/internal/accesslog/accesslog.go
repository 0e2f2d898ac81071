// Package accesslog counts each finished request and raw stream, and writes a line about it.
package accesslog

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"io"
	"log/slog"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/internal/logqueue"
)

// An Entry is what an adapter knows of one request or raw stream. It holds
// neither the query nor the host name, as either may carry a token.
type Entry struct {
	Began, Answered   time.Time
	RequestID, Client string
	Protocol          string
	Method, Path      string
	Status            int         // 0 for a raw stream
	BytesOut          int64       // of an HTTP body
	Err               *gate.Error // why it was refused or cut
}

// NewRequestID returns an id by which a request is found in the logs. It is no secret.
func NewRequestID() string {
	var id [12]byte
	binary.BigEndian.PutUint64(id[:], rand.Uint64())
	binary.BigEndian.PutUint32(id[8:], rand.Uint32())
	var text [2 * len(id)]byte
	hex.Encode(text[:], id[:])
	return string(text[:])
}

// A Log is safe for concurrent use.
type Log struct {
	lines slog.Handler // nil when only the metrics are kept
	queue *logqueue.Writer
	now   func() time.Time

	requests  [6]prometheus.Counter // by the first digit of the status; 0 is a raw stream
	firstByte prometheus.Histogram
	errors    *prometheus.CounterVec
	failures  prometheus.Counter
}

// New returns a Log that writes to w, unless that is nil. Nothing that happens to w holds up a request.
func New(w io.Writer, now func() time.Time, registry prometheus.Registerer) *Log {
	metrics := promauto.With(registry)
	l := &Log{
		now: now,
		firstByte: metrics.NewHistogram(prometheus.HistogramOpts{
			Name: "sandmesh_edge_first_byte_seconds", Help: "Time from a request's headers to its response's.",
			Buckets: []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30},
		}),
		errors: metrics.NewCounterVec(prometheus.CounterOpts{
			Name: "sandmesh_edge_errors_total", Help: "Requests and streams that were refused or cut, by error code.",
		}, []string{"code"}),
		failures: metrics.NewCounter(prometheus.CounterOpts{
			Name: "sandmesh_edge_access_log_failures_total", Help: "Lines that could not be written to the access log.",
		}),
	}
	requests := metrics.NewCounterVec(prometheus.CounterOpts{
		Name: "sandmesh_edge_requests_total", Help: "Finished requests by class of status, and raw streams.",
	}, []string{"status"})
	l.requests[0] = requests.WithLabelValues("raw")
	for class := 1; class < len(l.requests); class++ {
		l.requests[class] = requests.WithLabelValues(strconv.Itoa(class) + "xx")
	}
	if w != nil {
		l.queue = logqueue.New(w, func(lines int) { l.failures.Add(float64(lines)) })
		l.lines = slog.NewJSONHandler(l.queue, nil)
	}
	return l
}

// Flush waits a moment for the lines that have not been written yet.
func (l *Log) Flush() {
	if l.queue != nil {
		l.queue.Close()
	}
}

// CountError counts the refusal of something that never became a request.
func (l *Log) CountError(code gate.Code) { l.errors.WithLabelValues(string(code)).Inc() }

// Record counts and logs a request that has ended, and is not yet closed.
func (l *Log) Record(n *Entry, r *gate.Request) {
	l.requests[min(n.Status/100, len(l.requests)-1)].Inc()
	if n.Err != nil {
		l.CountError(n.Err.Code)
	}
	if !n.Answered.IsZero() {
		l.firstByte.Observe(n.Answered.Sub(n.Began).Seconds())
	}
	if l.lines != nil {
		l.write(n, r)
	}
}

func (l *Log) write(n *Entry, r *gate.Request) {
	line := slog.NewRecord(l.now(), slog.LevelInfo, "access", 0)
	text := func(key, value string) {
		if value != "" {
			line.AddAttrs(slog.String(key, value))
		}
	}
	number := func(key string, value int64) {
		if value != 0 {
			line.AddAttrs(slog.Int64(key, value))
		}
	}
	millis := func(key string, d time.Duration) {
		line.AddAttrs(slog.Float64(key, float64(d.Microseconds())/1000))
	}
	text("request_id", n.RequestID)
	text("client", n.Client)
	text("protocol", n.Protocol)
	text("method", n.Method)
	text("path", n.Path)
	text("app", r.Target.App)
	if b := r.Backend(); b != nil {
		text("sandbox", b.Row.ID)
		text("worker", b.Row.Placement.Worker)
		number("port", int64(b.Number()))
	} else {
		text("sandbox", r.Target.Sandbox)
		number("port", int64(r.Target.Port))
	}
	number("status", int64(n.Status))
	if n.Err != nil {
		text("error", string(n.Err.Code))
		text("hop", string(n.Err.Hop))
	}
	number("bytes_out", n.BytesOut)
	number("retries", int64(r.Retries()))
	if r.Waited() > 0 {
		millis("wake_ms", r.Waited())
	}
	if !n.Answered.IsZero() {
		millis("first_byte_ms", n.Answered.Sub(n.Began))
	}
	millis("duration_ms", time.Since(n.Began))
	_ = l.lines.Handle(context.Background(), line) // the queue takes or counts every line
}

// Package accesslog counts each finished request and raw stream, keeps it in the ring of recent entries, and writes a line about it.
package accesslog

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"io"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/internal/logqueue"
	"github.com/sandmesh/sandmesh/internal/logring"
)

// An Entry is what an adapter knows of one request or raw stream. It holds
// neither the query nor the host name, as either may carry a token.
type Entry struct {
	Began, Answered   time.Time
	RequestID, Client string
	Protocol          string
	Method, Path      string
	Status            int   // 0 for a raw stream
	BytesIn, BytesOut int64 // of HTTP bodies, or of a raw stream
	Trace             TraceID
	Key               string      // the fingerprint of an SSH key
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
	recent *logring.Ring
	queue  *logqueue.Writer // nil when no lines are written
	now    func() time.Time

	requests  [6]prometheus.Counter // by the first digit of the status; 0 is a raw stream
	firstByte prometheus.Histogram
	errors    *prometheus.CounterVec
	failures  prometheus.Counter
}

// New returns a Log that writes to w, unless that is nil. Nothing that happens to w holds up a request.
func New(w io.Writer, recent *logring.Ring, now func() time.Time, registry prometheus.Registerer) *Log {
	metrics := promauto.With(registry)
	l := &Log{
		recent: recent, now: now,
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
	l.Note(n, r)
}

// Note logs without counting, for what has metrics of its own. r is nil if the gate was never asked.
func (l *Log) Note(n *Entry, r *gate.Request) {
	if l.recent == nil && l.queue == nil {
		return
	}
	e := logring.Entry{
		Kind: logring.Request, RequestID: n.RequestID, Client: n.Client, User: n.Key, Protocol: n.Protocol, Method: n.Method,
		Status: n.Status, BytesIn: n.BytesIn, BytesOut: n.BytesOut, DurationMillis: logring.Millis(time.Since(n.Began)),
	}
	if strings.HasPrefix(n.Path, "/") || n.Path == "*" { // that of CONNECT is a host name
		e.Path = n.Path
	}
	if n.Trace[0] != 0 {
		e.TraceID = unsafe.String(&n.Trace[0], len(n.Trace)) // Add has copied it before n can change
	}
	if n.Err != nil {
		e.Error, e.Hop, e.Message = string(n.Err.Code), string(n.Err.Hop), n.Err.Message
	}
	if !n.Answered.IsZero() {
		e.FirstByteMillis = logring.Millis(n.Answered.Sub(n.Began))
	}
	if r != nil {
		describeRoute(&e, r)
	}
	l.Add(&e)
}

// describeRoute fills in what the gate knows.
func describeRoute(e *logring.Entry, r *gate.Request) {
	e.Project, e.App, e.Sandbox, e.Port, e.Retries = r.Project(), r.Target.App, r.Target.Sandbox, r.Target.Port, r.Retries()
	if b := r.Backend(); b != nil {
		e.Sandbox, e.Worker, e.Port = b.Row.ID, b.Row.Placement.Worker, b.Number()
		e.User, e.Link = cmp.Or(b.User(), e.User), b.LinkLabel()
	}
	if e.Sandbox == "" && r.Target.Network.Name != "" && e.Error == string(gate.UnknownSandbox) {
		// The caller has made the name up. As an app's, it would get a share of the ring, and pass for another project's.
		e.Host, e.App = e.App+".internal", ""
	}
	if r.Waited() > 0 {
		e.WakeMillis = logring.Millis(r.Waited())
	}
}

// Add logs an entry of any kind, as it is.
func (l *Log) Add(e *logring.Entry) {
	l.recent.Add(e)
	if l.queue != nil {
		_ = logring.WriteLine(l.queue, l.now(), "access", *e) // the queue takes or counts every line
	}
}

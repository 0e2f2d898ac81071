package logring

import (
	"encoding/json"
	"io"
	"time"
)

// The kinds of entry.
const (
	Request = "request" // towards a sandbox: an HTTP request, a raw stream or an SSH session
	Egress  = "egress"  // from a sandbox: a connection or a DNS query
)

// The verdicts on an outbound connection.
const (
	Allowed  = "allowed"
	Refused  = "refused"
	Reported = "reported" // let through, though the row's rules would refuse it
)

// An Entry describes one request or outbound connection that has ended. Users read it, so
// it must never hold a token, a query or a secret's value. Nor does it hold the host name that a visitor asked for, which may be a link.
//
// client.LogEntry has the same fields, and explains them.
type Entry struct {
	Time      time.Time `json:"time"`           // set by the ring
	Node      string    `json:"node,omitempty"` // set by the node that gathers entries
	Kind      string    `json:"kind"`
	RequestID string    `json:"request_id,omitempty"`
	TraceID   string    `json:"trace_id,omitempty"`

	Client   string `json:"client,omitempty"`
	User     string `json:"user,omitempty"`
	Link     string `json:"link,omitempty"`
	Protocol string `json:"protocol,omitempty"`
	Method   string `json:"method,omitempty"`
	Path     string `json:"path,omitempty"`

	Project string `json:"project,omitempty"`
	App     string `json:"app,omitempty"`
	Sandbox string `json:"sandbox,omitempty"`
	Worker  string `json:"worker,omitempty"`

	Host    string `json:"host,omitempty"`
	Address string `json:"address,omitempty"`
	Port    uint16 `json:"port,omitempty"`
	Verdict string `json:"verdict,omitempty"`
	Rule    string `json:"rule,omitempty"`

	Status  int    `json:"status,omitempty"`
	Error   string `json:"error,omitempty"`
	Hop     string `json:"hop,omitempty"`
	Message string `json:"message,omitempty"`

	BytesIn         int64   `json:"bytes_in,omitempty"`
	BytesOut        int64   `json:"bytes_out,omitempty"`
	Retries         int     `json:"retries,omitempty"`
	WakeMillis      float64 `json:"wake_ms,omitempty"`
	FirstByteMillis float64 `json:"first_byte_ms,omitempty"`
	DurationMillis  float64 `json:"duration_ms"`
}

// Millis converts a duration for an Entry. It is never 0, which stands for a step that was not taken.
func Millis(d time.Duration) float64 { return float64(max(1, d.Microseconds())) / 1000 }

// Failed reports whether somebody may come to ask about the entry. An app's own 4xx is
// no failure, and nor is a visitor who leaves once the answer has begun; one who gave up waiting has status 499.
func (e *Entry) Failed() bool {
	return e.Status >= 499 || e.Error != "" && e.Error != "client_gone" || e.Verdict == Refused || e.Verdict == Reported
}

// isFault tells, of an entry that has failed, whether something is broken. Otherwise it is a refusal:
// the mesh did as it was told to, or the visitor left.
func (e *Entry) isFault() bool {
	if e.Kind == Egress {
		return e.Verdict != Refused && e.Verdict != Reported
	}
	return e.Error != "paused" && (e.Status >= 500 || e.Hop != "" && e.Hop != "edge")
}

// WriteLine writes an entry as one line of a log file, in one Write and in the shape of log/slog's JSON.
func WriteLine(w io.Writer, now time.Time, msg string, e Entry) error {
	out := json.NewEncoder(w)
	out.SetEscapeHTML(false)
	return out.Encode(struct {
		Time  time.Time `json:"time"`
		Level string    `json:"level"`
		Msg   string    `json:"msg"`
		Entry
	}{now, "INFO", msg, e})
}

package client

import (
	"context"
	"net/http"
	"net/url"
	"strconv"
	"time"
)

// The kinds of [LogEntry].
const (
	LogRequest = "request" // towards a sandbox: an HTTP request, a raw stream or an SSH session
	LogEgress  = "egress"  // from a sandbox: a connection or a DNS query
)

// A LogEntry describes a request or an outbound connection that has ended. Fields that do not apply are empty.
type LogEntry struct {
	Time      time.Time `json:"time"`           // when it ended, by the clock of Node
	Node      string    `json:"node,omitempty"` // the edge or worker that logged it
	Kind      string    `json:"kind"`
	RequestID string    `json:"request_id,omitempty"`
	TraceID   string    `json:"trace_id,omitempty"` // from a traceparent header

	Client   string `json:"client,omitempty"` // the visitor's address
	User     string `json:"user,omitempty"`   // the sub of a JWT, or the fingerprint of an SSH key
	Link     string `json:"link,omitempty"`   // the label of the link that admitted the visitor
	Protocol string `json:"protocol,omitempty"`
	Method   string `json:"method,omitempty"`
	Path     string `json:"path,omitempty"` // without the query

	Project string `json:"project,omitempty"`
	App     string `json:"app,omitempty"`
	Sandbox string `json:"sandbox,omitempty"`
	Worker  string `json:"worker,omitempty"`

	Host    string `json:"host,omitempty"`    // the name that an outbound connection was for
	Address string `json:"address,omitempty"` // and its address
	Port    uint16 `json:"port,omitempty"`
	Verdict string `json:"verdict,omitempty"` // "allowed", "refused" or "reported"
	Rule    string `json:"rule,omitempty"`    // that decided

	Status  int    `json:"status,omitempty"`
	Error   string `json:"error,omitempty"` // a code
	Hop     string `json:"hop,omitempty"`   // where it failed: "edge", "backhaul", "forwarder" or "app"
	Message string `json:"message,omitempty"`

	BytesIn         int64   `json:"bytes_in,omitempty"`  // to the sandbox
	BytesOut        int64   `json:"bytes_out,omitempty"` // from it
	Retries         int     `json:"retries,omitempty"`
	WakeMillis      float64 `json:"wake_ms,omitempty"`
	FirstByteMillis float64 `json:"first_byte_ms,omitempty"`
	DurationMillis  float64 `json:"duration_ms"`
}

// A LogQuery selects entries. Empty fields select all.
type LogQuery struct {
	Kind      string
	Project   string
	Sandbox   string // an id, or an app
	RequestID string // or a trace id
	Errors    bool   // only failures
	Limit     int    // 0 is 100; at most 1,000
	After     string // the Cursor of an earlier answer to the same query
}

// Logs is what the mesh remembers.
type Logs struct {
	Entries []LogEntry `json:"entries"`        // newest first
	More    bool       `json:"more,omitempty"` // older entries matched too, beyond the limit
	Cursor  string     `json:"cursor"`         // as After, selects what was logged since this answer

	Unreachable []string          `json:"unreachable"`       // nodes whose entries may be missing
	Reasons     map[string]string `json:"reasons,omitempty"` // why, for each of them
}

// Logs asks every edge and worker for its recent entries.
func (c *Client) Logs(ctx context.Context, q LogQuery) (Logs, error) {
	query := url.Values{}
	for name, value := range map[string]string{"kind": q.Kind, "project": q.Project, "sandbox": q.Sandbox, "request_id": q.RequestID, "after": q.After} {
		if value != "" {
			query.Set(name, value)
		}
	}
	if q.Errors {
		query.Set("errors", "true")
	}
	if q.Limit != 0 {
		query.Set("limit", strconv.Itoa(q.Limit))
	}
	return call[Logs](ctx, c, http.MethodGet, "/v1/logs?"+query.Encode(), nil)
}

package client

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// The types of [Event]. Later versions may add more.
const (
	EventPut         = "put"
	EventDelete      = "delete"
	EventIdle        = "idle"
	EventWake        = "wake"
	EventUsage       = "usage" // a deleted sandbox's final totals
	EventNodeUp      = "node_up"
	EventNodeDown    = "node_down"
	EventNodeRemoved = "node_removed"
	EventHeartbeat   = "heartbeat" // only moves the cursor; [Events.Next] returns none
)

// The pause before a broken stream is opened again doubles between these bounds.
const (
	minResumePause = 50 * time.Millisecond
	maxResumePause = 2 * time.Second
)

// An Event is one entry of a node's change feed.
type Event struct {
	Cursor  string `json:"cursor"` // good on this node only
	Type    string `json:"type"`
	Sandbox string `json:"sandbox,omitempty"`
	Node    string `json:"node,omitempty"`    // of a node event
	Project string `json:"project,omitempty"` // of the sandbox
	ID      string `json:"id,omitempty"`      // of idle, wake, delete and usage: the same on every node

	// Row is the sandbox as it is when a put, idle or wake event is sent, which
	// may be newer than the event. It is nil if the sandbox has gone since.
	Row *Sandbox `json:"row,omitempty"`

	// Life is the same on every node, and differs between sandboxes that had one id. The rest is of a usage event.
	Life      string `json:"life,omitempty"`
	BytesIn   uint64 `json:"bytes_in,omitempty"`
	BytesOut  uint64 `json:"bytes_out,omitempty"`
	EgressIn  uint64 `json:"egress_in,omitempty"`
	EgressOut uint64 `json:"egress_out,omitempty"`
}

// Events is a stream of events. It outlasts restarts of the node, and neither skips nor repeats an event.
type Events struct {
	client *Client
	ctx    context.Context
	cancel context.CancelFunc
	body   io.Closer
	lines  *json.Decoder
	cursor string
	filter EventFilter
}

// An EventFilter selects events. Its zero value selects all.
type EventFilter struct {
	Types            []string
	Sandbox, Project string
	// Heartbeat has the node speak at least this often. That keeps the cursor of a quiet
	// stream from expiring, and a connection that is silent for three times as long is replaced.
	Heartbeat time.Duration
}

// Events follows the node's events after a cursor, or from now if it is empty,
// until ctx ends or the stream is closed. When this or [Events.Next] fails with
// [CodeCursorGone], list the sandboxes again and go on from that list's cursor.
func (c *Client) Events(ctx context.Context, after string) (*Events, error) {
	return c.FilteredEvents(ctx, after, EventFilter{})
}

// FilteredEvents is like [Client.Events], for some of them.
func (c *Client) FilteredEvents(ctx context.Context, after string, filter EventFilter) (*Events, error) {
	e := &Events{client: c, cursor: after, filter: filter}
	e.ctx, e.cancel = context.WithCancel(ctx)
	if err := e.open(); err != nil {
		e.cancel()
		return nil, err
	}
	return e, nil
}

func (e *Events) open() error {
	query := url.Values{"after": {e.cursor}}
	for name, value := range map[string]string{"type": strings.Join(e.filter.Types, ","), "sandbox": e.filter.Sandbox, "project": e.filter.Project} {
		if value != "" {
			query.Set(name, value)
		}
	}
	if e.filter.Heartbeat != 0 {
		query.Set("heartbeat", e.filter.Heartbeat.String())
	}
	resp, err := e.client.send(e.ctx, http.MethodGet, "/v1/events?"+query.Encode(), nil)
	if err != nil {
		return err
	}
	e.body, e.lines, e.cursor = resp.Body, json.NewDecoder(resp.Body), resp.Header.Get("X-Sandmesh-Cursor")
	return nil
}

// Next waits for an event, also while the node is away. It fails only when the
// node refuses to go on, or the stream has ended.
func (e *Events) Next() (Event, error) {
	for pause := minResumePause; ; pause = min(2*pause, maxResumePause) {
		event, err := e.read()
		if err == nil {
			return event, nil
		}
		if wrong := new(json.UnmarshalTypeError); errors.As(err, &wrong) {
			return Event{}, err // it would come again
		}
		e.body.Close()
		select {
		case <-e.ctx.Done():
			return Event{}, e.ctx.Err()
		case <-time.After(pause):
		}
		// If this fails, the old decoder repeats its error.
		if refusal := new(Error); errors.As(e.open(), &refusal) && refusal.Status < http.StatusInternalServerError {
			return Event{}, refusal
		}
	}
}

// read returns the connection's next event that is no heartbeat.
func (e *Events) read() (Event, error) {
	body := e.body
	for {
		stop := func() bool { return true }
		if e.filter.Heartbeat > 0 {
			stop = time.AfterFunc(3*e.filter.Heartbeat, func() { body.Close() }).Stop
		}
		var event Event
		err := e.lines.Decode(&event)
		stop()
		if err != nil {
			return Event{}, err
		}
		e.cursor = event.Cursor
		if event.Type != EventHeartbeat {
			return event, nil
		}
	}
}

// Cursor returns the position after the last event read.
func (e *Events) Cursor() string { return e.cursor }

// Close ends the stream. It may be called while Next waits.
func (e *Events) Close() { e.cancel() }

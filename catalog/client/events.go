package client

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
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
)

// An Event is one entry of a node's change feed.
type Event struct {
	Cursor  string `json:"cursor"` // good on this node only
	Type    string `json:"type"`
	Sandbox string `json:"sandbox,omitempty"`
	Node    string `json:"node,omitempty"` // of a node event

	// Row is the sandbox as it is when a put, idle or wake event is sent, which
	// may be newer than the event. It is nil if the sandbox has gone since.
	Row *Sandbox `json:"row,omitempty"`

	BytesIn  *uint64 `json:"bytes_in,omitempty"` // of a usage event
	BytesOut *uint64 `json:"bytes_out,omitempty"`
}

// Events is an open stream of events.
type Events struct {
	body   io.ReadCloser
	dec    *json.Decoder
	cursor string
}

// Events follows the node's events after a cursor, or from now if it is empty.
// On [CodeCursorGone], list the sandboxes again and go on from that list's cursor.
func (c *Client) Events(ctx context.Context, after string) (*Events, error) {
	path := "/v1/events"
	if after != "" {
		path += "?after=" + url.QueryEscape(after)
	}
	resp, err := c.send(ctx, http.MethodGet, path, nil)
	if err != nil {
		return nil, err
	}
	return &Events{body: resp.Body, dec: json.NewDecoder(resp.Body), cursor: resp.Header.Get("X-Sandmesh-Cursor")}, nil
}

// Next waits for an event. After an error, close the stream and open another at [Events.Cursor].
func (e *Events) Next() (Event, error) {
	var event Event
	if err := e.dec.Decode(&event); err != nil {
		return Event{}, fmt.Errorf("%w: the event stream ended: %w", ErrNoAnswer, err)
	}
	e.cursor = event.Cursor
	return event, nil
}

// Cursor returns the position after the last event read.
func (e *Events) Cursor() string { return e.cursor }

// Close ends the stream.
func (e *Events) Close() error { return e.body.Close() }

package client

import (
	"context"
	"net/http"
)

// The names of the steps of an [Explanation], in their order.
const (
	StepEdge      = "edge"
	StepHost      = "host"
	StepRow       = "row"
	StepAccess    = "access"
	StepWorker    = "worker"
	StepBackhaul  = "backhaul"
	StepForwarder = "forwarder"
	StepApp       = "app"
)

// An Explanation is the way of a URL through one edge. It ends at the first step that fails.
type Explanation struct {
	Edge   string `json:"edge"`
	Worker string `json:"worker,omitempty"` // once it is known
	OK     bool   `json:"ok"`
	Steps  []Step `json:"steps"`
}

// A Step is one thing that a request needs.
type Step struct {
	Name   string  `json:"name"`
	Millis float64 `json:"ms"`
	Detail string  `json:"detail"`          // what was found
	Error  string  `json:"error,omitempty"` // the code that a visitor gets, if it failed
	Fix    string  `json:"fix,omitempty"`
}

// Explain has an edge walk the path of a URL, up to a trial connection to the
// app. It wakes nothing, and counts as no activity. With no edge named, it
// takes this node's own, else the nearest. It works only on a socket.
func (c *Client) Explain(ctx context.Context, url, edge string) (Explanation, error) {
	return call[Explanation](ctx, c, http.MethodPost, "/v1/explain", map[string]string{"url": url, "edge": edge})
}

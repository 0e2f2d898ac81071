package client

import (
	"context"
	"net/http"
)

// A Node is a member of the mesh, as the answering node sees it.
type Node struct {
	Name      string   `json:"name"`
	Region    string   `json:"region"`
	Roles     []string `json:"roles"`
	Address   string   `json:"address"`
	Status    string   `json:"status"` // "up" or "down"
	Self      bool     `json:"self"`
	ReadOnly  bool     `json:"read_only"`
	Ephemeral bool     `json:"ephemeral"`
	Draining  bool     `json:"draining"`
	Serving   bool     `json:"serving"` // an edge that is synced, serving TLS and not cut off
	RTTMillis float64  `json:"rtt_ms"`  // 0 until measured
	Lag       uint64   `json:"lag"`     // in writes
	Version   string   `json:"version"`
}

// Status is a node's account of itself.
type Status struct {
	Name     string    `json:"name"`
	Region   string    `json:"region"`
	Roles    []string  `json:"roles"`
	ReadOnly bool      `json:"read_only"`
	Version  string    `json:"version"`
	Ready    bool      `json:"ready"` // all that its roles need is ready
	Services []Service `json:"services"`

	Members     int      `json:"members"`
	LiveMembers int      `json:"live_members"`
	Lag         uint64   `json:"lag"` // writes that it knows of and lacks
	Sandboxes   int64    `json:"sandboxes"`
	InvalidRows int64    `json:"invalid_rows"` // received and relayed, but not served
	Tombstones  int64    `json:"tombstones"`
	FloorHeldBy []string `json:"floor_held_by,omitempty"` // members that hold up the collection of tombstones
	Warnings    []string `json:"warnings,omitempty"`
}

// A Service is one of node, backhaul, edge and forwarder.
type Service struct {
	Name   string `json:"name"`
	Ready  bool   `json:"ready"`
	Path   string `json:"path,omitempty"`   // the backhaul mode or the relay in use
	Detail string `json:"detail,omitempty"` // why it is not ready
}

// Nodes lists the members.
func (c *Client) Nodes(ctx context.Context) ([]Node, error) {
	return listAll[Node](ctx, c, "nodes", nil)
}

// Status asks the node how it is.
func (c *Client) Status(ctx context.Context) (Status, error) {
	return call[Status](ctx, c, http.MethodGet, "/v1/status", nil)
}

package client

import (
	"context"
	"net/http"
	"net/netip"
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
	Confined  bool     `json:"confined"` // is ReadOnly, but its API takes the writes of its own sandboxes
	Ephemeral bool     `json:"ephemeral"`
	Draining  bool     `json:"draining"`
	Serving   bool     `json:"serving"` // an edge that is synced, serving TLS and not cut off
	RTTMillis float64  `json:"rtt_ms"`  // 0 until measured
	Lag       uint64   `json:"lag"`     // in writes
	Version   string   `json:"version"`
	Level     int      `json:"level"` // the lowest among its running services

	// How long ago RTTMillis and Lag were found. Without an age, the figure is unknown.
	RTTAgeMillis *int64 `json:"rtt_age_ms,omitempty"`
	LagAgeMillis *int64 `json:"lag_age_ms,omitempty"`

	ClockOffsetMillis int64 `json:"clock_offset_ms"` // its clock minus the answering node's

	OutboundOnly bool `json:"outbound_only"` // a worker that accepts no connection; its Address is empty

	EgressNetworks []netip.Prefix `json:"egress_networks,omitempty"` // whose outbound traffic a worker governs
}

// Status is a node's account of itself.
type Status struct {
	Name     string    `json:"name"`
	Region   string    `json:"region"`
	Roles    []string  `json:"roles"`
	ReadOnly bool      `json:"read_only"`
	Confined bool      `json:"confined"`          // as for a [Node]
	Project  string    `json:"project,omitempty"` // the only one that it writes in, if its invite named one
	Version  string    `json:"version"`
	Ready    bool      `json:"ready"` // all that its roles need is ready
	Services []Service `json:"services"`

	Level       int      `json:"level"` // of the mesh; 0 until the node has synced
	Members     int      `json:"members"`
	LiveMembers int      `json:"live_members"`
	Lag         uint64   `json:"lag"`                     // writes that it knows of and lacks
	InvalidRows int64    `json:"invalid_rows"`            // received and relayed, but not served
	FloorHeldBy []string `json:"floor_held_by,omitempty"` // members that hold up the collection of tombstones
	Warnings    []string `json:"warnings,omitempty"`

	// LagAgeMillis is how long ago a writer said what it holds. Without it, the node may lack any number of writes beyond Lag.
	LagAgeMillis *int64   `json:"lag_age_ms,omitempty"`
	BlockedPorts []string `json:"blocked_ports,omitempty"` // that other members cannot reach, such as "7947/tcp"
}

// A Service is one of node, backhaul, edge and forwarder.
type Service struct {
	Name   string `json:"name"`
	Ready  bool   `json:"ready"`
	Path   string `json:"path,omitempty"`   // the backhaul mode or the relay in use
	Detail string `json:"detail,omitempty"` // why it is not ready, or else what it is doing

	Withdrawn bool   `json:"withdrawn,omitempty"` // an edge that is drained or cut off, and wants no new clients
	PID       int    `json:"pid,omitempty"`       // of its process; 0 if it did not answer
	Version   string `json:"version,omitempty"`

	Listeners map[string]string `json:"listeners,omitempty"` // the addresses bound, by config key

	// ReloadError says why its last reload failed, so that it still runs the binary and config that it started with.
	ReloadError string `json:"reload_error,omitempty"`
}

// Nodes lists the members.
func (c *Client) Nodes(ctx context.Context) ([]Node, error) {
	return listAll[Node](ctx, c, "nodes", nil)
}

// RemoveNode revokes a member for good and pauses its sandboxes. Only a control node can.
func (c *Client) RemoveNode(ctx context.Context, name string) (Removal, error) {
	return call[Removal](ctx, c, http.MethodDelete, itemPath("nodes", name), nil)
}

// A Removal is what [Client.RemoveNode] did.
type Removal struct {
	Spread
	Paused int64 `json:"paused"` // sandboxes that were running on the node

	// Unconfirmed names the members that have not stored the removal. One that is running may still take the removed node's writes.
	Unconfirmed []string `json:"unconfirmed,omitempty"`

	// VaultKey is [VaultRotated], or else why that has yet to happen. It is empty for a worker, which has no vault key.
	VaultKey string `json:"vault_key,omitempty"`
}

// VaultRotated means that nothing sealed from now on is open to the removed node.
const VaultRotated = "rotated"

// A NodePatch is what a writer may change of any member.
type NodePatch struct {
	Draining *bool `json:"draining"`
}

// SetDraining takes an edge out of DNS and anycast, or puts it back. It keeps serving whoever still comes.
func (c *Client) SetDraining(ctx context.Context, name string, draining bool) (Spread, error) {
	return call[Spread](ctx, c, http.MethodPatch, itemPath("nodes", name), NodePatch{&draining})
}

// Status asks the node how it is.
func (c *Client) Status(ctx context.Context) (Status, error) {
	return call[Status](ctx, c, http.MethodGet, "/v1/status", nil)
}

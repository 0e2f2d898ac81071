// Package ipc is how the other services talk to their node, over api.sock.
// It holds both ends: a [Client] in each service, and the node's [Hub].
//
// Each service keeps one session: an upgraded HTTP connection that carries JSON
// lines, [Down] from the node and [Up] from the service. All else is a plain
// POST. Nothing depends on the node being there: without a session the feed
// is polled and every member counts as live.
package ipc

import (
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/policy"
)

// Protocol is the session's Upgrade token. Later versions only add fields, so
// that services and their node can be upgraded in any order.
const Protocol = "sandmesh-link/1"

// Routes on api.sock.
const (
	SessionPath = "/v1/link/session/" // and the service's name
	UsagePath   = "/v1/link/usage"    // a catalog.UsageReport
	WakePath    = "/v1/link/wish"     // a catalog.WakeRequest
	RecordPath  = "/v1/link/record"   // a RecordWrite
	PortsPath   = "/v1/link/ports"    // no body; answers with the ports that other members cannot reach
)

// The services of a node.
const (
	Node      = "node"
	Backhaul  = "backhaul"
	Edge      = "edge"
	Forwarder = "forwarder"
	Egress    = "egress"
)

// An edge's session has a heartbeat, as each end must notice that the other
// hangs: the node then stops calling the edge healthy, and the edge stops
// trusting what it knows of the members. The other sessions are silent at rest.
const (
	Heartbeat = time.Second
	MaxQuiet  = 5 * Heartbeat
)

// Down is a message from the node.
type Down struct {
	Feed    bool            `json:"feed,omitempty"`    // the change feed has moved
	Members map[string]Peer `json:"members,omitempty"` // for edge and egress: those that changed in this session
	Gone    []string        `json:"gone,omitempty"`    // no longer members

	// Withheld is for edge and egress: rows that they must not serve until their file has caught up.
	Withheld []catalog.Withheld `json:"withheld,omitempty"`
}

// A Peer is what gossip knows of a member.
type Peer struct {
	Live bool          `json:"live"`
	RTT  time.Duration `json:"rtt,omitempty"` // 0 until measured
}

// Up is a message from a service: its whole state, so that any but the last may be skipped.
type Up struct {
	Acted   int64 `json:"acted"` // the cursor up to which it has acted on the feed; -1 before it has looked
	Serving bool  `json:"serving,omitempty"`

	Level catalog.Level `json:"level,omitempty"` // of its build; the first release says none

	Governs *policy.Worker `json:"governs,omitempty"` // from egress: what it has installed rules for, until it drains
}

// A RecordWrite puts or deletes a record.
type RecordWrite struct {
	Kind   catalog.RecordKind `json:"kind"`
	Key    string             `json:"key"`
	Value  []byte             `json:"value,omitempty"`
	Delete bool               `json:"delete,omitempty"`
}

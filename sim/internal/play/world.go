package play

import (
	"context"
	"net"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/datadir"
)

const (
	// Domain is the base domain of every simulated mesh.
	Domain = "mesh.test"
	// AppPort is the one port of every simulated sandbox.
	AppPort = 3000
	// GossipPort and PeerPort are the defaults, which every simulated node keeps.
	GossipPort, PeerPort = 7946, 7947
)

// A World holds the machines that a scenario is played on: virtual ones, or
// network namespaces. Nodes are known by their index in the scenario.
// Only Traffic and DialAnycast are called from more than one goroutine.
type World interface {
	// Form sets up every node and starts it. It tells progress how far it is.
	Form(ctx context.Context, progress func(string)) ([]*Boot, error)
	// Dir returns a node's data directory.
	Dir(node int) datadir.Dir

	// Kill takes a running node away without a word to its peers.
	Kill(ctx context.Context, node int) error
	// Freeze stops one service of a running node, until thaw is called or the node is killed.
	// Thaw may be called from any goroutine.
	Freeze(node int, service string) (thaw func(), err error)
	// Ended waits until a killed node has let go of its files.
	Ended(node int)
	// Start boots a node that was killed. It need not wait until the node answers.
	Start(ctx context.Context, node int) (*Boot, error)

	// Backup saves a running node's catalog, in place of any earlier backup.
	Backup(ctx context.Context, node int) error
	// BackupFile is where that backup lies.
	BackupFile(node int) string
	// Restore puts a killed node's backup in place.
	Restore(ctx context.Context, node int) error
	// Readdress gives a killed node a new address.
	Readdress(ctx context.Context, node int) error
	// Skew sets how far a node's wall clock is from true time.
	Skew(node int, by time.Duration)

	// Cut drops what some nodes send to others, on top of earlier cuts.
	Cut(ctx context.Context, from, to []int) error
	// Block drops all that arrives at some nodes' gossip and peer ports. What they dial themselves still works.
	Block(ctx context.Context, nodes []int) error
	// Heal ends all cuts and blocks.
	Heal(ctx context.Context) error

	// Traffic returns a node's bytes so far.
	Traffic(node int) Traffic
	// DialAnycast connects a region's client to the anycast address.
	DialAnycast(ctx context.Context, region string) (net.Conn, error)
}

// Traffic counts the bytes between one node and all others.
type Traffic struct {
	Sent, Received int64
	Tunnelled      int64 // of both, those between edge and forwarder, as far as the world can tell
}

// gossip is what keeping the catalog cost: all but the requests.
func (t Traffic) gossip() int64 { return t.Sent + t.Received - t.Tunnelled }

// A Boot is one run of a node, from its start until it is killed.
type Boot struct {
	API    *client.Client
	Reader *catalog.Reader
	Signal catalog.Signal // for following Reader; tells the node nothing

	// DialEdge connects a client close to the node to its HTTPS port. It is nil on a worker.
	DialEdge func(context.Context) (net.Conn, error)
	// Apps accepts what the forwarder sends to [AppPort] of any address in
	// scenario.Targets. It is nil on an edge.
	Apps net.Listener
	// Outbound is nil unless the node governs its sandboxes.
	Outbound *Outbound
	// Stopped yields why the node has ended.
	Stopped <-chan error
}

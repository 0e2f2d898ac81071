package peer

import (
	"context"
	"fmt"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// topicPrefix keeps the node's own calls apart from replication's.
const topicPrefix = "node/"

// Calls carries requests and replies between the node services of two members, by name and topic.
type Calls struct {
	port   *Port
	roster *roster.Roster
}

// NewCalls returns the calls among a roster's members.
func NewCalls(port *Port, members *roster.Roster) *Calls { return &Calls{port, members} }

// Handle answers any member's [Calls.Call] of a topic, up to limit at once. From is
// the caller's verified certificate. Handle must be called before the node runs.
func (c *Calls) Handle(topic string, limit int, serve func(ctx context.Context, from identity.Member, request []byte) (reply []byte)) {
	c.port.Handle(topicPrefix+topic, limit, func(ctx context.Context, from identity.Member, request []byte, s wire.Stream) error {
		return s.Write(wire.Marshal(serve(ctx, from, request)))
	})
}

// HandleAfter is [Calls.Handle], but callers get [ErrBusy] until open is closed.
func (c *Calls) HandleAfter(open <-chan struct{}, topic string, limit int, serve func(context.Context, identity.Member, []byte) []byte) {
	c.Handle(topic, limit, serve)
	c.port.kinds[topicPrefix+topic].open = open
}

// Call sends one request to another member, and waits up to [FrameTimeout] for the reply. Each may take 8 MiB.
func (c *Calls) Call(ctx context.Context, name, topic string, request []byte) ([]byte, error) {
	member, ok := c.roster.Named(name)
	if !ok {
		return nil, fmt.Errorf("%s is not a member", name)
	}
	conn, err := c.port.DialMember(ctx, member.Peer)
	if err != nil {
		return nil, err
	}
	return Ask[[]byte](conn, topicPrefix+topic, request)
}

package gossip

import (
	"context"
	"fmt"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// topicPrefix keeps the node's own calls apart from replication's.
	topicPrefix = "node/"
	// maxTopicCalls bounds the calls served at once on one topic.
	maxTopicCalls = 8
)

// Handle answers any member's [Mesh.Call] of a topic. It must be called before [Mesh.Run].
func (m *Mesh) Handle(topic string, serve func(ctx context.Context, request []byte) (reply []byte)) {
	m.calls[topicPrefix+topic] = callHandler{
		slots: make(chan struct{}, maxTopicCalls),
		serve: func(ctx context.Context, _ identity.Member, request []byte, s wire.Stream) error {
			return s.Write(wire.Marshal(serve(ctx, request)))
		},
	}
}

// Call sends one small request to another member's peer port, and waits up to 15 s for the reply.
func (m *Mesh) Call(ctx context.Context, name, topic string, request []byte) ([]byte, error) {
	member, ok := m.roster.Named(name)
	if !ok {
		return nil, fmt.Errorf("%s is not a member", name)
	}
	reply, from, err := ask[[]byte](ctx, m, member.PeerAddr(), topicPrefix+topic, request)
	if err == nil && from.Key != member.Key {
		return nil, fmt.Errorf("%s answers at the address of %s", from.Name, name)
	}
	return reply, err
}

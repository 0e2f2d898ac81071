package egressgw

import (
	"context"

	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

// serveSecret serves a connection to a host that is owed a secret.
func (g *Gateway) serveSecret(ctx context.Context, t *tunnel) {
	conn := g.cfg.Secrets.NewConn(t.Sandbox, t.Name, t.Port, t.hold)
	defer conn.Close()
	refusal := g.admit(ctx, t, conn.Judge)
	g.answer(t, refusal)
	if refusal != nil {
		conn.LogRefusal(t.began, refusal)
		return
	}
	stream := pipe.Wrap(t.conn)
	http2, err := conn.Handshake(ctx, stream)
	if err != nil {
		g.cfg.Dropped("tls_handshake")
		return
	}
	g.cfg.Listener.ServeRequests(ctx, conn, stream, t.client, t.hold, http2)
}

package edge

import (
	"context"
	"net"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/front"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

// An opening is the cargo of a raw stream. It sends nothing before the app accepts, so it can always be repeated.
type opening struct {
	tunnels *tunnel.Dialer
	conn    *tunnel.Conn
}

func (o *opening) repeatable() bool { return true }

func (o *opening) deliver(s *stream, route preamble.Route) (err error) {
	o.conn, err = o.tunnels.Open(s.ctx, route, nil, true)
	return err
}

// planRaw finds the tcp ports that a server name alone admits to.
func (e *Edge) planRaw(j *journey, serverName string) *fault {
	*j = journey{edge: e, visit: &visit{raw: true}}
	if f := e.locate(j.visit, hostName(serverName), nil); f != nil {
		return f
	}
	if f := j.plan(); f != nil {
		return f
	}
	if slices.ContainsFunc(j.seats, func(s seat) bool { return s.port.Protocol != catalog.TCP }) {
		return portNotPublished.at(hopEdge, "the port is not published for tcp")
	}
	return nil
}

// isRaw is false for a private tcp port, so that it looks like any other to a caller without a token.
func (e *Edge) isRaw(serverName string) bool { return e.planRaw(new(journey), serverName) == nil }

// serveRaw carries a TLS connection to a tcp port. It has no way to name an error, so it resets.
func (e *Edge) serveRaw(ctx context.Context, serverName string, client pipe.Conn) {
	j := new(journey)
	entry := entry{began: time.Now(), id: newRequestID(), client: front.ClientOf(ctx).Text, protocol: "tcp"}
	defer e.record(&entry, j)
	var s *stream
	o := &opening{tunnels: e.tunnels}
	if entry.fault = e.planRaw(j, serverName); entry.fault == nil {
		j.cargo = o
		s, entry.fault = j.travel(ctx)
	}
	if entry.fault != nil {
		client.Abort()
		return
	}
	defer e.leave(s)
	entry.answered = time.Now()
	entry.relay(s, client, o.conn)
}

// open returns a raw stream to a port, for a caller that has checked access itself. It
// waits for a wake, counts against the limits, and is cut when ctx ends or the row stops allowing it.
func (e *Edge) open(ctx context.Context, row *catalog.Sandbox, port uint16) (net.Conn, error) {
	o := &opening{tunnels: e.tunnels}
	j := &journey{edge: e, cargo: o, visit: &visit{addr: dialect.Address{Port: port}, id: row.ID, raw: true, vouched: &row.Life}}
	if f := j.plan(); f != nil {
		return nil, f
	}
	s, f := j.travel(ctx)
	if f != nil {
		return nil, f
	}
	stop := context.AfterFunc(s.ctx, func() {
		o.conn.Abort()
		e.leave(s)
	})
	return &rawStream{Conn: o.conn, leave: func() { stop(); e.leave(s) }}, nil
}

type rawStream struct {
	*tunnel.Conn
	leave func()
}

func (r *rawStream) Close() error {
	defer r.leave()
	return r.Conn.Close()
}

package egressgw

import (
	"context"
	"io"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/accesslog"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/edge/internal/tcpproxy"
)

var errNoNetwork = gate.EgressRefused.At(gate.Edge, "the calling sandbox is not in that network: set its network column")

// servePrivate is the gate's adapter for private names.
//
// A tcp or ssh port gets the stream as it is. An HTTP port never does, since the caller could then tell
// the app any X-Sandmesh-From: its requests are read, and each passes the gate by itself, as a visitor's would.
func (g *Gateway) servePrivate(ctx context.Context, t *tunnel) {
	var network atomic.Pointer[gate.Network] // in which the tunnel was admitted
	refusal := g.admit(ctx, t, func(caller *catalog.Sandbox) *gate.Error {
		now := gate.NetworkOf(caller)
		network.CompareAndSwap(nil, &now)
		if now.Name == "" || now != *network.Load() {
			return errNoNetwork
		}
		return nil
	})

	r := g.cfg.Gate.NewRequest(gate.Tunnel)
	r.Hold, r.Client = t.hold, t.client.Addr
	r.Bind(ctx)
	address := gate.Address{Kind: gate.InNetwork, Name: t.Name, Port: t.Port}
	if refusal == nil {
		address.Network = *network.Load()
		refusal = g.retryWhileBehind(ctx, t, func() *gate.Error { return g.authorize(r, address) })
	}
	if refusal == nil && r.Mode == gate.HTTP {
		r.Close()
		g.answer(t, nil)
		g.serveRequests(ctx, t, address)
		return
	}

	defer r.Close()
	entry := accesslog.Entry{Began: t.began, RequestID: accesslog.NewRequestID(), Client: t.Sandbox, Protocol: "tcp", Err: refusal}
	defer g.cfg.Log.Record(&entry, r)
	if refusal != nil {
		g.answer(t, refusal)
		return
	}
	app, lease, refusal := g.cfg.Gate.Open(r)
	g.answer(t, refusal)
	entry.Err = refusal
	if refusal == nil {
		entry.Answered = time.Now()
		tcpproxy.Relay(lease, t.conn, app, &entry)
	}
}

// authorize leaves the request in the mode that the port takes.
func (g *Gateway) authorize(r *gate.Request, address gate.Address) (refusal *gate.Error) {
	if r.Target, refusal = g.cfg.Gate.Resolve(address); refusal != nil {
		return refusal
	}
	r.Mode = gate.HTTP
	if g.cfg.Gate.Authorize(r) == nil {
		return nil
	}
	r.Mode = gate.Tunnel
	return g.cfg.Gate.Authorize(r)
}

// http2Preface is as much of the start of an HTTP/2 connection as tells it from any other request.
const http2Preface = "PRI "

// serveRequests takes HTTP/1.1, or HTTP/2 with prior knowledge, as gRPC speaks it without TLS.
func (g *Gateway) serveRequests(ctx context.Context, t *tunnel, address gate.Address) {
	stream := pipe.Wrap(t.conn)
	_ = stream.SetReadDeadline(time.Now().Add(httpmsg.HeadTimeout)) // on a closed connection the read fails
	start := make([]byte, len(http2Preface))
	if _, err := io.ReadFull(stream, start); err != nil {
		return
	}
	_ = stream.SetReadDeadline(time.Time{})
	stream.Unread(start)
	g.cfg.Listener.ServeRequests(ctx, g.cfg.Web.ForPeer(t.Sandbox, address), stream, t.client, t.hold, string(start) == http2Preface)
}

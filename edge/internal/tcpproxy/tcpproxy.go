// Package tcpproxy is the gate's adapter for raw streams. A TLS server name is the whole
// address of a tcp port, and the bytes inside the connection pass unread.
package tcpproxy

import (
	"context"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/accesslog"
	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

// A Proxy serves the TLS connections that name a tcp port.
type Proxy struct {
	gate *gate.Gate
	log  *accesslog.Log
}

// New returns a Proxy.
func New(g *gate.Gate, log *accesslog.Log) *Proxy { return &Proxy{gate: g, log: log} }

// Serves reports whether a server name alone admits to a tcp port. It is false
// for a private one, so that it looks like any other port to a caller without a token.
func (p *Proxy) Serves(serverName string) bool {
	r := p.gate.NewRequest(gate.TCP)
	defer r.Close()
	r.FromAnywhere = true // Serve judges the address
	return p.authorize(r, serverName) == nil
}

func (p *Proxy) authorize(r *gate.Request, serverName string) (err *gate.Error) {
	if _, r.Target, err = dialect.Resolve(p.gate, serverName, nil); err != nil {
		return err
	}
	return p.gate.Authorize(r)
}

// Serve carries a connection to its tcp port, until it ends or ctx does. It has no way to name an error, so it resets.
func (p *Proxy) Serve(ctx context.Context, client *httpmsg.Client, hold *budget.Holder, conn pipe.Conn) {
	r := p.gate.NewRequest(gate.TCP)
	defer r.Close()
	r.Hold, r.Client = hold, client.Addr
	r.Bind(ctx)
	entry := accesslog.Entry{Began: time.Now(), RequestID: accesslog.NewRequestID(), Client: client.Text, Protocol: "tcp"}
	defer p.log.Record(&entry, r)

	if entry.Err = p.authorize(r, client.ServerName); entry.Err != nil {
		conn.Abort()
		return
	}
	app, lease, err := p.gate.Open(r)
	if err != nil {
		entry.Err = err
		conn.Abort()
		return
	}
	entry.Answered = time.Now()
	Relay(lease, conn, app, &entry)
}

// Relay carries a raw stream to its end, and closes both connections. It notes in entry the bytes, and
// why the lease was cut, if that ended it. A reset from either end is no error of the mesh's.
func Relay(l *gate.Lease, client, app pipe.Conn, entry *accesslog.Entry) {
	l.Watch(client)
	l.Watch(app)
	var err error
	if entry.BytesIn, entry.BytesOut, err = pipe.Relay(client, app, l.Hold()); err != nil {
		entry.Err = l.Err()
	}
}

// Package egressgw takes the tunnels that workers open for their sandboxes' outbound connections.
//
// It establishes who is calling: the worker names a sandbox, and is trusted only for a running row that
// is placed on it. A private name then goes to the gate, as one more protocol, and a host that is owed a
// secret goes to package secretproxy. The gate withdraws access when the row that is called changes,
// and this package does when the caller's does, by the same rule: a catalog that cannot be read cuts
// nothing, and the check is repeated until it succeeds.
package egressgw

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/edge/internal/accesslog"
	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/httpproxy"
	"github.com/sandmesh/sandmesh/edge/internal/listener"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
	"github.com/sandmesh/sandmesh/edge/internal/secretproxy"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/privateaddr"
	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// greetTimeout bounds the TLS handshake and the worker's request together.
	greetTimeout = 10 * time.Second
	// catchUp is how long a tunnel waits for a version of the caller's row that its worker has and this edge lacks.
	catchUp = 2 * time.Second
	// briefCatchUp is the same for a name or a secret that the worker has seen, where the refusal will most likely stand.
	briefCatchUp = 500 * time.Millisecond
)

// Config is what a Gateway needs. Only Metrics may be left out.
type Config struct {
	Self     *identity.Self
	Routes   *routes.Cache
	Gate     *gate.Gate
	Listener *listener.Server
	Web      *httpproxy.Proxy
	Secrets  *secretproxy.Proxy
	Log      *accesslog.Log

	MaxTunnels int                 // of one caller
	Dropped    func(reason string) // counts a connection that was not served
	Metrics    prometheus.Registerer
}

// A Gateway is safe for concurrent use.
type Gateway struct {
	cfg     Config
	tls     *tls.Config
	callers callers
	applied wait.Broadcast // raised by Apply
	recheck wait.Signal    // raised when the catalog could not answer a check
	results *prometheus.CounterVec
}

// New returns a Gateway. It needs Run, and Apply for every batch of the change feed.
func New(cfg Config) *Gateway {
	g := &Gateway{cfg: cfg, recheck: wait.NewSignal()}
	g.tls = cfg.Self.ServerTLS(g.checkWorker)
	g.results = promauto.With(cfg.Metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "sandmesh_edge_outbound_tunnels_total", Help: "Tunnels that workers asked for, by whether they were opened, or else by error code.",
	}, []string{"result"})
	return g
}

// checkWorker admits the current members that are workers.
func (g *Gateway) checkWorker(m identity.Member) error {
	if !m.Roles.Has(identity.Worker) {
		return fmt.Errorf("%s is no worker", m.Name)
	}
	if refusal := g.checkMember(m); refusal != nil {
		return refusal
	}
	return nil
}

// A tunnel is one connection of one sandbox.
type tunnel struct {
	preamble.Outbound
	worker identity.Member
	conn   *record.Conn
	hold   *budget.Holder
	client *httpmsg.Client // the caller
	began  time.Time

	cut         context.CancelCauseFunc // with a *gate.Error, when the caller's access is withdrawn
	stopPending func()                  // returns once no more answers are on their way

	check check // what the service demands of the caller's row
}

// Serve is a [listener.ServeFunc].
func (g *Gateway) Serve(ctx context.Context, raw net.Conn, hold *budget.Holder) {
	t, err := g.greet(ctx, raw)
	if err != nil {
		if !errors.Is(err, io.EOF) { // a worker that only looks whether the edge is there
			g.cfg.Dropped("bad_outbound_tunnel")
		}
		raw.Close()
		return
	}
	defer t.conn.Close()
	ctx, t.cut = context.WithCancelCause(ctx)
	defer t.cut(nil)
	defer context.AfterFunc(ctx, t.conn.Abort)()

	addr := privateaddr.Of(t.Sandbox)[0]
	t.hold, t.client = hold, &httpmsg.Client{Addr: addr, Text: addr.String()}

	t.stopPending = t.sendPending()
	defer t.stopPending()
	defer g.callers.remove(t)
	switch t.Service {
	case preamble.Private:
		g.servePrivate(ctx, t)
	case preamble.Secret:
		g.serveSecret(ctx, t)
	default:
		g.answer(t, gate.NotReady.At(gate.Edge, "this edge does not know the service that the worker asks for: upgrade it"))
	}
}

func (g *Gateway) greet(ctx context.Context, raw net.Conn) (*tunnel, error) {
	_ = raw.SetDeadline(time.Now().Add(greetTimeout)) // on a closed connection the first read fails
	keys, state, err := record.Accept(ctx, raw, g.tls)
	if err != nil {
		return nil, err
	}
	t := &tunnel{began: time.Now()}
	if t.worker, err = g.cfg.Self.Mesh.Peer(state); err != nil {
		return nil, err
	}
	if t.conn, err = record.New(raw, keys); err != nil {
		return nil, err
	}
	if t.Outbound, err = preamble.ReadOutbound(t.conn); err != nil {
		return nil, err
	}
	return t, raw.SetDeadline(time.Time{})
}

// sendPending tells the worker, until stop is called, that the edge is still at work. A failure to is how the edge learns that the worker has given up.
func (t *tunnel) sendPending() (stop func()) {
	done := make(chan struct{})
	var sender sync.WaitGroup
	sender.Go(func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(preamble.PendingEvery):
			}
			if t.send(preamble.Answer{Outcome: preamble.Pending}) != nil {
				t.cut(httpmsg.ErrClientGone)
				return
			}
		}
	})
	return sync.OnceFunc(func() { close(done); sender.Wait() })
}

func (t *tunnel) send(a preamble.Answer) error {
	_ = t.conn.SetWriteDeadline(time.Now().Add(preamble.MaxEdgeSilence)) // fails only when closed, and then so does the write
	return errors.Join(preamble.WriteAnswer(t.conn, a), t.conn.SetWriteDeadline(time.Time{}))
}

// answer gives the worker the last answer. If that cannot be sent, the next read fails too.
func (g *Gateway) answer(t *tunnel, refusal *gate.Error) {
	t.stopPending()
	a, result := preamble.Answer{Outcome: preamble.Opened}, "opened"
	if refusal != nil {
		a, result = preamble.Answer{Outcome: preamble.Refused, Code: string(refusal.Code), Message: refusal.Message}, string(refusal.Code)
		if refusal.Code == gate.NotReady || refusal.Code == gate.WorkerUnreachable {
			a.Outcome = preamble.Unavailable
		}
	}
	g.results.WithLabelValues(result).Inc()
	if t.send(a) != nil {
		t.conn.Abort()
	}
}

// retryWhileBehind repeats a step for as long as its refusal may be due to a change that has reached the worker and not this edge.
func (g *Gateway) retryWhileBehind(ctx context.Context, t *tunnel, step func() *gate.Error) *gate.Error {
	for {
		applied := g.applied.Next()
		refusal := step()
		var patience time.Duration
		switch {
		case refusal == errBehind:
			patience = catchUp
		case refusal == secretproxy.ErrNoSecret, refusal != nil && (refusal.Code == gate.UnknownSandbox || refusal.Code == gate.PortNotPublished):
			patience = briefCatchUp
		}
		left := patience - time.Since(t.began)
		if left <= 0 {
			return refusal
		}
		select {
		case <-applied:
		case <-time.After(left):
		case <-ctx.Done():
			return refusal
		}
	}
}

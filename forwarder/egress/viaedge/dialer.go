// Package viaedge is the worker's end of the two kinds of outbound connection that go by way of an
// edge: those to a private name, and those to a host that is owed a secret. [Names] gives private
// names their addresses, and a [Dialer] opens the tunnels. docs/internals/wire-outbound.md has the format.
package viaedge

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/record"
)

const (
	// reachTimeout is how long all edges together have to complete one handshake.
	reachTimeout = 3 * time.Second
	// headStart is how long an edge is tried alone, beyond the round trips that a handshake takes.
	headStart = 150 * time.Millisecond
	// maxHeadStart leaves time for the next ones.
	maxHeadStart = reachTimeout / 4
	// maxAsked bounds the edges that are asked for one connection.
	maxAsked = 3
)

// ErrNoEdge means that no edge could be reached, or none kept answering.
var ErrNoEdge = errors.New("no edge is in reach of this worker")

// A Refusal is an edge's reason not to open a tunnel. The message is fit for the sandbox.
type Refusal struct{ Code, Message string }

func (r *Refusal) Error() string { return r.Code + ": " + r.Message }

// Config is what a Dialer needs. Log and Metrics may be left out.
type Config struct {
	Self   *identity.Self
	Reader *catalog.Reader
	Dial   func(ctx context.Context, edge catalog.Node) (net.Conn, error) // the Dialer does the TLS
	Live   func(name string) bool                                         // gossip's opinion; must not block
	RTT    func(name string) (time.Duration, bool)                        // likewise

	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// A Dialer opens outbound tunnels. It is safe for concurrent use.
type Dialer struct {
	cfg     Config
	edges   *edges
	results *prometheus.CounterVec

	mu   sync.Mutex
	open map[identity.Key]map[*Conn]struct{} // by edge
}

// NewDialer returns a Dialer, which needs Run, and Apply for every batch of the change feed.
func NewDialer(cfg Config) *Dialer {
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	d := &Dialer{cfg: cfg, open: make(map[identity.Key]map[*Conn]struct{})}
	d.edges = &edges{cfg: &d.cfg}
	d.results = promauto.With(cfg.Metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "sandmesh_egress_edge_tunnels_total", Help: "Connections that were to go by way of an edge, by result.",
	}, []string{"result"})
	return d
}

// A Conn is an open tunnel. Its Read returns io.EOF only after a clean end. It must be closed or aborted.
type Conn struct {
	*record.Conn
	dialer *Dialer
	edge   catalog.Node
}

// Edge returns the name of the edge that carries the tunnel.
func (c *Conn) Edge() string { return c.edge.Name }

// Close ends the tunnel cleanly if it can do so at once.
func (c *Conn) Close() error {
	c.dialer.forget(c)
	return c.Conn.Close()
}

// Abort cuts the tunnel.
func (c *Conn) Abort() {
	c.dialer.forget(c)
	c.Conn.Abort()
}

// Private opens a tunnel to a port of a sandbox or an app in the caller's network. It waits while that is woken.
func (d *Dialer) Private(ctx context.Context, caller *catalog.Sandbox, name string, port uint16) (*Conn, error) {
	return d.dial(ctx, outbound(preamble.Private, caller, name, port))
}

// Secret opens a tunnel whose far end speaks TLS in the name of a host, and adds the caller's secrets for it.
func (d *Dialer) Secret(ctx context.Context, caller *catalog.Sandbox, host string, port uint16) (*Conn, error) {
	return d.dial(ctx, outbound(preamble.Secret, caller, host, port))
}

func outbound(service preamble.Service, caller *catalog.Sandbox, name string, port uint16) preamble.Outbound {
	return preamble.Outbound{
		Service: service, Name: name, Port: port,
		Sandbox: caller.ID, Life: caller.Life, Placement: caller.Placement.Version, Egress: caller.Egress.Stamp,
	}
}

func (d *Dialer) dial(ctx context.Context, o preamble.Outbound) (*Conn, error) {
	conn, err := d.failOver(ctx, o)
	switch _, refused := errors.AsType[*Refusal](err); {
	case err == nil:
		d.results.WithLabelValues("opened").Inc()
	case refused:
		d.results.WithLabelValues("refused").Inc()
	case errors.Is(err, ErrNoEdge):
		d.results.WithLabelValues("no_edge").Inc()
	}
	return conn, err
}

// failOver asks one edge after another. No byte of the sandbox's is sent before an edge has opened the tunnel, so that is always safe.
func (d *Dialer) failOver(ctx context.Context, o preamble.Outbound) (*Conn, error) {
	left, err := d.edges.ranked()
	if err != nil {
		return nil, fmt.Errorf("list the edges: %w", err)
	}
	failure := ErrNoEdge
	for asked := 0; asked < maxAsked && len(left) > 0; asked++ {
		var conn *Conn
		conn, left = d.reach(ctx, left)
		if conn == nil {
			break
		}
		answer, err := ask(ctx, conn, o)
		if err == nil && answer.Outcome == preamble.Opened && d.keep(conn) {
			return conn, nil
		}
		conn.Abort()
		switch {
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case err != nil:
			d.edges.shun(conn.edge, err)
		case answer.Outcome == preamble.Refused:
			return nil, &Refusal{answer.Code, answer.Message}
		case answer.Code != "":
			failure = &Refusal{answer.Code, answer.Message}
		}
	}
	return nil, cmp.Or(context.Cause(ctx), failure)
}

// reach returns a handshaken connection to one of the edges, or nil, and those that are still worth a try.
//
// It starts with the best, and adds the next whenever one fails or has used up its head start, as in
// Happy Eyeballs. So an edge that has vanished costs a connection that head start, and no timeout.
func (d *Dialer) reach(ctx context.Context, ranked []candidate) (winner *Conn, left []candidate) {
	type result struct {
		index int
		conn  *Conn
		err   error
	}
	race, stop := context.WithTimeout(ctx, reachTimeout)
	defer stop()
	results := make(chan result)
	next := time.NewTimer(0)
	defer next.Stop()
	left = slices.Clone(ranked)
	drop := func(edge catalog.Node) {
		left = slices.DeleteFunc(left, func(c candidate) bool { return c.Key == edge.Key })
	}
	won := 0
	for started, running := 0, 0; running > 0 || started < len(ranked) && race.Err() == nil; {
		select {
		case <-next.C:
			if started == len(ranked) || race.Err() != nil {
				continue
			}
			go func(index int) {
				conn, err := d.handshake(race, ranked[index].Node)
				results <- result{index, conn, err}
			}(started)
			next.Reset(min(headStart+3*ranked[started].rtt, maxHeadStart))
			started, running = started+1, running+1
		case r := <-results:
			running--
			switch edge := ranked[r.index].Node; {
			case r.err == nil && winner == nil:
				winner, won = r.conn, r.index
				drop(edge)
				stop()
			case r.err == nil:
				r.conn.Abort()
			case ctx.Err() == nil && (winner == nil || r.index < won): // it failed, or was overtaken
				d.edges.shun(edge, r.err)
				drop(edge)
				next.Reset(0)
			}
		}
	}
	return winner, left
}

func (d *Dialer) handshake(ctx context.Context, edge catalog.Node) (*Conn, error) {
	raw, err := d.cfg.Dial(ctx, edge)
	if err != nil {
		return nil, err
	}
	conn, _, err := record.Client(ctx, raw, d.cfg.Self.PinnedTLS(edge.Key))
	if err != nil {
		raw.Close()
		return nil, err
	}
	return &Conn{Conn: conn, dialer: d, edge: edge}, nil
}

// ask returns the edge's last answer. A wake may take as long as the edge allows, but the edge may not fall silent.
func ask(ctx context.Context, conn *Conn, o preamble.Outbound) (answer preamble.Answer, err error) {
	stop := context.AfterFunc(ctx, conn.Conn.Abort)
	_ = conn.SetDeadline(time.Now().Add(preamble.MaxEdgeSilence)) // fails only when closed, and then so does the write
	err = preamble.WriteOutbound(conn, o)
	for err == nil {
		answer, err = preamble.ReadAnswer(conn)
		if answer.Outcome != preamble.Pending {
			break
		}
		_ = conn.SetDeadline(time.Now().Add(preamble.MaxEdgeSilence))
	}
	_ = conn.SetDeadline(time.Time{})
	if !stop() {
		err = context.Cause(ctx)
	}
	return answer, err
}

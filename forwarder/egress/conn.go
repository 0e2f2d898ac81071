package egress

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/forwarder/egress/internal/capture"
	"github.com/sandmesh/sandmesh/forwarder/egress/internal/sniff"
	"github.com/sandmesh/sandmesh/forwarder/egress/viaedge"
	"github.com/sandmesh/sandmesh/forwarder/internal/meter"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/policy"
	"github.com/sandmesh/sandmesh/internal/socket"
)

const (
	// openingWait is how long a connection that cannot go on without a name waits for one. With
	// lookupWait it keeps a refusal within a second, even for a client that waits for the server to speak.
	openingWait = 300 * time.Millisecond
	// briefOpeningWait is the same where a name would only save look-ups.
	briefOpeningWait = 10 * time.Millisecond
)

// A conn is one TCP connection of a sandbox's.
//
// It may be judged several times, because what is known of it grows: first the destination and the names that
// resolved to it, then what look-ups add, and last the name that the client opens with. That name cannot
// always be waited for, since in some protocols the server speaks first. So the dial may come before the
// last verdict, and [conn.sendOpening] holds back the client's bytes until then.
//
// Three parties can end it: either direction of the relay, and the goroutine that applies a change of
// the row. They all call [conn.end], and the first closes the sockets and gives the log its reason. A
// dial that was under way at that moment learns from [conn.attach] that it is no longer wanted.
type conn struct {
	service *Service
	box     *sandbox
	client  *socket.Conn
	source  netip.Addr
	to      netip.AddrPort
	began   time.Time
	opening opening // belongs to the goroutine that serves the connection

	meter   *meter.Meter
	in, out atomic.Int64

	mu       sync.Mutex // guards the rest
	names    []string   // that resolved to the destination
	hello    string     // that the client opened with
	network  string     // the row's, if the destination is a private name's
	verdict  policy.Verdict
	allowed  bool         // by the policy, which from then on may cut it
	upstream *socket.Conn // nil until dialled
	failure  *failure     // why it was refused or cut
	closed   bool
	flowing  int // directions
}

// admit starts serving a connection, if its source has a row and room for it. It is quick, as the next one waits.
func (s *Service) admit(ctx context.Context, stream net.Conn) {
	client, source := socket.New(stream), network.AddrOf(stream.RemoteAddr())
	box := s.roster.at(source)
	if box == nil || !s.connSlots.take(box) {
		reason := codeOverloaded
		if box == nil {
			reason = codeNoRow
		} else {
			box.crowded.Do(func() { s.entries.overload(box, tooMany) })
		}
		s.metrics.connections.WithLabelValues(reason).Inc()
		client.Abort()
		return
	}
	c := &conn{service: s, box: box, client: client, source: source, began: time.Now()}
	c.opening.pace = func() { _ = box.rereads.Wait(ctx) } // once ctx ends, so does the connection
	box.add(c)
	s.work.Add(1)
	go c.serve(ctx)
}

func (c *conn) serve(ctx context.Context) {
	s := c.service
	defer s.work.Done()
	defer s.connSlots.release(c.box)
	defer c.box.remove(c)

	to, err := network.AddrPortOf(c.client.LocalAddr()), error(nil)
	if s.config.Capture {
		to, err = capture.Destination(c.client.Conn)
	}
	c.mu.Lock()
	c.to = to
	g := c.grant()
	c.mu.Unlock()
	if err != nil || g == nil {
		c.client.Abort()
		return
	}
	if to.Port() == dnsPort {
		c.serveQueries(ctx)
		return
	}

	c.meter = s.ledger.Open(c.box.id, c.box.life)
	defer s.ledger.Close(c.meter)
	defer time.AfterFunc(keepAliveAfter, c.keepAlive).Stop()
	var refusal *failure
	switch {
	case viaedge.IsPrivateAddr(to.Addr()):
		refusal = c.servePrivate(ctx, g)
	case isDummy(to.Addr()):
		refusal = c.explainDummy(g)
	default:
		refusal = c.servePublic(ctx, g)
	}
	if refusal != nil {
		c.refuse(refusal)
	}
	s.entries.connection(c)
}

// grant returns the one in force, or nil if the connection's source no longer has one.
func (c *conn) grant() *grant {
	if g := c.box.grant.Load(); g != nil && g.address() == c.source {
		return g
	}
	return nil
}

// servePublic returns why the connection is refused, or nil once it has been served.
func (c *conn) servePublic(ctx context.Context, g *grant) *failure {
	// The opening has often come by now. One verdict then does, and a veto costs no dial.
	if err := c.opening.read(c.client.Poll); err != nil {
		c.judge() // for the log
		c.cut(nil)
		return nil
	}
	refusal := c.judge()
	if refusal != nil {
		refusal = c.findName(ctx, g)
	}
	if refusal == nil && len(g.secrets) > 0 && c.to.Port() == securePort {
		// The way depends on the name. Where a secret's host is likely, no server speaks first.
		patience := openingWait
		if slices.ContainsFunc(c.names, g.hasSecretFor) {
			patience = 0
		}
		c.opening.await(c.client, patience)
		if refusal = c.judge(); refusal == nil && c.asksForSecret(g) {
			name, _ := policy.Name(c.opening.Name)
			tunnel, err := c.service.config.Edges.Secret(ctx, g.row, name, securePort)
			return c.relayByEdge(tunnel, err)
		}
	}
	if refusal != nil {
		return refusal
	}
	upstream, err := c.service.config.Dial(ctx, "tcp", c.to.String())
	if err != nil {
		return dialFailure(err)
	}
	return c.relay(socket.New(upstream))
}

func (c *conn) asksForSecret(g *grant) bool {
	return c.opening.Protocol == sniff.TLS && c.to.Port() == securePort && g.hasSecretFor(c.opening.Name)
}

// judge decides by all that is known by now, and returns nil if the connection may go on.
func (c *conn) judge() *failure {
	names := c.box.answers.Names(c.to.Addr(), c.service.config.Now())
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(names) > 0 { // or else they have expired while the client was silent
		c.names = names
	}
	c.hello = c.opening.hello()
	refusal := c.refusal()
	c.allowed = refusal == nil
	return refusal
}

// refusal puts the connection to the grant in force. The caller holds mu.
func (c *conn) refusal() *failure {
	g := c.grant()
	if g == nil {
		return noRow
	}
	c.verdict = g.judge.Connect(policy.Conn{To: c.to, Names: c.names, Hello: c.hello})
	if !c.verdict.Allowed {
		return refusedBy(c.verdict)
	}
	return nil
}

// revalidate cuts the connection if the grant in force refuses it. One that has yet to be allowed will meet that grant by itself.
func (c *conn) revalidate() {
	var reason *failure
	c.mu.Lock()
	switch g := c.grant(); {
	case c.closed:
	case g == nil:
		reason = noRow
	case c.network != "" && c.network != g.row.Egress.Network:
		reason = leftNetwork
	case c.allowed:
		reason = c.refusal()
		if reason != nil {
			reason.code = codeRevoked
		}
	}
	c.mu.Unlock()
	if reason != nil {
		c.cut(reason)
	}
}

// cut resets both sides, unless the connection has ended. The reason may be nil, for the failure of either.
func (c *conn) cut(reason *failure) {
	if upstream, inTime := c.end(reason); inTime {
		c.client.Abort()
		if upstream != nil {
			upstream.Abort()
		}
	}
}

// end gives the first caller the sockets to close.
func (c *conn) end(reason *failure) (upstream *socket.Conn, first bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, false
	}
	c.closed, c.failure = true, reason
	return c.upstream, true
}

// attach reports whether the connection still wants the upstream that was dialled for it.
func (c *conn) attach(upstream *socket.Conn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.upstream, c.flowing = upstream, 2
	return !c.closed
}

// servePrivate needs no rule and no name: the row's network is the permission, which the edge checks.
func (c *conn) servePrivate(ctx context.Context, g *grant) *failure {
	name, err := c.service.names.At(g.row, c.to.Addr(), c.service.givenTo(c.box))
	if err != nil {
		if unlessNotFound(err) == nil {
			return unknownPrivateName
		}
		return dialFailure(err)
	}
	c.mu.Lock()
	c.names, c.network = []string{name + ".internal"}, g.row.Egress.Network
	c.verdict = policy.Verdict{Allowed: true, Rule: "network"}
	c.mu.Unlock()
	c.revalidate() // in case the network changed just now
	tunnel, err := c.service.config.Edges.Private(ctx, g.row, name, c.to.Port())
	return c.relayByEdge(tunnel, err)
}

// explainDummy gives the reason for which a name got no real address.
func (c *conn) explainDummy(g *grant) *failure {
	c.opening.await(c.client, openingWait)
	verdict := policy.Verdict{By: policy.ByRow, Rule: policy.DefaultRule}
	hello := c.opening.hello()
	if hello != "" {
		verdict = g.judge.Host(hello, c.to.Port())
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.hello = hello
	if verdict.Allowed {
		return staleDummy
	}
	c.verdict = verdict
	return refusedBy(verdict)
}

func dialFailure(err error) *failure {
	if refusal, ok := errors.AsType[*viaedge.Refusal](err); ok {
		return &failure{code: refusal.Code, message: refusal.Message}
	}
	if errors.Is(err, viaedge.ErrNoEdge) {
		return &failure{code: codeNoEdge, message: viaedge.ErrNoEdge.Error()}
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err // without the worker's own address
	}
	return &failure{code: codeUnreachable, message: err.Error()}
}

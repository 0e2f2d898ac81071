package forwarder

import (
	"container/list"
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/sandmesh/sandmesh/forwarder/internal/ktls"
	"github.com/sandmesh/sandmesh/forwarder/internal/relay"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/internal/socket"
)

const (
	handshakeTimeout = 10 * time.Second
	// preambleTimeout leaves the closing of a spare connection to its edge.
	preambleTimeout = preamble.MaxSpareAge + 30*time.Second
	// drainGrace is how long a draining forwarder waits for a preamble that may be on its way.
	drainGrace = 250 * time.Millisecond
	// hangUpTimeout is how long a refused edge gets to read its status.
	hangUpTimeout = time.Second
)

// A peer is a handshaken connection from an edge. It carries one tunnel at a time.
type peer struct {
	relay.Conn
	key       identity.Key
	preambles preamble.Sequence
}

// serve takes a connection from accept to its first relay, or to its end.
func (f *Forwarder) serve(ctx context.Context, conn net.Conn, handshake *list.Element) {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	edge, err := f.handshake(ctx, conn)
	stop()
	if f.handshakes.remove(handshake) {
		err = refusedEvicted
	}
	if err != nil {
		f.refuse(err, "from", conn.RemoteAddr())
		f.closeConn(conn)
		return
	}
	f.metrics.handshakes.Inc()
	f.serveTunnel(ctx, edge)
}

// serveTunnel takes a connection that carries no tunnel to its next relay, or to its end.
func (f *Forwarder) serveTunnel(ctx context.Context, edge *peer) {
	stop := context.AfterFunc(ctx, func() { _ = edge.Socket().Close() })
	defer stop()
	if !f.admit(ctx, edge, stop) {
		f.closeConn(edge.Socket())
	}
}

// reuse takes a connection back from a relay that has ended. A draining forwarder wants no more tunnels.
func (f *Forwarder) reuse(ctx context.Context, edge *peer, open bool) {
	if !open || f.intake.Stopped() {
		f.closeConn(edge.Socket())
		return
	}
	edge.ResumeReading()
	edge.ResumeWriting()
	f.serveTunnel(ctx, edge)
}

func (f *Forwarder) closeConn(conn net.Conn) {
	_ = conn.Close()
	f.conns.Done()
}

// refuse counts a refusal, and returns the status for it.
func (f *Forwarder) refuse(err error, details ...any) preamble.Status {
	why, ok := errors.AsType[*refusal](err)
	if !ok {
		why = refusedHandshake
	}
	f.metrics.refused.WithLabelValues(why.reason).Inc()
	f.config.Log.Debug("refused a tunnel", append(details, "err", err)...)
	return why.status
}

func (f *Forwarder) handshake(ctx context.Context, conn net.Conn) (*peer, error) {
	if f.config.KTLS {
		if err := ktls.Attach(conn); err != nil {
			return nil, fmt.Errorf("%w: %w", refusedKernel, err)
		}
	}
	_ = conn.SetDeadline(time.Now().Add(handshakeTimeout)) // fails only when closed, and then so does the handshake
	keys, state, err := record.Accept(context.WithoutCancel(ctx), conn, f.tls)
	if err != nil {
		return nil, err
	}
	binding, err := preamble.Bind(state)
	if err != nil {
		return nil, err
	}
	edge := &peer{preambles: preamble.NewSequence(binding)}
	edge.key = identity.Key(state.PeerCertificates[0].PublicKey.(ed25519.PublicKey)) // admitEdge has checked it
	if !f.config.KTLS {
		edge.Conn, err = record.New(conn, keys)
	} else if edge.Conn, err = ktls.New(conn, keys, func(n int) { f.metrics.copied.Add(float64(n)) }); err != nil {
		err = fmt.Errorf("%w: %w", refusedKernel, err)
	}
	return edge, err
}

func (f *Forwarder) admitEdge(m identity.Member) error {
	if !m.Roles.Has(identity.Edge) {
		return fmt.Errorf("%w: %s", refusedNotEdge, m.Name)
	}
	// A catalog that cannot be read is asked again at the preamble, which can say so.
	if removed, err := f.config.Reader.Removed(m.Key); err == nil && removed {
		return fmt.Errorf("%w: %s", refusedRemoved, m.Name)
	}
	return nil
}

// admit answers the edge's preamble, and reports whether a relay was started.
// Before that it calls takeOver, which says whether the connection is still open.
func (f *Forwarder) admit(ctx context.Context, edge *peer, takeOver func() bool) bool {
	route, err := f.awaitPreamble(edge)
	if err != nil {
		if why := frameRefusal(err); why != nil {
			hangUp(edge, f.refuse(fmt.Errorf("%w: %w", why, err), "edge", edge.key))
		} else if socket.IsTimeout(err) {
			hangUp(edge) // a spare that was never used
		}
		return false
	}
	t := &tunnel{forwarder: f, route: route, edge: edge.key, release: func(open bool) { f.reuse(ctx, edge, open) }}
	f.tunnels.add(t)
	app, err := f.open(ctx, t)
	switch {
	case err != nil:
		f.tunnels.remove(t)
		hangUp(edge, f.refuse(err, "sandbox", route.Sandbox, "port", route.Port))
		return false
	case route.Probe:
		f.tunnels.remove(t)
		_ = app.Close()
		hangUp(edge, preamble.OK)
		return false
	}
	// Run cuts the tunnels that are in the table when it stops. This one may have come too late for that.
	if !takeOver() || ctx.Err() != nil {
		t.cut(endShutdown)
	}
	t.start(edge.Conn, socket.New(app))
	return true
}

func (f *Forwarder) awaitPreamble(edge *peer) (route preamble.Route, err error) {
	sock := edge.Socket()
	_ = sock.SetDeadline(time.Now().Add(preambleTimeout))
	hurried := make(chan struct{})
	stop := context.AfterFunc(f.intake.Context(), func() {
		defer close(hurried)
		_ = sock.SetDeadline(time.Now().Add(drainGrace))
	})
	if edge.preambles.Started() {
		_, err = edge.Write([]byte{byte(preamble.Ready)})
	}
	if err == nil {
		route, err = edge.preambles.Read(edge, edge.key)
	}
	if !stop() {
		<-hurried
	}
	_ = sock.SetDeadline(time.Time{})
	return route, err
}

// hangUp sends the status, if there is one, and a clean end. It then waits for the
// edge to close: closing first, with a request unread behind the preamble, would
// send a reset that could overtake the status.
func hangUp(edge *peer, status ...preamble.Status) {
	_ = edge.Socket().SetDeadline(time.Now().Add(hangUpTimeout))
	for _, s := range status {
		_, _ = edge.Write([]byte{byte(s)}) // if the edge has left, all of this fails at once
	}
	_ = edge.End(record.CloseNotify)
	_, _ = io.Copy(io.Discard, edge)
}

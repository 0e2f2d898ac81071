package httpproxy

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/edge/internal/tcpproxy"
	"github.com/sandmesh/sandmesh/edge/internal/upstream"
	"github.com/sandmesh/sandmesh/internal/wstunnel"
)

const (
	// smallResponse is how much surely fits the buffers on the way to a client.
	smallResponse = 2 << 10
	// usualHead is the most memory that a response's head takes without being charged for it.
	usualHead = 4 << 10
)

// prepare turns the client's request into the app's, but for what depends on the backend.
func (c *exchange) prepare() {
	r := c.r
	c.app.Request, c.app.Upgrade = r, UpgradeOf(r)
	c.urls = urlMapper{r: r, host: c.host, forwarded: &c.forwarded, addr: &c.addr, app: c.query.Target.App}
	c.forwardHeaders()
	if c.app.Upgrade != "" {
		spellWebSocket(r.Header)
	}
	if r.Proto == httpmsg.HTTP2 && r.Body != nil && r.Header.Has("Trailer") {
		r.Length = httpmsg.UnknownLength // HTTP/2 may have both a length and trailers, but HTTP/1.1 has trailers only after chunks
	}
}

// UpgradeOf returns the protocol that a request asks to switch to. An upgrade to
// h2c is overlooked, as a server may: the edge would see no request after it.
func UpgradeOf(r *httpmsg.Request) string {
	if r.Proto != httpmsg.HTTP11 || !r.Header.HasToken("Connection", "upgrade") || r.Header.HasToken("Upgrade", "h2c") {
		return ""
	}
	return strings.Join(slices.Collect(r.Header.Values("Upgrade")), ", ")
}

// spellWebSocket gives a handshake's fields the RFC's spelling. Small servers know no other, and a proxy in front may have lost it.
func spellWebSocket(h httpmsg.Header) {
	const prefix = "Sec-WebSocket-"
	for i, f := range h {
		if httpmsg.HasPrefixFold(f.Name, prefix) && !strings.HasPrefix(f.Name, prefix) {
			h[i].Name = prefix + http.CanonicalHeaderKey(f.Name[len(prefix):])
		}
	}
}

// Try implements [gate.Attempt].
func (c *exchange) Try(l *gate.Lease) error {
	c.lease = l
	c.urls.addressTo(&l.Backend)
	c.nameUser(&l.Backend)
	c.r.Unhurried = isStreamingCall(c.r, l.Backend.Port.Protocol)
	c.app.Rearm()
	l.Watch(&c.app)
	return errorFor(c.proxy.cfg.Upstream.Do(&c.app, &upstream.Dest{Route: l.Route, Protocol: l.Backend.Port.Protocol}))
}

// isStreamingCall reports whether a request is an RPC whose body is a stream of messages. Its server
// sends no headers before its first message, so both sides may rightly be silent for any time.
func isStreamingCall(r *httpmsg.Request, to catalog.Protocol) bool {
	if r.Length != httpmsg.UnknownLength || to != catalog.H2C && to != catalog.HTTPS {
		return false
	}
	kind := r.Header.Get("Content-Type")
	return httpmsg.HasPrefixFold(kind, "application/grpc") || httpmsg.HasPrefixFold(kind, "application/connect+")
}

// Repeatable implements [gate.Attempt].
func (c *exchange) Repeatable() bool { return c.app.Repeatable() }

// errorFor puts a failure of package upstream in the gate's terms.
func errorFor(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, httpmsg.ErrBodyTimeout):
		return gate.RequestTimeout.At(gate.Edge, "%v", httpmsg.ErrBodyTimeout)
	case errors.Is(err, upstream.ErrRequestBody):
		return gate.BadRequest.At(gate.Edge, "%v", upstream.ErrRequestBody)
	case errors.Is(err, upstream.ErrCut):
		return fmt.Errorf("%w: %w", gate.ErrReset, err)
	case errors.Is(err, upstream.ErrClosed):
		return gate.ErrClosed
	}
	return err
}

// interim passes on a 1xx response. "100 Continue" goes only to a client that still waits for one.
func (c *exchange) interim() {
	res := &c.app.Response
	if res.Status == http.StatusContinue {
		if c.continued || !c.r.Header.Has("Expect") {
			return
		}
		c.continued = true
	}
	c.scrub(&c.lease.Backend, &res.Header)
	// This write may block, and no error could follow half of it.
	c.lease.Watch(c.w)
	_ = writeHead(c.w, c.r.Hold, res) // the final response will meet the same failure
	c.lease.Unwatch(c.w)
}

// respond passes on the app's response. If that fails it returns without completing it, so the client never sees a short success.
func (c *exchange) respond() {
	res := &c.app.Response
	c.returnHeaders(&c.lease.Backend, &res.Header)
	if res.Status == http.StatusNotModified && c.r.Proto == httpmsg.HTTP2 {
		res.Length = httpmsg.UnknownLength // some HTTP/2 clients would wait for that body
	}
	res.FromApp = true
	err := c.begin(res)
	res.Header.Reset() // the response may go on for days
	res.Reason = ""
	switch {
	case err != nil:
	case res.Status == http.StatusSwitchingProtocols:
		err = c.switchProtocols()
	default:
		c.trailer, err = c.app.CopyBody((*sink)(c))
		c.complete = err == nil
	}
	if err == nil {
		return
	}
	c.entry.Err = cmp.Or(c.lease.Err(), gate.ErrorOf(errorFor(err), c.lease.Backend.Number()))
	if c.entry.Err.Code == gate.AppFailed {
		_ = (*sink)(c).Flush() // what did arrive still goes out, before the cut
	}
}

func (c *exchange) begin(res *httpmsg.Response) error {
	c.entry.Status, c.entry.Answered = res.Status, time.Now()
	return writeHead(c.w, c.r.Hold, res)
}

// writeHead charges a large head to the budget for as long as the client makes it wait.
func writeHead(w httpmsg.ResponseWriter, hold *budget.Holder, res *httpmsg.Response) error {
	if size := res.Header.Size(); size > usualHead {
		hold.Grow(size)
		defer hold.Shrink(size)
	}
	return clientError(w.WriteHead(res))
}

// clientError names a failed write to the client.
func clientError(err error) error {
	if err != nil {
		return gate.ErrClientGone
	}
	return nil
}

// A sink writes a response's body to the client.
type sink exchange

// guard has a cut of the lease end a write to a client that does not read. A small response
// that has all arrived needs none, and so reaches the client even if the cut is right behind it.
func (k *sink) guard() {
	if !k.guarded {
		k.guarded = true
		k.lease.Watch(k.w)
	}
}

func (k *sink) Write(p []byte) (int, error) {
	k.entry.BytesOut += int64(len(p))
	if k.entry.BytesOut > smallResponse {
		k.guard()
	}
	n, err := k.w.Write(p)
	return n, clientError(err)
}

func (k *sink) Flush() error {
	k.guard()
	return clientError(k.w.Flush())
}

// switchProtocols turns the client's connection into a raw stream, as for a WebSocket.
func (c *exchange) switchProtocols() error {
	app := c.app.Switched()
	(*sink)(c).guard()
	client, err := c.w.Hijack()
	if err != nil {
		return gate.ErrClientGone
	}
	c.r.Header.Reset()
	tcpproxy.Relay(c.lease, client, app, &c.entry)
	return nil
}

// serveTunnel carries raw TCP inside the request's WebSocket.
func (c *exchange) serveTunnel() *gate.Error {
	if !httpmsg.EqualFold(UpgradeOf(c.r), "websocket") {
		return gate.BadRequest.At(gate.Edge, "a tunnel needs a WebSocket handshake, over HTTP/1.1")
	}
	app, lease, refusal := c.proxy.gate.Open(c.query)
	if refusal != nil {
		return refusal
	}
	asked := make(http.Header)
	for _, f := range c.r.Header {
		asked.Add(f.Name, f.Value)
	}
	client, err := wstunnel.Accept(c.r.Method, asked, func(answer http.Header) (net.Conn, error) {
		res := httpmsg.Response{Status: http.StatusSwitchingProtocols, Length: httpmsg.UnknownLength, FromApp: true}
		for _, name := range slices.Sorted(maps.Keys(answer)) {
			res.Header.Add(name, answer.Get(name))
		}
		spellWebSocket(res.Header)
		c.stamp(&res.Header)
		lease.Watch(c.w)
		if err := c.begin(&res); err != nil {
			return nil, err
		}
		conn, err := c.w.Hijack()
		socket, _ := conn.(net.Conn) // as every one is that can be hijacked
		return socket, err
	})
	switch {
	case err == nil:
		tcpproxy.Relay(lease, pipe.Peeking(client), app, &c.entry)
		return nil
	case c.entry.Status != 0:
		app.Abort()
		return gate.ErrClientGone
	}
	app.Abort()
	return gate.BadRequest.At(gate.Edge, "%v", err)
}

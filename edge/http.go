package edge

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sandmesh/sandmesh/edge/internal/access"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/front"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/edge/internal/upstream"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/wstunnel"
)

// maxPrefetch is the largest body that is read before a tunnel is chosen, so that it can travel with its head and be sent again.
const maxPrefetch = 16 << 10

// A call is one HTTP request on its way through the edge.
type call struct {
	journey
	entry
	own visit // the journey's

	w       http.ResponseWriter
	r       *http.Request
	control *http.ResponseController
	peer    *front.Client
	front   frontage
	target  string // path and query, without the mesh's tokens
	cookie  string // the Set-Cookie that a query token has earned

	request   upstream.Request
	response  upstream.Response
	continued bool // the client has had its "100 Continue"
}

func (e *Edge) serveHTTP(w http.ResponseWriter, r *http.Request) {
	c := &call{w: w, r: r, control: http.NewResponseController(w), peer: front.ClientOf(r.Context())}
	c.journey = journey{edge: e, visit: &c.own, cargo: c}
	c.front = e.frontageOf(r, c.peer)
	c.entry = entry{began: time.Now(), id: c.front.requestID, client: c.front.clientText, protocol: r.Proto, method: r.Method, path: r.URL.Path}
	defer e.record(&c.entry, &c.journey)
	if f := c.serve(); f != nil {
		c.refuse(f)
	}
}

// serve returns a fault only when nothing of a response has been written.
func (c *call) serve() *fault {
	e, r, v := c.edge, c.r, c.visit
	malformed := c.readTarget()
	f := e.locate(v, hostName(r.Host), r)
	switch {
	case malformed != nil:
		return malformed
	case !c.peer.Secure && c.answerPlain(f):
		return nil
	case f != nil:
		return f
	}
	if v.addr.Target != "" {
		c.target = v.addr.Target
	}
	v.raw = v.addr.Tunnel || wstunnel.Asked(r)
	c.takeCredentials()
	if access.IsPreflight(r) && c.preflightIsOurs() {
		c.answerPreflight()
		return nil
	}
	if f := c.plan(); f != nil {
		return f
	}
	c.at = c.seats[0]
	for _, s := range c.seats {
		if s.domain.Blocks(s.door.Port, r) {
			return pathReserved.at(hopEdge, "this path is reserved for the orchestrator")
		}
	}
	if c.settleCredentials() {
		return nil
	}
	if v.raw {
		return c.serveTunnel()
	}
	if f := c.prepare(); f != nil {
		return f
	}
	s, f := c.travel(r.Context())
	if f != nil {
		return f
	}
	defer e.leave(s)
	defer c.response.Close()
	if c.response.Status() == http.StatusSwitchingProtocols {
		c.switchProtocols(s)
	} else {
		c.respond(s)
	}
	return nil
}

// readTarget checks what goes into the request line for the app. HTTP/2 can carry more than HTTP/1.1 could.
func (c *call) readTarget() *fault {
	r := c.r
	if r.URL.IsAbs() && !strings.HasPrefix(r.RequestURI, "/") {
		_, rest, _ := strings.Cut(r.RequestURI, "://")
		if i := strings.IndexAny(rest, "/?"); i < 0 {
			r.RequestURI = "/"
		} else if r.RequestURI = rest[i:]; rest[i] == '?' {
			r.RequestURI = "/" + rest[i:]
		}
	}
	c.target = r.RequestURI
	switch {
	case r.Method == http.MethodConnect:
		return badRequest.at(hopEdge, "CONNECT is not served: use `sandmesh connect` for raw TCP")
	case !httpguts.ValidHeaderFieldName(r.Method), strings.Contains(c.target, " "), !strings.HasPrefix(c.target, "/") && c.target != "*":
		return badRequest.at(hopEdge, "the request's method or target is malformed")
	case !httpguts.ValidHostHeader(r.Host):
		return badHost.at(hopEdge, "the Host header is malformed")
	}
	return nil
}

func (c *call) takeCredentials() {
	v := c.visit
	creds, target := access.Take(c.r.Header, c.target, v.addr.Domain.Tokens(v.addr.Port), func() bool {
		return !v.addr.Shared && access.CookieCounts(c.r, v.addr.Domain.Origins, func(host string) bool { return c.edge.sameSandbox(v, host) })
	})
	if c.target = target; v.creds == nil {
		v.creds = creds
	} else {
		v.creds = append(v.creds, creds...)
	}
}

// preflightIsOurs reports whether the edge answers a preflight, which carries no token, in the app's place.
func (c *call) preflightIsOurs() bool {
	switch c.visit.addr.Domain.CORS(c.r) {
	case dialect.CORSAlways:
		return true
	case dialect.CORSNever:
		return false
	}
	anonymous := *c.visit
	anonymous.creds = nil
	_, f := c.edge.seats(&anonymous)
	return f != nil
}

// settleCredentials keeps an admitted caller's Bearer token from the app if it is the mesh's, and
// trades a query token for the cookie. It reports whether it has redirected a browser to that end.
func (c *call) settleCredentials() (redirected bool) {
	e := c.edge
	var inQuery bool
	for _, cred := range c.visit.creds {
		inQuery = inQuery || cred.Source == access.Query
		for _, s := range c.seats {
			switch {
			case cred.Source == access.Bearer && cred.IsOurs(s.row, e.routes.Link):
				access.DropBearer(c.r.Header, cred.Token)
			case cred.Source == access.Query && c.cookie == "" && c.keepsCookies():
				if verdict, _ := cred.Opens(s.door, e.routes.Link, e.cfg.Now); verdict == access.Admitted {
					c.cookie = cred.SetCookie()
				}
			}
		}
	}
	if !inQuery || !c.keepsCookies() || c.r.Method != http.MethodGet || !access.IsPageLoad(c.r) {
		return false
	}
	c.redirect(http.StatusFound, c.front.scheme+"://"+c.front.host+c.target)
	return true
}

// keepsCookies reports whether a browser would take the mesh's cookie here, for this sandbox alone.
func (c *call) keepsCookies() bool {
	return !c.visit.addr.Shared && (c.front.scheme == "https" || strings.HasSuffix(hostName(c.front.host), ".localhost"))
}

// prepare makes the request that the app will get.
func (c *call) prepare() *fault {
	r, out := c.r, &c.request
	out.Method, out.Target, out.Header, out.Length = r.Method, c.target, r.Header, r.ContentLength
	out.Upgrade = upgradeOf(r)
	out.Answer, out.Interim = c.w.Header(), c.interim
	c.forwardHeaders()
	if len(r.Trailer) > 0 {
		out.Length = -1 // HTTP/2 may have both a length and trailers, but HTTP/1.1 has trailers only after chunks
	}
	if out.Length == 0 {
		return nil
	}
	out.Body, out.Trailer = r.Body, r.Trailer
	out.StopBody = func() { _ = c.control.SetReadDeadline(time.Unix(1, 0)) } // fails only once the read has
	if out.Length < 0 || out.Length > maxPrefetch || len(r.Header["Expect"]) > 0 {
		return nil
	}
	return c.prefetch()
}

// prefetch reads a small body. It takes a seat meanwhile, so that a body that never comes is counted, and can be cut.
func (c *call) prefetch() *fault {
	s, _, f := c.board(c.r.Context(), nil)
	if f != nil {
		return f
	}
	defer c.edge.leave(s)
	out, stopped := &c.request, make(chan struct{})
	unwatch := context.AfterFunc(s.ctx, func() {
		defer close(stopped)
		out.StopBody()
	})
	// One read only: a client that trickles its body may be waiting for the response.
	out.Prefix = make([]byte, out.Length)
	n, err := out.Body.Read(out.Prefix)
	out.Prefix = out.Prefix[:n]
	cut := !unwatch()
	if cut {
		<-stopped // it may not touch the ResponseWriter after the handler has returned
	}
	switch {
	case int64(n) == out.Length:
		out.Body = nil
	case cut:
		return s.fault()
	case err != nil:
		return faultOf(upstream.ErrRequestBody, 0)
	}
	return c.plan() // the rows may have changed meanwhile
}

func (c *call) repeatable() bool { return c.request.Repeatable() }

func (c *call) deliver(s *stream, route preamble.Route) (err error) {
	c.request.Host = s.seat.hostHeader(c.r.Host)
	c.response, err = c.edge.apps.Do(s.ctx, &upstream.Dest{Route: route, Protocol: s.seat.port.Protocol}, &c.request)
	return err
}

// interim passes on a 1xx response. "100 Continue" goes only to a client that still waits for one.
func (c *call) interim(status int) {
	if status == http.StatusContinue {
		if len(c.r.Header["Expect"]) == 0 || c.continued {
			return
		}
		c.continued = true
	}
	h := c.w.Header()
	c.scrub(h)
	// net/http's HTTP/2 server may still be reading these headers when a reset ends WriteHeader, and
	// our next write to the map would then end the process. It reads a copy only if it finds this key.
	h["Content-Length"] = nil
	c.w.WriteHeader(status)
}

func (c *call) respond(s *stream) {
	h := c.w.Header()
	c.returnHeaders(s.seat, h)
	if c.response.Status() == http.StatusNotModified {
		delete(h, "Content-Length") // some HTTP/2 clients would wait for that body
	}
	c.begin(c.response.Status())
	body := &sink{call: c, stream: s}
	defer body.close()
	trailer, err := c.response.CopyBody(body)
	if err != nil {
		if c.fault = s.fault(); c.fault == nil {
			c.fault = faultOf(err, s.seat.door.Port)
		}
		if c.fault.code == appFailed {
			_ = body.Flush() // what did arrive still goes out, before the cut
		}
		panic(http.ErrAbortHandler) // never a short success
	}
	for name, values := range trailer {
		delete(h, name) // or HTTP/2 would repeat a header of that name as a trailer
		h[http.TrailerPrefix+name] = values
	}
}

func (c *call) begin(status int) {
	c.status, c.answered = status, time.Now()
	c.w.WriteHeader(status)
}

// A sink writes a response's body to the client.
type sink struct {
	call   *call
	stream *stream

	unwatch     func() bool // nil until guard
	interrupted chan struct{}
}

// smallResponse is how much surely fits the buffers on the way to a client.
const smallResponse = 2 << 10

// guard has a cut of the stream end a write to a client that does not read.
func (k *sink) guard() {
	if k.unwatch == nil {
		k.interrupted = make(chan struct{})
		k.unwatch = context.AfterFunc(k.stream.ctx, func() {
			defer close(k.interrupted)
			_ = k.call.control.SetWriteDeadline(time.Unix(1, 0)) // fails only once the write has
		})
	}
}

// close waits for the guard, which may not touch the ResponseWriter after the handler has returned.
func (k *sink) close() {
	if k.unwatch != nil && !k.unwatch() {
		<-k.interrupted
		panic(http.ErrAbortHandler)
	}
}

func (k *sink) Write(p []byte) (int, error) {
	if k.call.bytesOut += int64(len(p)); k.call.bytesOut > smallResponse {
		k.guard()
	}
	if _, err := k.call.w.Write(p); err != nil {
		return 0, errClientGone()
	}
	return len(p), nil
}

func (k *sink) Flush() error {
	if k.guard(); k.call.control.Flush() != nil {
		return errClientGone()
	}
	return nil
}

// switchProtocols turns the client's connection into a raw stream, as for a WebSocket.
func (c *call) switchProtocols(s *stream) {
	app := c.response.Switched()
	c.returnHeaders(s.seat, c.w.Header())
	c.begin(http.StatusSwitchingProtocols)
	conn, _, err := c.control.Hijack()
	client, ok := conn.(pipe.Conn)
	if err != nil || !ok {
		c.fault = errClientGone()
		panic(http.ErrAbortHandler)
	}
	// The stream may be open for days, and needs none of these.
	clear(c.w.Header())
	clear(c.r.Header)
	c.relay(s, client, app)
}

// serveTunnel carries raw TCP inside the request's WebSocket.
func (c *call) serveTunnel() *fault {
	if !strings.EqualFold(upgradeOf(c.r), "websocket") {
		return badRequest.at(hopEdge, "a tunnel needs a WebSocket handshake, over HTTP/1.1")
	}
	// Requests inside a tunnel pass unseen, so a stranger could tell the app any X-Forwarded-For.
	if port := c.at.door.Port; slices.ContainsFunc(c.seats, seat.speaksHTTP) {
		if c.visit.addr.Private = true; c.plan() != nil {
			return portNotPublished.at(hopEdge, "port %d is published for HTTP, so a tunnel to it needs a token or a link: send one, or publish the port for tcp", port)
		}
	}
	o := &opening{tunnels: c.edge.tunnels}
	c.cargo = o
	s, f := c.travel(c.r.Context())
	if f != nil {
		return f
	}
	defer c.edge.leave(s)
	c.stamp(c.w.Header())
	c.status, c.answered = http.StatusSwitchingProtocols, time.Now()
	client, err := wstunnel.Accept(c.w, c.r)
	if err != nil {
		o.conn.Abort()
		c.fault = badRequest.at(hopEdge, "%v", err) // which Accept has answered
		c.status = c.fault.status
		return nil
	}
	c.relay(s, pipe.Peeking(client), o.conn)
	return nil
}

// Package httpproxy is the gate's adapter for HTTP. It reads a request's address and tokens, and
// deals with headers, cookies, CORS, redirects and error pages. The gate decides where the
// request may go, and package upstream takes it there.
package httpproxy

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/access"
	"github.com/sandmesh/sandmesh/edge/internal/accesslog"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/front"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/edge/internal/tcpproxy"
	"github.com/sandmesh/sandmesh/edge/internal/upstream"
	"github.com/sandmesh/sandmesh/internal/wstunnel"
)

// maxPrefetch is the largest body that is read before a tunnel is chosen, so that it can travel with its head and be sent again.
const maxPrefetch = 16 << 10

// Config is what a Proxy needs.
type Config struct {
	Self     string // this node's name
	Gate     *gate.Gate
	Upstream *upstream.Client
	Log      *accesslog.Log
	Catalog  *catalog.Reader // for ACME's challenges

	ServeHTTP      bool   // serve sandboxes without TLS, instead of redirecting
	HTTPSPort      uint16 // where that redirect leads; 0 is the default port
	TrustedProxies []netip.Prefix
	Now            func() time.Time
}

// A Proxy is the handler of every HTTP request to an edge.
type Proxy struct {
	cfg  Config
	gate *gate.Gate
	name []string // the node's, as the value of a header
}

// New returns a Proxy.
func New(cfg Config) *Proxy { return &Proxy{cfg: cfg, gate: cfg.Gate, name: []string{cfg.Self}} }

// An exchange is one HTTP request and its response. It is the gate's [gate.Attempt].
type exchange struct {
	proxy     *Proxy
	w         http.ResponseWriter
	r         *http.Request
	control   *http.ResponseController
	peer      *front.Client
	forwarded forwarded
	entry     accesslog.Entry

	addr   dialect.Address
	query  *gate.Request
	tokens []access.Token // in the order of query.Credentials
	target string         // path and query, without the mesh's tokens
	cookie string         // the Set-Cookie that a query token has earned

	request   upstream.Request
	response  upstream.Response
	continued bool // the client has had its "100 Continue"
}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	c := &exchange{proxy: p, w: w, r: r, control: http.NewResponseController(w), peer: front.ClientOf(r.Context())}
	c.forwarded = p.forwardedOf(r, c.peer)
	c.entry = accesslog.Entry{
		Began: time.Now(), RequestID: c.forwarded.requestID, Client: c.forwarded.clientText, Protocol: r.Proto, Method: r.Method, Path: r.URL.Path,
	}
	c.query = p.gate.NewRequest(gate.HTTP)
	defer c.query.Close()
	defer p.cfg.Log.Record(&c.entry, c.query)
	c.query.Bind(r.Context())
	if err := c.serve(); err != nil {
		c.refuse(err)
	}
}

// serve returns an error only when nothing of a response has been written.
func (c *exchange) serve() (err *gate.Error) {
	g, r, q := c.proxy.gate, c.r, c.query
	malformed := c.readTarget()
	c.addr, q.Target, err = dialect.Resolve(g, r.Host, r)
	switch {
	case malformed != nil:
		return malformed
	case !c.peer.Secure && c.answerPlain(err):
		return nil
	case err != nil:
		return err
	}
	if c.addr.Target != "" {
		c.target = c.addr.Target
	}
	if c.addr.Tunnel || wstunnel.Asked(r) {
		q.Mode = gate.Tunnel
	}
	q.Private, q.Choice = c.addr.Private, c.addr.Choice
	c.takeTokens()
	if access.IsPreflight(r) && c.preflightIsOurs() {
		c.answerPreflight()
		return nil
	}

	if err := g.Authorize(q); err != nil {
		return err
	}
	if slices.ContainsFunc(q.Backends(), func(b gate.Backend) bool { return c.addr.Domain.Blocks(b.Number(), r) }) {
		return gate.PathReserved.At(gate.Edge, "this path is reserved for the orchestrator")
	}
	if c.settleTokens() {
		return nil
	}
	if q.Mode == gate.Tunnel {
		return c.serveTunnel()
	}
	if err := c.prepare(); err != nil {
		return err
	}

	lease, err := g.Do(q, c)
	if err != nil {
		return err
	}
	defer c.response.Close()
	if c.response.Status() == http.StatusSwitchingProtocols {
		c.switchProtocols(lease)
	} else {
		c.respond(lease)
	}
	return nil
}

// readTarget checks what goes into the request line for the app. HTTP/2 can carry more than HTTP/1.1 could.
func (c *exchange) readTarget() *gate.Error {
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
		return gate.BadRequest.At(gate.Edge, "CONNECT is not served: use `sandmesh connect` for raw TCP")
	case !httpguts.ValidHeaderFieldName(r.Method), strings.Contains(c.target, " "), !strings.HasPrefix(c.target, "/") && c.target != "*":
		return gate.BadRequest.At(gate.Edge, "the request's method or target is malformed")
	case !httpguts.ValidHostHeader(r.Host):
		return gate.BadHost.At(gate.Edge, "the Host header is malformed")
	}
	return nil
}

func (c *exchange) takeTokens() {
	c.tokens, c.target = access.Take(c.r.Header, c.target, c.addr.Domain.Tokens(c.addr.Port), func() bool {
		return !c.addr.Shared && access.CookieCounts(c.r, c.addr.Domain.Origins, c.sameSandbox)
	})
	for _, token := range c.tokens {
		c.query.Credentials = append(c.query.Credentials, gate.Token(token.Text))
	}
}

// sameSandbox reports whether a page's host leads to the request's own sandbox or app.
func (c *exchange) sameSandbox(host string) bool {
	addr, page, err := dialect.Resolve(c.proxy.gate, host, nil)
	return err == nil && !addr.Shared && page.Sandbox == c.query.Target.Sandbox && page.App == c.query.Target.App
}

// preflightIsOurs reports whether the edge answers a preflight, which carries no token, in the app's place.
func (c *exchange) preflightIsOurs() bool {
	switch c.addr.Domain.CORS(c.r) {
	case dialect.CORSAlways:
		return true
	case dialect.CORSNever:
		return false
	}
	anonymous := c.proxy.gate.NewRequest(c.query.Mode)
	defer anonymous.Close()
	anonymous.Target, anonymous.Private = c.query.Target, c.query.Private
	return c.proxy.gate.Authorize(anonymous) != nil
}

// settleTokens keeps an admitted caller's Bearer token from the app if it is the mesh's, and
// trades a query token for the cookie. It reports whether it has redirected a browser to that end.
func (c *exchange) settleTokens() (redirected bool) {
	g := c.proxy.gate
	var inQuery bool
	for i, token := range c.tokens {
		inQuery = inQuery || token.Source == access.Query
		switch credential := c.query.Credentials[i]; {
		case token.Source == access.Bearer && g.Owns(c.query, credential):
			access.DropBearer(c.r.Header, token.Text)
		case token.Source == access.Query && c.cookie == "" && c.keepsCookies() && g.Opens(c.query, credential):
			c.cookie = token.SetCookie()
		}
	}
	if !inQuery || !c.keepsCookies() || c.r.Method != http.MethodGet || !access.IsPageLoad(c.r) {
		return false
	}
	c.redirect(http.StatusFound, c.forwarded.scheme+"://"+c.forwarded.host+c.target)
	return true
}

// keepsCookies reports whether a browser would take the mesh's cookie here, for this sandbox alone.
func (c *exchange) keepsCookies() bool {
	return !c.addr.Shared && (c.forwarded.scheme == "https" || strings.HasSuffix(dialect.HostName(c.forwarded.host), ".localhost"))
}

// prepare makes the request that the app will get.
func (c *exchange) prepare() *gate.Error {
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

// prefetch reads a small body. It holds a lease meanwhile, so that a body that never comes is counted, and can be cut.
func (c *exchange) prefetch() *gate.Error {
	lease, refusal := c.proxy.gate.Acquire(c.query)
	if refusal != nil {
		return refusal
	}
	defer lease.Release()
	out := &c.request
	lease.Watch((*bodyStopper)(out))
	// One read only: a client that trickles its body may be waiting for the response.
	out.Prefix = make([]byte, out.Length)
	n, err := out.Body.Read(out.Prefix)
	out.Prefix = out.Prefix[:n]
	switch {
	case int64(n) == out.Length:
		out.Body = nil
	case lease.Err() != nil:
		return lease.Err()
	case err != nil:
		return gate.ErrorOf(errorFor(upstream.ErrRequestBody), 0)
	}
	return nil
}

// A bodyStopper lets a cut end the read of a request's body.
type bodyStopper upstream.Request

func (b *bodyStopper) Abort() { b.StopBody() }

// Repeatable implements [gate.Attempt].
func (c *exchange) Repeatable() bool { return c.request.Repeatable() }

// Try implements [gate.Attempt].
func (c *exchange) Try(l *gate.Lease) (err error) {
	c.request.Host = hostHeader(&l.Backend, c.r.Host)
	c.response, err = c.proxy.cfg.Upstream.Do(l.Context(), &upstream.Dest{Route: l.Route, Protocol: l.Backend.Port.Protocol}, &c.request)
	return errorFor(err)
}

// errorFor puts a failure of package upstream in the gate's terms.
func errorFor(err error) error {
	switch {
	case errors.Is(err, upstream.ErrRequestBody):
		return gate.BadRequest.At(gate.Edge, "%v", err)
	case errors.Is(err, upstream.ErrCut):
		return fmt.Errorf("%w: %w", gate.ErrReset, err)
	}
	return err
}

// interim passes on a 1xx response. "100 Continue" goes only to a client that still waits for one.
func (c *exchange) interim(status int) {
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

func (c *exchange) respond(l *gate.Lease) {
	h := c.w.Header()
	c.returnHeaders(&l.Backend, h)
	if c.response.Status() == http.StatusNotModified {
		delete(h, "Content-Length") // some HTTP/2 clients would wait for that body
	}
	c.begin(c.response.Status())
	body := &sink{exchange: c, lease: l}
	defer body.close()
	trailer, err := c.response.CopyBody(body)
	if err != nil {
		c.entry.Err = cmp.Or(l.Err(), gate.ErrorOf(errorFor(err), l.Backend.Number()))
		if c.entry.Err.Code == gate.AppFailed {
			_ = body.Flush() // what did arrive still goes out, before the cut
		}
		panic(http.ErrAbortHandler) // never a short success
	}
	for name, values := range trailer {
		delete(h, name) // or HTTP/2 would repeat a header of that name as a trailer
		h[http.TrailerPrefix+name] = values
	}
}

func (c *exchange) begin(status int) {
	c.entry.Status, c.entry.Answered = status, time.Now()
	c.w.WriteHeader(status)
}

// A sink writes a response's body to the client.
type sink struct {
	exchange *exchange
	lease    *gate.Lease
	guarded  bool
}

// smallResponse is how much surely fits the buffers on the way to a client.
const smallResponse = 2 << 10

// guard has a cut of the lease end a write to a client that does not read.
func (k *sink) guard() {
	if !k.guarded {
		k.guarded = true
		k.lease.Watch(k)
	}
}

func (k *sink) Abort() { _ = k.exchange.control.SetWriteDeadline(time.Unix(1, 0)) } // fails only once the write has

// close ends the guard, which may not touch the ResponseWriter after the handler has returned.
func (k *sink) close() {
	if k.guarded && !k.lease.Unwatch(k) {
		panic(http.ErrAbortHandler)
	}
}

func (k *sink) Write(p []byte) (int, error) {
	if k.exchange.entry.BytesOut += int64(len(p)); k.exchange.entry.BytesOut > smallResponse {
		k.guard()
	}
	if _, err := k.exchange.w.Write(p); err != nil {
		return 0, gate.ErrClientGone
	}
	return len(p), nil
}

func (k *sink) Flush() error {
	if k.guard(); k.exchange.control.Flush() != nil {
		return gate.ErrClientGone
	}
	return nil
}

// switchProtocols turns the client's connection into a raw stream, as for a WebSocket.
func (c *exchange) switchProtocols(l *gate.Lease) {
	app := c.response.Switched()
	c.returnHeaders(&l.Backend, c.w.Header())
	c.begin(http.StatusSwitchingProtocols)
	conn, _, err := c.control.Hijack()
	client, ok := conn.(pipe.Conn)
	if err != nil || !ok {
		c.entry.Err = gate.ErrClientGone
		panic(http.ErrAbortHandler)
	}
	// The stream may be open for days, and needs none of these.
	clear(c.w.Header())
	clear(c.r.Header)
	c.entry.Err = tcpproxy.Relay(l, client, app)
}

// serveTunnel carries raw TCP inside the request's WebSocket.
func (c *exchange) serveTunnel() *gate.Error {
	if !strings.EqualFold(upgradeOf(c.r), "websocket") {
		return gate.BadRequest.At(gate.Edge, "a tunnel needs a WebSocket handshake, over HTTP/1.1")
	}
	app, lease, refusal := c.proxy.gate.Open(c.query)
	if refusal != nil {
		return refusal
	}
	c.stamp(c.w.Header())
	c.entry.Status, c.entry.Answered = http.StatusSwitchingProtocols, time.Now()
	client, err := wstunnel.Accept(c.w, c.r)
	if err != nil {
		app.Abort()
		c.entry.Err = gate.BadRequest.At(gate.Edge, "%v", err) // which Accept has answered
		c.entry.Status = statuses[gate.BadRequest]
		return nil
	}
	c.entry.Err = tcpproxy.Relay(lease, pipe.Peeking(client), app)
	return nil
}

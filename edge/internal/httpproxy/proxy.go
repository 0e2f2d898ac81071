// Package httpproxy is the gate's adapter for HTTP. It reads a request's address and tokens, and
// deals with headers, cookies, CORS, redirects and error pages. The gate decides where the
// request may go, and package upstream takes it there.
package httpproxy

import (
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/accesslog"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/upstream"
	"github.com/sandmesh/sandmesh/internal/wstunnel"
)

var errPathReserved = gate.PathReserved.At(gate.Edge, "this path is reserved for the orchestrator")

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
	SharedKey      func() [32]byte // is the same on every edge, and signs the passes of links
}

// A Proxy is the [httpmsg.Handler] of every HTTP request to an edge.
type Proxy struct {
	cfg       Config
	gate      *gate.Gate
	exchanges sync.Pool
}

// New returns a Proxy.
func New(cfg Config) *Proxy {
	p := &Proxy{cfg: cfg, gate: cfg.Gate}
	p.exchanges.New = func() any {
		c := &exchange{request: request{proxy: p}}
		c.app.Interim = c.interim
		return c
	}
	return p
}

// An exchange is one HTTP request and its response. It is the gate's [gate.Attempt], and is reused for later requests.
//
// It holds its parts by value, so that a request allocates none of them.
type exchange struct {
	request
	state
	credentials credentials
	app         upstream.Exchange
}

// state is how far an exchange has come. Each request starts it afresh.
type state struct {
	w     httpmsg.ResponseWriter
	peer  *peer // nil for a visitor
	entry accesslog.Entry
	urls  urlMapper   // set by prepare, before the first attempt
	lease *gate.Lease // of the latest attempt

	namedUser bool // an attempt has added X-Sandmesh-User
	continued bool // the client has had its "100 Continue"
	guarded   bool // a cut of the lease aborts w
	complete  bool // the response lacks only its end
	trailer   httpmsg.Header
}

// Serve implements [httpmsg.Handler].
func (p *Proxy) Serve(w httpmsg.ResponseWriter, r *httpmsg.Request) { p.serve(w, r, nil) }

func (p *Proxy) serve(w httpmsg.ResponseWriter, r *httpmsg.Request, from *peer) {
	c := p.exchanges.Get().(*exchange)
	c.peer = from
	c.w, c.r, c.host, c.origin = w, r, r.Host, r.Header.Get("Origin")
	c.forwarded = p.forwardedOf(r)
	c.entry = accesslog.Entry{
		Began: time.Now(), RequestID: c.forwarded.requestID, Client: c.forwarded.clientText,
		Protocol: r.Proto.String(), Method: r.Method, Path: unescapePath(r.Path()),
		Trace: accesslog.ParseTraceparent(r.Header.Get("Traceparent")),
	}
	c.query = p.gate.NewRequest(gate.HTTP)
	c.query.Hold, c.query.Client = r.Hold, c.forwarded.client
	r.Watch(c.query)
	defer c.finish()
	if err := c.serve(); err != nil {
		c.refuse(err)
	}
}

// serve returns an error only when nothing of a response has been written.
func (c *exchange) serve() (err *gate.Error) {
	if c.peer != nil {
		return c.servePeer()
	}
	g, r, q := c.proxy.gate, c.r, c.query
	c.addr, q.Target, err = dialect.Resolve(g, r.Host, r)
	if malformed := checkAddress(r); malformed != nil {
		return malformed
	}
	if !r.Client.Secure && c.answerPlain(err) {
		return nil
	}
	if err != nil {
		return err
	}
	if c.addr.Target != "" {
		r.Target = c.addr.Target
	}
	if c.addr.Tunnel || r.Header.HasToken("Sec-WebSocket-Protocol", wstunnel.Subprotocol) {
		q.Mode = gate.Tunnel
	}
	q.Private, q.Choice, q.NoWake = c.addr.Private, c.addr.Choice, c.addr.Domain.OnlyLooks(c.addr.Port, r)
	c.credentials.take(&c.request)
	if isPreflight(c.r, c.origin) && c.preflightIsOurs() {
		c.answerPreflight()
		return nil
	}

	if err := g.Authorize(q); err != nil {
		if c.sendToLogin(err) {
			return nil
		}
		return err
	}
	for i := range q.Backends() {
		if c.addr.Domain.Blocks(q.Backends()[i].Number(), r) {
			return errPathReserved
		}
	}
	redirect := c.credentials.settle(&c.request)
	if redirect {
		c.redirect(http.StatusFound, c.forwarded.origin()+r.Target)
		return nil
	}
	if q.Mode == gate.Tunnel {
		return c.serveTunnel()
	}

	c.prepare()
	if _, err := g.Do(q, c); err != nil {
		return err
	}
	c.respond()
	return nil
}

// checkAddress refuses what the codecs let through, but names nothing that an app could serve.
func checkAddress(r *httpmsg.Request) *gate.Error {
	switch {
	case r.Method == http.MethodConnect:
		return gate.BadRequest.At(gate.Edge, "CONNECT is not served: use `sandmesh connect` for raw TCP")
	case !strings.HasPrefix(r.Target, "/") && r.Target != "*":
		return gate.BadRequest.At(gate.Edge, "the request's target is malformed")
	case !httpguts.ValidHostHeader(r.Host):
		return gate.BadHost.At(gate.Edge, "the Host header is malformed")
	}
	return nil
}

// unescapePath is for the log. A path with a broken escape stands as it is.
func unescapePath(path string) string {
	path, _, _ = strings.Cut(path, "#") // no client should send a fragment, which is where a page keeps its tokens
	if plain, err := url.PathUnescape(path); err == nil {
		return plain
	}
	return path
}

// finish ends the exchange. The end of the response goes out last, so that a client that sends its
// next request at once finds the tunnel in the pool and its slot free. Only an upload
// that is still under way reverses that, since the client may be waiting for the end to stop it.
func (c *exchange) finish() {
	if c.complete && c.app.Uploading() {
		c.end()
	}
	c.app.Close()
	c.entry.BytesIn += c.app.BodyBytes()
	if t := &c.query.Target; c.addr.Prefix != "" && c.addr.Name != t.Sandbox && c.addr.Name != t.App {
		path, _, _ := strings.Cut(c.addr.Target, "?") // the name in the prefix may be a link's token
		c.entry.Path = "/…" + unescapePath(path)
	}
	c.proxy.cfg.Log.Record(&c.entry, c.query)
	c.r.Watch(nil)
	c.query.Close()
	if c.complete {
		c.end()
	}
	c.app.Reset()
	c.credentials.reset()
	c.request, c.state = request{proxy: c.proxy}, state{}
	c.proxy.exchanges.Put(c)
}

func (c *exchange) end() {
	c.complete = false
	_ = c.w.End(c.trailer) // a client that has gone needs no end
}

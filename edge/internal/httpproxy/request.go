package httpproxy

import (
	"net/http"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/access"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// A request is what the edge knows of who asks for what. Its methods change nothing of it. They say
// how far the page that sent it is trusted, and what a browser would do with the answer.
type request struct {
	proxy     *Proxy
	r         *httpmsg.Request // which becomes, step by step, the request that the app gets
	host      string           // the Host that the client sent
	origin    string           // and its Origin
	forwarded forwarded
	addr      dialect.Address
	query     *gate.Request
}

// keepsCookies reports whether a browser would take the mesh's cookie here, for this sandbox alone.
func (c *request) keepsCookies() bool {
	return !c.addr.Shared && (c.forwarded.scheme == "https" || strings.HasSuffix(dialect.HostName(c.forwarded.host), ".localhost"))
}

// linkStay is how long the request's visitor stays admitted by a pass, or 0 if it gets none.
func (c *request) linkStay() time.Duration {
	if !c.query.Target.ByLink || !c.keepsCookies() {
		return 0
	}
	return c.addr.Domain.Tokens(c.addr.Port).LinkStay
}

// ambientCounts reports whether what a browser sends by itself speaks for this request.
func (c *request) ambientCounts() bool {
	counts, _ := c.judgeAmbient()
	return counts
}

// judgeAmbient is ambientCounts, with the entry among the domain's origins on which that rests, if it rests on one.
func (c *request) judgeAmbient() (counts bool, listedAs string) {
	if c.addr.Shared {
		return !access.IsBrowser(c.r), "" // every sandbox's pages have this origin
	}
	return access.CookieCounts(c.r, c.addr.Domain.Origins, c.isOwnPage)
}

// isOwnPage reports whether an origin is the request's own, by whatever name a proxy has given it, or
// another of its sandbox. A page that came without TLS may be anyone's, so it cannot speak for a request with it.
func (c *request) isOwnPage(scheme, host string) bool {
	return (scheme == "https" || scheme == c.forwarded.scheme) && (strings.EqualFold(host, c.forwarded.host) || c.sameSandbox(host))
}

// sameSandbox reports whether a page's host leads to the request's own sandbox or app.
func (c *request) sameSandbox(host string) bool {
	addr, page, err := dialect.Resolve(c.proxy.gate, host, nil)
	return err == nil && !addr.Shared && page.Sandbox == c.query.Target.Sandbox && page.App == c.query.Target.App
}

// isSiblingOrigin reports whether the request comes from a page on another host of its own sandbox or app.
func (c *request) isSiblingOrigin() bool {
	scheme, host, _ := strings.Cut(c.origin, "://")
	return scheme == c.forwarded.scheme && !strings.EqualFold(host, c.forwarded.host) && !c.addr.Shared && c.sameSandbox(host)
}

// mayUseCookie reports whether the request's origin is one whose scripts may send credentials here.
func (c *request) mayUseCookie() bool {
	return access.Listed(c.addr.Domain.Origins, c.origin) || c.isSiblingOrigin()
}

// isPreflight takes the Origin that the client sent, since an attempt may have rewritten the request's.
func isPreflight(r *httpmsg.Request, origin string) bool {
	return r.Method == http.MethodOptions && origin != "" && r.Header.Get("Access-Control-Request-Method") != ""
}

// preflightIsOurs reports whether the edge answers a preflight, which carries no token, in the app's place.
func (c *request) preflightIsOurs() bool {
	switch c.addr.Domain.CORS(c.r) {
	case dialect.CORSAlways:
		return true
	case dialect.CORSNever:
		return false
	}
	return c.refusesStranger(c.query.Mode)
}

// refusesStranger reports whether the gate would refuse the request's target to a caller without a token.
func (c *request) refusesStranger(mode gate.Mode) bool {
	stranger := c.proxy.gate.NewRequest(mode)
	defer stranger.Close()
	stranger.Target, stranger.Private, stranger.Client = c.query.Target, c.query.Private, c.query.Client
	return c.proxy.gate.Authorize(stranger) != nil
}

package httpproxy

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/access"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/internal/jwt"
)

// takeTokens moves the mesh's tokens out of the request, and shows the gate those that count.
func (c *exchange) takeTokens() {
	c.tokens = access.Take(c.tokens, c.r, c.addr.Domain.Tokens(c.addr.Port))
	if c.linkStay() > 0 {
		c.readPass()
	}
	var ambientCounts bool
	var listedAs string
	if slices.ContainsFunc(c.tokens, func(t access.Token) bool { return t.Source.IsAmbient() }) {
		ambientCounts, listedAs = c.judgeAmbient()
	}
	for _, token := range c.tokens {
		switch {
		case !token.Source.IsAmbient():
			c.query.Credentials = append(c.query.Credentials, c.proxy.gate.Credential(token.Text))
		case ambientCounts && (token.Source != access.Cookie || !c.addr.Shared):
			c.query.Credentials = append(c.query.Credentials, c.proxy.gate.Credential(token.Text).WhileListed(listedAs))
		}
	}
}

// linkStay is how long the request's visitor stays admitted by a pass, or 0 if it gets none.
func (c *exchange) linkStay() time.Duration {
	if !c.query.Target.ByLink || !c.keepsCookies() {
		return 0
	}
	return c.addr.Domain.Tokens(c.addr.Port).LinkStay
}

// readPass takes the cookie for a pass. It counts whichever page asks, since only a page that knows the link can.
func (c *exchange) readPass() {
	for _, token := range c.tokens {
		if token.Source != access.Cookie {
			continue
		}
		if e, ok := access.ReadPass(c.proxy.cfg.SharedKey(), c.addr.Name, token.Text); ok && e.To.After(c.proxy.cfg.Now()) {
			c.query.Extension = e
		}
	}
}

// issuePass is for a visitor whom the link itself has admitted.
func (c *exchange) issuePass(stay time.Duration) {
	e := gate.Extension{From: c.proxy.gate.OpensUntil(c.query, gate.Token(c.addr.Name)), To: c.proxy.cfg.Now().Add(stay)}
	c.cookie = access.Token{Text: access.NewPass(c.proxy.cfg.SharedKey(), c.addr.Name, e), CookieAge: stay}.SetCookie()
}

// ambientCounts reports whether what a browser sends by itself speaks for this request.
func (c *exchange) ambientCounts() bool {
	counts, _ := c.judgeAmbient()
	return counts
}

// judgeAmbient is ambientCounts, with the entry among the domain's origins on which that rests, if it rests on one.
func (c *exchange) judgeAmbient() (counts bool, listedAs string) {
	if c.addr.Shared {
		return !access.IsBrowser(c.r), "" // every sandbox's pages have this origin
	}
	return access.CookieCounts(c.r, c.addr.Domain.Origins, c.isOwnPage)
}

// isOwnPage reports whether an origin is the request's own, by whatever name a proxy has given it, or
// another of its sandbox. A page that came without TLS may be anyone's, so it cannot speak for a request with it.
func (c *exchange) isOwnPage(scheme, host string) bool {
	return (scheme == "https" || scheme == c.forwarded.scheme) && (strings.EqualFold(host, c.forwarded.host) || c.sameSandbox(host))
}

// sameSandbox reports whether a page's host leads to the request's own sandbox or app.
func (c *exchange) sameSandbox(host string) bool {
	addr, page, err := dialect.Resolve(c.proxy.gate, host, nil)
	return err == nil && !addr.Shared && page.Sandbox == c.query.Target.Sandbox && page.App == c.query.Target.App
}

// isSiblingOrigin reports whether the request comes from a page on another host of its own sandbox or app.
func (c *exchange) isSiblingOrigin() bool {
	scheme, host, _ := strings.Cut(c.origin, "://")
	return scheme == c.forwarded.scheme && !strings.EqualFold(host, c.forwarded.host) && !c.addr.Shared && c.sameSandbox(host)
}

// isPreflight takes the Origin that the client sent, since an attempt may have rewritten the request's.
func isPreflight(r *httpmsg.Request, origin string) bool {
	return r.Method == http.MethodOptions && origin != "" && r.Header.Get("Access-Control-Request-Method") != ""
}

// preflightIsOurs reports whether the edge answers a preflight, which carries no token, in the app's place.
func (c *exchange) preflightIsOurs() bool {
	switch c.addr.Domain.CORS(c.r) {
	case dialect.CORSAlways:
		return true
	case dialect.CORSNever:
		return false
	}
	return c.refusesStranger(c.query.Mode)
}

// refusesStranger reports whether the gate would refuse the request's target to a caller without a token.
func (c *exchange) refusesStranger(mode gate.Mode) bool {
	stranger := c.proxy.gate.NewRequest(mode)
	defer stranger.Close()
	stranger.Target, stranger.Private, stranger.Client = c.query.Target, c.query.Private, c.query.Client
	return c.proxy.gate.Authorize(stranger) != nil
}

// settleTokens keeps an admitted caller's Authorization from the app if it is the mesh's, and
// trades a query token for the cookie. It reports whether it has redirected a browser to that end.
func (c *exchange) settleTokens() (redirected bool) {
	if stay := c.linkStay(); stay > 0 && c.query.Extension.To.IsZero() {
		c.issuePass(stay)
	}
	var inQuery bool
	for _, token := range c.tokens {
		switch token.Source {
		case access.Bearer, access.Basic:
			if c.proxy.gate.Owns(c.query, c.proxy.gate.Credential(token.Text)) {
				access.DropAuthorization(&c.r.Header, token)
			}
		case access.Query:
			inQuery = true
			if c.cookie == "" && c.keepsCookies() && c.outlastsCookie(token) {
				c.cookie = token.SetCookie()
			}
		}
	}
	if !inQuery || !c.keepsCookies() || c.r.Method != http.MethodGet || !access.IsPageLoad(c.r) {
		return false
	}
	// After a redirect only the cookie would speak for this page load.
	if access.IsRelayedPageLoad(c.r) && !c.ambientCounts() {
		return false
	}
	c.redirect(http.StatusFound, c.forwarded.origin()+c.r.Target)
	return true
}

// outlastsCookie reports whether a token opens the port, for no less long than the cookie that it would replace.
// One JWT always replaces another, since it may name another user.
func (c *exchange) outlastsCookie(token access.Token) bool {
	until := func(t access.Token) time.Time {
		return c.proxy.gate.OpensUntil(c.query, c.proxy.gate.Credential(t.Text))
	}
	end := until(token)
	for _, other := range c.tokens {
		if other.Source == access.Cookie && until(other).After(end) && (!jwt.Resembles(token.Text) || !jwt.Resembles(other.Text)) {
			return false
		}
	}
	return !end.IsZero()
}

// keepsCookies reports whether a browser would take the mesh's cookie here, for this sandbox alone.
func (c *exchange) keepsCookies() bool {
	return !c.addr.Shared && (c.forwarded.scheme == "https" || strings.HasSuffix(dialect.HostName(c.forwarded.host), ".localhost"))
}

// shouldReload reports whether a page load was refused only because a service worker hides whether it is
// for a frame. The error page then loads itself again, which counts, and cannot do so inside a frame.
func (c *exchange) shouldReload() bool {
	if !access.IsRelayedPageLoad(c.r) || !c.keepsCookies() || c.ambientCounts() {
		return false
	}
	for _, token := range c.tokens {
		if token.Source == access.Cookie {
			return true
		}
	}
	return false
}

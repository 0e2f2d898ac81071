package httpproxy

import (
	"net/http"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/access"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/internal/jwt"
)

// credentials holds the tokens that one request has brought, and the cookie that it earns by them.
type credentials struct {
	tokens []access.Token
	cookie string // the value of a Set-Cookie, or empty
}

// reset forgets every token, and keeps their room for the next request.
func (cr *credentials) reset() {
	clear(cr.tokens)
	*cr = credentials{tokens: cr.tokens[:0]}
}

// take moves the mesh's tokens out of the request, and shows the gate those that count.
func (cr *credentials) take(c *request) {
	cr.tokens = access.Take(cr.tokens, c.r, c.addr.Domain.Tokens(c.addr.Port))
	if c.linkStay() > 0 {
		cr.readPass(c)
	}
	var ambientCounts bool
	var listedAs string
	if slices.ContainsFunc(cr.tokens, func(t access.Token) bool { return t.Source.IsAmbient() }) {
		ambientCounts, listedAs = c.judgeAmbient()
	}
	for _, token := range cr.tokens {
		switch {
		case !token.Source.IsAmbient():
			c.query.Credentials = append(c.query.Credentials, c.proxy.gate.Credential(token.Text))
		case ambientCounts && (token.Source != access.Cookie || !c.addr.Shared):
			c.query.Credentials = append(c.query.Credentials, c.proxy.gate.Credential(token.Text).WhileListed(listedAs))
		}
	}
}

// readPass takes the cookie for a pass. It counts whichever page asks, since only a page that knows the link can.
func (cr *credentials) readPass(c *request) {
	for _, token := range cr.tokens {
		if token.Source != access.Cookie {
			continue
		}
		if e, ok := access.ReadPass(c.proxy.cfg.SharedKey(), c.addr.Name, token.Text); ok && e.To.After(c.proxy.cfg.Now()) {
			c.query.Extension = e
		}
	}
}

// issuePass is for a visitor whom the link itself has admitted.
func (cr *credentials) issuePass(c *request, stay time.Duration) {
	e := gate.Extension{From: c.proxy.gate.OpensUntil(c.query, gate.Token(c.addr.Name)), To: c.proxy.cfg.Now().Add(stay)}
	cr.cookie = access.Token{Text: access.NewPass(c.proxy.cfg.SharedKey(), c.addr.Name, e), CookieAge: stay}.SetCookie()
}

// settle keeps an admitted caller's Authorization from the app if it is the mesh's, and
// trades a query token for the cookie. It reports whether a browser must be redirected to that end.
func (cr *credentials) settle(c *request) (redirect bool) {
	if stay := c.linkStay(); stay > 0 && c.query.Extension.To.IsZero() {
		cr.issuePass(c, stay)
	}
	var inQuery bool
	for _, token := range cr.tokens {
		switch token.Source {
		case access.Bearer, access.Basic:
			if c.proxy.gate.Owns(c.query, c.proxy.gate.Credential(token.Text)) {
				access.DropAuthorization(&c.r.Header, token)
			}
		case access.Query:
			inQuery = true
			if cr.cookie == "" && c.keepsCookies() && cr.outlastsCookie(c, token) {
				cr.cookie = token.SetCookie()
			}
		}
	}
	if !inQuery || !c.keepsCookies() || c.r.Method != http.MethodGet || !access.IsPageLoad(c.r) {
		return false
	}
	// After a redirect only the cookie would speak for this page load.
	return !access.IsRelayedPageLoad(c.r) || c.ambientCounts()
}

// outlastsCookie reports whether a token opens the port, for no less long than the cookie that it would replace.
// One JWT always replaces another, since it may name another user.
func (cr *credentials) outlastsCookie(c *request, token access.Token) bool {
	until := func(t access.Token) time.Time {
		return c.proxy.gate.OpensUntil(c.query, c.proxy.gate.Credential(t.Text))
	}
	end := until(token)
	for _, other := range cr.tokens {
		if other.Source == access.Cookie && until(other).After(end) && (!jwt.Resembles(token.Text) || !jwt.Resembles(other.Text)) {
			return false
		}
	}
	return !end.IsZero()
}

// shouldReload reports whether a page load was refused only because a service worker hides whether it is
// for a frame. The error page then loads itself again, which counts, and cannot do so inside a frame.
func (cr *credentials) shouldReload(c *request) bool {
	if !access.IsRelayedPageLoad(c.r) || !c.keepsCookies() || c.ambientCounts() {
		return false
	}
	for _, token := range cr.tokens {
		if token.Source == access.Cookie {
			return true
		}
	}
	return false
}

// loginWouldHelp rules out the visitors who would come back only to be sent away again: one
// that has just brought a bad token, and one whose cookie would not be kept or would not count.
func (cr *credentials) loginWouldHelp(c *request, refusal *gate.Error) bool {
	if refusal.Code != gate.TokenRequired && refusal.Code != gate.TokenInvalid && refusal.Code != gate.LinkExpired {
		return false
	}
	if c.r.Method != http.MethodGet || !access.IsPageLoad(c.r) || !c.keepsCookies() || c.query.Target.ByLink {
		return false
	}
	for _, token := range cr.tokens {
		if token.Source == access.Cookie && !c.ambientCounts() || token.Source != access.Cookie && refusal != gate.ErrLoginExpired {
			return false
		}
	}
	return true
}

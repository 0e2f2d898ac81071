package httpproxy

import (
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/edge/internal/access"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

const (
	headerRequestID = "X-Request-Id"
	headerEdge      = "X-Sandmesh-Edge"
	headerError     = "X-Sandmesh-Error"
)

// forwardHeaders turns the client's headers into the app's. All that it does not name stay as they were sent.
func (c *exchange) forwardHeaders() {
	h, f := &c.r.Header, &c.forwarded
	takesTrailers, trusted := h.HasToken("TE", "trailers"), c.r.Client.Trusted
	h.StripHopByHop()
	h.DelFunc(func(field httpmsg.Field) bool { return isForwarding(field.Name, trusted) })
	if takesTrailers {
		h.Add("TE", "trailers")
	}
	h.Add("X-Forwarded-For", f.forwardedFor)
	h.Add("X-Forwarded-Proto", f.scheme)
	h.Add("X-Forwarded-Host", f.host)
	h.Add(headerRequestID, f.requestID)
	h.Add(headerEdge, c.proxy.cfg.Self)
	c.addr.Domain.Annotate(h, dialect.RequestInfo{Client: f.client, Scheme: f.scheme, Host: f.host, RequestID: f.requestID, Gate: c.proxy.gate})
}

// isForwarding reports whether a header speaks about a request's origin, in a way that is not its sender's to
// do. Servers in the manner of CGI read an underscore as a hyphen, so that spelling counts too.
func isForwarding(name string, fromProxy bool) bool {
	if first := name[0] | 0x20; first != 'x' && first != 'f' {
		return false
	}
	name = strings.ReplaceAll(name, "_", "-")
	is := func(other string) bool { return httpmsg.EqualFold(name, other) }
	if namesCaller(name) || is(headerRequestID) || is(headerEdge) || is("X-Forwarded-For") || is("X-Forwarded-Proto") || is("X-Forwarded-Host") {
		return true
	}
	return !fromProxy && (is("Forwarded") || is("X-Real-IP") || httpmsg.HasPrefixFold(name, "X-Forwarded-"))
}

// scrub removes from an app's head what only the edge may say, and what would reach beyond the sandbox.
func (c *exchange) scrub(b *gate.Backend, h *httpmsg.Header) {
	var clearsCookies bool
	kept := (*h)[:0]
	for _, f := range *h {
		keep := true
		switch {
		case f.Is(headerError), f.Is(headerRequestID), f.Is(headerEdge):
			keep = false
		case f.Is("Alt-Svc"): // it would send the browser to a port of the edge that only the app has
			keep = false
		case c.addr.Shared && outlastsResponse(f):
			keep = false
		case f.Is("Set-Cookie"):
			keep = !access.SetsMeshCookie(f.Value)
			f.Value = access.DropCookieDomain(f.Value, func(domain string) bool { return c.mayShareCookies(b, domain) })
		case f.Is("Clear-Site-Data"):
			var cookies bool
			f.Value, cookies = access.SpareCookies(f.Value)
			keep, clearsCookies = f.Value != "", clearsCookies || cookies
		case f.Is("Location"), f.Is("Content-Location"):
			f.Value = c.urls.publicURL(b, f.Value)
		case f.Is("Refresh"):
			f.Value = c.urls.publicRefresh(b, f.Value)
		case f.Is("Link"):
			f.Value = c.urls.publicLinks(b, f.Value)
		}
		if keep {
			kept = append(kept, f)
		}
	}
	clear((*h)[len(kept):])
	*h = kept
	if clearsCookies {
		*h = slices.Insert(*h, 0, access.ExpireCookies(c.r.Header, c.forwarded.scheme == "https")...)
	}
}

// outlastsResponse reports whether a field acts on a browser's later requests to the same host name. Where one
// name serves many sandboxes, a cookie would go to all of them, and a service worker or a report would see their tokens.
func outlastsResponse(f httpmsg.Field) bool {
	return f.Is("Set-Cookie") || f.Is("Clear-Site-Data") || f.Is("Service-Worker-Allowed") || f.Is("NEL") || f.Is("Report-To")
}

// isolate keeps a response on a shared host name from other sandboxes. No cache may give it out for another's
// request, which can have the same URL. As a page it gets an origin of its own, so that it cannot read theirs.
func isolate(h *httpmsg.Header) {
	h.Set("Cache-Control", "no-store")
	h.Add("Content-Security-Policy", "sandbox allow-downloads allow-forms allow-modals allow-popups allow-scripts")
}

// stamp adds what every response carries.
func (c *exchange) stamp(h *httpmsg.Header) {
	h.Add(headerRequestID, c.forwarded.requestID)
	h.Add(headerEdge, c.proxy.cfg.Self)
	if c.credentials.cookie != "" {
		h.Add("Set-Cookie", c.credentials.cookie)
		h.Set("Cache-Control", "no-store") // or a shared cache would hand out the token
	}
}

// returnHeaders turns the app's headers into the client's.
func (c *exchange) returnHeaders(b *gate.Backend, h *httpmsg.Header) {
	c.scrub(b, h)
	c.stamp(h)
	if c.addr.Shared {
		isolate(h)
	}
	if c.origin == "" {
		return
	}
	// An app that allows a page by the name that it knows it by means the page's public origin.
	allowed, hasPolicy := h.Lookup("Access-Control-Allow-Origin")
	if hasPolicy && allowed != c.origin && allowed != "*" && c.urls.publicURL(b, allowed) == c.origin+"/" {
		allowed = c.origin
		h.Set("Access-Control-Allow-Origin", allowed)
	}
	policy, listed := c.addr.Domain.CORS(c.r), access.Listed(b.Domain.Origins, c.origin)
	if policy == dialect.CORSNever {
		return
	}
	// Directly, the sandbox's pages need no credentials to call its other ports. Here they need the
	// mesh's cookie, and a browser shows them the answer only if that allows credentials by name.
	sibling := (allowed == "*" || allowed == c.origin || policy == dialect.CORSAlways) && !b.Port.Public && c.isSiblingOrigin()
	if sibling && allowed == "*" {
		h.Del("Access-Control-Allow-Origin")
	}
	if listed || sibling || policy == dialect.CORSAlways {
		access.AllowOrigin(h, c.origin, listed || sibling)
	}
}

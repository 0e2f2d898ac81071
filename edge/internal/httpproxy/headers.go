package httpproxy

import (
	"cmp"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/sandmesh/sandmesh/edge/internal/access"
	"github.com/sandmesh/sandmesh/edge/internal/accesslog"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/front"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/upstream"
)

const (
	headerRequestID = "X-Request-Id"
	headerEdge      = "X-Sandmesh-Edge"
	headerError     = "X-Sandmesh-Error"

	// maxRequestID bounds an id that a trusted proxy has chosen.
	maxRequestID = 128
)

// A forwarded is a request as its first sender made it, before any trusted proxy.
type forwarded struct {
	scheme, host string
	client       netip.Addr
	clientText   string
	forwardedFor string // every hop, the edge's own peer last
	requestID    string
}

func (p *Proxy) forwardedOf(r *http.Request, peer *front.Client) forwarded {
	f := forwarded{scheme: "http", host: r.Host, client: peer.Addr, clientText: peer.Text, forwardedFor: peer.Text}
	if peer.Secure {
		f.scheme = "https"
	}
	if peer.Trusted {
		p.trust(&f, r.Header)
	}
	if f.requestID == "" {
		f.requestID = accesslog.NewRequestID()
	}
	return f
}

// trust takes a trusted proxy's word.
func (p *Proxy) trust(f *forwarded, h http.Header) {
	first := func(name string) string {
		value, _, _ := strings.Cut(h.Get(name), ",")
		return strings.TrimSpace(value)
	}
	if scheme := strings.ToLower(first("X-Forwarded-Proto")); scheme == "http" || scheme == "https" {
		f.scheme = scheme
	}
	if host := first("X-Forwarded-Host"); httpguts.ValidHostHeader(host) {
		f.host = cmp.Or(host, f.host)
	}
	if id := h.Get(headerRequestID); len(id) <= maxRequestID {
		f.requestID = id
	}
	chain := strings.Join(h["X-Forwarded-For"], ", ")
	if chain == "" {
		return
	}
	f.forwardedFor = chain + ", " + f.forwardedFor
	// The client is the nearest hop that is not trusted; it may have made up those before it.
	for _, hop := range slices.Backward(strings.Split(chain, ",")) {
		addr, err := netip.ParseAddr(strings.TrimSpace(hop))
		if err != nil || !p.trusts(f.client) {
			break
		}
		f.client = addr.Unmap()
	}
	f.clientText = f.client.String()
}

func (p *Proxy) trusts(addr netip.Addr) bool {
	return slices.ContainsFunc(p.cfg.TrustedProxies, func(trusted netip.Prefix) bool { return trusted.Contains(addr) })
}

// upgradeOf returns the protocol that a request asks to switch to. An upgrade to
// h2c is overlooked, as a server may: the edge would see no request after it.
func upgradeOf(r *http.Request) string {
	if r.ProtoMajor != 1 || r.ProtoMinor == 0 || !httpguts.HeaderValuesContainsToken(r.Header["Connection"], "upgrade") ||
		httpguts.HeaderValuesContainsToken(r.Header["Upgrade"], "h2c") {
		return ""
	}
	return strings.Join(r.Header["Upgrade"], ", ")
}

// forwardHeaders turns the client's headers into the app's.
func (c *exchange) forwardHeaders() {
	h := c.r.Header
	takesTrailers := httpguts.HeaderValuesContainsToken(h["Te"], "trailers")
	upstream.StripHopByHop(h)
	for name := range h {
		if name == "Content-Length" || name == "Host" || (!c.peer.Trusted && isForwarding(name)) {
			delete(h, name)
		}
	}
	if takesTrailers {
		h.Set("Te", "trailers")
	}
	values := []string{c.forwarded.forwardedFor, c.forwarded.scheme, c.forwarded.host, c.entry.RequestID}
	h["X-Forwarded-For"], h["X-Forwarded-Proto"], h["X-Forwarded-Host"] = values[0:1:1], values[1:2:2], values[2:3:3]
	h[headerRequestID], h[headerEdge] = values[3:], c.proxy.name
	c.addr.Domain.Annotate(h, dialect.Visit{Client: c.forwarded.client, Region: c.proxy.gate.Region(), RequestID: c.entry.RequestID})
}

// isForwarding reports whether a header speaks about a request's origin. Servers
// in the manner of CGI read an underscore as a hyphen, so that spelling counts too.
func isForwarding(name string) bool {
	if strings.Contains(name, "_") {
		name = http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-"))
	}
	return name == "Forwarded" || name == "X-Real-Ip" || name == headerRequestID || name == headerEdge || strings.HasPrefix(name, "X-Forwarded-")
}

// hostHeader returns the Host that the app gets.
func hostHeader(b *gate.Backend, clients string) string {
	if b.Port.Host == "" {
		return clients
	}
	return strings.ReplaceAll(b.Port.Host, "{port}", strconv.Itoa(int(b.Number())))
}

// scrub removes what only the edge may say from an app's headers.
func (c *exchange) scrub(h http.Header) {
	delete(h, headerError)
	access.DropPlantedCookies(h)
}

// stamp adds what every response carries.
func (c *exchange) stamp(h http.Header) {
	h[headerRequestID], h[headerEdge] = []string{c.entry.RequestID}, c.proxy.name
	if c.cookie != "" {
		h.Add("Set-Cookie", c.cookie)
		h.Set("Cache-Control", "no-store") // or a shared cache would hand out the token
	}
}

// returnHeaders turns the app's headers into the client's.
func (c *exchange) returnHeaders(b *gate.Backend, h http.Header) {
	c.scrub(h)
	c.stamp(h)
	if _, ok := h["Content-Type"]; !ok {
		h["Content-Type"] = nil // or net/http guesses one
	}
	for i, location := range h["Location"] {
		h["Location"][i] = c.publicURL(b, location)
	}
	if origins := c.r.Header["Origin"]; len(origins) > 0 {
		listed := access.Listed(b.Domain.Origins, origins[0])
		if policy := c.addr.Domain.CORS(c.r); policy == dialect.CORSAlways || (policy == dialect.CORSPrivate && listed) {
			access.AllowOrigin(h, origins[0], listed)
		}
	}
}

// publicURL mends a redirect to a name that only the inside knows: the Host that the edge sent, or the app's own address.
// It also puts back what the dialect took off the path.
func (c *exchange) publicURL(b *gate.Backend, location string) string {
	prefix := c.addr.Prefix
	if strings.HasPrefix(location, "/") && !strings.HasPrefix(location, "//") {
		return prefix + location
	}
	u, err := url.Parse(location)
	if err != nil || u.Host == "" || u.User != nil || (u.Scheme != "" && u.Scheme != "http" && u.Scheme != "https") {
		return location
	}
	rewritten := strings.EqualFold(u.Host, c.request.Host) && !strings.EqualFold(u.Host, c.forwarded.host)
	if !rewritten && !isOwnAddress(b, u) {
		return location
	}
	_, rest, _ := strings.Cut(location, "//")
	if i := strings.IndexAny(rest, "/?#"); i >= 0 {
		return c.forwarded.scheme + "://" + c.forwarded.host + prefix + rest[i:]
	}
	return c.forwarded.scheme + "://" + c.forwarded.host + prefix + "/"
}

func isOwnAddress(b *gate.Backend, u *url.URL) bool {
	port := cmp.Or(u.Port(), "80")
	if u.Port() == "" && u.Scheme == "https" {
		port = "443"
	}
	addr, _ := netip.ParseAddr(u.Hostname()) // a name is no address
	local := addr.IsLoopback() || strings.EqualFold(u.Hostname(), "localhost")
	target := b.Row.Placement.Target
	return port == strconv.Itoa(int(b.Port.TargetPort)) && (addr == target || addr.IsUnspecified() || (local && target.IsLoopback()))
}

package httpproxy

import (
	"cmp"
	"net/netip"
	"net/url"
	"strconv"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// A urlMapper translates between a sandbox's public address and the app's own idea of it: localhost, its listening
// port, plain HTTP. It tells the app the names that it expects, and keeps those that it utters from the visitor.
type urlMapper struct {
	r         *httpmsg.Request // as the app gets it
	host      string           // the Host that the client sent
	forwarded *forwarded
	addr      *dialect.Address
	app       string // the target's, if it is an app
	private   bool   // the client knows the sandbox by its private name

	sentOrigin string // what an attempt has made of the public origin, if one has
}

// addressTo gives the request the Host, and the Origin, that a backend's port asks for.
func (m *urlMapper) addressTo(b *gate.Backend) {
	m.r.Host = cmp.Or(expand(b.Port.Host, b), m.host)
	if b.Port.Origin == "" && m.sentOrigin == "" {
		return
	}
	// Only the sandbox's own pages are renamed, so the app can still refuse all others.
	public := m.forwarded.origin()
	was, now := cmp.Or(m.sentOrigin, public), cmp.Or(expand(b.Port.Origin, b), public)
	for i := range m.r.Header {
		f := &m.r.Header[i]
		if !f.Is("Origin") && !f.Is("Referer") || !httpmsg.HasPrefixFold(f.Value, was) || m.addr.Shared {
			continue
		}
		if path := f.Value[len(was):]; path == "" || path[0] == '/' {
			f.Value = now + path
		}
	}
	m.sentOrigin = now
}

func expand(setting string, b *gate.Backend) string {
	if setting == "" {
		return ""
	}
	return strings.ReplaceAll(setting, "{port}", strconv.Itoa(int(b.Number())))
}

// publicURL mends a URL that names the sandbox as only the inside knows it.
// It also puts back what the dialect took off the path.
func (m *urlMapper) publicURL(b *gate.Backend, location string) string {
	if strings.HasPrefix(location, "/") && !strings.HasPrefix(location, "//") {
		return m.addr.Prefix + location
	}
	// Only the start is parsed, so that the rest stays byte for byte, whatever its escapes.
	scheme, rest, ok := strings.Cut(location, "//")
	scheme = strings.ToLower(scheme)
	if !ok || scheme != "" && scheme != "http:" && scheme != "https:" {
		return location
	}
	authority, path := rest, "/"
	if i := strings.IndexAny(rest, `/?#\`); i >= 0 {
		authority, path = rest[:i], rest[i:]
	}
	u, err := url.Parse(scheme + "//" + authority)
	if err != nil || u.Host == "" || u.User != nil {
		return location
	}
	switch port, ok := m.portNamedBy(b, u); {
	case !ok:
		return location
	case port == b.Number() && strings.EqualFold(u.Host, m.forwarded.host) && cmp.Or(u.Scheme, m.forwarded.scheme) == m.forwarded.scheme:
		return location
	case port == b.Number():
		return m.forwarded.origin() + m.addr.Prefix + path
	default:
		return m.originOfPort(b, port) + path
	}
}

// portNamedBy returns the published port of the backend's sandbox that an app means by a URL, if it means one.
func (m *urlMapper) portNamedBy(b *gate.Backend, u *url.URL) (port uint16, ok bool) {
	public := m.isPublicName(u.Hostname())
	if !public && !m.isInsideName(b, u.Hostname()) {
		return 0, false
	}
	number, explicit := uint64(80), u.Port() != ""
	if explicit {
		number, _ = strconv.ParseUint(u.Port(), 10, 16) // one that is too large matches no port
	} else if u.Scheme == "https" {
		number = 443
	}
	told := strings.EqualFold(u.Host, m.r.Host) || strings.EqualFold(u.Host, m.forwarded.host) ||
		m.sentOrigin != "" && strings.EqualFold(u.Scheme+"://"+u.Host, m.sentOrigin)
	switch {
	case public && u.Scheme == "https" && m.forwarded.scheme == "http" && b.Port.Protocol != catalog.HTTPS:
		return 0, false // the app asks for TLS, and would ask again
	case told, number == uint64(b.Port.TargetPort), public && (number == 80 || number == 443):
		return b.Number(), true
	}
	if other, ok := publishedAt(b.Row, uint16(number)); ok {
		return other, true
	}
	return b.Number(), !explicit && strings.EqualFold(u.Hostname(), dialect.HostName(m.r.Host))
}

// publishedAt returns the HTTP port of a sandbox that leads to a port on its target.
func publishedAt(row *catalog.Sandbox, targetPort uint16) (uint16, bool) {
	found, ok := row.Port(targetPort)
	ok = ok && targetPort != 0 && found.TargetPort == targetPort
	for _, p := range row.Access.Ports {
		if !ok && p.TargetPort == targetPort {
			found, ok = p, true
		}
	}
	return found.Port, ok && found.Protocol != catalog.TCP && found.Protocol != catalog.SSH
}

// originOfPort spells another port of the request's sandbox or app, in the way that every dialect reads.
func (m *urlMapper) originOfPort(b *gate.Backend, port uint16) string {
	if m.private {
		return m.forwarded.scheme + "://" + privateHost(m.addr.Name, port)
	}
	host := strconv.Itoa(int(port)) + "-" + cmp.Or(m.app, b.Row.ID) + "." + b.Domain.Name
	if i := strings.LastIndexByte(m.host, ':'); i > strings.LastIndexByte(m.host, ']') {
		host += m.host[i:]
	}
	return m.forwarded.scheme + "://" + host
}

// isPublicName reports whether a host name is the one by which the visitor, or its proxy, has come.
func (m *urlMapper) isPublicName(name string) bool {
	name = dialect.HostName(name)
	return name == dialect.HostName(m.forwarded.host) || name == dialect.HostName(m.host)
}

// isInsideName reports whether a host name or address means the sandbox itself, from within.
func (m *urlMapper) isInsideName(b *gate.Backend, name string) bool {
	if addr, err := netip.ParseAddr(name); err == nil {
		addr = addr.Unmap()
		if addr.IsLoopback() || addr.IsUnspecified() || addr == b.Row.Placement.Target {
			return true
		}
	}
	_, origin, _ := strings.Cut(m.sentOrigin, "://")
	return strings.EqualFold(name, "localhost") ||
		b.Port.Host != "" && strings.EqualFold(name, dialect.HostName(m.r.Host)) ||
		b.Port.Origin != "" && strings.EqualFold(name, dialect.HostName(origin))
}

// publicRefresh mends the URL in a Refresh header, such as "5; url=http://localhost:3000/".
func (m *urlMapper) publicRefresh(b *gate.Backend, value string) string {
	start := strings.IndexAny(value, ";,")
	if start < 0 {
		return value
	}
	rest := httpmsg.TrimSpace(value[start+1:])
	if httpmsg.HasPrefixFold(rest, "url") {
		rest = strings.TrimLeft(rest[len("url"):], " \t=")
	}
	rest = strings.TrimLeft(rest, `'"`)
	location := strings.TrimRight(rest, `'"`)
	return value[:len(value)-len(rest)] + m.publicURL(b, location) + rest[len(location):]
}

// publicLinks mends the URLs in a Link header, which stand in angle brackets.
func (m *urlMapper) publicLinks(b *gate.Backend, value string) string {
	var mended strings.Builder
	for {
		before, rest, _ := strings.Cut(value, "<")
		location, after, ok := strings.Cut(rest, ">")
		if !ok {
			return mended.String() + value
		}
		mended.WriteString(before + "<" + m.publicURL(b, location) + ">")
		value = after
	}
}

// mayShareCookies reports whether an app's cookie may keep a Domain, which is a plain host name in lower case.
//
// It may not if another sandbox's host name could lie under that domain, since the browser would send the cookie there.
// Nor does it if the domain is an inside name, for which the browser would drop the cookie.
func (c *exchange) mayShareCookies(b *gate.Backend, domain string) bool {
	// What other names a proxy in front has for the sandboxes, the edge cannot know.
	behindProxy := dialect.HostName(c.forwarded.host) != dialect.HostName(c.host)
	if !c.urls.isPublicName(domain) && (behindProxy || c.urls.isInsideName(b, domain)) {
		return false
	}
	// A custom host may lie under a name that is another sandbox's, or could become so.
	if _, _, err := dialect.Resolve(c.proxy.gate, domain, nil); (err == nil || err.Code != gate.BadHost) && !c.sameSandbox(domain) {
		return false
	}
	return !c.proxy.gate.ServesOthersUnder(domain, &c.query.Target)
}

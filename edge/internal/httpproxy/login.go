package httpproxy

import (
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// Apps take these two for the mesh's word on who is calling.
const (
	headerUser = "X-Sandmesh-User"
	headerFrom = "X-Sandmesh-From"
)

// namesCaller reports whether some server could read a header's name as one of those. Several take any punctuation for a hyphen.
func namesCaller(name string) bool {
	if len(name) != len(headerUser) || !httpmsg.EqualFold(name[2:10], "sandmesh") {
		return false
	}
	last := name[11:]
	return name[0]|0x20 == 'x' && (httpmsg.EqualFold(last, headerUser[11:]) || httpmsg.EqualFold(last, headerFrom[11:]))
}

// nameUser tells the app whom a JWT names. An earlier attempt, at another replica, may have named someone else.
func (c *exchange) nameUser(b *gate.Backend) {
	if c.namedUser {
		c.r.Header.Del(headerUser)
	}
	c.namedUser = b.User() != ""
	if c.namedUser {
		c.r.Header.Add(headerUser, b.User())
	}
}

// sendToLogin redirects a browser that was refused to its project's login_url, and reports whether it has.
//
// The site is told a path and never an origin, which it takes from the sandbox's own URLs. Otherwise a
// crafted link to the site would hand the JWT to whoever it named.
func (c *exchange) sendToLogin(refusal *gate.Error) bool {
	if !c.credentials.loginWouldHelp(&c.request, refusal) {
		return false
	}
	site, port := c.proxy.gate.LoginURL(c.query)
	if site == "" {
		return false
	}
	query := url.Values{"port": {strconv.Itoa(int(port))}, "return_to": {c.addr.Prefix + c.r.Target}}
	if t := &c.query.Target; t.App != "" {
		query.Set("app", t.App)
	} else {
		query.Set("sandbox", t.Sandbox)
	}
	separator := "?"
	if strings.Contains(site, "?") {
		separator = "&"
	}
	c.entry.Err = refusal
	c.redirect(http.StatusFound, site+separator+query.Encode())
	return true
}

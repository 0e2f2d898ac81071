package access

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

const (
	// cookieName has the prefix with which browsers keep a cookie to one host, so that no sibling can set it.
	cookieName = "__Host-sandmesh"
	// maxCookieAge is the longest that browsers keep a cookie. It is checked as its token is, each time.
	maxCookieAge = 400 * 24 * time.Hour
	// maxExpired bounds the cookies that one response expires in place of Clear-Site-Data.
	maxExpired = 64
)

// SetCookie returns the Set-Cookie value that stands for a token from now on.
func (t Token) SetCookie() string {
	cookie := http.Cookie{
		Name: cookieName, Value: url.PathEscape(t.Text), Path: "/", MaxAge: int(cmp.Or(t.CookieAge, maxCookieAge).Seconds()),
		Secure: true, HttpOnly: true, SameSite: http.SameSiteNoneMode, Partitioned: true,
	}
	return cookie.String()
}

// SetsMeshCookie reports whether an app's Set-Cookie would set the mesh's cookie, also as the value of a nameless one.
func SetsMeshCookie(line string) bool {
	name, _, _ := strings.Cut(strings.TrimLeft(line, "= \t"), "=")
	return strings.EqualFold(strings.TrimSpace(name), cookieName)
}

// DropCookieDomain makes a Set-Cookie host-only, unless keep allows its Domain. Browsers read
// escapes and wide letters into a domain, so one that is not spelled plainly is never kept.
func DropCookieDomain(line string, keep func(domain string) bool) string {
	pair, attributes, ok := strings.Cut(line, ";")
	if !ok {
		return line
	}
	all := strings.Split(attributes, ";")
	count := len(all)
	all = slices.DeleteFunc(all, func(attribute string) bool {
		name, value, _ := strings.Cut(attribute, "=")
		if !strings.EqualFold(strings.TrimSpace(name), "Domain") {
			return false
		}
		domain := strings.TrimPrefix(httpmsg.TrimSpace(value), ".")
		return !isPlainName(domain) || !keep(strings.ToLower(domain))
	})
	if len(all) == count {
		return line
	}
	return httpmsg.TrimSpace(strings.Join(slices.Insert(all, 0, pair), ";"))
}

func isPlainName(name string) bool {
	for label := range strings.SplitSeq(name, ".") {
		if label == "" || strings.Trim(label, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_") != "" {
			return false
		}
	}
	return true
}

// SpareCookies returns a Clear-Site-Data value that leaves cookies alone, and whether the given one did not.
// A browser would clear those of the whole registrable domain: every sandbox's, and the mesh's own.
func SpareCookies(value string) (rest string, cleared bool) {
	var kinds []string
	for kind := range strings.SplitSeq(value, ",") {
		kind = httpmsg.TrimSpace(kind)
		switch {
		case strings.Contains(kind, "*"):
			kinds, cleared = append(kinds, `"cache"`, `"storage"`), true
		case strings.Contains(strings.ToLower(kind), "cookies"):
			cleared = true
		default:
			kinds = append(kinds, kind)
		}
	}
	if !cleared {
		return value, false
	}
	return strings.Join(kinds, ", "), true
}

// ExpireCookies returns the fields that delete the app's cookies which a request has shown, so that a sign-out by Clear-Site-Data still works.
func ExpireCookies(request httpmsg.Header, secure bool) (fields httpmsg.Header) {
	attributes := "=; Path=/; Max-Age=0"
	if secure {
		attributes += "; Secure"
	}
	for line := range request.Values("Cookie") {
		for pair := range strings.SplitSeq(line, ";") {
			name, _, named := strings.Cut(httpmsg.TrimSpace(pair), "=")
			if named && name != "" && len(fields) < maxExpired && !SetsMeshCookie(name) {
				fields.Add("Set-Cookie", name+attributes)
			}
		}
	}
	return fields
}

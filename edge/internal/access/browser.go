package access

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"
)

const (
	// cookieName has the prefix with which browsers keep a cookie to one host, so that no sibling can set it.
	cookieName = "__Host-sandmesh"
	// maxCookieAge is the longest that browsers keep a cookie. It is checked as its token is, each time.
	maxCookieAge = 400 * 24 * time.Hour
	// preflightAge is how long, in seconds, a browser may remember a preflight's answer.
	preflightAge = "600"
)

// SetCookie returns the Set-Cookie value that stands for a token from now on.
func (t Token) SetCookie() string {
	cookie := http.Cookie{
		Name: cookieName, Value: url.PathEscape(t.Text), Path: "/", MaxAge: int(cmp.Or(t.CookieAge, maxCookieAge).Seconds()),
		Secure: true, HttpOnly: true, SameSite: http.SameSiteNoneMode, Partitioned: true,
	}
	return cookie.String()
}

// DropPlantedCookies removes an app's attempts to set the mesh's cookie, also as the value of a nameless one.
func DropPlantedCookies(h http.Header) {
	if lines, ok := h["Set-Cookie"]; ok {
		keep(h, "Set-Cookie", slices.DeleteFunc(lines, func(line string) bool {
			name, _, _ := strings.Cut(strings.TrimLeft(line, "= \t"), "=")
			return strings.EqualFold(strings.TrimSpace(name), cookieName)
		}))
	}
}

// CookieCounts reports whether the mesh's cookie speaks for a request. A browser
// sends it whichever page asks, so it counts only when the user or a page that
// may use the sandbox did. sameSandbox says whether a host leads where the request does.
func CookieCounts(r *http.Request, origins []string, sameSandbox func(host string) bool) bool {
	origin, site := r.Header.Get("Origin"), r.Header.Get("Sec-Fetch-Site")
	topLevel := r.Method == http.MethodGet && r.Header.Get("Sec-Fetch-Mode") == "navigate" && r.Header.Get("Sec-Fetch-Dest") == "document"
	if topLevel || site == "same-origin" || (origin == "" && site == "") {
		return true
	}
	page, err := url.Parse(cmp.Or(origin, r.Header.Get("Referer")))
	if err != nil || page.Host == "" {
		return false
	}
	return Listed(origins, page.Scheme+"://"+page.Host) || sameSandbox(page.Host)
}

// Listed reports whether an origin is among a domain's. A browser leaves out the default port.
func Listed(origins []string, origin string) bool {
	return origin != "" && slices.ContainsFunc(origins, func(entry string) bool {
		if strings.HasPrefix(entry, "https:") {
			entry = strings.TrimSuffix(entry, ":443")
		}
		return strings.EqualFold(entry, origin)
	})
}

// IsPageLoad reports whether a browser asks for a page to show.
func IsPageLoad(r *http.Request) bool {
	if mode := r.Header.Get("Sec-Fetch-Mode"); mode != "" {
		return mode == "navigate"
	}
	return strings.Contains(r.Header.Get("Accept"), "text/html") && r.Header.Get("Upgrade") == ""
}

// IsPreflight reports whether a browser asks leave to send a request to another origin.
func IsPreflight(r *http.Request) bool {
	return r.Method == http.MethodOptions && r.Header.Get("Origin") != "" && r.Header.Get("Access-Control-Request-Method") != ""
}

// AllowPreflight grants all that a preflight asks for. That opens nothing: the request itself needs a token.
func AllowPreflight(answer, asked http.Header, credentials bool) {
	AllowOrigin(answer, asked.Get("Origin"), credentials)
	answer.Set("Access-Control-Allow-Methods", asked.Get("Access-Control-Request-Method"))
	if headers := asked["Access-Control-Request-Headers"]; len(headers) > 0 {
		answer["Access-Control-Allow-Headers"] = headers
	}
	answer.Set("Access-Control-Max-Age", preflightAge)
	answer.Add("Vary", "Access-Control-Request-Method, Access-Control-Request-Headers")
}

// AllowOrigin lets an origin read a response, as far as the response does not say otherwise.
func AllowOrigin(answer http.Header, origin string, credentials bool) {
	if _, set := answer["Access-Control-Allow-Origin"]; !set {
		answer.Set("Access-Control-Allow-Origin", origin)
		answer.Add("Vary", "Origin")
	}
	if _, set := answer["Access-Control-Allow-Credentials"]; !set && credentials {
		answer.Set("Access-Control-Allow-Credentials", "true")
	}
}

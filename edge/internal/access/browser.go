package access

import (
	"cmp"
	"net/http"
	"net/url"
	"strings"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// preflightAge is how long, in seconds, a browser may remember a preflight's answer.
const preflightAge = "600"

// CookieCounts reports whether the mesh's cookie speaks for a request. A browser
// sends it whichever page asks, so it counts only when the user or a page that
// may use the sandbox did. isOwn says whether an origin is one of the sandbox's own.
// If it counts only because the page is among the domain's origins, entry is the one that says so.
func CookieCounts(r *httpmsg.Request, origins []string, isOwn func(scheme, host string) bool) (counts bool, entry string) {
	site := r.Header.Get("Sec-Fetch-Site")
	if site == "same-origin" || !IsBrowser(r) || isNavigation(r, "document") || site == "none" && IsRelayedPageLoad(r) {
		return true, ""
	}
	page, err := url.Parse(cmp.Or(r.Header.Get("Origin"), r.Header.Get("Referer")))
	if err != nil || page.Host == "" {
		return false, ""
	}
	if isOwn(page.Scheme, page.Host) {
		return true, ""
	}
	entry = entryFor(origins, page.Scheme+"://"+page.Host)
	return entry != "", entry
}

// IsBrowser reports whether a request bears a browser's marks, which no page can remove.
func IsBrowser(r *httpmsg.Request) bool {
	return r.Header.Get("Origin") != "" || r.Header.Get("Sec-Fetch-Site") != ""
}

// IsRelayedPageLoad reports whether a service worker has passed on a page load. The browser then does not say whether it is for a tab or a frame.
func IsRelayedPageLoad(r *httpmsg.Request) bool { return isNavigation(r, "empty") }

func isNavigation(r *httpmsg.Request, dest string) bool {
	return r.Method == http.MethodGet && r.Header.Get("Sec-Fetch-Mode") == "navigate" && r.Header.Get("Sec-Fetch-Dest") == dest
}

// Listed reports whether an origin is among a domain's.
func Listed(origins []string, origin string) bool { return entryFor(origins, origin) != "" }

// entryFor returns the entry that lists an origin, or "". A browser leaves out the default port.
func entryFor(origins []string, origin string) string {
	for _, entry := range origins {
		if strings.EqualFold(entry, origin) || strings.HasPrefix(entry, "https:") && strings.EqualFold(strings.TrimSuffix(entry, ":443"), origin) {
			return entry
		}
	}
	return ""
}

// IsPageLoad reports whether a browser asks for a page to show.
func IsPageLoad(r *httpmsg.Request) bool {
	if mode := r.Header.Get("Sec-Fetch-Mode"); mode != "" {
		return mode == "navigate"
	}
	return strings.Contains(r.Header.Get("Accept"), "text/html") && !r.Header.Has("Upgrade")
}

// AllowPreflight grants all that a preflight asks for. That opens nothing: the request itself needs a token.
func AllowPreflight(answer *httpmsg.Header, asked httpmsg.Header, credentials bool) {
	AllowOrigin(answer, asked.Get("Origin"), credentials)
	answer.Add("Access-Control-Allow-Methods", asked.Get("Access-Control-Request-Method"))
	for names := range asked.Values("Access-Control-Request-Headers") {
		answer.Add("Access-Control-Allow-Headers", names)
	}
	answer.Add("Access-Control-Max-Age", preflightAge)
	answer.Add("Vary", "Access-Control-Request-Method, Access-Control-Request-Headers")
}

// AllowOrigin lets an origin read a response, as far as the response does not say otherwise.
func AllowOrigin(answer *httpmsg.Header, origin string, credentials bool) {
	if !answer.Has("Access-Control-Allow-Origin") {
		answer.Add("Access-Control-Allow-Origin", origin)
		answer.Add("Vary", "Origin")
	}
	if credentials && !answer.Has("Access-Control-Allow-Credentials") {
		answer.Add("Access-Control-Allow-Credentials", "true")
	}
}

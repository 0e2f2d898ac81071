package edge_test

import (
	"encoding/base64"
	"net/http"
	"strings"
	"testing"
	"time"
)

func TestAPageLoadThatAServiceWorkerRelays(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(showsTarget), private("secret"))
		m.link("l1nk", "web", time.Hour)
		load := func(site, query string, headers ...string) reply {
			return m.get(urlOf("web")+query, append(headers, "Sec-Fetch-Mode", "navigate", "Sec-Fetch-Dest", "empty", "Sec-Fetch-Site", site)...)
		}
		for _, site := range []string{"cross-site", "same-site"} {
			if r := load(site, "/?sandmesh_token=l1nk").wantBody("/"); len(r.Cookies()) != 1 {
				t.Errorf("%s: the cookies are %v", site, r.Cookies())
			}
			// It may be for another sandbox's frame, so the app is not reached until the page has shown that it is not.
			load(site, "", "Cookie", cookie+"l1nk").wantError(401, "token_required").
				wantHeader("Refresh", "0").wantHeader("Content-Security-Policy", "frame-ancestors 'none'")
			load(site, "").wantError(401, "token_required").wantHeader("Refresh")
		}
		load("none", "", "Cookie", cookie+"l1nk").wantBody("/")
		load("same-origin", "", "Cookie", cookie+"wrong").wantError(403, "token_invalid").wantHeader("Refresh")
	})
}

func TestAPageMayCallItsSandboxsOtherPrivatePort(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		const page, allow, credentials = "https://3000-web.mesh.test", "Access-Control-Allow-Origin", "Access-Control-Allow-Credentials"
		app := m.worker.serve(setsHeader)
		m.publish("web", 0, private("secret"), row{"ports": strings.Replace(ports(app, ""), "]", ", 3000]", 1)})
		m.publish("evil", 1)
		m.preflight(urlOf("web"), page).wantLeave(page, "true")
		m.preflight(urlOf("web"), urlOf("evil")).wantLeave(urlOf("evil"))
		for _, policy := range []string{"*", page, "http://localhost:3000"} {
			m.post(urlOf("web"), "{}", "Origin", page, "Cookie", cookie+"secret", "Set", allow+": "+policy).
				wantBody("").wantHeader(allow, page).wantHeader(credentials, "true")
		}
		// Who may read the answer is still the app's to say.
		m.post(urlOf("web"), "{}", "Origin", page, "Cookie", cookie+"secret").wantBody("").wantHeader(allow)
		m.post(urlOf("web"), "{}", "Origin", urlOf("evil"), "X-Sandmesh-Token", "secret", "Set", allow+": *").wantHeader(allow, "*").wantHeader(credentials)
	})
}

func TestClearSiteDataClearsOnlyTheAppsOwnCookies(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(setsHeader), private("secret"))
		for sent, want := range map[string][]string{`"cookies"`: nil, `"cache", "cookies"`: {`"cache"`}, `"*"`: {`"cache", "storage"`}} {
			m.get(urlOf("web"), "Cookie", "sid=1; "+cookie+"secret", "Set", "Clear-Site-Data: "+sent, "Set", "Set-Cookie: sid=2").
				wantHeader("Clear-Site-Data", want...).wantHeader("Set-Cookie", "sid=; Path=/; Max-Age=0; Secure", "sid=2")
		}
		m.get(urlOf("web"), "Cookie", "sid=1; "+cookie+"secret", "Set", `Clear-Site-Data: "storage"`).
			wantHeader("Clear-Site-Data", `"storage"`).wantHeader("Set-Cookie")
	})
}

func TestALinkDoesNotReplaceACookieThatOutlastsIt(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(says("hi")), private("secret"))
		m.link("brief", "web", 3*time.Second)
		m.link("long", "web", time.Hour)
		for _, c := range []struct {
			held, shown string
			replaced    bool
		}{{"secret", "brief", false}, {"long", "brief", false}, {"brief", "long", true}, {"long", "secret", true}} {
			// The cookie is spared even where it does not count.
			for _, site := range []string{"same-origin", "cross-site"} {
				r := m.get(urlOf("web")+"?sandmesh_token="+c.shown, "Cookie", cookie+c.held, "Sec-Fetch-Site", site).wantBody("hi")
				if replaced := len(r.Cookies()) > 0; replaced != c.replaced {
					t.Errorf("%+v from %s: replaced: %t", c, site, replaced)
				}
			}
		}
	})
}

func TestBasicWorksLikeBearer(t *testing.T) {
	basic := func(pair string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(pair)) }
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(showsCredentials), private("secret"))
		m.publish("evil", 1)
		for _, pair := range []string{"x:secret", ":secret", "secret:"} {
			m.get(urlOf("web"), "Authorization", basic(pair)).wantBody("/[] [] [] []")
		}
		m.get(urlOf("web"), "Authorization", basic("x:wrong")).wantError(403, "token_invalid")
		m.get(urlOf("web"), "Authorization", basic("apps:own"), "X-Sandmesh-Token", "secret").wantBody("/[] [" + basic("apps:own") + "] [] []")
		m.get(urlOf("web"), "User-Agent", "git/2.39.5").wantHeader("Www-Authenticate", `Basic realm="sandmesh"`, `Bearer realm="sandmesh"`)

		// A browser that has been given a password sends it whichever page asks, as it does a cookie.
		m.post(urlOf("web"), "", "Authorization", basic("x:secret"), "Origin", urlOf("evil")).wantError(401, "token_required")
	})
}

func TestAnErrorPageSpeaksToTheVisitor(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", 9)
		r := m.get(urlOf("web"), "Sec-Fetch-Mode", "navigate").wantError(http.StatusBadGateway, "port_closed")
		for _, want := range []string{"<h1>This app is not running</h1>", "port_closed", r.Header.Get("X-Request-Id")} {
			if !strings.Contains(r.body, want) {
				t.Errorf("the page lacks %q:\n%s", want, r.body)
			}
		}
	})
}

// Chromium marks a WebSocket's handshake with Origin alone.
func TestTheCookieCountsForAPageThatAProxyHasRenamed(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(says("hi")), private("secret"))
		from := func(origin string) reply {
			return m.get(urlOf("web"), "X-Forwarded-Host", "web.preview.test", "Origin", origin, "Cookie", cookie+"secret")
		}
		from("https://web.preview.test").wantBody("hi")
		for _, other := range []string{"https://evil.preview.test", "https://web.preview.test:8443", "http://web.preview.test"} {
			from(other).wantError(401, "token_required")
		}
	}, trusting("10.0.0.1/32"))
}

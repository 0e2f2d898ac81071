package edge_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

const cookie = "__Host-sandmesh="

// showsCredentials is an app that answers with every place where a token could be.
func showsCredentials(w http.ResponseWriter, r *http.Request) {
	fmt.Fprint(w, r.RequestURI, r.Header["X-Sandmesh-Token"], r.Header["Authorization"], r.Header["Cookie"], r.Header["Referer"])
}

func TestAnyValidTokenAdmitsAndNoneReachesTheApp(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(showsCredentials), private("s3cret"))
		m.link("l1nk", "web", time.Hour)
		url := urlOf("web")
		for _, token := range []string{"s3cret", "l1nk"} {
			m.get(url, "X-Sandmesh-Token", token).wantBody("/[] [] [] []")
			m.get(url, "Authorization", "bearer "+token, "X-Sandmesh-Token", "wrong").wantBody("/[] [] [] []")
			m.get(url + "/?a=%2F;b&sandmesh_token=" + token + "&c").wantBody("/?a=%2F;b&c[] [] [] []")
			m.get(url, "Cookie", "a=1; "+cookie+token+"; b=2").wantBody("/[] [] [a=1; b=2] []")
			m.get(url, "Cookie", cookie+token, "Referer", url+"/?sandmesh_token="+token).wantBody("/[] [] [] [" + url + "/]")
			m.get(url, "X-Sandmesh-Token", token, "Authorization", "Bearer apps-own").wantBody("/[] [Bearer apps-own] [] []")
		}
		m.get(url).wantError(401, "token_required").wantHeader("Www-Authenticate", `Bearer realm="sandmesh"`)
		m.get(url, "X-Sandmesh-Token", "wrong").wantError(403, "token_invalid")
		m.get(url, "X-Sandmesh-Token", hash("s3cret")).wantError(403, "token_invalid")

		m.sql("UPDATE sandboxes SET access = 'public'")
		m.get(url+"?sandmesh_token=x", "Authorization", "Bearer s3cret", "X-Sandmesh-Token", "x", "Cookie", cookie+"x").wantBody("/[] [] [] []")
		m.sql("UPDATE sandboxes SET access = 'private', token_sha256 = NULL")
		m.get(url, "X-Sandmesh-Token", "").wantError(401, "token_required")
		m.get(url, "X-Sandmesh-Token", "s3cret").wantError(403, "token_invalid")
	})
}

func TestAPrivateSandboxTellsAStrangerNothing(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", 0, private("secret"), row{"state": "paused", "wake": 1, "ports": `[80, {"port": 5432, "protocol": "tcp"}]`})
		for _, port := range []string{"80", "81", "5432"} {
			m.get("https://"+port+"-web.mesh.test").wantError(401, "token_required")
			m.do(m.client2, m.request("GET", "https://"+port+"-web.mesh.test", nil, "X-Sandmesh-Token", "x")).wantError(403, "token_invalid")
		}
		m.get("https://81-web.mesh.test", "X-Sandmesh-Token", "secret").wantError(404, "port_not_published")
		if wakes := m.node.wakeRequests(); len(wakes) > 0 {
			t.Errorf("it was woken by %v", wakes)
		}
	})
}

func TestEachPortHasItsOwnAccess(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		app := m.worker.serve(says("hi"))
		m.publish("web", 0, private("secret"), row{"ports": fmt.Sprintf(`[{"port": 80, "target_port": %d, "access": "public"}, {"port": 81, "target_port": %[1]d}]`, app)})
		m.get(urlOf("web")).wantBody("hi")
		m.get("https://81-web.mesh.test").wantError(401, "token_required")
	})
}

func TestALinkOpensOnePortOfOneLifeForAWhile(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		app := m.worker.serve(says("hi"))
		both := row{"ports": fmt.Sprintf(`[{"port": 80, "target_port": %d}, {"port": 81, "target_port": %[1]d}]`, app)}
		m.publish("web", 0, private("secret"), both)
		m.publish("other", 1, private("secret2"))
		m.link("l1nk", "web", time.Minute)
		m.get(urlOf("l1nk")).wantBody("hi")
		m.get("https://81-l1nk.mesh.test").wantError(403, "token_invalid")
		m.get("https://81-web.mesh.test?sandmesh_token=l1nk").wantError(403, "token_invalid")
		m.get(urlOf("other")+"?sandmesh_token=l1nk").wantError(403, "token_invalid")
		m.get(urlOf("secret")).wantError(404, "unknown_sandbox")

		time.Sleep(time.Minute)
		m.get(urlOf("l1nk")).wantError(403, "link_expired")
		m.get(urlOf("web")+"?sandmesh_token=l1nk").wantError(403, "link_expired")

		m.link("second", "web", time.Hour)
		m.get(urlOf("second")).wantBody("hi")
		m.sql("DELETE FROM sandboxes WHERE id = 'web'")
		m.publish("web", 0, private("secret"), both)
		m.get(urlOf("web")+"?sandmesh_token=second").wantError(403, "token_invalid")
	})
}

func TestAFreshLinkReplacesAnOutdatedCookie(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(says("hi")), private("secret"))
		m.link("fresh", "web", time.Hour)
		const set = cookie + "fresh; Path=/; Max-Age=34560000; HttpOnly; Secure; SameSite=None; Partitioned"
		page := []string{"Sec-Fetch-Mode", "navigate", "Sec-Fetch-Dest", "document", "Sec-Fetch-Site", "cross-site"}

		r := m.get(urlOf("web")+"//evil.test/?a&sandmesh_token=fresh", append(page, "Cookie", cookie+"outdated")...)
		r.wantHeader("Set-Cookie", set).wantHeader("Location", urlOf("web")+"//evil.test/?a")
		if r.StatusCode != http.StatusFound {
			t.Errorf("the status is %d", r.StatusCode)
		}
		m.get(urlOf("web"), append(page, "Cookie", cookie+"fresh")...).wantBody("hi")
		// A script is not redirected, and a wrong token does not replace a good cookie.
		m.get(urlOf("web")+"?sandmesh_token=fresh").wantBody("hi").wantHeader("Set-Cookie", set).wantHeader("Cache-Control", "no-store")
		m.get(urlOf("web")+"?sandmesh_token=wrong", "Cookie", cookie+"fresh").wantBody("hi").wantHeader("Set-Cookie")
	})
}

func TestTheCookieCountsOnlyForPagesThatMayUseTheSandbox(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.sql(`UPDATE domains SET origins = '["https://ide.test"]'`)
		m.publish("web", m.worker.serve(says("hi")), private("secret"))
		m.publish("evil", 1)
		for _, c := range []struct {
			counts          bool
			method, headers string
		}{
			{true, "GET", ""},
			{true, "GET", "Sec-Fetch-Site cross-site Sec-Fetch-Mode navigate Sec-Fetch-Dest document"},
			{true, "POST", "Sec-Fetch-Site same-origin"},
			{true, "GET", "Origin https://80-web.mesh.test"},
			{true, "POST", "Sec-Fetch-Site same-site Origin https://3000-web.mesh.test:8443"},
			{true, "POST", "Sec-Fetch-Site cross-site Origin https://ide.test"},
			{true, "GET", "Sec-Fetch-Site cross-site Sec-Fetch-Mode navigate Sec-Fetch-Dest iframe Referer https://ide.test/project"},
			{false, "GET", "Origin https://80-evil.mesh.test"},
			{false, "GET", "Origin http://80-web.mesh.test"},
			{false, "GET", "Origin null Referer https://ide.test/"},
			{false, "GET", "Origin http://ide.test"},
			{false, "GET", "Origin https://ide.test.evil.test"},
			{false, "GET", "Sec-Fetch-Site same-site Sec-Fetch-Mode no-cors Sec-Fetch-Dest script"},
			{false, "GET", "Sec-Fetch-Site same-site Sec-Fetch-Mode navigate Sec-Fetch-Dest iframe Referer https://80-evil.mesh.test/"},
			{false, "POST", "Sec-Fetch-Site same-site Sec-Fetch-Mode navigate Sec-Fetch-Dest document Origin https://80-evil.mesh.test"},
		} {
			r := m.do(m.client, m.request(c.method, urlOf("web"), nil, append(strings.Fields(c.headers), "Cookie", cookie+"secret")...))
			if want := map[bool]int{true: 200, false: 401}[c.counts]; r.StatusCode != want {
				t.Errorf("%s with %s: got %d, want %d", c.method, c.headers, r.StatusCode, want)
			}
		}
	})
}

func TestAnAppCannotSetTheMeshsCookie(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("evil", m.worker.serve(func(w http.ResponseWriter, _ *http.Request) {
			w.Header()["Set-Cookie"] = []string{cookie + "x; Domain=mesh.test", "=" + cookie + "x", "__host-SANDMESH =x", "own=1"}
		}))
		m.get(urlOf("evil")).wantHeader("Set-Cookie", "own=1")
	})
}

func TestALookalikeCookieIsNotTheMeshs(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(showsHeader), private("secret"))
		// A sibling's script can set these for the whole domain, and have them sent first.
		for _, space := range []string{"\u2000", "\u0085", "\u00a0"} {
			m.get(urlOf("web"), "Cookie", space+cookie+"secret").wantError(401, "token_required")
			planted := strings.Repeat(space+cookie+"x; ", 8)
			m.get(urlOf("web")+"/Cookie", "Cookie", planted+cookie+"secret").wantBody(strings.TrimSuffix(planted, "; "))
		}
	})
}

func (m *mesh) preflight(url, origin string) reply {
	m.t.Helper()
	return m.do(m.client, m.request("OPTIONS", url, nil,
		"Origin", origin, "Access-Control-Request-Method", "PUT", "Access-Control-Request-Headers", "x-sandmesh-token"))
}

func (r reply) wantLeave(origin string, credentials ...string) {
	r.t.Helper()
	r.wantError(http.StatusNoContent, "").wantHeader("Access-Control-Allow-Origin", origin).wantHeader("Access-Control-Allow-Credentials", credentials...).
		wantHeader("Access-Control-Allow-Methods", "PUT").wantHeader("Access-Control-Allow-Headers", "x-sandmesh-token")
}

func TestAPreflightToAPrivatePortNeitherWakesNorReachesTheApp(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.sql(`UPDATE domains SET origins = '["https://ide.test"]'`)
		var reached atomic.Int32
		app := m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
			reached.Add(1)
			if r.URL.Path == "/own" {
				w.Header().Set("Access-Control-Allow-Origin", "https://own.test")
			}
		})
		m.publish("web", app, private("secret"), row{"state": "paused", "wake": 1})
		m.preflight(urlOf("web"), "https://any.test").wantLeave("https://any.test")
		m.preflight(urlOf("web")+"?sandmesh_token=secret", "https://ide.test").wantLeave("https://ide.test", "true")
		if reached.Load() != 0 || len(m.node.wakeRequests()) != 0 {
			t.Errorf("the app was reached %d times, with the wake requests %v", reached.Load(), m.node.wakeRequests())
		}

		m.sql("UPDATE sandboxes SET state = 'running'")
		call := func(path, origin string) reply {
			return m.get(urlOf("web")+path, "Origin", origin, "X-Sandmesh-Token", "secret").wantBody("")
		}
		call("/", "https://ide.test").wantHeader("Access-Control-Allow-Origin", "https://ide.test").wantHeader("Access-Control-Allow-Credentials", "true")
		call("/own", "https://ide.test").wantHeader("Access-Control-Allow-Origin", "https://own.test")
		call("/", "https://any.test").wantHeader("Access-Control-Allow-Origin")

		m.sql("UPDATE sandboxes SET access = 'public'")
		m.preflight(urlOf("web")+"/own", "https://any.test").wantBody("").wantHeader("Access-Control-Allow-Origin", "https://own.test")
	})
}

func TestAScriptOfAnotherOriginCanReadAnError(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.sql(`UPDATE domains SET origins = '["https://ide.test"]'`)
		m.publish("asleep", 1, row{"state": "paused"})
		for _, id := range []string{"asleep", "deleted"} {
			m.preflight(urlOf(id), "https://any.test").wantLeave("https://any.test")
			m.get(urlOf(id), "Origin", "https://any.test").wantHeader("Access-Control-Allow-Origin", "*").
				wantHeader("Access-Control-Expose-Headers", "X-Sandmesh-Error, X-Request-Id, X-Sandmesh-Edge")
			m.get(urlOf(id), "Origin", "https://ide.test").wantHeader("Access-Control-Allow-Origin", "https://ide.test").
				wantHeader("Access-Control-Allow-Credentials", "true")
		}
	})
}

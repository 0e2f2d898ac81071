package edge_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/netip"
	neturl "net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/sandmesh/sandmesh/edge"
)

// Every story here runs on a mesh that serves all the dialects at once, each as <dialect>.test.
var foreignDialects = []string{"e2b", "daytona", "tensorlake", "fly"}

func speakingDialects(t *testing.T, story func(t *testing.T, m *mesh), options ...option) {
	t.Helper()
	simulate(t, func(t *testing.T, m *mesh) {
		for _, name := range foreignDialects {
			m.sql("INSERT INTO domains (name, dialect) VALUES (?, ?)", name+".test", name)
		}
		story(t, m)
	}, options...)
}

// A sighting is a request as an app saw it.
type sighting struct {
	App          string // <port>-<id>
	Host, Target string
	Header       http.Header
}

// under publishes a sandbox in a domain, with an app on each port that reports what it sees.
func (m *mesh) under(domain, id string, numbers []int, rows ...row) {
	m.t.Helper()
	var entries []string
	for _, number := range numbers {
		app := m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
			if origin := r.URL.Query().Get("allow"); origin != "" {
				w.Header().Set("Access-Control-Allow-Origin", origin)
			}
			if location := r.URL.Query().Get("to"); location != "" {
				w.Header().Set("Location", location)
			}
			_ = json.NewEncoder(w).Encode(sighting{fmt.Sprintf("%d-%s", number, id), r.Host, r.RequestURI, r.Header})
		})
		entries = append(entries, fmt.Sprintf(`{"port": %d, "target_port": %d}`, number, app))
	}
	m.publish(id, 0, append([]row{{"domain": domain, "ports": "[" + strings.Join(entries, ",") + "]"}}, rows...)...)
}

// reaches expects the answer of one app, named <port>-<id>.
func (r reply) reaches(app string) (seen sighting) {
	r.t.Helper()
	if err := json.Unmarshal([]byte(r.body), &seen); err != nil || seen.App != app {
		r.t.Errorf("got %d %.300q, want the app %s", r.StatusCode, r.body, app)
	}
	return seen
}

func (s sighting) want(t *testing.T, host, target string, headers ...string) {
	t.Helper()
	if s.Host != host || s.Target != target {
		t.Errorf("the app saw %s %s, want %s %s", s.Host, s.Target, host, target)
	}
	for pair := range slices.Chunk(headers, 2) {
		if got := strings.Join(s.Header.Values(pair[0]), ", "); got != pair[1] {
			t.Errorf("the app saw %s: %q, want %q", pair[0], got, pair[1])
		}
	}
}

// wantFields expects a JSON object with exactly these fields. A value of "*" stands for any but the empty one.
func (r reply) wantFields(want map[string]string) {
	r.t.Helper()
	var fields map[string]json.RawMessage
	_ = json.Unmarshal([]byte(r.body), &fields) // then there are none
	if !maps.EqualFunc(fields, want, func(got json.RawMessage, want string) bool {
		return string(got) == want || (want == "*" && string(got) != `""`)
	}) {
		r.t.Errorf("the body is %s, want %v", r.body, want)
	}
}

func (m *mesh) linkTo(token, id string, port int, ttl time.Duration) {
	m.sql("INSERT INTO links (token_sha256, sandbox, port, expires) VALUES (?, ?, ?, ?)", hash(token), id, port, time.Now().Add(ttl).UnixMilli())
}

// tunnelTo opens a WebSocket, or returns the refusal.
func (m *mesh) tunnelTo(url, subprotocol string, headers ...string) (*websocket.Conn, reply) {
	m.t.Helper()
	options := &websocket.DialOptions{HTTPClient: m.client, HTTPHeader: m.request("GET", url, nil, headers...).Header, Subprotocols: strings.Fields(subprotocol)}
	ws, response, err := websocket.Dial(m.t.Context(), url, options)
	if err == nil {
		m.t.Cleanup(func() { _ = ws.CloseNow() })
		return ws, reply{Response: response, t: m.t}
	}
	if response != nil {
		err = nil
	}
	return nil, m.read(response, err)
}

func TestDaytonaHostsAndToolbox(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		const id = "7cd11133-96c1-4cc8-9baa-c757b8f8c916"
		m.under("daytona.test", id, []int{3000, 2280}, private("secret"))
		m.get("https://3000-"+id+".daytona.test/a", "X-Daytona-Preview-Token", "secret").reaches("3000-"+id).
			want(t, "localhost:3000", "/a", "X-Forwarded-Host", "3000-"+id+".daytona.test", "X-Daytona-Preview-Token", "")

		for rest, target := range map[string]string{"/files/a%2Fb//..?path=/x;y": "/files/a%2Fb//..?path=/x;y", "": "/", "?q": "/?q"} {
			m.get("https://daytona.test/toolbox/"+id+rest, "Authorization", "Bearer secret").reaches("2280-"+id).
				want(t, "localhost:2280", target, "Authorization", "")
		}
		m.get("https://daytona.test/toolbox/"+id+"/files").wantError(401, "token_required")
		m.get("https://daytona.test/toolbox/").wantError(400, "bad_host")
		m.get("https://3000-"+id+".daytona.test/toolbox/other/x", "Authorization", "Bearer secret").reaches("3000-" + id)

		for sent, public := range map[string]string{
			"/files/":                      "/toolbox/" + id + "/files/",
			"http://localhost:2280/files/": "https://daytona.test/toolbox/" + id + "/files/",
			"files/":                       "files/",
			"//site.example/":              "//site.example/",
		} {
			m.get("https://daytona.test/toolbox/"+id+"/?to="+sent, "Authorization", "Bearer secret").wantHeader("Location", public)
		}

		// All toolboxes are one origin, so a cookie there would serve every sandbox's pages.
		m.get("https://daytona.test/toolbox/" + id + "/?DAYTONA_SANDBOX_AUTH_KEY=secret").wantHeader("Set-Cookie").reaches("2280-" + id)
		cookie := m.get("https://3000-" + id + ".daytona.test/?DAYTONA_SANDBOX_AUTH_KEY=secret").Cookies()[0]
		m.get("https://daytona.test/toolbox/"+id+"/", "Cookie", cookie.Name+"="+cookie.Value).wantError(401, "token_required")
	})
}

func TestDaytonaTokensAndLinks(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		const url = "https://3000-box.daytona.test"
		m.under("daytona.test", "box", []int{3000, 3001}, private("secret"))
		m.get(url).wantError(401, "token_required")
		m.get(url, "X-Daytona-Preview-Token", "wrong").wantError(401, "token_invalid")
		m.get(url, "Authorization", "Bearer secret").reaches("3000-box")

		byQuery := m.get(url + "/?a=1&DAYTONA_SANDBOX_AUTH_KEY=secret")
		byQuery.reaches("3000-box").want(t, "localhost:3000", "/?a=1")
		cookie := byQuery.Cookies()[0]
		if cookie.MaxAge != 3600 {
			t.Errorf("the cookie lasts %d s, want an hour", cookie.MaxAge)
		}
		m.get(url, "Cookie", cookie.Name+"="+cookie.Value).reaches("3000-box")

		m.linkTo("a1b2c3d4e5f6g7h8", "box", 3000, time.Minute)
		m.get("https://3000-a1b2c3d4e5f6g7h8.daytona.test").reaches("3000-box")
		m.get("https://3001-a1b2c3d4e5f6g7h8.daytona.test").wantError(401, "token_invalid")
		time.Sleep(time.Minute)
		m.get("https://3000-a1b2c3d4e5f6g7h8.daytona.test").wantError(401, "link_expired")
	})
}

func TestDaytonaReservedPortsNeedTheToken(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		m.under("daytona.test", "box", []int{3000, 22222, 2280, 33333}, row{"token_sha256": hash("secret")})
		m.get("https://3000-box.daytona.test").reaches("3000-box")
		for _, port := range []int{22222, 2280, 33333} {
			app, link := fmt.Sprintf("%d-box", port), fmt.Sprintf("link%012d", port)
			m.linkTo(link, "box", port, time.Hour)
			m.get("https://"+app+".daytona.test").wantError(401, "token_required")
			m.get("https://"+app+".daytona.test", "X-Daytona-Preview-Token", link).wantError(401, "token_invalid")
			m.get(fmt.Sprintf("https://%d-%s.daytona.test", port, link)).wantError(401, "token_invalid")
			m.get("https://"+app+".daytona.test", "X-Daytona-Preview-Token", "secret").reaches(app)
		}
	})
}

func TestDaytonaErrors(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		m.under("daytona.test", "box", []int{3000}, row{"state": "paused"})
		m.post("https://3000-box.daytona.test/a/b?DAYTONA_SANDBOX_AUTH_KEY=x", "").wantError(400, "paused").wantFields(map[string]string{
			"statusCode": "400", "message": "*", "code": `"PAUSED"`, "path": `"/a/b"`, "method": `"POST"`,
			"timestamp": `"` + time.Now().UTC().Format(time.RFC3339) + `"`,
		})
		m.get("https://3000-gone.daytona.test").wantError(404, "unknown_sandbox")
	})
}

func TestDaytonaAnswersCORSUnlessToldNotTo(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		const url, site, allow = "https://3000-box.daytona.test", "https://site.example", "Access-Control-Allow-Origin"
		m.under("daytona.test", "box", []int{3000})
		preflight := func(headers ...string) reply {
			return m.do(m.client, m.request("OPTIONS", url, nil, append(headers, "Origin", site, "Access-Control-Request-Method", "PUT")...))
		}
		if r := preflight(); r.StatusCode != http.StatusNoContent || r.Header.Get(allow) == "" {
			t.Errorf("the preflight got %d %v", r.StatusCode, r.Header)
		}
		if r := m.get(url, "Origin", site).wantHeader("Access-Control-Allow-Credentials"); len(r.Header.Values(allow)) != 1 {
			t.Errorf("the response allows %q", r.Header.Values(allow))
		}
		m.get(url+"/?allow=https://own.example", "Origin", site).wantHeader(allow, "https://own.example")

		preflight("X-Daytona-Disable-CORS", "true").wantHeader(allow).reaches("3000-box")
		m.get(url, "Origin", site, "X-Daytona-Disable-CORS", "true").wantHeader(allow).reaches("3000-box")
	})
}

func TestDaytonaBehindACustomersProxy(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		m.under("daytona.test", "box", []int{3000})
		m.get("https://3000-box.daytona.test", "X-Forwarded-Host", "preview.example").reaches("3000-box").
			want(t, "localhost:3000", "/", "X-Forwarded-Host", "preview.example")
	}, func(_ *mesh, cfg *edge.Config) {
		cfg.TrustedProxies = []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}
	})
}

func TestTensorlakeHostsAndTokens(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		const id = "12345678-96c1-4cc8-9baa-c757b8f8c916"
		bearer := []string{"Authorization", "Bearer secret"}
		m.under("tensorlake.test", id, []int{3000, 9501}, row{"token_sha256": hash("secret")})
		m.get("https://3000-"+id+".tensorlake.test").reaches("3000-"+id).want(t, "3000-"+id+".tensorlake.test", "/")
		for _, host := range []string{id + ".tensorlake.test", "9501-" + id + ".tensorlake.test", "tensorlake.test"} {
			routed := []string{"X-Tensorlake-Sandbox-Id", id}
			m.get("https://"+host, routed...).wantError(401, "token_required").wantFields(map[string]string{"error": "*"})
			m.get("https://"+host, append(routed, "Authorization", "Bearer wrong")...).wantError(403, "token_invalid")
			m.get("https://"+host, append(routed, bearer...)...).reaches("9501-"+id).want(t, host, "/", "Authorization", "")
		}
		m.get("https://tensorlake.test", bearer...).wantError(400, "bad_host")
		m.get("https://other.tensorlake.test", append(bearer, "X-Tensorlake-Sandbox-Id", id)...).wantError(404, "unknown_sandbox")
	})
}

func TestTensorlakeTunnelsTCPOverWebSocket(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		const tunnel = "/api/v1/tunnels/tcp?port="
		echo := m.worker.serveConns(func(conn net.Conn) { _, _ = io.Copy(conn, conn) })
		m.publish("box", echo, row{"domain": "tensorlake.test", "token_sha256": hash("secret")})
		for _, host := range []string{"box.tensorlake.test", "tensorlake.test"} {
			ws, refusal := m.tunnelTo("https://"+host+tunnel+"80", "", "Authorization", "Bearer secret", "X-Tensorlake-Sandbox-Id", "box")
			if ws == nil {
				t.Fatalf("%s: %d %s", host, refusal.StatusCode, refusal.body)
			}
			m.ok(ws.Write(t.Context(), websocket.MessageBinary, []byte("\x00raw")))
			if kind, got, err := ws.Read(t.Context()); kind != websocket.MessageBinary || string(got) != "\x00raw" {
				t.Errorf("%s: the echo is %q, %v", host, got, err)
			}
		}
		_, refusal := m.tunnelTo("https://box.tensorlake.test"+tunnel+"80", "")
		refusal.wantError(401, "token_required")
		_, refusal = m.tunnelTo("https://box.tensorlake.test"+tunnel+"81", "", "Authorization", "Bearer secret")
		refusal.wantError(404, "port_not_published")
		m.get("https://box.tensorlake.test"+tunnel+"http", "Authorization", "Bearer secret").wantError(400, "bad_host")

		m.under("tensorlake.test", "web", []int{3000})
		m.get("https://3000-web.tensorlake.test" + tunnel + "80").reaches("3000-web")
	})
}

func TestFlyHostsAndHeaders(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		m.under("fly.test", "2048-game", []int{5000, 3000}, row{"app": "arcade"})
		r := m.get("https://2048-game.fly.test", "Fly-Client-IP", "192.0.2.1", "Fly-Region", "forged")
		r.reaches("5000-2048-game").want(t, "2048-game.fly.test", "/",
			"Fly-Client-IP", "10.0.0.1", "Fly-Region", "ams", "Fly-Request-Id", r.Header.Get("X-Request-Id"), "X-Forwarded-For", "10.0.0.1")
		m.get("https://2048-game.fly.test", "Fly_Client_IP", "192.0.2.1", "Fly-Request_Id", "forged", "Fly_Other", "kept").reaches("5000-2048-game").
			want(t, "2048-game.fly.test", "/", "Fly_Client_IP", "", "Fly-Request_Id", "", "Fly_Other", "kept")
		m.get("https://arcade.fly.test", "Fly-Forwarded-Port", "1", "Fly_Forwarded_SSL", "off").reaches("5000-2048-game").want(t, "arcade.fly.test", "/",
			"Fly-Forwarded-Port", "443", "Fly_Forwarded_SSL", "", "X-Forwarded-Port", "443", "X-Forwarded-SSL", "on")
		m.get("https://arcade.fly.test").reaches("5000-2048-game")
		m.get("https://3000-arcade.fly.test").reaches("3000-2048-game")
		m.get("https://gone.fly.test").wantError(404, "unknown_sandbox").wantFields(map[string]string{"error": "*"})

		l, _ := m.listen(m.worker.net, loopback, 8080)
		m.worker.serveOn(l, &http.Server{Handler: says("8080")})
		m.publish("plain", 0, private("secret"), row{"domain": "fly.test", "ports": "[]", "all_ports": 1})
		m.get("https://plain.fly.test").wantError(401, "token_required")
		m.get("https://plain.fly.test", "Authorization", "Bearer secret").wantBody("8080")
	})
}

func TestUnderFlyNoLinkTakesTheURLOfAnothersPort(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		m.under("fly.test", "web", []int{80, 3000})
		m.under("fly.test", "other", []int{80})
		m.link("3000-web", "other", time.Hour)
		m.link("3000-free", "other", time.Hour)
		m.get("https://3000-web.fly.test").reaches("3000-web")
		m.get("https://3000-free.fly.test").reaches("80-other")
	})
}

func TestFlyHeadersChooseAReplica(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		far := m.addWorker("w2", "sjc")
		m.node.setRTT("w1", time.Millisecond)
		m.node.setRTT("w2", 100*time.Millisecond)
		m.publish("near", m.worker.serve(says("near")), row{"domain": "fly.test", "app": "shop"})
		m.publish("far", far.serve(says("far")), row{"domain": "fly.test", "app": "shop", "worker": "w2"})
		m.publish("stranger", m.worker.serve(says("stranger")), row{"domain": "fly.test"})
		const url = "https://shop.fly.test"
		m.get(url).wantBody("near")
		prefer := map[string]string{"fly-prefer-region": "sjc", "fly-prefer-instance-id": "far"}
		force := map[string]string{"fly-force-region": "sjc", "fly-force-instance-id": "far"}
		for _, headers := range []map[string]string{prefer, force} {
			for name, value := range headers {
				m.get(url, name, value).wantBody("far")
			}
		}
		m.get(url, "fly-prefer-instance-id", "stranger").wantBody("near")
		m.get(url, "fly-force-instance-id", "stranger").wantError(404, "unknown_sandbox")
		for name, value := range force {
			m.get("https://far.fly.test", name, value).wantBody("far")
			m.get("https://near.fly.test", name, value).wantError(404, "unknown_sandbox")
		}

		far.stop()
		for name, value := range prefer {
			m.get(url, name, value).wantBody("near")
		}
		for name, value := range force {
			m.get(url, name, value).wantError(503, "worker_unreachable")
		}
	})
}

func TestNoDialectOpensADoorInAnother(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		all := append([]string{"mesh"}, foreignDialects...)
		for _, home := range all {
			m.under(home+".test", home, []int{3000, 2280, 9501, 49983}, private("secret"), row{"app": home + "app"})
			m.linkTo(home+"link", home, 3000, time.Hour)
		}
		for _, home := range all {
			token := []string{"X-Sandmesh-Token", "secret"}
			m.get("https://3000-"+home+"."+home+".test", token...).reaches("3000-" + home)

			routed := append(token, "E2b-Sandbox-Id", home, "E2b-Sandbox-Port", "3000", "X-Tensorlake-Sandbox-Id", home)
			addresses := map[string]string{"sandbox.e2b.test": "e2b", "localhost": "e2b", "tensorlake.test": "tensorlake", "daytona.test/toolbox/" + home: "daytona"}
			for _, other := range all {
				for _, name := range []string{home, home + "app", home + "link"} {
					addresses["3000-"+name+"."+other+".test"] = other
				}
			}
			addresses[home+".fly.test"], addresses[home+".tensorlake.test"] = "fly", "tensorlake"
			for address, owner := range addresses {
				want := "unknown_sandbox"
				if owner == home {
					want = ""
				}
				m.get("https://"+address, routed...).wantHeader("X-Sandmesh-Error", strings.Fields(want)...)
			}

			// Another platform's spelling of a token means nothing here.
			for _, c := range []struct{ owner, port, query, header string }{
				{owner: "e2b", port: "49983", header: "X-Access-Token"},
				{owner: "e2b", header: "E2b-Traffic-Access-Token"},
				{owner: "daytona", header: "X-Daytona-Preview-Token"},
				{owner: "daytona", query: "DAYTONA_SANDBOX_AUTH_KEY=secret"},
			} {
				r := m.get("https://"+cmp.Or(c.port, "3000")+"-"+home+"."+home+".test/?"+c.query, cmp.Or(c.header, "X-Other"), "secret")
				if (r.StatusCode == http.StatusOK) != (c.owner == home) {
					t.Errorf("%+v under %s: %d", c, home, r.StatusCode)
				}
			}
		}
	})
}

func TestANameUnderOneDomainHidesNothingUnderAnother(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		m.under("fly.test", "box", []int{3000, 3001}, row{"app": "shop"})
		m.sql("INSERT INTO hosts (name, sandbox, port) VALUES ('www.fly.test', 'box', 3000)")
		for _, name := range []string{"3001-box", "shop", "www"} {
			m.under("daytona.test", name, []int{3000}, row{"app": name})
		}
		m.get("https://3001-box.fly.test").reaches("3001-box")
		m.get("https://shop.fly.test").reaches("3000-box")
		m.get("https://www.fly.test").reaches("3000-box")

		steps := m.edge.Explain(t.Context(), must(neturl.Parse("https://3000-box.daytona.test"))).Steps
		if got := steps[len(steps)-1].Detail; got != "box is served only under fly.test" {
			t.Errorf("explain says %q", got)
		}
	})
}

func TestRoutingWithoutAPortReachesNoUnpublishedOne(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		m.under("daytona.test", "dy", []int{3000}, private("secret"))
		m.under("tensorlake.test", "tl", []int{3000}, private("secret"))
		m.publish("fl", 0, private("secret"), row{"domain": "fly.test", "ports": "[]"})
		for _, address := range []string{"daytona.test/toolbox/dy/", "tensorlake.test", "tl.tensorlake.test", "fl.fly.test"} {
			m.get("https://"+address, "X-Tensorlake-Sandbox-Id", "tl").wantError(401, "token_required")
			m.get("https://"+address, "X-Tensorlake-Sandbox-Id", "tl", "Authorization", "Bearer secret").wantError(404, "port_not_published")
		}
	})
}

func TestLinksAndCustomHostsWorkInEveryDialect(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		for name, refusal := range map[string]int{"e2b": 403, "daytona": 401, "tensorlake": 401, "fly": 401} {
			app, link, custom := "3000-"+name, name+"link", name+".example"
			m.under(name+".test", name, []int{3000}, private("secret"))
			m.linkTo(link, name, 3000, time.Hour)
			m.get("https://" + app + "." + name + ".test/?sandmesh_token=" + link).reaches(app)
			m.get("https://3000-" + link + "." + name + ".test").reaches(app)

			m.sql("INSERT INTO hosts (name, sandbox, port) VALUES (?, ?, 3000)", custom, name)
			m.get(urlOf("any"), "Host", custom).wantError(refusal, "token_required")
			m.get(urlOf("any"), "Host", custom, "X-Sandmesh-Token", "secret").reaches(app)
		}
		m.get(urlOf("any"), "Host", "daytona.example", "X-Daytona-Preview-Token", "secret").reaches("3000-daytona").
			want(t, "localhost:3000", "/", "X-Forwarded-Host", "daytona.example")
	})
}

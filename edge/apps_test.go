package edge_test

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/edge"
)

func TestAnIrregularResponseIsServedOnATunnelThatIsNotUsedAgain(t *testing.T) {
	answers := map[string]string{
		"/two-framings": "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
		"/two-spaces":   "HTTP/1.1  200  OK\r\nContent-Length: 2\r\n\r\nok",
		"/bare-lf":      "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\nok\n0\n\n",
		"/no-colon":     "HTTP/1.1 200 OK\r\nno colon\r\nContent-Length: 2\r\n\r\nok",
	}
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serveConns(scripted(func(conn net.Conn, path string) bool {
			_, err := io.WriteString(conn, answers[path])
			return err == nil
		})))
		for path := range answers {
			for _, client := range []*http.Client{m.client, m.client2} {
				m.do(client, m.request("GET", urlOf("web")+path, nil)).wantBody("ok")
				if m.edge.metric("idle_tunnels", "") != 0 {
					t.Errorf("%s: the tunnel is kept", path)
				}
			}
		}
	})
}

// showsHead is an app that answers with the head of the request, as it arrived.
func showsHead(conn net.Conn) {
	for in := bufio.NewReader(conn); ; {
		head, err := readHead(in)
		if err != nil {
			return
		}
		fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", len(head), head)
	}
}

func readHead(in *bufio.Reader) (head string, err error) {
	for err == nil && !strings.HasSuffix(head, "\r\n\r\n") {
		var line string
		line, err = in.ReadString('\n')
		head += line
	}
	return head, err
}

func TestAPathWithABrokenEscapeReachesTheApp(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serveConns(showsHead))
		for _, client := range []*http.Client{m.client, m.client2} {
			r := m.request("GET", urlOf("web"), nil, "X-My-Header", "1")
			r.URL.Opaque = "/paid/%orderId%"
			if head := m.do(client, r).body; !strings.HasPrefix(head, "GET /paid/%orderId% HTTP/1.1\r\nHost: ") || !strings.Contains(head, "\r\nX-My-Header: 1\r\n") {
				t.Errorf("the app got %q", head)
			}
		}
	})
}

func TestGRPCWebReachesAnHTTPSPortThatLacksHTTP2(t *testing.T) {
	m := onLoopback(t)
	app := httptest.NewTLSServer(says("hi"))
	defer app.Close()
	m.publish("web", 0, row{"ports": ports(netip.MustParseAddrPort(app.Listener.Addr().String()).Port(), `"protocol": "https"`)})
	for _, kind := range []string{"application/grpc-web", "application/grpc-web+proto", "application/grpc-web-text"} {
		m.do(m.client2, m.request("POST", urlOf("web"), strings.NewReader("call"), "Content-Type", kind)).wantBody("hi")
	}
}

func TestATCPPortOnAnotherHostsHTTP2ConnectionIsMisdirected(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("raw", 0, row{"ports": ports(1, `"protocol": "tcp"`)})
		m.publish("hidden", 0, private("secret"), row{"ports": ports(2, `"protocol": "tcp"`)})
		ask := func(host string, headers ...string) reply {
			return m.do(m.client2, m.request("GET", urlOf("web"), nil, append(headers, "Host", host)...))
		}
		ask(hostOf("raw")).wantError(421, "port_not_published")
		// A connection of their own would serve these no better.
		ask("81-raw.mesh.test").wantError(404, "port_not_published")
		ask(hostOf("hidden"), "X-Sandmesh-Token", "secret").wantError(404, "port_not_published")
	})
}

// setsHeader is an app that answers with the header that the request's Set names, with HOST filled in.
func setsHeader(w http.ResponseWriter, r *http.Request) {
	for _, line := range r.Header["Set"] {
		name, value, _ := strings.Cut(strings.ReplaceAll(line, "HOST", r.Host), ": ")
		w.Header().Add(name, value)
	}
}

func TestTheAppsOwnIdeaOfItsAddressNeverReachesTheVisitor(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		app := m.worker.serve(setsHeader)
		m.publish("web", 0, row{"ports": fmt.Sprintf(`[{"port": 80, "target_port": %d}, 443, 4444, {"port": 81, "target_port": 5555}, {"port": 5432, "protocol": "tcp"}]`, app)})
		const host = "80-web.mesh.test:8443"
		fill := strings.NewReplacer("APP", fmt.Sprint(app), "NAME", hostOf("web"), "PUBLIC", "https://"+host).Replace
		for sent, want := range map[string]string{
			"Location: http://NAME:APP/docs/":                      "PUBLIC/docs/",
			"Location: http://NAME/docs/":                          "PUBLIC/docs/",
			"Location: http://HOST/100%":                           "PUBLIC/100%",
			"Location: https://NAME:443/":                          "PUBLIC/",
			"Location: https://HOST":                               "PUBLIC",
			"Location: http://[::1]:APP/":                          "PUBLIC/",
			"Location: http://localhost:4444/a?b":                  "https://4444-web.mesh.test:8443/a?b",
			"Location: http://NAME:5555/":                          "https://81-web.mesh.test:8443/",
			"Location: http://localhost:5432/":                     "http://localhost:5432/",
			"Location: http://localhost:1455/callback":             "http://localhost:1455/callback",
			"Location: http://other.test:4444/":                    "http://other.test:4444/",
			"Location: http://localhost:4444@other.test/":          "http://localhost:4444@other.test/",
			"Content-Location: http://0.0.0.0:APP/a":               "PUBLIC/a",
			"Refresh: 3; URL='http://localhost:APP/next'":          "3; URL='PUBLIC/next'",
			"Link: <http://localhost:APP/?p=2>; rel=next, </a>; b": "<PUBLIC/?p=2>; rel=next, </a>; b",
		} {
			name, _, _ := strings.Cut(sent, ":")
			m.get(urlOf("web"), "Host", host, "Set", fill(sent)).wantHeader(name, fill(want))
		}
		m.get(urlOf("web"), "Set", `Alt-Svc: h3=":8080"`).wantHeader("Alt-Svc")
	})
}

func TestAnAppMayStillSendAPlainVisitorToHTTPS(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(setsHeader))
		m.get("http://"+hostOf("web"), "Set", "Location: https://HOST/").wantHeader("Location", urlOf("web")+"/")
	}, func(_ *mesh, cfg *edge.Config) { cfg.ServeHTTP = true })
}

func TestACookieStaysWithItsSandbox(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		app := m.worker.serve(setsHeader)
		m.publish("web", 0, row{"ports": ports(app, `"host": "inside.example:{port}"`)})
		m.publish("other", 1)
		m.sql(`INSERT INTO hosts (name, sandbox, port) VALUES ('www.own.example', 'web', 80), ('api.own.example', 'web', 80),
			('a.shared.example', 'web', 80), ('b.shared.example', 'other', 80)`)
		set := func(host, domain string) reply {
			return m.get(urlOf("web"), "Host", host, "Set", "Set-Cookie: a=1; "+domain+"; Path=/")
		}
		for _, domain := range []string{
			"Domain=mesh.test", "domain = .MESH.test", "Domain=test", "Domain=mesh.test.", "Domain=mesh%2etest", "Domain=ｍesh.test",
			"Domain=mesh.test; Domain=mesh.test", "Domain=localhost", "Domain=127.0.0.1", "Domain=inside.example",
		} {
			set(hostOf("web"), domain).wantHeader("Set-Cookie", "a=1; Path=/")
		}
		set("a.shared.example", "Domain=shared.example").wantHeader("Set-Cookie", "a=1; Path=/")
		set("www.own.example", "Domain=own.example").wantHeader("Set-Cookie", "a=1; Domain=own.example; Path=/")
		m.sql("UPDATE hosts SET sandbox = 'other' WHERE name = 'api.own.example'")
		set("www.own.example", "Domain=own.example").wantHeader("Set-Cookie", "a=1; Path=/")

		m.sql("INSERT INTO domains (name, dialect) VALUES ('e2b.test', 'e2b')")
		m.publish("box", app, row{"domain": "e2b.test"})
		m.get("https://sandbox.e2b.test", "E2b-Sandbox-Id", "box", "E2b-Sandbox-Port", "80", "Set", "Set-Cookie: a=1").wantBody("").wantHeader("Set-Cookie")
	})
}

func TestAPostNeverCrossesTheCloseOfAnIdleConnection(t *testing.T) {
	large := strings.Repeat("x", 100<<10)
	for _, protocol := range []string{"http", "h2c"} {
		for _, idle := range []time.Duration{time.Millisecond, 100 * time.Millisecond, 600 * time.Millisecond} {
			simulate(t, func(t *testing.T, m *mesh) {
				m.delay(20 * time.Millisecond)
				var posts, sent atomic.Int32
				l, port := m.listen(m.worker.net, loopback, 0)
				m.worker.serveOn(l, &http.Server{IdleTimeout: idle, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					posts.Add(1)
					body, _ := io.ReadAll(r.Body)
					fmt.Fprint(w, len(body))
				})})
				m.publish("web", 0, row{"ports": ports(port, `"protocol": "`+protocol+`"`)})
				// Before the app's close, across it on the wire, and after it.
				for wait := max(0, idle-70*time.Millisecond); wait < idle+30*time.Millisecond; wait += 13 * time.Millisecond {
					for _, body := range []string{"small", large} {
						m.post(urlOf("web"), body).wantBody(fmt.Sprint(len(body)))
						time.Sleep(wait)
						sent.Add(1)
					}
				}
				if posts.Load() != sent.Load() {
					t.Errorf("%s, idle for %s: the app got %d of %d POSTs", protocol, idle, posts.Load(), sent.Load())
				}
			})
		}
	}
}

func TestPostsShareATunnelOnceTheAppHasShownThatItWaits(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.delay(20 * time.Millisecond)
		m.publish("web", m.worker.serve(echoBody))
		for range 100 {
			m.post(urlOf("web"), "body").wantBody("body")
		}
		if n := m.edge.metric("tunnels_opened_total", ""); n > 6 {
			t.Errorf("%v tunnels were opened", n)
		}
	})
}

func TestBodiesThatNeverComeTimeOut(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.ReadAll(r.Body) }), row{"max_connections": 4})
		var answers []*bufio.Reader
		for _, framing := range []string{"Content-Length: 5", "Content-Length: 5000000", "Transfer-Encoding: chunked"} {
			_, in := m.send("web", "POST / HTTP/1.1\nHost: HOST\n"+framing+"\n\n")
			answers = append(answers, in)
		}
		body, send := io.Pipe()
		defer send.Close()
		answered := make(chan reply, 1)
		go func() { answered <- m.do(m.client2, m.request("POST", urlOf("web"), body)) }()
		time.Sleep(time.Second)
		m.get(urlOf("web")).wantError(429, "too_many_connections")

		for _, in := range answers {
			m.read(http.ReadResponse(in, nil)).wantError(408, "request_timeout")
		}
		(<-answered).wantError(408, "request_timeout")
		time.Sleep(time.Second) // for which net/http lingers over the app's broken connections
		m.get(urlOf("web")).wantBody("")
	})
}

func TestUnreadDownloadsFromAnH2CAppStayWithinTheBudget(t *testing.T) {
	const streams, budget = 100, 16 << 20
	simulate(t, func(t *testing.T, m *mesh) {
		var written atomic.Int64
		m.publish("web", 0, h2cPort(m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
			for piece := bytes.Repeat([]byte("x"), 16<<10); r.URL.Path == "/endless"; written.Add(int64(len(piece))) {
				if _, err := w.Write(piece); err != nil {
					return
				}
			}
		})))
		client := m.newClient(true)
		client.Transport.(*http.Transport).HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerStream: 64 << 10}
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		for range streams {
			defer must(client.Do(m.request("GET", urlOf("web")+"/endless", nil).WithContext(ctx))).Body.Close()
		}
		time.Sleep(time.Second)
		// What the client's own windows took is not the edge's to hold.
		if held := written.Load() - streams*64<<10; held > budget {
			t.Errorf("the edge has taken %d MiB", held>>20)
		}
		m.get(urlOf("web")).wantBody("")
	}, func(_ *mesh, cfg *edge.Config) { cfg.MaxMemory = budget })
}

func TestAProxyInFrontMaySayThatAWebSocketWasSecure(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(showsHeader))
		m.get("http://"+hostOf("web")+"/X-Forwarded-Proto", "X-Forwarded-Proto", "wss").wantBody("https")
		m.get("http://"+hostOf("web"), "X-Forwarded-Proto", "ws").wantHeader("Location", urlOf("web")+":"+portOf(m.edge.https)+"/")
	}, trusting("10.0.0.1/32"))
}

func portOf(addr string) string { return fmt.Sprint(netip.MustParseAddrPort(addr).Port()) }

func TestHTTP2CanBeTurnedOff(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		if got := m.dialTLS(hostOf("web"), "h2", "http/1.1").ConnectionState().NegotiatedProtocol; got != "http/1.1" {
			t.Errorf("the edge chose %q", got)
		}
	}, func(_ *mesh, cfg *edge.Config) { cfg.DisableHTTP2 = true })
}

func TestThePortsOriginRenamesOnlyTheSandboxsOwnPages(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", 0, row{"ports": ports(m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Access-Control-Allow-Origin", r.Header.Get("Origin"))
			fmt.Fprint(w, r.Header.Get("Origin"), " ", r.Referer())
		}), `"origin": "http://localhost:{port}"`)})
		m.get(urlOf("web"), "Origin", urlOf("web"), "Referer", urlOf("web")+"/page?a").
			wantBody("http://localhost:80 http://localhost:80/page?a").wantHeader("Access-Control-Allow-Origin", urlOf("web"))
		for _, other := range []string{urlOf("evil"), urlOf("web") + ".evil.test", "http://" + hostOf("web"), "null"} {
			m.get(urlOf("web"), "Origin", other, "Referer", other+"/").wantBody(other + " " + other + "/")
		}
	})
}

package edge_test

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge"
)

func TestOneRowServesAURLUntilItIsDeleted(t *testing.T) {
	m := onLoopback(t)
	m.get(urlOf("web")).wantError(404, "unknown_sandbox")
	m.publish("web", m.worker.serve(says("hello")))
	for _, client := range []*http.Client{m.client, m.client2} {
		r := m.do(client, m.request("GET", urlOf("web"), nil)).wantBody("hello").wantHeader("X-Sandmesh-Edge", "e1")
		if r.Header.Get("X-Request-Id") == "" {
			t.Error("the response has no request id")
		}
	}
	m.sql("DELETE FROM sandboxes")
	m.get(urlOf("web")).wantError(404, "unknown_sandbox")
	m.eventually("the pooled tunnel is closed", func() bool { return m.worker.Status().Tunnels == 0 })
}

func TestHostNames(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(says("web")))
		m.publish("one", m.worker.serve(says("replica")), row{"app": "shop"})
		m.sql("INSERT INTO hosts (name, sandbox, port) VALUES ('www.example.test', 'web', 80)")
		m.sql("INSERT INTO hosts (name, app, port) VALUES ('shop.example.test', 'shop', 80)")
		for host, want := range map[string]string{
			"80-web.mesh.test": "web", "80-WEB.Mesh.Test.": "web", "80-web.mesh.test.:8443": "web",
			"80-shop.mesh.test": "replica", "www.example.test": "web", "Shop.example.test:443": "replica",
		} {
			m.get(urlOf("web"), "Host", host).wantBody(want)
		}
		for _, host := range []string{"mesh.test", "web.mesh.test", "080-web.mesh.test", "80-web.other.test", "x.80-web.mesh.test", "[::1]:443"} {
			m.get(urlOf("web"), "Host", host).wantError(400, "bad_host")
		}
		m.get("https://81-web.mesh.test").wantError(404, "port_not_published")

		m.sql("DELETE FROM hosts")
		m.get(urlOf("web"), "Host", "www.example.test").wantError(400, "bad_host")
	})
}

func TestACustomHostStaysWithItsDomain(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.sql("INSERT INTO domains (name) VALUES ('other.test')")
		m.publish("owner", m.worker.serve(says("owner")), row{"app": "shop"})
		m.sql("INSERT INTO hosts (name, app, port) VALUES ('shop.example.test', 'shop', 80)")
		m.publish("intruder", m.worker.serve(says("intruder")), row{"app": "shop", "domain": "other.test"})
		m.get(urlOf("web"), "Host", "shop.example.test").wantBody("owner")
		m.sql("DELETE FROM sandboxes WHERE id = 'owner'")
		m.get(urlOf("web"), "Host", "shop.example.test").wantError(404, "unknown_sandbox")
	})
}

func TestAfterARaceANameStaysWithTheApp(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("shop", m.worker.serve(says("sandbox")))
		m.get(urlOf("shop")).wantBody("sandbox")

		elsewhere := m.openStore(m.self)
		must(elsewhere.Update(t.Context(), func(tx *catalog.Tx) error {
			_, err := tx.PutSandbox(catalog.SandboxRow{
				ID: "one", App: "shop", Worker: "w1", Target: "127.0.0.1", Access: "public", Ports: ports(m.worker.serve(says("app")), ""),
			})
			return err
		}))
		must(m.store.Replica().Apply(t.Context(), m.self.Member, [][]byte{elsewhere.Replica().Take()[0].Data}))
		m.settle()
		m.get(urlOf("shop")).wantBody("app")
	})
}

func TestAllPortsServesWhatIsNotListed(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		port := m.worker.serve(says("any"))
		m.publish("web", 0, row{"ports": "[]", "all_ports": 1})
		m.get(fmt.Sprintf("https://%d-web.mesh.test", port)).wantBody("any")
	})
}

func TestOneHTTP2ConnectionServesTwoSandboxesEachByItsOwnHost(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("a", m.worker.serve(says("a")))
		m.publish("b", m.worker.serve(says("b")), private("secret"))
		m.do(m.client2, m.request("GET", urlOf("a"), nil)).wantBody("a")
		m.do(m.client2, m.request("GET", urlOf("a"), nil, "Host", hostOf("b"))).wantError(401, "token_required")
		m.do(m.client2, m.request("GET", urlOf("a"), nil, "Host", hostOf("b"), "X-Sandmesh-Token", "secret")).wantBody("b")
		if n := m.edge.Status().Connections; n != 1 {
			t.Errorf("the client used %d connections", n)
		}
	})
}

func TestACacheHitReadsNoRow(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(says("hi")), private("secret"), row{"app": "shop"})
		visit := func() {
			m.get(urlOf("web"), "X-Sandmesh-Token", "secret").wantBody("hi")
			m.get(urlOf("shop"), "X-Sandmesh-Token", "secret").wantBody("hi")
			m.get(urlOf("none")).wantError(404, "unknown_sandbox")
		}
		visit()
		m.publish("other", 1)
		misses := m.edge.metric("route_cache_misses_total", "")
		visit()
		if now := m.edge.metric("route_cache_misses_total", ""); misses == 0 || now != misses {
			t.Errorf("misses went from %v to %v", misses, now)
		}
	})
}

func TestErrorsAreNamed(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		app := m.worker.serve(says("hi"))
		m.publish("closed", 1)
		m.publish("outside", 2, row{"target": "10.9.9.9"})
		m.publish("asleep", 3, row{"state": "paused"})
		m.publish("lost", 4, row{"worker": "nowhere"})
		m.publish("old", app)
		m.publish("new", app)
		for _, c := range []struct {
			id        string
			status    int
			code, hop string
		}{
			{"closed", 502, "port_closed", "app"},
			{"outside", 502, "target_not_allowed", "forwarder"},
			{"asleep", 503, "paused", "edge"},
			{"lost", 503, "worker_unreachable", "backhaul"},
			{"old", 502, "target_taken", "edge"},
		} {
			r := m.get(urlOf(c.id)).wantError(c.status, c.code).wantHeader("Content-Type", "application/json")
			var body struct{ Error map[string]string }
			m.ok(json.Unmarshal([]byte(r.body), &body))
			if e := body.Error; e["code"] != c.code || e["hop"] != c.hop || e["message"] == "" || e["request_id"] != r.Header.Get("X-Request-Id") {
				t.Errorf("%s: the body is %s", c.id, r.body)
			}
			m.eventually(c.code+" is counted", func() bool { return m.edge.metric("errors_total", c.code) == 1 })
		}
		page := m.get(urlOf("asleep"), "Accept", "text/html").wantError(503, "paused").wantHeader("Content-Type", "text/html; charset=utf-8")
		if !strings.Contains(page.body, "<code>paused</code>") {
			t.Errorf("the page is %q", page.body)
		}
	})
}

func TestAnEdgeThatHasNotSyncedSaysSo(t *testing.T) {
	unsynced := func(m *mesh, cfg *edge.Config) {
		store := must(catalog.Open(catalog.Config{Path: filepath.Join(m.t.TempDir(), "catalog.db"), Self: m.self, Volatile: true}))
		m.t.Cleanup(func() { store.Close() })
		cfg.Reader, cfg.ServeHTTP = store.Reader(), true
		tell := cfg.Signal // the mesh need not wait for this edge
		cfg.Signal = func(ctx context.Context, _ int64) { tell(ctx, 1<<62) }
	}
	simulate(t, func(t *testing.T, m *mesh) {
		m.edge = m.startEdge(unsynced)
		m.get("http://"+hostOf("web")).wantError(503, "not_ready")
		if s := m.edge.Status(); s.Ready || s.Healthy || !strings.Contains(s.Reason, "sync") {
			t.Errorf("the status is %+v", s)
		}
	})
}

func TestPort80RedirectsToHTTPS(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(says("hi")))
		_, port, _ := strings.Cut(m.edge.https, ":")
		for _, name := range []string{"web", "unknown"} {
			r := m.post("http://"+hostOf(name)+"/a%2Fb?c", "body").wantHeader("Location", urlOf(name)+":"+port+"/a%2Fb?c")
			if r.StatusCode != http.StatusPermanentRedirect {
				t.Errorf("the status is %d", r.StatusCode)
			}
		}
		m.get("http://elsewhere.test").wantError(400, "bad_host")

		m.edge = m.startEdge(func(_ *mesh, cfg *edge.Config) { cfg.ServeHTTP = true })
		m.client.CloseIdleConnections()
		m.get("http://" + hostOf("web")).wantBody("hi")
	})
}

func TestAnUnknownOrMissingServerNameGetsTheDefaultCertificate(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		for _, name := range []string{"", "stranger.test"} {
			conn := tls.Client(must(m.dialEdge(t.Context(), "", "")), &tls.Config{ServerName: name, InsecureSkipVerify: true})
			m.ok(conn.Handshake())
			m.ok(conn.ConnectionState().PeerCertificates[0].VerifyHostname(hostOf("web")))
			conn.Close()
		}
	})
}

func TestTheAccessLogTellsWhatHappenedAndNoSecret(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
			time.Sleep(20 * time.Millisecond)
			says("hi")(w, r)
		}), private("secret1"))
		m.link("secret2", "web", time.Hour)
		id := m.get(urlOf("web") + "/page?sandmesh_token=secret1").wantBody("hi").Header.Get("X-Request-Id")
		m.get(urlOf("secret2")).wantBody("hi")
		m.get(urlOf("secret3")).wantError(404, "unknown_sandbox")
		m.get(urlOf("web"), "Authorization", "Bearer secret4").wantError(403, "token_invalid")
		m.eventually("all are logged", func() bool { return strings.Count(m.edge.accessLog.String(), "\n") == 4 })

		log := m.edge.accessLog.String()
		for _, want := range []string{
			`"request_id":"` + id + `","client":"10.0.0.1","protocol":"HTTP/1.1","method":"GET","path":"/page","project":"default","sandbox":"web","worker":"w1","port":80,"status":200,"bytes_out":2,"first_byte_ms":20`,
			`"sandbox":"web","port":80,"status":403,"error":"token_invalid"`,
		} {
			if !strings.Contains(log, want) {
				t.Errorf("the log lacks %s:\n%s", want, log)
			}
		}
		if strings.Contains(log, "secret") {
			t.Errorf("the log holds a token:\n%s", log)
		}
	})
}

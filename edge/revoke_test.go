package edge_test

import (
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"time"
)

// streams is an app whose every response goes on, silently, until it is cut.
func streams(w http.ResponseWriter, r *http.Request) {
	flush(w, "begun")
	<-r.Context().Done()
}

// An openStream is something that a client keeps reading.
type openStream struct {
	name  string
	close func() error
	ended atomic.Pointer[error]
}

func (m *mesh) stream(client *http.Client, url string, headers ...string) *openStream {
	m.t.Helper()
	response := must(client.Do(m.request("GET", url, nil, headers...)))
	if response.StatusCode != http.StatusOK {
		m.t.Fatalf("the stream did not open: %s", m.read(response, nil).body)
	}
	return m.keepReading(fmt.Sprint(response.Proto, " ", url, headers), response.Body)
}

func (m *mesh) keepReading(name string, body io.ReadCloser) *openStream {
	s := &openStream{name: name, close: body.Close}
	go func() {
		_, err := io.Copy(io.Discard, body)
		s.ended.Store(&err)
	}()
	return s
}

// wantCut and wantOpen allow the edge a moment of virtual time, far less than it promises.
func (m *mesh) wantCut(streams ...*openStream) {
	m.t.Helper()
	time.Sleep(50 * time.Millisecond)
	for _, s := range streams {
		if err := s.ended.Load(); err == nil {
			m.t.Errorf("%s is still open", s.name)
		} else if *err == nil {
			m.t.Errorf("%s ended as if it were whole", s.name)
		}
	}
}

func (m *mesh) wantOpen(streams ...*openStream) {
	m.t.Helper()
	time.Sleep(50 * time.Millisecond)
	for _, s := range streams {
		if err := s.ended.Load(); err != nil {
			m.t.Errorf("%s has ended: %v", s.name, *err)
		}
	}
}

func TestOnlyTheStreamsThatReliedOnAChangeEnd(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.worker.feed.lag() // the edge must do this by itself
		app := m.worker.serve(streams)
		m.publish("web", 0, row{"token_sha256": hash("old"), "ports": fmt.Sprintf(`[{"port": 80, "target_port": %d}, {"port": 81, "target_port": %[1]d}]`, app)})
		m.link("first", "web", time.Hour)
		m.link("second", "web", time.Hour)
		m.sql("INSERT INTO hosts (name, sandbox, port) VALUES ('www.example.test', 'web', 80)")
		m.publish("terminal", m.worker.serveConns(upgrades(echo)))
		var (
			anonymous = m.stream(m.client, urlOf("web"))
			socket    = m.keepReading("a WebSocket", m.upgrade("terminal"))
			token     = m.stream(m.client2, urlOf("web"), "X-Sandmesh-Token", "old")
			otherPort = m.stream(m.client2, "https://81-web.mesh.test", "X-Sandmesh-Token", "old")
			custom    = m.stream(m.client2, urlOf("web"), "Host", "www.example.test", "X-Sandmesh-Token", "old")
			link      = m.stream(m.client, urlOf("web")+"?sandmesh_token=first")
			linkHost  = m.stream(m.client2, urlOf("first"))
			twoKeys   = m.stream(m.client, urlOf("web")+"?sandmesh_token=second", "X-Sandmesh-Token", "old")
		)
		m.sql(`UPDATE sandboxes SET labels = '{"a": "b"}', max_connections = 1, idle_timeout = 60`)
		m.sql(`UPDATE domains SET origins = '["https://ide.test"]'`)
		m.wantOpen(anonymous, socket, token, otherPort, custom, link, linkHost, twoKeys)

		m.sql("UPDATE sandboxes SET access = 'private'")
		m.wantCut(anonymous, socket)
		m.wantOpen(token, otherPort, custom, link, linkHost, twoKeys)
		m.get(urlOf("web")).wantError(401, "token_required")

		m.sql("UPDATE sandboxes SET ports = ? WHERE id = 'web'", ports(app, ""))
		m.sql("DELETE FROM hosts")
		m.wantCut(otherPort, custom)
		m.wantOpen(token, link, linkHost, twoKeys)

		m.sql("DELETE FROM links WHERE token_sha256 = ?", hash("first"))
		m.wantCut(link, linkHost)
		m.wantOpen(token, twoKeys)

		m.sql("UPDATE sandboxes SET token_sha256 = ?", hash("new"))
		m.wantCut(token)
		m.wantOpen(twoKeys)

		m.sql("DELETE FROM sandboxes")
		m.wantCut(twoKeys)
	})
}

func TestAStreamEndsWithItsLinkUnlessThatIsExtended(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(streams), private("secret"))
		m.link("l1nk", "web", time.Minute)
		s := m.stream(m.client, urlOf("l1nk"))
		m.sql("UPDATE links SET expires = expires + 60000")
		time.Sleep(119 * time.Second)
		m.wantOpen(s)
		time.Sleep(time.Second)
		m.wantCut(s)
	})
}

func TestAPauseEndsAnOpenStreamAtOnceAndVisibly(t *testing.T) {
	for wake := range 2 {
		simulate(t, func(t *testing.T, m *mesh) {
			m.publish("web", m.worker.serve(streams), row{"wake": wake})
			one, two := m.stream(m.client, urlOf("web")), m.stream(m.client2, urlOf("web"))
			if wake == 0 {
				m.worker.feed.lag()
			}
			m.sql("UPDATE sandboxes SET state = 'paused'")
			m.wantCut(one, two)
		})
	}
}

func TestARequestThatIsRevokedBeforeItsAnswerIsToldWhy(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.ReadAll(r.Body); <-r.Context().Done() }))
		replies := make(chan reply)
		go func() { replies <- m.get(urlOf("web")) }()
		go func() { replies <- m.post(urlOf("web"), "body") }()
		time.Sleep(time.Minute)
		m.sql("UPDATE sandboxes SET access = 'private'")
		(<-replies).wantError(401, "token_required")
		(<-replies).wantError(401, "token_required")
	})
}

func TestNoPooledTunnelOrStaleEdgeReachesTheNextTenant(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		var tenant atomic.Value
		tenant.Store("first")
		app := m.worker.serve(func(w http.ResponseWriter, r *http.Request) { says(tenant.Load().(string))(w, r) })
		m.publish("first", app)
		m.get(urlOf("first")).wantBody("first")

		// The first row is forgotten, and the edge does not even hear of the second.
		catchUp := m.edge.feed.lag()
		m.publish("second", app, private("secret"))
		tenant.Store("second")
		m.get(urlOf("first")).wantError(502, "target_taken")
		catchUp()

		// The same id, as another life.
		m.sql("DELETE FROM sandboxes WHERE id = 'second'")
		m.publish("reused", app)
		m.get(urlOf("reused")).wantBody("second")
		m.edge.feed.lag()
		m.sql("DELETE FROM sandboxes WHERE id = 'reused'")
		m.publish("reused", app, private("secret"))
		m.get(urlOf("reused")).wantError(404, "unknown_sandbox")
	})
}

func TestAnEdgeThatIsBehindChecksAgainWhenAccessHasChanged(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Connection", "close") }))
		m.get(urlOf("web")).wantBody("")
		catchUp := m.edge.feed.lag()
		m.sql("UPDATE sandboxes SET access = 'private'")
		m.get(urlOf("web")).wantError(503, "not_ready")
		time.AfterFunc(time.Second, catchUp)
		m.get(urlOf("web")).wantError(401, "token_required")
	})
}

func TestRemovingAWorkerEndsItsStreams(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(streams), row{"wake": 1})
		s := m.stream(m.client, urlOf("web"))
		m.worker.feed.lag() // a removed worker does not help
		m.ok(m.store.RemoveKey(t.Context(), "w1", m.worker.self.Key))
		m.settle()
		m.wantCut(s)
	})
}

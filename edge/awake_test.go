package edge_test

import (
	"io"
	"net"
	"net/http"
	"sync"
	"testing"
	"time"
)

func TestAnAnswerThatIsDueKeepsItsSandboxAwakeForAnHour(t *testing.T) {
	const timeout = 3 * time.Minute
	simulate(t, func(t *testing.T, m *mesh) {
		app := m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/stream" {
				streams(w, r)
			}
			time.Sleep(must(time.ParseDuration(r.URL.Query().Get("takes"))))
		})
		m.publish("web", app, row{"idle_timeout": timeout.Seconds()})
		m.get(urlOf("web") + "?takes=1s").wantBody("")
		m.stream(m.client, urlOf("web")+"/stream?takes=0s")
		time.Sleep(2 * timeout)
		if len(m.node.touched()) > 0 {
			t.Fatal("a quick answer or a silent stream has touched the sandbox")
		}

		began := time.Now()
		var slow sync.WaitGroup
		for range 5 {
			slow.Go(func() { m.get(urlOf("web") + "?takes=70m").wantBody("") })
		}
		slow.Wait()
		last := began
		for _, at := range m.node.touched() {
			if gap := at.Sub(last); gap > timeout/2 || gap < timeout/8 {
				t.Fatalf("%s passed between two touches", gap)
			}
			last = at
		}
		if lasted := last.Sub(began); lasted < time.Hour-timeout || lasted > time.Hour {
			t.Errorf("the touches lasted %s", lasted)
		}
	})
}

func TestARequestThatAPauseCutsSaysSo(t *testing.T) {
	for wake := range 2 {
		simulate(t, func(t *testing.T, m *mesh) {
			m.publish("web", m.worker.serve(func(_ http.ResponseWriter, r *http.Request) {
				_, _ = io.ReadAll(r.Body)
				<-r.Context().Done()
			}), row{"wake": wake})
			replies := make(chan reply)
			go func() { replies <- m.post(urlOf("web"), "body") }()
			time.Sleep(time.Minute)
			m.edge.feed.lag()
			m.sql("UPDATE sandboxes SET state = 'paused'")
			(<-replies).wantError(503, "paused")
		})
	}
}

func TestAWakingRequestWaitsBehindAPortRelay(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		listens := time.Now().Add(10 * time.Second)
		m.publish("web", m.worker.serveConns(scripted(func(conn net.Conn, _ string) bool {
			return time.Now().After(listens) && write(conn, plainOK)
		})), asleep)
		replies := make(chan reply)
		go func() { replies <- m.get(urlOf("web")) }()
		time.Sleep(time.Second)
		m.sql("UPDATE sandboxes SET state = 'running'")
		(<-replies).wantBody("ok")
	})
}

func TestAWakingRequestOutwaitsLostHandshakes(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(echoBody), asleep)
		replies := make(chan reply)
		go func() { replies <- m.post(urlOf("web"), "body") }()
		time.Sleep(time.Second)
		m.cutOff(m.worker)
		m.sql("UPDATE sandboxes SET state = 'running'")
		time.Sleep(10 * time.Second)
		m.net.Heal()
		(<-replies).wantBody("body")
	})
}

package edge_test

import (
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

var asleep = row{"state": "paused", "wake": 1}

// took fails unless a step takes about the given time.
func took(t *testing.T, least, most time.Duration, step func()) {
	t.Helper()
	began := time.Now()
	step()
	if time.Since(began) < least || time.Since(began) > most {
		t.Errorf("it took %s, want %s to %s", time.Since(began), least, most)
	}
}

func TestEveryKindOfVisitWaitsForOneWake(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(echoBody), asleep)
		m.publish("terminal", m.worker.serveConns(upgrades(echo)), asleep)
		m.publish("db", 0, tcpPort(m.worker.serveConns(func(conn net.Conn) { echo(conn, conn) })), asleep)
		upload := strings.Repeat("x", 100<<10)
		var visits sync.WaitGroup
		m.do(m.client2, m.request("GET", urlOf("none"), nil)) // so that the requests share a connection
		for range 50 {
			visits.Go(func() { m.do(m.client2, m.request("GET", urlOf("web"), nil)).wantBody("") })
		}
		visits.Go(func() { m.post(urlOf("web"), "small").wantBody("small") })
		visits.Go(func() { m.post(urlOf("web"), upload).wantBody(upload) })
		visits.Go(func() { wantEcho(t, m.upgrade("terminal")) })
		visits.Go(func() { wantEcho(t, m.dialTLS(hostOf("db"))) })

		time.Sleep(500 * time.Millisecond)
		if wakes, held := len(m.node.wakeRequests()), m.edge.metric("held_requests", ""); wakes != 3 || held != 54 {
			t.Errorf("%d wake requests were sent for 3 sandboxes, and %v of 54 requests are held", wakes, held)
		}
		time.Sleep(2 * time.Second)
		if wakes := len(m.node.wakeRequests()); wakes != 9 {
			t.Errorf("%d wake requests were sent, want one a second for each sandbox", wakes)
		}
		took(t, 0, 10*time.Millisecond, func() {
			m.sql("UPDATE sandboxes SET state = 'running'")
			visits.Wait()
		})
	})
}

func TestAWokenSandboxMayRunElsewhereAndListenLate(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		other := m.addWorker("w2", "sjc")
		m.publish("web", 3000, asleep, row{"worker": nil, "target": nil})
		replies := make(chan reply)
		go func() { replies <- m.post(urlOf("web"), "body") }()
		time.Sleep(time.Second)
		m.sql("UPDATE sandboxes SET state = 'running', worker = 'w2', target = '127.0.0.1'")
		time.Sleep(20 * time.Second)
		l, _ := m.listen(other.net, loopback, 3000)
		other.serveOn(l, &http.Server{Handler: http.HandlerFunc(echoBody)})
		took(t, 0, time.Second, func() { (<-replies).wantBody("body") })
	})
}

func TestAWokenSandboxsNetworkMayComeUpLate(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(echoBody), asleep)
		m.worker.deaf.Store(true)
		replies := make(chan reply)
		go func() { replies <- m.post(urlOf("web"), "body") }()
		time.Sleep(time.Second)
		m.sql("UPDATE sandboxes SET state = 'running'")
		time.Sleep(10 * time.Second)
		m.worker.deaf.Store(false)
		(<-replies).wantBody("body")
	})
}

func TestTheWaitForAWakeIsBounded(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", 3000, asleep, row{"max_connections": 1, "app": "shop"})
		for _, name := range []string{"web", "shop"} {
			var visits sync.WaitGroup
			visits.Go(func() {
				took(t, 30*time.Second, 31*time.Second, func() { m.get(urlOf(name)).wantError(504, "wake_timeout") })
			})
			time.Sleep(1500 * time.Millisecond)
			m.get(urlOf(name)).wantError(429, "too_many_connections")
			visits.Wait()
		}
		replies := make(chan reply)
		go func() { replies <- m.get(urlOf("web")) }()
		time.Sleep(time.Second)
		m.sql("DELETE FROM sandboxes")
		took(t, 0, time.Millisecond, func() { (<-replies).wantError(404, "unknown_sandbox") })
	})
}

func TestAClientThatLeavesStopsAskingForAWake(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", 3000, asleep)
		conn, _ := m.send("web", "GET / HTTP/1.1\nHost: HOST\n\n")
		time.Sleep(500 * time.Millisecond)
		conn.Close()
		time.Sleep(10 * time.Second)
		if len(m.node.wakeRequests()) != 1 {
			t.Errorf("%d wake requests were sent", len(m.node.wakeRequests()))
		}
	})
}

func TestARequestThatRacesAPauseIsWokenNotLost(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.delay(20 * time.Millisecond)
		m.publish("web", m.worker.serve(echoBody), row{"wake": 1})
		for _, method := range []string{"GET", "POST"} {
			m.get(urlOf("web")).wantBody("")
			time.Sleep(time.Second) // the shortest idle_timeout
			// The worker has paused it, and neither the row nor the end of the pooled tunnel has reached the edge.
			catchUp := m.edge.feed.lag()
			m.sql("UPDATE sandboxes SET state = 'paused'")
			wakes := len(m.node.wakeRequests())
			replies := make(chan reply)
			go func() { replies <- m.do(m.client, m.request(method, urlOf("web"), strings.NewReader("body"))) }()
			time.Sleep(200 * time.Millisecond)
			catchUp()
			m.eventually("a wake is requested", func() bool { return len(m.node.wakeRequests()) > wakes })
			m.sql("UPDATE sandboxes SET state = 'running'")
			(<-replies).wantBody("body")
		}
	})
}

func TestARequestWaitsForANewAppToListen(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", 3000)
		replies := make(chan reply)
		go func() { replies <- m.get(urlOf("web")) }()
		time.Sleep(300 * time.Millisecond)
		l, _ := m.listen(m.worker.net, loopback, 3000)
		m.worker.serveOn(l, &http.Server{Handler: says("up")})
		(<-replies).wantBody("up")
	})
}

func TestAHundredMovesUnderLoadLoseAndRepeatNothing(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.delay(10 * time.Millisecond)
		var (
			delivered sync.Map
			served    [2]atomic.Int32
			workers   = []*testWorker{m.worker, m.addWorker("w2", "sjc")}
		)
		for i, w := range workers {
			l, _ := m.listen(w.net, loopback, 3000)
			w.serveOn(l, &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				if _, again := delivered.LoadOrStore(string(body), true); again && r.Method == http.MethodPost {
					t.Errorf("POST %s was delivered twice", body)
				}
				if served[i].Add(1)%3 == 0 {
					w.Header().Set("Connection", "close") // so that new tunnels meet old placements
				}
				_, _ = w.Write(body)
			})})
		}
		m.publish("web", 3000)
		var (
			load sync.WaitGroup
			done atomic.Bool
		)
		load.Go(func() {
			for !done.Load() {
				m.get(urlOf("web")).wantBody("")
			}
		})
		load.Go(func() {
			for !done.Load() {
				body := time.Now().String()
				m.post(urlOf("web"), body).wantBody(body)
			}
		})
		for move := range 100 {
			// Each of the three is in turn the last to hear.
			catchUp := []*feed{m.edge.feed, workers[0].feed, workers[1].feed}[move%3].lag()
			m.sql("UPDATE sandboxes SET worker = ?", workers[(move+1)%2].self.Name)
			time.Sleep(40 * time.Millisecond)
			catchUp()
			time.Sleep(20 * time.Millisecond)
		}
		done.Store(true)
		load.Wait()
		if served[0].Load() < 50 || served[1].Load() < 50 || m.edge.metric("retries_total", "") == 0 {
			t.Errorf("the workers served %d and %d, with %v retries", served[0].Load(), served[1].Load(), m.edge.metric("retries_total", ""))
		}
	})
}

func TestAStreamOutlivesAMoveByFiveSeconds(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(streams))
		s := m.stream(m.client, urlOf("web"))
		other := m.addWorker("w2", "sjc")
		m.worker.feed.lag()
		m.publish("web", 0, row{"worker": "w2", "ports": ports(m.appPort("web"), "")})
		l, _ := m.listen(other.net, loopback, m.appPort("web"))
		other.serveOn(l, &http.Server{Handler: says("new")})
		m.get(urlOf("web")).wantBody("new")
		time.Sleep(4800 * time.Millisecond)
		m.wantOpen(s)
		time.Sleep(200 * time.Millisecond)
		m.wantCut(s)
	})
}

func (m *mesh) appPort(id string) uint16 {
	return must(m.store.Reader().Sandbox(id)).Access.Ports[0].TargetPort
}

package edge_test

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge"
)

func (m *mesh) cutOff(w *testWorker) {
	m.net.Partition([]netip.Addr{w.addr}, []netip.Addr{m.edge.addr})
}

func TestAFirstRequestAndAReusedTunnelEachTakeOneRoundTrip(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		const rtt = 200 * time.Millisecond
		m.delay(rtt / 2)
		for _, id := range []string{"known", "get", "post", "later"} {
			m.publish(id, m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Keep-Alive", "timeout=5") // or it would first have to show that it waits for a POST
				echoBody(w, r)
			}), private("secret"))
		}
		token := []string{"X-Sandmesh-Token", "secret"}
		took(t, 3*rtt, 3*rtt+time.Millisecond, func() { m.get(urlOf("known"), token...).wantBody("") }) // TCP, TLS, request
		time.Sleep(5 * time.Second)
		for range 2 {
			took(t, rtt, rtt+time.Millisecond, func() { m.get(urlOf("get"), token...).wantBody("") })
			took(t, rtt, rtt+time.Millisecond, func() { m.post(urlOf("post"), "body", token...).wantBody("body") })
		}
		if dials := m.worker.dials.Load(); dials != 3 {
			t.Errorf("%d tunnels were opened for three sandboxes", dials)
		}
		time.Sleep(10 * time.Minute)
		took(t, rtt, rtt+time.Millisecond, func() { m.get(urlOf("later"), token...).wantBody("") })
	})
}

func TestADeadWorkerIsNamedWithinThreeSeconds(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.delay(20 * time.Millisecond)
		m.publish("pooled", m.worker.serve(says("hi")))
		m.publish("h2c", 0, row{"ports": ports(m.worker.serve(says("hi")), `"protocol": "h2c"`)})
		m.publish("spare", m.worker.serve(says("hi")))
		m.get(urlOf("pooled")).wantBody("hi")
		m.get(urlOf("h2c")).wantBody("hi")
		time.Sleep(time.Second)
		m.cutOff(m.worker)
		unreachable := func(id string, most time.Duration) {
			took(t, 0, most, func() { m.get(urlOf(id)).wantError(503, "worker_unreachable") })
		}
		var visits sync.WaitGroup
		for _, id := range []string{"pooled", "h2c", "spare"} {
			visits.Go(func() { unreachable(id, 3*time.Second) })
		}
		visits.Wait()
		unreachable("pooled", 3*time.Second) // with no connection left

		m.node.setLive("w1", false)
		unreachable("pooled", time.Millisecond)

		m.net.Heal()
		m.node.setLive("w1", true)
		for _, id := range []string{"pooled", "h2c", "spare"} {
			took(t, 0, time.Second, func() { m.get(urlOf(id)).wantBody("hi") })
		}
	})
}

func TestAWorkerThatGossipHasLostFailsAtOnceOnlyIfItIsGone(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.delay(20 * time.Millisecond)
		m.publish("web", m.worker.serve(says("hi")))
		m.node.setLive("w1", false) // only its node service has stopped
		m.get(urlOf("web")).wantBody("hi")
		m.node.setLive("w1", true)
		time.Sleep(time.Second)

		m.cutOff(m.worker)
		time.Sleep(5 * time.Second)
		m.node.setLive("w1", false)
		took(t, 0, 501*time.Millisecond, func() { m.get(urlOf("web")).wantError(503, "worker_unreachable") })
		took(t, 0, time.Millisecond, func() { m.get(urlOf("web")).wantError(503, "worker_unreachable") })

		m.net.Heal()
		m.eventually("it is served again, without gossip", func() bool {
			time.Sleep(time.Second)
			return m.get(urlOf("web")).StatusCode == http.StatusOK
		})
	})
}

func TestASlowAppIsNotADeadWorker(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.delay(150 * time.Millisecond)
		m.publish("web", m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
			time.Sleep(3 * time.Minute)
			says("at last")(w, r)
		}))
		m.get(urlOf("web")).wantBody("at last")
	})
}

func TestAnOpenStreamOutlastsAShortPartition(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serveConns(upgrades(echo)))
		terminal := m.upgrade("web")
		m.cutOff(m.worker)
		m.node.setLive("w1", false)
		time.AfterFunc(20*time.Second, m.net.Heal)
		wantEcho(t, terminal)
	})
}

func TestAForwarderThatRestartsFailsNoLaterRequest(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(echoBody))
		m.post(urlOf("web"), "before").wantBody("before")
		time.Sleep(10 * time.Millisecond)
		m.worker.stop()
		took(t, 0, 10*time.Millisecond, func() { m.get(urlOf("web")).wantError(503, "worker_unreachable") })
		m.worker.start()
		m.post(urlOf("web"), "after").wantBody("after")
	})
}

func TestADrainingForwarderGetsItsTunnelsBack(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.delay(20 * time.Millisecond)
		for _, protocol := range []string{"http", "h2c"} {
			m.publish(protocol, 0, row{"ports": ports(m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/slow" {
					time.Sleep(2 * time.Second)
				}
			}), `"protocol": "`+protocol+`"`)})
		}
		var visits sync.WaitGroup
		for _, id := range []string{"http", "h2c"} {
			visits.Go(func() { m.get(urlOf(id) + "/slow").wantBody("") })
			m.get(urlOf(id)).wantBody("")
		}
		time.Sleep(time.Second)
		took(t, 500*time.Millisecond, 1500*time.Millisecond, func() { m.ok(m.worker.Drain(t.Context())) })
		visits.Wait()
	})
}

func TestAConnectionThatAForwarderDropsInAHandoverIsMadeAgain(t *testing.T) {
	var dials atomic.Int32
	dropsTheFirst := func(_ *mesh, cfg *edge.Config) {
		dial := cfg.Dial
		cfg.Dial = func(ctx context.Context, worker catalog.Node) (net.Conn, error) {
			if dials.Add(1) > 1 {
				return dial(ctx, worker)
			}
			near, far := net.Pipe()
			return near, far.Close()
		}
	}
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(echoBody))
		dials.Store(0)
		m.post(urlOf("web"), "body").wantBody("body")
	}, dropsTheFirst)
}

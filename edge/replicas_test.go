package edge_test

import (
	"net/http"
	"testing"
	"time"
)

// shop publishes an app with two replicas nearby and one far away. Each answers with its id.
func shop(m *mesh) (servers map[string]*http.Server, near2 *testWorker) {
	near2 = m.addWorker("w2", "ams")
	servers = make(map[string]*http.Server)
	for id, w := range map[string]*testWorker{"near1": m.worker, "near2": near2, "far": m.addWorker("w3", "sjc")} {
		l, port := m.listen(w.net, loopback, 0)
		servers[id] = &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Replica", id)
			if r.URL.Path == "/long" {
				streams(w, r)
			}
			says(id)(w, r)
		})}
		w.serveOn(l, servers[id])
		m.publish(id, port, row{"app": "shop", "worker": w.self.Name})
	}
	m.node.setRTT("w1", time.Millisecond)
	m.node.setRTT("w2", 2*time.Millisecond)
	m.node.setRTT("w3", 150*time.Millisecond)
	return servers, near2
}

func (m *mesh) tally(requests int, headers ...string) map[string]int {
	m.t.Helper()
	answers := make(map[string]int)
	for range requests {
		answers[m.post(urlOf("shop"), "order", headers...).body]++
	}
	return answers
}

func TestTheNearestReplicasShareTheLoad(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		shop(m)
		if got := m.tally(60); len(got) != 2 || got["near1"] == 0 || got["near2"] == 0 {
			t.Errorf("the answers were %v", got)
		}
		m.node.setRTT("w1", time.Second)
		m.node.setRTT("w2", time.Second)
		m.get(urlOf("shop")).wantBody("far")
	})
}

func TestAHeaderPrefersARegionOrPinsAReplica(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		shop(m)
		m.get(urlOf("shop"), "X-Sandmesh-Prefer-Region", "sjc").wantBody("far")
		m.get(urlOf("shop"), "X-Sandmesh-Force-Sandbox", "near2").wantBody("near2")
		m.get(urlOf("shop"), "X-Sandmesh-Force-Region", "syd").wantError(404, "unknown_sandbox")
		m.sql("UPDATE sandboxes SET state = 'paused' WHERE id != 'near1'")
		m.get(urlOf("shop"), "X-Sandmesh-Prefer-Region", "sjc").wantBody("near1")
		m.get(urlOf("shop"), "X-Sandmesh-Force-Sandbox", "near2").wantError(503, "paused")
	})
}

func TestReplicasSpillOverWhenFull(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		shop(m)
		m.sql("UPDATE sandboxes SET max_connections = 1")
		m.stream(m.client, urlOf("shop")+"/long")
		m.stream(m.client, urlOf("shop")+"/long")
		m.get(urlOf("shop")).wantBody("far")
		m.stream(m.client, urlOf("shop")+"/long")
		m.get(urlOf("shop")).wantError(429, "too_many_connections")
	})
}

func TestOnlyReplicasThatAdmitTheCallerAreCandidates(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		shop(m)
		m.sql("UPDATE sandboxes SET access = 'private', token_sha256 = ? WHERE id != 'far'", hash("near"))
		if got := m.tally(10); got["far"] != 10 {
			t.Errorf("the answers were %v", got)
		}
		m.sql("UPDATE sandboxes SET app = NULL WHERE id != 'near1'")
		m.get(urlOf("shop")).wantError(401, "token_required")
		m.get(urlOf("shop"), "X-Sandmesh-Token", "near").wantBody("near1")
		m.sql("UPDATE sandboxes SET app = 'shop' WHERE id = 'far'")
		m.get(urlOf("shop")).wantBody("far")
	})
}

func TestReplicasFailOverFromADeadPortOrWorker(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		servers, near2 := shop(m)
		m.tally(10)
		servers["near1"].Close()
		took(t, 0, 100*time.Millisecond, func() {
			time.Sleep(time.Millisecond)
			if got := m.tally(20); got["near2"] != 20 {
				t.Errorf("with a dead port the answers were %v", got)
			}
		})
		// Gossip knows nothing yet. One request pays for finding out.
		m.cutOff(near2)
		took(t, 0, 3*time.Second, func() {
			m.get(urlOf("shop")).wantBody("far")
			if got := m.tally(20); got["far"] != 20 {
				t.Errorf("with a dead worker the answers were %v", got)
			}
		})
		m.net.Heal()
		m.eventually("the near replica is used again", func() bool {
			time.Sleep(time.Second)
			return m.get(urlOf("shop")).body == "near2"
		})
	})
}

func TestAnAppWakesOneReplicaOnlyWhenNoneRuns(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		shop(m)
		m.sql("UPDATE sandboxes SET state = 'paused', wake = 1 WHERE id != 'far'")
		m.get(urlOf("shop")).wantBody("far")
		m.sql("UPDATE sandboxes SET state = 'paused' WHERE id = 'far'")
		replies := make(chan reply)
		for range 8 {
			go func() { replies <- m.get(urlOf("shop")) }()
		}
		time.Sleep(500 * time.Millisecond)
		wakes := m.node.wakeRequests()
		if len(wakes) != 1 {
			t.Fatalf("the wake requests were %v", wakes)
		}
		m.sql("UPDATE sandboxes SET state = 'running' WHERE id = ?", wakes[0].Sandbox)
		for range 8 {
			(<-replies).wantBody(wakes[0].Sandbox)
		}
	})
}

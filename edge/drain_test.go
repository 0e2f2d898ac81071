package edge_test

import (
	"context"
	"errors"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/vnet"
)

func TestADrainingEdgeKeepsItsStreamsAndStillRevokes(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("terminal", m.worker.serveConns(upgrades(echo)))
		m.publish("web", m.worker.serve(streams))
		terminal, download := m.upgrade("terminal"), m.stream(m.client2, urlOf("web"))
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
		defer cancel()
		if err := m.edge.Drain(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Drain with open streams: %v", err)
		}
		if _, err := m.dialEdge(t.Context(), "", ""); err == nil || m.edge.Status().Healthy {
			t.Errorf("a new connection gave %v, with the status %+v", err, m.edge.Status())
		}
		wantEcho(t, terminal)
		m.wantOpen(download)

		m.sql("UPDATE sandboxes SET access = 'private' WHERE id = 'web'")
		m.wantCut(download)
		terminal.Close()
		took(t, 0, 3*time.Second, func() { m.ok(m.edge.Drain(t.Context())) })
	})
}

func TestAHandoverFailsNoRequest(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.net.SetLink(vnet.Link{Delay: 10 * time.Millisecond})
		var posts, answers atomic.Int32
		m.publish("web", m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
			posts.Add(1)
			echoBody(w, r)
		}))
		old, successor := m.edge, m.startEdge()
		var (
			address atomic.Pointer[string]
			load    sync.WaitGroup
			done    atomic.Bool
		)
		address.Store(&old.https)
		for i := range 8 {
			client := m.newClient(i%2 == 0)
			client.Transport.(*http.Transport).DialContext = func(ctx context.Context, kind, _ string) (net.Conn, error) {
				return m.outside.DialContext(ctx, kind, *address.Load())
			}
			load.Go(func() {
				for ; !done.Load(); time.Sleep(time.Duration(i*i) * 7 * time.Millisecond) {
					m.do(client, m.request("POST", urlOf("web"), strings.NewReader("body"))).wantBody("body")
					answers.Add(1)
				}
			})
		}
		m.get(urlOf("none")) // and one connection stays idle
		time.Sleep(time.Second)
		address.Store(&successor.https)
		took(t, 0, 3*time.Second, func() { m.ok(old.Drain(t.Context())) })
		old.stop()
		done.Store(true)
		load.Wait()
		if posts.Load() != answers.Load() || successor.metric("requests_total", "2xx") == 0 {
			t.Errorf("the app got %d requests, and the clients %d answers", posts.Load(), answers.Load())
		}
	})
}

func TestStoppingCutsWhatIsLeft(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(streams))
		m.publish("terminal", m.worker.serveConns(upgrades(echo)))
		open := []*openStream{m.stream(m.client, urlOf("web")), m.stream(m.client2, urlOf("web")), m.keepReading("a WebSocket", m.upgrade("terminal"))}
		took(t, 0, time.Millisecond, m.edge.stop)
		m.wantCut(open...)
		if n := m.worker.Status().Tunnels; n != 0 {
			t.Errorf("%d tunnels are left", n)
		}
	})
}

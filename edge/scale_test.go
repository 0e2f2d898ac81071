package edge_test

import (
	"bufio"
	"fmt"
	"net"
	"net/http"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/edge"
)

func TestThousandsOfIdleWebSocketsOutlastUnrelatedChanges(t *testing.T) {
	sockets, batches, batchSize := 5000, 100, 100
	if build, _ := debug.ReadBuildInfo(); slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		sockets, batches = 200, 4 // the race detector makes the full size take minutes
	}
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serveConns(upgrades(echo)))
		m.sql(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)
			INSERT INTO sandboxes (id, worker, target) SELECT 'other' || i, 'w1', '10.8.0.' || i FROM n`, batchSize)
		before := runtime.NumGoroutine()
		conns := make([]net.Conn, sockets)
		var dialers sync.WaitGroup
		for first := range 4 {
			dialers.Go(func() {
				for i := first; i < sockets; i += 4 {
					conns[i] = must(m.dialEdge(t.Context(), "", ":80"))
					write(conns[i], strings.ReplaceAll(upgradeRequest, "HOST", hostOf("web")))
					in := bufio.NewReaderSize(conns[i], 256)
					must(http.ReadResponse(in, nil))
					wantText(t, in, "hello")
				}
			})
		}
		dialers.Wait()
		for batch := range batches {
			m.sql("UPDATE sandboxes SET labels = ? WHERE id != 'web'", fmt.Sprintf(`{"batch": "%d"}`, batch))
		}
		for _, conn := range conns {
			wantEcho(t, conn)
			conn.Close()
		}
		time.Sleep(ages)
		if s, now := m.edge.Status(), runtime.NumGoroutine(); s.Connections+s.Streams > 0 || now > before+strays {
			t.Errorf("%d goroutines have become %d, with the status %+v", before, now, s)
		}
	}, func(_ *mesh, cfg *edge.Config) { cfg.ServeHTTP, cfg.AccessLog = true, nil })
}

// strays allows for what a test does not control: the runtime's own goroutines, the catalog's files, the spare connections.
const strays = 20

func TestDescriptorsAndGoroutinesReturnToTheirBaseline(t *testing.T) {
	m := onLoopback(t)
	app := m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/long" {
			streams(w, r)
		}
	})
	m.publish("web", app)
	m.publish("terminal", m.worker.serveConns(upgrades(echo)))
	m.publish("broken", m.worker.serveConns(func(conn net.Conn) { write(conn, "nonsense") }))
	m.get(urlOf("web")).wantBody("")
	usage := func() (descriptors, goroutines int) { return len(must(os.ReadDir("/dev/fd"))), runtime.NumGoroutine() }
	descriptors, goroutines := usage()

	var visits sync.WaitGroup
	for i := range 2 * strays {
		visits.Go(func() { m.get(urlOf("web")).wantBody("") })
		m.get(urlOf("broken")).wantError(502, "app_failed")
		m.ok(m.upgrade("terminal").Close())
		m.ok(m.stream([]*http.Client{m.client, m.client2}[i%2], urlOf("web")+"/long").close())
		m.stream(m.client, urlOf("web")+"/long") // left for the deletion
	}
	visits.Wait()
	m.sql("DELETE FROM sandboxes")
	m.eventually("all is given back", func() bool {
		m.client.CloseIdleConnections()
		m.client2.CloseIdleConnections()
		d, g := usage()
		return d <= descriptors+strays && g <= goroutines+strays && m.edge.Status().Connections == 0 && m.worker.Status().Tunnels == 0
	})
}

package node_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/sandmesh/sandmesh/catalog/client"
)

var cycles = flag.Int("cycles", 120, "how many sandboxes the test of usage publishes and deletes")

// A meter is a listener that counts the bytes of its connections.
type meter struct {
	net.Listener
	in, out atomic.Uint64
}

type metered struct {
	net.Conn
	meter *meter
}

func (m *meter) Accept() (net.Conn, error) {
	conn, err := m.Listener.Accept()
	return metered{conn, m}, err
}

func (c metered) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.meter.in.Add(uint64(n))
	return n, err
}

func (c metered) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	c.meter.out.Add(uint64(n))
	return n, err
}

func (n *member) serveMetered(addr string, handler http.HandlerFunc) *meter {
	ln, err := n.host.Listen(n.mesh.t.Context(), "tcp", addr)
	check(n.mesh.t, err)
	m, app := &meter{Listener: ln}, &http.Server{Handler: handler}
	go func() { _ = app.Serve(m) }() // ends at Close
	n.mesh.t.Cleanup(func() { app.Close() })
	return m
}

func TestUsageAddsUpToWhatTheAppsCounted(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, m *mesh, home *member) {
		ctx, edge, worker := t.Context(), home.admit("edge", "edge").up(), home.admit("worker", "worker").up()
		projects, meters := []string{"acme", "zed", "default"}, map[string]*meter{}
		for i, name := range projects {
			_, err := edge.PutProject(ctx, client.Project{Name: name}, waiting)
			check(t, err)
			meters[name] = worker.serveMetered(fmt.Sprint("127.0.0.1:", 8000+i), func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, name) })
		}
		for i := range *cycles {
			switch i {
			case *cycles / 6, 5 * *cycles / 6:
				home.down()
			case *cycles/6 + 10, 5**cycles/6 + 10:
				home.up()
			case *cycles / 3:
				home.cutOff(edge, worker)
			case *cycles / 2:
				m.net.Heal()
			}
			id, project := fmt.Sprint("box", i%4), projects[i%3] // so each id passes through every project
			row := client.Sandbox{ID: id, Project: project, Worker: "worker", Target: "127.0.0.1", Access: client.Public, Ports: []client.Port{{Port: 80, TargetPort: 8000 + i%3}}}
			if project != "default" {
				row.Labels = client.Labels{"for": project}
			}
			_, err := edge.Put(ctx, row, client.IfAbsent(), waiting)
			check(t, err)
			wantText(t, edge.visit(id), "200 "+project)
			if i < *cycles-1 {
				_, err = edge.Delete(ctx, id, waiting)
				check(t, err)
			}
		}
		time.Sleep(2 * time.Minute)

		lives, living := 0, 0
		for name, app := range meters {
			rows, err := home.Usage(ctx, name, time.Time{})
			check(t, err)
			var in, out uint64
			for _, u := range rows {
				in, out, lives = in+u.BytesIn, out+u.BytesOut, lives+1
				if u.Ended == 0 {
					living++
				} else if u.Ended < u.Started || name != "default" && u.Labels["for"] != name {
					t.Errorf("%s has %+v", name, u)
				}
			}
			if in != app.in.Load() || out != app.out.Load() {
				t.Errorf("%s is billed %d and %d, and its app counted %d and %d", name, in, out, app.in.Load(), app.out.Load())
			}
		}
		if lives != *cycles || living != 1 {
			t.Errorf("there are %d lives, and %d go on", lives, living)
		}
		wantText(t, home.query(`SELECT count(*) FROM usage WHERE bytes_out > 0`), fmt.Sprint([][]int{{*cycles}}))
		_, err := edge.Usage(ctx, "", time.Time{})
		wantCode(t, err, client.CodeConflict, "usage.retention")
	})
}

func TestFilteredEventsHaveTheSameIDOnEveryNode(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		ctx, worker := t.Context(), home.admit("worker", "worker").up()
		var streams []*client.Events
		for _, n := range []*member{home, worker} {
			events, err := n.FilteredEvents(ctx, "", client.EventFilter{Types: []string{"idle", "delete", "usage"}, Sandbox: "web", Heartbeat: time.Second})
			check(t, err)
			defer events.Close()
			streams = append(streams, events)
		}
		var life string
		for _, id := range []string{"other", "web"} {
			worker.publish(id)
			written, err := worker.Patch(ctx, id, client.Patch{IdleTimeout: new(int64(1))}, waiting)
			check(t, err)
			life = written.Life
			time.Sleep(10 * time.Second)
			_, err = worker.Delete(ctx, id)
			check(t, err)
		}
		for _, want := range []string{"idle", "delete", "usage"} {
			a, err := streams[0].Next()
			check(t, err)
			b, err := streams[1].Next()
			check(t, err)
			if a.Type != want || a.Life != life || a.ID == "" || a.ID != b.ID {
				t.Errorf("want %s of the life %s, got %+v and %+v", want, life, a, b)
			}
		}
	})
}

func TestAWebhookReceiverThatWasDownGetsEveryEventInOrder(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, _ *mesh, home *member) {
		const secret = "whsec_MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIz"
		verifier, err := standardwebhooks.NewWebhook(secret)
		check(t, err)
		var down atomic.Bool
		var got lockedBuffer
		sender := home.admit("sender", "edge", "webhook.url=http://127.0.0.1:9000/hook", "webhook.secret_file=secret", "webhook.types=delete")
		check(t, os.WriteFile(sender.path("secret"), []byte(secret+"\n"), 0o600))
		sender.serveMetered("127.0.0.1:9000", func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body) // a short one fails its signature
			var event client.Event
			if err := verifier.Verify(body, r.Header); err != nil || json.Unmarshal(body, &event) != nil || event.ID != r.Header.Get("Webhook-Id") {
				t.Errorf("%s with %v: %v", body, r.Header, err)
			}
			if down.Load() {
				w.WriteHeader(http.StatusServiceUnavailable)
			} else {
				fmt.Fprint(&got, event.Sandbox, " ")
			}
		})
		sender.up()
		var want strings.Builder
		for i := range 12 {
			down.Store(i >= 2 && i < 9)
			if i == 5 {
				sender.down()
				sender.up()
			}
			id := fmt.Sprint("box", i)
			sender.query(`INSERT INTO sandboxes (id, state) VALUES (?, 'paused')`, id)
			sender.query(`DELETE FROM sandboxes`)
			fmt.Fprint(&want, id, " ")
			time.Sleep(10 * time.Second)
		}
		within(t, time.Minute, "the receiver has "+want.String(), func() bool { return got.String() == want.String() })
	})
}

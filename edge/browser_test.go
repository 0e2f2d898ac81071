package edge_test

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/testenv"
)

func TestViteHotReloadsInChromiumThroughAPrivateURL(t *testing.T) {
	chromium := testenv.Program(t, "chromium")
	m := onLoopback(t)
	privateURL := urlOf("vite") + "/?sandmesh_token=secret"
	m.publish("site", m.worker.serve(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/html")
		fmt.Fprintf(w, `<!doctype html><iframe src="%s"></iframe>`, privateURL)
	}))
	m.sql("INSERT INTO hosts (name, sandbox, port) VALUES ('listed.test', 'site', 80), ('unlisted.test', 'site', 80)")
	m.sql(`UPDATE domains SET origins = '["https://listed.test"]'`)

	script := m.nodeScript("vite.mjs", chromium, m.edge.https, privateURL)
	var log lockedBuffer
	script.Stderr = &log
	in, out := must(script.StdinPipe()), bufio.NewReader(must(script.StdoutPipe()))
	m.ok(script.Start())
	var port uint16
	if _, err := fmt.Fscanln(out, &port); err == nil {
		// Vite refuses a Host that it does not know.
		m.publish("vite", port)
		if r := m.get(urlOf("vite")); r.StatusCode != http.StatusForbidden {
			t.Errorf("with the public Host, Vite answers %d", r.StatusCode)
		}
		m.publish("vite", port, private("secret"), row{"ports": ports(port, `"host": "localhost:{port}"`)})
		fmt.Fprintln(in, "published")
	}
	rest, _ := io.ReadAll(out)
	if err := script.Wait(); err != nil || string(rest) != "done\n" {
		t.Fatalf("%v\n%s%s\nthe edge saw:\n%s", err, rest, log.String(), m.edge.accessLog.String())
	}
}

func TestAVisitorInChromiumStaysInAndSandboxesStayApart(t *testing.T) {
	chromium := testenv.Program(t, "chromium")
	m := onLoopback(t)
	app := func(w http.ResponseWriter, r *http.Request) {
		if name, value, ok := strings.Cut(r.URL.Query().Get("set"), ": "); ok {
			w.Header().Set(name, value)
		}
		switch r.URL.Path {
		case "/worker.js":
			w.Header().Set("Content-Type", "text/javascript")
			fmt.Fprint(w, "onfetch = (event) => event.respondWith(fetch(event.request))")
		case "/framed":
			t.Error("another sandbox's frame was let in")
		default:
			fmt.Fprintf(w, `<!doctype html><h1>%s</h1><p id="cookies">%s</p>`, r.Host, r.Header.Get("Cookie"))
		}
	}
	m.publish("web", 0, private("secret"), row{"ports": fmt.Sprintf(`[{"port": 80, "target_port": %d}, {"port": 81, "target_port": %[1]d}]`, m.worker.serve(app))})
	m.link("l1nk", "web", time.Hour)
	m.publish("evil", m.worker.serve(app))
	m.publish("site", m.worker.serve(app))
	m.sql("INSERT INTO hosts (name, sandbox, port) VALUES ('elsewhere.test', 'site', 80)")
	if out, err := m.nodeScript("visitor.mjs", chromium, m.edge.https).CombinedOutput(); err != nil || string(out) != "done\n" {
		t.Fatalf("%v\n%s\nthe edge saw:\n%s", err, out, m.edge.accessLog.String())
	}
}

package edge_test

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"testing"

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

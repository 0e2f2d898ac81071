package edge_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/testenv"
)

func TestE2BHostsAndRoutingHeaders(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		m.under("e2b.test", "box", []int{3000})
		m.under("e2b.test", "locked", []int{3000}, private("secret"))
		m.get("https://3000-box.e2b.test").reaches("3000-box").want(t, "3000-box.e2b.test", "/")
		m.get("https://3000-box-6532622b-more.e2b.test").reaches("3000-box")

		routed := func(host, id, port string, more ...string) reply {
			t.Helper()
			return m.get("https://e2b.test", append(more, "Host", host, "E2b-Sandbox-Id", id, "E2b-Sandbox-Port", port)...)
		}
		for _, host := range []string{"sandbox.e2b.test", "localhost:3002", "127.0.0.1", "[::1]:443"} {
			routed(host, "box", "3000").reaches("3000-box").want(t, host, "/")
			routed(host, "locked", "3000").wantError(403, "token_required")
			routed(host, "box", "3001").wantError(404, "port_not_published")
			routed(host, "gone", "3000").wantError(502, "unknown_sandbox")
			for _, bad := range [][2]string{{"box", ""}, {"", "3000"}, {"box", "03000"}, {"box", "68536"}, {"box", "3000-locked"}, {"box.mesh", "3000"}} {
				routed(host, bad[0], bad[1]).wantError(400, "bad_host")
			}
			routed(host, "box", "3000", "E2b-Sandbox-Id", "locked").wantError(400, "bad_host")
		}
		routed("3000-box.e2b.test", "locked", "3000", "E2b-Traffic-Access-Token", "secret").reaches("3000-box")
		for _, host := range []string{"e2b.test", "other.e2b.test", "sandbox.mesh.test", "example.org"} {
			routed(host, "box", "3000").wantError(400, "bad_host")
		}

		// An address names no domain, so it serves each that speaks the dialect; a domain serves only its own.
		m.sql("INSERT INTO domains (name, dialect) VALUES ('second.test', 'e2b')")
		m.under("second.test", "other", []int{3000})
		routed("localhost", "other", "3000").reaches("3000-other")
		routed("sandbox.e2b.test", "other", "3000").wantError(502, "unknown_sandbox")
	})
}

func TestE2BTokensAndErrors(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		const url = "https://3000-box.e2b.test"
		body := func(id, code string) map[string]string {
			return map[string]string{"sandboxId": `"` + id + `"`, "message": "*", "code": code}
		}
		m.under("e2b.test", "box", []int{3000}, private("secret"))
		m.get(url, "e2b-traffic-access-token", "secret", "Authorization", "Bearer the-apps-own").reaches("3000-box").
			want(t, "3000-box.e2b.test", "/", "E2b-Traffic-Access-Token", "", "Authorization", "Bearer the-apps-own")
		m.get(url).wantError(403, "token_required").wantFields(body("box", "403"))
		m.get(url, "e2b-traffic-access-token", "wrong").wantError(403, "token_invalid").wantFields(body("box", "403"))
		m.get("https://3000-gone.e2b.test").wantError(502, "unknown_sandbox").wantFields(body("gone", "502"))

		m.publish("closed", 9, row{"domain": "e2b.test"})
		closed := body("closed", "502")
		closed["port"] = "80"
		m.get("https://80-closed.e2b.test").wantError(502, "port_closed").wantFields(closed)
		m.sql("UPDATE sandboxes SET state = 'paused'")
		m.get("https://80-closed.e2b.test").wantError(502, "paused").wantFields(body("closed", "502"))
	})
}

func TestE2BDaemonPortAdmitsNoStranger(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		const url = "https://49983-box.e2b.test"
		l, _ := m.listen(m.worker.net, loopback, 49983)
		m.worker.serveOn(l, &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, r.Host, " ", r.Header.Get("X-Access-Token"))
		})})
		publish := func(r row) { m.publish("box", 0, private("secret"), row{"domain": "e2b.test"}, r) }

		publish(row{"ports": "[3000]"})
		m.get(url).wantError(403, "token_required")
		m.get(url, "e2b-traffic-access-token", "secret").wantError(404, "port_not_published")
		for _, r := range []row{
			{"ports": `[{"port": 49983, "host": "localhost:{port}"}]`},
			{"ports": `[{"port": "*", "host": "localhost:{port}"}]`, "all_ports": 1},
			{"ports": `[{"port": 49983, "access": "private"}]`, "access": "public"},
		} {
			publish(r)
			m.sql("DELETE FROM links")
			m.get(url).wantError(403, "token_required")
			m.get(url, "X-Access-Token", "its-own").wantError(403, "token_invalid")
			m.linkTo("its-own", "box", 49983, time.Hour)
			m.get(url, "X-Access-Token", "its-own").wantBody("49983-box.e2b.test its-own")
			m.get(url, "X-Access-Token", "other", "e2b-traffic-access-token", "secret").wantBody("49983-box.e2b.test other")
		}

		// On any other port the header is the app's alone.
		publish(row{"ports": "[3000]"})
		m.get("https://3000-box.e2b.test", "X-Access-Token", "secret").wantError(403, "token_required")

		// A stranger is refused at once, and not held for a wake.
		publish(row{"ports": "[49983]", "state": "paused", "wake": 1})
		m.get(url+"/files").wantError(403, "token_required")
	})
}

func TestE2BAskingWhetherASandboxRunsDoesNotWakeIt(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		m.under("e2b.test", "box", []int{49983}, row{"state": "paused", "wake": 1})
		m.get("https://49983-box.e2b.test/health").wantError(502, "paused")
		if wakes := m.node.wakeRequests(); len(wakes) > 0 {
			t.Errorf("it was woken by %v", wakes)
		}
		m.get("https://49983-box.e2b.test/files").wantError(504, "wake_timeout")
	})
}

func TestE2BManagementPathsStayBlocked(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		m.under("e2b.test", "box", []int{3000, 49983}, row{"app": "boxes"})
		m.sql("INSERT INTO hosts (name, sandbox, port) VALUES ('daemon.example', 'box', 49983)")
		ask := func(host, target string) reply {
			t.Helper()
			_, in := m.send("any", "POST "+target+" HTTP/1.1\nHost: "+host+"\nE2b-Sandbox-Id: box\nE2b-Sandbox-Port: 49983\nConnection: close\n\n")
			return m.read(http.ReadResponse(in, nil))
		}
		const host = "49983-box.e2b.test"
		for _, target := range []string{
			"/init", "/upgrade", "/freeze", "/unfreeze", "/fsfreeze", "/fsthaw", "/collapse",
			"/%69nit", "/%2569nit", "/%25252525252569nit", "//init", "/./init", "/init/", "/init/.", "/init?x", "/init;x", "/init%00", "/init#x", "/INIT",
			"/files/../init", "/files/%2e%2e/init", "/files%2F..%2Finit", "/%2Finit", "/../../init", `/files\..\init`, "https://" + host + "/init",
			"/%2569nit/%25zz", "/%2569nit/%25", "/init/../files", "/files/..;/init", "/;x/init", "/;x/../init", "/a/..;/../init",
		} {
			ask(host, target).wantError(404, "path_reserved")
		}
		for _, other := range []string{"sandbox.e2b.test", "localhost", "49983-box-x.e2b.test", "49983-boxes.e2b.test", "daemon.example"} {
			ask(other, "/init").wantError(404, "path_reserved")
		}
		m.do(m.client2, m.request("POST", "https://"+host+"/%69nit", nil)).wantError(404, "path_reserved")
		for _, target := range []string{"/health", "/files?path=/init", "/initial", "/files/init", "/files/100%25"} {
			ask(host, target).reaches("49983-box").want(t, host, target)
		}
		ask("3000-box.e2b.test", "/init").reaches("3000-box")

		// Inside a raw stream or another protocol the edge would see no paths.
		_, refusal := m.tunnelTo("https://"+host, "sandmesh-tcp.v1")
		refusal.wantError(404, "port_not_published")
		m.get("https://"+host+"/health", "Connection", "Upgrade", "Upgrade", "h2c").wantError(404, "path_reserved")
	})
}

func TestE2BPassingFaultsAreNotTakenForAStoppedSandbox(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		const health = "https://49983-box.e2b.test/health"
		daemonAt := func(port uint16) {
			m.publish("box", 0, row{"domain": "e2b.test", "ports": fmt.Sprintf(`[{"port": 49983, "target_port": %d}]`, port)})
		}
		daemonAt(9)
		m.get(health).wantError(503, "port_closed")
		daemonAt(m.worker.serveConns(func(conn net.Conn) { _, _ = io.WriteString(conn, "garbage\r\n\r\n") }))
		m.get(health).wantError(503, "app_failed")
		m.sql("UPDATE sandboxes SET target = '192.0.2.1'") // outside the forwarder's networks
		m.get(health).wantError(503, "target_not_allowed")
		m.worker.stop()
		m.get(health).wantError(503, "worker_unreachable")
	})
}

// e2bDaemon stands in for the daemon in an E2B sandbox: health, files, and one Connect stream.
func e2bDaemon() http.HandlerFunc {
	var files sync.Map
	heard := make(chan struct{}, 1)
	mux := http.NewServeMux()
	mux.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) })
	mux.HandleFunc("POST /files", func(w http.ResponseWriter, r *http.Request) {
		path, content := r.URL.Query().Get("path"), io.Reader(r.Body)
		if parts, err := r.MultipartReader(); err == nil {
			content = must(parts.NextPart())
		}
		files.Store(path, must(io.ReadAll(content)))
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `[{"name": %q, "type": "file", "path": %q}]`, filepath.Base(path), path)
	})
	mux.HandleFunc("GET /files", func(w http.ResponseWriter, r *http.Request) {
		content, _ := files.Load(r.URL.Query().Get("path"))
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(content.([]byte)))
	})
	mux.HandleFunc("POST /process.Process/SendInput", func(w http.ResponseWriter, _ *http.Request) {
		heard <- struct{}{}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, "{}")
	})
	// The command ends only on input that the client sends after it has seen the start, so the stream cannot be buffered.
	mux.HandleFunc("POST /process.Process/Start", func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Content-Type", "application/connect+json")
		send := func(flags byte, message string) {
			_, _ = w.Write(append(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(message))), message...))
			_ = http.NewResponseController(w).Flush()
		}
		send(0, `{"event": {"start": {"pid": 7}}}`)
		select {
		case <-heard:
		case <-r.Context().Done():
		}
		send(0, `{"event": {"data": {"stdout": "aGVhcmQ="}}}`)
		send(0, `{"event": {"end": {"exited": true}}}`)
		send(2, `{}`)
	})
	return func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Access-Token") != "running-daemon" {
			http.Error(w, `{"code": 401, "message": "wrong access token"}`, http.StatusUnauthorized)
			return
		}
		mux.ServeHTTP(w, r)
	}
}

// nodeScript prepares a script of testdata/clients to run with the npm packages and to trust the mesh.
func (m *mesh) nodeScript(name string, args ...string) *exec.Cmd {
	m.t.Helper()
	node, modules := testenv.Program(m.t, "node"), testenv.Tool(m.t, "clients/node_modules")
	dir := m.t.TempDir()
	m.ok(os.Symlink(modules, filepath.Join(dir, "node_modules")))
	m.ok(os.WriteFile(filepath.Join(dir, name), must(os.ReadFile(filepath.Join("testdata", "clients", name))), 0o600))
	m.ok(os.WriteFile(filepath.Join(dir, "ca.pem"), m.caPEM, 0o600))
	ctx, cancel := context.WithTimeout(m.t.Context(), 4*patience)
	m.t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, node, append([]string{name}, args...)...)
	cmd.Dir, cmd.WaitDelay = dir, 5*time.Second
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) } // so that it takes its children along
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + dir, "NODE_EXTRA_CA_CERTS=" + filepath.Join(dir, "ca.pem")}
	return cmd
}

func TestTheE2BSDKWorksUnchanged(t *testing.T) {
	m := onLoopback(t)
	m.sql("INSERT INTO domains (name, dialect) VALUES ('e2b.test', 'e2b')")
	for id, port := range map[string]uint16{"running": m.worker.serve(e2bDaemon()), "paused": 1, "restarting": m.worker.serveConns(func(net.Conn) {})} {
		m.publish(id, 0, private("secret"), row{"domain": "e2b.test", "ports": fmt.Sprintf(`[{"port": 49983, "target_port": %d}]`, port)})
		m.linkTo(id+"-daemon", id, 49983, time.Hour)
	}
	m.sql("UPDATE sandboxes SET state = 'paused' WHERE id = 'paused'")

	sdk := m.nodeScript("e2b.mjs")
	sdk.Env = append(sdk.Env, "E2B_SANDBOX_URL=https://"+m.edge.https)
	if out, err := sdk.CombinedOutput(); err != nil || string(out) != "done\n" {
		t.Fatalf("%v\n%s", err, out)
	}
}

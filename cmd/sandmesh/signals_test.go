package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/forwarder/ktls"
)

// A host is one process that runs a whole node, under a stand-in for systemd, with one sandbox.
type host struct {
	t       *testing.T
	dir     string
	binary  string // a link, as an upgrade replaces it
	first   *process
	systemd net.PacketConn
	edge    string        // its plain listener
	release chan struct{} // each value lets one stream end
}

func newHost(t *testing.T) *host {
	t.Parallel()
	short, err := os.MkdirTemp("/tmp", "sandmesh-") // for the notice socket
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(short) })
	h := &host{t: t, dir: filepath.Join(short, "node"), binary: filepath.Join(short, "sandmesh"), release: make(chan struct{})}
	h.install("sandmesh")
	h.systemd, err = net.ListenPacket("unixgram", filepath.Join(short, "notify"))
	must(t, err)
	t.Cleanup(func() { h.systemd.Close() })
	h.sandmesh("init", "--name=a", "--domain=mesh.test", "LOOPBACK", "--set=edge.http=127.0.0.1:0", "--set=edge.http_mode=serve", "--set=stop.drain_timeout=1h")

	run := exec.Command(h.binary, "run", "--dir", h.dir)
	run.Env = append(os.Environ(), "PATH="+short, "NOTIFY_SOCKET="+h.systemd.LocalAddr().String(), "WATCHDOG_USEC=3000000")
	h.first, err = spawn(run, filepath.Join(short, "log"))
	must(t, err)
	t.Cleanup(func() {
		if h.first.kill(); t.Failed() || strings.Contains(h.first.log(), "DATA RACE") {
			t.Error(h.first.log())
		}
	})
	h.awaitNotice("READY=1")
	h.edge = h.service("edge").Listeners["edge.http"]

	app := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "hello")
		if r.URL.Path == "/stream" {
			w.(http.Flusher).Flush()
			select {
			case <-h.release:
				fmt.Fprint(w, "the end")
			case <-r.Context().Done():
			}
		}
	}))
	t.Cleanup(func() { app.CloseClientConnections(); app.Close() })
	h.sandmesh("publish", "web", "--public", "--wait=1m", "--target=127.0.0.1", fmt.Sprint("--port=80:", app.Listener.Addr().(*net.TCPAddr).Port))
	return h
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (h *host) install(program string) {
	path, err := exec.LookPath(program)
	must(h.t, err)
	os.Remove(h.binary)
	must(h.t, os.Symlink(path, h.binary))
}

func (h *host) sandmesh(args ...string) []byte {
	h.t.Helper()
	cmd := exec.Command("sandmesh", append(expand(args), "--dir", h.dir)...)
	cmd.Stderr = h.t.Output()
	out, err := cmd.Output()
	must(h.t, err)
	return out
}

// service waits until the node is ready, and returns one of its services.
func (h *host) service(name string) client.Service {
	h.t.Helper()
	var status client.Status
	must(h.t, json.Unmarshal(h.sandmesh("status", "--json", "--wait", patience.String()), &status))
	for _, s := range status.Services {
		if s.Name == name {
			return s
		}
	}
	h.t.Fatalf("no %s in %+v", name, status)
	return client.Service{}
}

// awaitNotice returns the next notice to systemd that holds the text.
func (h *host) awaitNotice(text string) string {
	h.t.Helper()
	must(h.t, h.systemd.SetReadDeadline(time.Now().Add(patience)))
	for buf := make([]byte, 1024); ; {
		n, _, err := h.systemd.ReadFrom(buf)
		if err != nil {
			h.t.Fatalf("no notice of %s: %v", text, err)
		}
		if notice := string(buf[:n]); strings.Contains(notice, text) {
			return notice
		}
	}
}

// get returns the body after its first line, from a new connection.
func (h *host) get(path string) io.Reader {
	h.t.Helper()
	req, err := http.NewRequestWithContext(h.t.Context(), http.MethodGet, "http://"+h.edge+path, nil)
	must(h.t, err)
	req.Host, req.Close = "80-web.mesh.test", true
	resp, err := new(http.Transport).RoundTrip(req)
	must(h.t, err)
	h.t.Cleanup(func() { resp.Body.Close() })
	body := bufio.NewReader(resp.Body)
	if line, _ := body.ReadString('\n'); line != "hello\n" {
		h.t.Fatalf("got %s %q", resp.Status, line)
	}
	return body
}

func (h *host) finish(stream io.Reader) {
	h.t.Helper()
	select {
	case h.release <- struct{}{}:
	case <-time.After(patience):
		h.t.Fatal("the app no longer has the stream")
	}
	if rest, err := io.ReadAll(stream); err != nil || string(rest) != "the end" {
		h.t.Fatalf("the stream ended with %q, %v", rest, err)
	}
}

// reload sends SIGHUP, and returns the process that systemd is told to watch from then on.
func (h *host) reload(pid int) int {
	h.t.Helper()
	must(h.t, syscall.Kill(pid, syscall.SIGHUP))
	h.awaitNotice("RELOADING=1")
	_, _ = fmt.Sscanf(h.awaitNotice("READY=1"), "MAINPID=%d", &pid) // without one, it is the same
	return pid
}

func TestHandoverKeepsStreamsAndCanBeRepeatedAtOnce(t *testing.T) {
	h := newHost(t)
	stream := h.get("/stream")
	first := h.first.Process.Pid
	second := h.reload(first)
	h.get("/")
	third := h.reload(second)
	h.get("/")
	if second == first || third == second || h.service("node").PID != third {
		t.Fatalf("the processes were %d, %d and %d, and the node runs in %d", first, second, third, h.service("node").PID)
	}
	if lock, _ := os.ReadFile(filepath.Join(h.dir, "edge.lock")); string(lock) != fmt.Sprintln(third) {
		t.Errorf("the edge's lock names %q, want %d", lock, third)
	}
	h.awaitNotice("WATCHDOG=1")

	h.finish(stream)
	must(t, h.first.wait())
	h.get("/")
	if out, _ := exec.Command("sandmesh", "run", "--dir", h.dir).CombinedOutput(); !strings.Contains(string(out), "already running") {
		t.Errorf("a second copy said %q", out)
	}
}

func TestFailedHandoverLeavesTheOldProcessServing(t *testing.T) {
	h := newHost(t)
	stream, pid := h.get("/stream"), h.first.Process.Pid
	path := filepath.Join(h.dir, "sandmesh.toml")
	good, err := os.ReadFile(path)
	must(t, err)
	wantFailure := func(old, replacement, why string) {
		t.Helper()
		must(t, os.WriteFile(path, []byte(strings.Replace(string(good), old, replacement, 1)), 0o600))
		if h.reload(pid) != pid || !strings.Contains(h.first.log(), why) {
			t.Fatalf("want a failed handover that says %q", why)
		}
		h.get("/")
	}
	wantFailure("[edge]", "[egde]", `did you mean "edge.https"`)
	// This one fails only after the old process has stopped its node service.
	wantFailure(`# listen = ""`, fmt.Sprintf("listen = %q", h.edge), "change api.listen")
	if ktls.Probe() != nil {
		wantFailure(`ktls = "off"`, "", `forwarder.ktls = "off"`)
	}
	h.install("false")
	wantFailure("", "", "did not load")

	if got := h.service("node").PID; got != pid {
		t.Errorf("the node runs in %d, want %d", got, pid)
	}
	h.finish(stream)
}

func TestStopLetsOpenStreamsEnd(t *testing.T) {
	h := newHost(t)
	first := h.get("/stream")
	must(t, h.first.Process.Signal(syscall.SIGTERM))
	h.awaitNotice("STOPPING=1")
	h.awaitRefusal()
	h.finish(first)
	must(t, h.first.wait())
}

func TestSecondStopCutsWhatIsOpen(t *testing.T) {
	h := newHost(t)
	stream := h.get("/stream")
	must(t, h.first.Process.Signal(syscall.SIGTERM))
	h.awaitNotice("STOPPING=1")
	must(t, h.first.Process.Signal(syscall.SIGTERM))
	must(t, h.first.wait())
	if rest, err := io.ReadAll(stream); err == nil {
		t.Errorf("a cut stream ended cleanly, with %q", rest)
	}
}

func (h *host) awaitRefusal() {
	h.t.Helper()
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		conn, err := net.Dial("tcp", h.edge)
		if err != nil {
			return
		}
		conn.Close()
	}
	h.t.Fatal("the edge still accepts")
}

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
	"github.com/sandmesh/sandmesh/forwarder"
	"github.com/sandmesh/sandmesh/internal/datadir"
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

func newHost(t *testing.T, flags ...string) *host {
	t.Parallel()
	short, err := os.MkdirTemp("/tmp", "sandmesh-") // for the notice socket
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(short) })
	h := &host{t: t, dir: filepath.Join(short, "node"), binary: filepath.Join(short, "sandmesh"), release: make(chan struct{})}
	h.install("sandmesh")
	h.systemd, err = net.ListenPacket("unixgram", filepath.Join(short, "notify"))
	must(t, err)
	t.Cleanup(func() { h.systemd.Close() })
	h.sandmesh(append([]string{"init", "--name=a", "--domain=mesh.test", "LOOPBACK", "--set=edge.http=127.0.0.1:0", "--set=edge.http_mode=serve", "--set=stop.drain_timeout=1h"}, flags...)...)

	run := exec.Command(h.binary, "run", "--dir", h.dir)
	run.Env = append(os.Environ(), "PATH="+short, "NOTIFY_SOCKET="+h.systemd.LocalAddr().String(), "WATCHDOG_USEC=3000000")
	h.first, err = spawn(run, filepath.Join(short, "log"))
	must(t, err)
	t.Cleanup(func() {
		h.first.kill()
		if t.Failed() || strings.Contains(h.first.log(), "DATA RACE") {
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
		h.wantFailedReload(pid, why)
	}
	wantFailure("[edge]", "[egde]", `did you mean "edge.https"`)
	// This one fails only after the old process has stopped its node service.
	wantFailure(`# listen = ""`, fmt.Sprintf("listen = %q", h.edge), "change api.listen")
	if forwarder.CheckKernelTLS() != nil {
		wantFailure(`ktls = "off"`, "", `forwarder.ktls = "off"`)
	}
	h.install("false")
	wantFailure("", "", "did not load")

	if got := h.service("node").PID; got != pid {
		t.Errorf("the node runs in %d, want %d", got, pid)
	}
	h.finish(stream)
}

// wantFailedReload reloads a process, which must serve on, and say why in its status.
func (h *host) wantFailedReload(pid int, why ...string) {
	h.t.Helper()
	if h.reload(pid) != pid {
		h.t.Fatalf("want a failed reload that says %q", why)
	}
	status := string(h.sandmesh("status", "--wait", patience.String()))
	for _, text := range append(why, "warning: the last reload of node, edge, forwarder failed") {
		if !strings.Contains(status, text) {
			h.t.Fatalf("%q is not in the status:\n%s", text, status)
		}
	}
	h.get("/")
}

// installScript puts a shell script in the binary's place. Descriptor 3 leads to the old process.
func (h *host) installScript(script string) {
	must(h.t, os.Remove(h.binary))
	must(h.t, os.WriteFile(h.binary, []byte("#!/bin/sh\nPATH=/usr/bin:/bin\n"+script+"\n"), 0o700))
}

func TestBadFilesFailTheCheckAndTheReloadButNotTheProcess(t *testing.T) {
	h := newHost(t, "--set=api.listen=127.0.0.1:0")
	pid, path := h.first.Process.Pid, filepath.Join(h.dir, "sandmesh.toml")
	good, err := os.ReadFile(path)
	must(t, err)
	bad := strings.NewReplacer(`# hook = ""`, `hook = "missing.sh"`, `# access_log = ""`, `access_log = "missing/access.log"`).Replace(string(good))
	must(t, os.WriteFile(path, []byte(bad), 0o600))
	another, err := os.ReadFile(filepath.Join(h.dir, "ca.pem"))
	must(t, err)
	must(t, os.WriteFile(filepath.Join(h.dir, "api.pem"), another, 0o600))

	faults := []string{"worker.hook: ", "edge.access_log: ", "private key does not match"}
	out, err := exec.Command("sandmesh", "run", "--check", "--dir", h.dir).CombinedOutput()
	for _, fault := range faults {
		if err == nil || !strings.Contains(string(out), fault) {
			t.Errorf("the check ended with %v, and %q is not in:\n%s", err, fault, out)
		}
	}
	h.wantFailedReload(pid, faults...)

	// The old process restarts its node service without reading those files again.
	h.installScript("printf l >&3; head -c 1 <&3")
	h.wantFailedReload(pid, "did not start")

	h.install("sandmesh")
	must(t, os.WriteFile(path, good, 0o600))
	must(t, os.Remove(filepath.Join(h.dir, "api.pem")))
	if h.reload(pid) == pid || strings.Contains(string(h.sandmesh("status", "--wait", patience.String())), "reload") {
		t.Error("the mended files do not load, or the warning stays")
	}
}

func TestEdgeServesOnWhileAYieldedServiceCannotBeRestarted(t *testing.T) {
	h := newHost(t)
	pid, socket := h.first.Process.Pid, filepath.Join(h.dir, "api.sock")
	h.installScript(fmt.Sprintf("printf l >&3; head -c 1 <&3; rm %s; mkdir -p %[1]s/in-the-way", socket))
	h.reload(pid)
	h.get("/")
	must(t, os.RemoveAll(socket+"/in-the-way"))
	if got := h.service("node").PID; got != pid {
		t.Errorf("the node runs in %d, want %d", got, pid)
	}
}

func TestWatchdogIsFedWhileASuccessorHangs(t *testing.T) {
	h := newHost(t)
	h.installScript("exec cat <&3")
	must(t, h.first.Process.Signal(syscall.SIGHUP))
	h.awaitNotice("RELOADING=1")
	if notice := h.awaitNotice("="); notice != "WATCHDOG=1" {
		t.Errorf("the next notice is %q", notice)
	}
}

func TestSuccessorThatCrashesIsReplacedAndOldStreamsStay(t *testing.T) {
	h := newHost(t)
	stream := h.get("/stream")
	second := h.reload(h.first.Process.Pid)
	must(t, syscall.Kill(second, syscall.SIGKILL))
	notice := h.awaitNotice("MAINPID=")
	edge := h.service("edge")
	if notice != fmt.Sprint("MAINPID=", edge.PID) || edge.PID == second {
		t.Errorf("systemd was told %q, and the edge runs in %d", notice, edge.PID)
	}
	h.edge = edge.Listeners["edge.http"]
	h.get("/")
	h.finish(stream)
	must(t, h.first.wait())
}

func TestRetiredProcessDoesNotHoldUpTheRestartOfItsUnit(t *testing.T) {
	h := newHost(t)
	h.get("/stream")
	second := h.reload(h.first.Process.Pid)
	third := h.reload(second)
	h.await("the third's parent has left", func() bool { return syscall.Kill(second, 0) != nil })
	must(t, syscall.Kill(third, syscall.SIGKILL))
	dir := datadir.Dir(h.dir)
	h.await("the third has ended", func() bool { return !dir.Running("edge.sock") && !dir.Running("forwarder.sock") })
	must(t, h.first.Process.Signal(syscall.SIGTERM)) // as systemd does; stop.drain_timeout is an hour
	must(t, h.first.wait())
}

func TestStopLetsOpenStreamsEnd(t *testing.T) {
	h := newHost(t)
	first := h.get("/stream")
	must(t, h.first.Process.Signal(syscall.SIGTERM))
	h.awaitNotice("STOPPING=1")
	h.await("the edge accepts no more", func() bool {
		conn, err := net.Dial("tcp", h.edge)
		if err == nil {
			conn.Close()
		}
		return err != nil
	})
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

func (h *host) await(what string, holds func() bool) {
	h.t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			h.t.Fatal("it is still not so that " + what)
		}
	}
}

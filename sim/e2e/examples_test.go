package e2e

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// startExample builds a program of deploy/examples, and runs it on a node's host.
func startExample(t *testing.T, on *member, name string, args ...string) *rig.Process {
	t.Helper()
	path, err := rig.Build(t.Context(), t.TempDir(), "deploy/examples/"+name)
	check(t, err)
	p, err := on.StartCommand(exec.Command(path, args...))
	check(t, err)
	return p
}

// printed waits until a process has printed a match of the pattern, and returns its group.
func printed(t *testing.T, p *rig.Process, pattern string) string {
	t.Helper()
	var match []string
	eventually(t, func() error {
		match = regexp.MustCompile(pattern).FindStringSubmatch(p.Log())
		if match == nil {
			return fmt.Errorf("%s has not printed %s", p.Name, pattern)
		}
		return nil
	})
	return match[1]
}

func TestHelloExamplePrintsALinkThatWorks(t *testing.T) {
	m := onLoopback(t)
	n := m.add(rig.NodeSpec{Name: "solo", Region: "ams", Roles: "edge,worker"})
	visitor := m.client(n)

	hello := startExample(t, n, "hello", n.Dir)
	link := printed(t, hello, `(https://\S+)\n`)
	eventually(t, func() error { return answers(visitor, link, http.StatusOK, "hello through solo") })
	check(t, answers(visitor, rig.URL("hello", 80), http.StatusUnauthorized, "token_required"))

	check(t, hello.Signal(syscall.SIGINT))
	check(t, hello.Wait(t.Context()))
	eventually(t, func() error { return answers(visitor, link, http.StatusNotFound, "unknown_sandbox") })
}

func TestOrchestratorExampleFreezesAndThaws(t *testing.T) {
	busybox := testenv.Program(t, "busybox")
	m := inNamespaces(t)
	edge := m.add(rig.NodeSpec{Name: "edge", Region: "ams", Roles: "edge"})
	worker := m.addSplit(rig.NodeSpec{Name: "worker", Region: "sjc", Roles: "worker", InviteFlags: []string{}})
	visitor := m.client(edge)
	site := t.TempDir()
	check(t, os.WriteFile(filepath.Join(site, "index.html"), []byte("awake"), 0o644))

	// A row of that id which it did not write stays as it is.
	m.sandmesh(worker, "sql", "INSERT INTO sandboxes (id, worker, state) VALUES ('web', 'worker', 'paused')")
	printed(t, startExample(t, worker, "orchestrator", "-dir", worker.Dir, busybox, "true"), `(web exists and is not this program's)`)
	check(t, holds(m.sandmesh(worker, "sql", "SELECT access FROM sandboxes"), "private"))
	m.sandmesh(worker, "unpublish", "web")

	orchestrator := startExample(t, worker, "orchestrator", "-dir", worker.Dir, "-idle", "1s", busybox, "httpd", "-f", "-p", "3000", "-h", site)
	pid := printed(t, orchestrator, `started process (\d+) `)
	url := printed(t, orchestrator, `(https://\S+)\n`)
	eventually(t, func() error { return answers(visitor, url, http.StatusOK, "awake") })

	isIn := func(states string) error {
		stat, _ := os.ReadFile("/proc/" + pid + "/stat") // a process that has gone is in state X
		_, after, _ := strings.Cut(string(stat)+") X", ") ")
		if !strings.Contains(states, after[:1]) {
			return fmt.Errorf("the app is in state %s, want one of %s", after[:1], states)
		}
		return nil
	}
	sleepAndWake := func() {
		t.Helper()
		eventually(t, func() error { return isIn("T") })
		if state := m.sandmesh(worker, "sql", "SELECT state FROM sandboxes"); !strings.Contains(state, "paused") {
			t.Fatalf("the app is frozen, and its row says %q", state)
		}
		check(t, answers(visitor, url, http.StatusOK, "awake"))
	}
	sleepAndWake()

	worker.process["node"].Kill()
	m.start(worker, "node")
	sleepAndWake()

	check(t, orchestrator.Signal(syscall.SIGTERM))
	check(t, orchestrator.Wait(t.Context()))
	eventually(t, func() error { return answers(visitor, url, http.StatusNotFound, "unknown_sandbox") })
	eventually(t, func() error { return isIn("XZ") })
}

func TestOrchestratorExampleHoldsItsCommandToAPolicy(t *testing.T) {
	busybox := testenv.Program(t, "busybox")
	o := withInternet(t)
	n := o.setUpOnline(rig.NodeSpec{Name: "solo", Region: "ams", Roles: "edge,worker"}, true)
	o.start(n, "")
	ln, err := o.internet.Listen(t.Context(), "tcp", ":80")
	check(t, err)
	outside := &http.Server{Handler: says("hello from outside\n")}
	go func() { _ = outside.Serve(ln) }() // ends at Close
	defer outside.Close()

	const script = `until "$0" wget -qO- http://198.51.100.1; do "$0" sleep 1; done; "$0" wget -qO- http://198.51.100.2; echo done; "$0" sleep 600`
	orchestrator := startExample(t, n, "orchestrator", "-dir", n.Dir, "-net", "10.88.200.0/30", "-egress", `{"default": "deny", "allow": ["198.51.100.1:80"]}`,
		busybox, "sh", "-c", script, busybox)
	check(t, holds(printed(t, orchestrator, `(?s)hello from outside(.*)done`), "403 Forbidden"))
	check(t, orchestrator.Signal(syscall.SIGTERM))
	check(t, orchestrator.Wait(t.Context()))
}

// The page's sh blocks run as they stand, on other ports and with busybox for Python.
func TestConnectYourOrchestratorPageWorks(t *testing.T) {
	testenv.Program(t, "curl")
	busybox := testenv.Program(t, "busybox")
	m := onLoopback(t)
	sandmesh, err := binary()
	check(t, err)
	dev, err := m.visitor.Start(sandmesh, "dev", "--dir", filepath.Join(m.Dir, "mesh"), "--port", "0")
	check(t, err)
	edgePort := printed(t, dev, `curl .*https://\S+:(\d+)/`)
	appPort := strconv.Itoa(m.FreePort())
	check(t, os.WriteFile(filepath.Join(m.Dir, "index.html"), nil, 0o644))

	page, err := os.ReadFile("../../docs/guides/orchestrator.md")
	check(t, err)
	script := "set -e\n"
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllSubmatch(page, -1) {
		script += string(block[1])
	}
	script = strings.NewReplacer(
		"python3 -m http.server --bind 127.0.0.1 3000", busybox+" httpd -f -h "+m.Dir+" -p 127.0.0.1:"+appPort,
		"/tmp/mesh", filepath.Join(m.Dir, "mesh"), "8443", edgePort, "3000", appPort, "wait=5s", "wait=1m",
	).Replace(script)
	shell, err := m.visitor.Start("sh", "-c", script+"echo finished\n")
	check(t, err)

	printed(t, shell, `(finished)`)
	story := regexp.MustCompile(`(?s)sandmesh_token=.*frozen.*thawed.*visit: 200.*\["web",[1-9]`)
	if log := shell.Log(); !story.MatchString(log) || strings.Count(log, "visit: 200") != 3 || strings.Contains(log, `"error"`) {
		t.Errorf("the page's commands printed:\n%s", log)
	}
}

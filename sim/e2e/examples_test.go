package e2e

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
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
		if match = regexp.MustCompile(pattern).FindStringSubmatch(p.Log()); match == nil {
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
	worker := m.addSplit(rig.NodeSpec{Name: "worker", Region: "sjc", Roles: "worker"})
	visitor := m.client(edge)
	site := t.TempDir()
	check(t, os.WriteFile(filepath.Join(site, "index.html"), []byte("awake"), 0o644))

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

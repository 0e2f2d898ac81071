package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/testenv"
)

// runAs sets up a node, starts it as prepare arranges, and waits until it is ready.
func runAs(t *testing.T, prepare func(run *exec.Cmd), flags ...string) (*host, *exec.Cmd) {
	h := &host{t: t, dir: filepath.Join(t.TempDir(), "node")}
	h.sandmesh(append([]string{"init", "--name=a", "--domain=mesh.test", "LOOPBACK"}, flags...)...)
	run := exec.CommandContext(t.Context(), "sandmesh", "run", "--dir", h.dir)
	prepare(run)
	must(t, run.Start())
	t.Cleanup(func() { _ = run.Wait() }) // the test's context has killed it
	h.service("edge")
	return h, run
}

func TestLogsThatNobodyReadsStopNothing(t *testing.T) {
	t.Parallel()
	for _, reader := range []string{"stalled", "gone"} {
		unread, stderr, err := os.Pipe()
		must(t, err)
		defer unread.Close()
		defer stderr.Close()
		must(t, stderr.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
		_, _ = stderr.Write(make([]byte, 4<<20)) // fills the pipe, and then times out
		if reader == "gone" {
			unread.Close()
		}
		accessLog := filepath.Join(t.TempDir(), "fifo")
		must(t, syscall.Mkfifo(accessLog, 0o600))

		_, run := runAs(t, func(run *exec.Cmd) { run.Stderr = stderr }, "--set=edge.access_log="+accessLog)
		must(t, run.Process.Signal(syscall.SIGTERM))
		must(t, run.Wait())
	}
}

func TestFirstProcessOfAContainerDoesNotHandOver(t *testing.T) {
	t.Parallel()
	ownPIDs := &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID}
	trial := exec.Command("true")
	trial.SysProcAttr = ownPIDs
	if trial.Run() != nil {
		testenv.Lacks(t, "the right to make a PID namespace")
	}
	h, run := runAs(t, func(run *exec.Cmd) { run.SysProcAttr = ownPIDs })
	must(t, run.Process.Signal(syscall.SIGHUP))
	h.await("the reload is refused", func() bool { return strings.Contains(h.service("edge").ReloadError, "first process") })
}

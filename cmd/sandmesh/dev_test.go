package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/sandmesh/sandmesh/internal/datadir"
)

// TestDevNeedsNoRootAndStatusWaitsForAllOfIt starts the dev mesh as a script would, with no directory named.
func TestDevNeedsNoRootAndStatusWaitsForAllOfIt(t *testing.T) {
	t.Parallel()
	const nobody = 65534
	dropRoot := runtime.GOOS == "linux" && os.Geteuid() == 0
	home, err := os.MkdirTemp("/tmp", "sandmesh-") // another user cannot enter t.TempDir
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(home) })
	if dropRoot {
		must(t, os.Chown(home, nobody, nobody))
	}
	environ := []string{"HOME=" + home, "GORACE=" + os.Getenv("GORACE")}
	if _, err := os.Stat(string(datadir.System)); err == nil { // commands would prefer the installed node
		environ = append(environ, "SANDMESH_DIR="+filepath.Join(home, "mesh"))
	}
	command := func(args ...string) *exec.Cmd {
		cmd := exec.Command("sandmesh", args...)
		cmd.Dir, cmd.Env = home, environ
		if dropRoot {
			cmd.Path = "/proc/self/exe" // its folder is root's alone
			cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
		}
		return cmd
	}
	dev, err := spawn(command("dev", "--port=0"), filepath.Join(home, "log"))
	must(t, err)
	t.Cleanup(func() {
		dev.kill()
		if t.Failed() || strings.Contains(dev.log(), "DATA RACE") {
			t.Error(dev.log())
		}
	})
	wantOutput := func(pattern string, args ...string) {
		t.Helper()
		if out, err := command(args...).CombinedOutput(); err != nil || !regexp.MustCompile(pattern).Match(out) {
			t.Fatalf("%v: %v, and %q is not in:\n%s", args, err, pattern, out)
		}
	}

	wantOutput(`members: \d of 4 up`, "status", "--wait", patience.String())
	wantOutput(`(?m)^demo .* https://8080-demo.sandmesh.localhost:\d+$`, "ls")
	must(t, dev.Process.Signal(os.Interrupt))
	must(t, dev.wait())
}

package testenv

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
)

// Isolated reports whether a top-level test runs in a network namespace of its own, in which only
// loopback is up. If not, it runs the test again in one, and the caller has nothing left to do.
func Isolated(t *testing.T) bool {
	t.Helper()
	if os.Getenv("SANDMESH_ISOLATED") != "" {
		if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}); err != nil {
			t.Fatal(err)
		}
		return true
	}
	Root(t)
	again := exec.CommandContext(t.Context(), os.Args[0], "-test.run", "^"+t.Name()+"$", "-test.timeout", "5m", "-test.v")
	again.Env = append(os.Environ(), "SANDMESH_ISOLATED=1")
	again.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	out, err := again.CombinedOutput()
	// The prefix keeps tools that read test output from taking these lines for this process's.
	t.Logf("in a namespace:\n| %s", strings.ReplaceAll(string(out), "\n", "\n| "))
	if err != nil {
		t.Error(err)
	}
	return false
}

// Package testenv lets a test ask for what not every machine has. A user's test
// run skips with the reason; with CI=true the same lack is a failure.
package testenv

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"
)

// Lacks ends a test that cannot run here, naming what it needs.
func Lacks(tb testing.TB, what string) {
	tb.Helper()
	if os.Getenv("CI") == "true" {
		tb.Fatalf("this test must run in CI, and needs %s", what)
	}
	tb.Skipf("needs %s", what)
}

// Root requires root on Linux.
func Root(tb testing.TB) {
	tb.Helper()
	if runtime.GOOS != "linux" || os.Geteuid() != 0 {
		Lacks(tb, "root on Linux")
	}
}

// Program requires an outside program and returns its path.
func Program(tb testing.TB, name string) string {
	tb.Helper()
	for _, candidate := range []string{name, filepath.Join("/usr/sbin", name)} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	Lacks(tb, "the program "+name)
	return ""
}

// Tool requires a file or folder that .ci/run provides beyond the system's
// packages, such as a guest kernel or node_modules, and returns its path.
func Tool(tb testing.TB, name string) string {
	tb.Helper()
	path := filepath.Join(ToolDir(), name)
	if _, err := os.Stat(path); err != nil {
		Lacks(tb, path+", which .ci/run sets up")
	}
	return path
}

// ToolDir is where tools are kept from one run of the tests to the next.
func ToolDir() string {
	cache, _ := os.UserCacheDir() // without one, the caller's first use fails and says so
	return cmp.Or(os.Getenv("SANDMESH_TEST_TOOLS"), filepath.Join(cache, "sandmesh-test-tools"))
}

// Package guest runs a package's tests again inside a QEMU guest, whose Debian
// kernel has the TLS and WireGuard that the host's may lack.
//
// The guest is emulated, so it proves behaviour and says nothing of speed.
package guest

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/testenv"
)

const (
	timeout = 10 * time.Minute
	// commandLine skips what only costs time under emulation, and a check of the timer that panics on a busy host.
	commandLine = "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check"
	// passed is printed only if the tests pass. QEMU's own exit status is 0 either way.
	passed = "guest: the tests passed"
)

// initScript is the guest's first process. The tests' arguments follow it.
const initScript = `#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin CI=true SANDMESH_GUEST=1
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mount -t tracefs trace /sys/kernel/tracing
for module in $(cat /modules/order); do insmod /modules/$module; done
ip link set lo up
uname -r
/test -test.v -test.timeout %s -test.run '%s' && echo '%s'
reboot -f
`

// Inside reports whether this process runs in the guest.
func Inside() bool { return os.Getenv("SANDMESH_GUEST") != "" }

// Run builds the tests of the current directory, and runs those that match the pattern in a guest.
// It logs their output, and fails t unless there were some and all passed.
func Run(t *testing.T, pattern string) {
	t.Helper()
	qemu := testenv.Program(t, "qemu-system-x86_64")
	kernel := testenv.Tool(t, "guest/vmlinuz")
	initramfs := filepath.Join(t.TempDir(), "initramfs")
	if err := pack(t, initramfs, fmt.Sprintf(initScript, timeout-time.Minute, pattern, passed)); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	defer cancel()
	out, err := exec.CommandContext(ctx, qemu,
		"-accel", "tcg", "-cpu", "max", "-smp", "1", "-m", "768",
		"-nodefaults", "-display", "none", "-serial", "stdio", "-nic", "none", "-no-reboot",
		"-kernel", kernel, "-initrd", initramfs, "-append", commandLine,
	).CombinedOutput()
	// The prefix keeps tools that read test output from taking these lines for the host's.
	console := strings.ReplaceAll(strings.ReplaceAll(string(out), "\r", ""), "\n", "\n| ")
	t.Logf("the guest's console:\n| %s", console)
	if err != nil || !strings.Contains(console, passed) || !strings.Contains(console, "--- PASS") {
		t.Fatalf("the tests did not pass in the guest (QEMU: %v)", err)
	}
}

// pack writes the prepared initramfs, and behind it a second archive with the tests. The kernel unpacks both.
func pack(t *testing.T, path, init string) error {
	base, err := os.ReadFile(testenv.Tool(t, "guest/initramfs"))
	if err != nil {
		return err
	}
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "init"), []byte(init), 0o755); err != nil {
		return err
	}
	build := exec.CommandContext(t.Context(), "go", "test", "-c", "-vet=off", "-ldflags=-s -w", "-o", filepath.Join(dir, "test"), ".")
	build.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS=linux", "GOARCH=amd64")
	if out, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("build the tests: %w\n%s", err, out)
	}
	archive := bytes.NewBuffer(base)
	cpio := exec.CommandContext(t.Context(), testenv.Program(t, "cpio"), "--quiet", "--create", "--format", "newc")
	cpio.Dir, cpio.Stdin, cpio.Stdout = dir, strings.NewReader("init\ntest\n"), archive
	if err := cpio.Run(); err != nil {
		return fmt.Errorf("pack the tests: %w", err)
	}
	return os.WriteFile(path, archive.Bytes(), 0o600)
}

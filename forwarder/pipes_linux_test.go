package forwarder

import (
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// testSmallPipes uploads while the kernel refuses to enlarge a pipe. A kernel without commit
// 7e7be31bfdb0 drops the part of a record that does not fit, which the checksum shows.
// On any other, the count of copied bytes shows that the relay did not take the risk.
func testSmallPipes(t *testing.T) {
	const size = 1 << 20
	w := newWorld(t)
	w.config.KTLS = true
	l := w.serveLoopback()
	for _, c := range []struct {
		name, limit, value string
		copied             float64
	}{
		{"one page", "pipe-max-size", "4096", size},
		{"two pages, as past the user's quota", "pipe-user-pages-soft", "1", size},
		{"the default sixteen pages", "pipe-max-size", "65536", 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			limitPipes(t, c.limit, c.value)
			before, p := l.counted("ktls_copied_bytes_total", ""), l.openPipe(t, "")
			go func() {
				_, _ = io.CopyBuffer(struct{ io.Writer }{p.edge}, noise(1, size), make([]byte, 256<<10)) // the checksum tells
				_ = p.edge.CloseWrite()
			}()
			if got, want := checksum(p.app), checksum(noise(1, size)); got != want {
				t.Errorf("the app got %s, want %s", got, want)
			}
			if copied := l.counted("ktls_copied_bytes_total", "") - before; copied != c.copied {
				t.Errorf("%.0f bytes were copied, want %.0f", copied, c.copied)
			}
			go func() {
				_, _ = io.Copy(struct{ net.Conn }{p.app}, noise(2, size))
				_ = p.app.Close()
			}()
			if got, want := checksum(p.edge), checksum(noise(2, size)); got != want {
				t.Errorf("the edge got %s, want %s", got, want)
			}
		})
	}
}

// limitPipes sets a limit in /proc/sys/fs, and makes it bind this process until the test ends.
func limitPipes(t *testing.T, limit, value string) {
	path := "/proc/sys/fs/" + limit
	old := must(os.ReadFile(path))
	check(os.WriteFile(path, []byte(value), 0))

	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var privileged [2]unix.CapUserData
	check(unix.Capget(&header, &privileged[0]))
	become := func(sets [2]unix.CapUserData) {
		if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&sets)), 0); errno != 0 {
			t.Fatalf("capset: %v", errno)
		}
		dropPooledPipes()
	}
	plain := privileged
	plain[0].Effective &^= 1<<unix.CAP_SYS_RESOURCE | 1<<unix.CAP_SYS_ADMIN
	become(plain)
	t.Cleanup(func() {
		become(privileged)
		check(os.WriteFile(path, old, 0))
	})
}

// dropPooledPipes relies on a sync.Pool keeping nothing through two collections.
func dropPooledPipes() {
	runtime.GC()
	runtime.GC()
}

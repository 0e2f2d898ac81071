package forwarder

import (
	"context"
	"io"
	"net"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/sandmesh/sandmesh/internal/record"
)

// testSystemCalls has the guest's kernel trace what a relay does with its two sockets.
// The userspace relay shows that the trace would see a copy.
func testSystemCalls(t *testing.T) {
	const size, records = 8 << 20, 8 << 20 / record.MaxPayload
	for _, kernelTLS := range []bool{true, false} {
		w, sockets := newWorld(t), new(socketSet)
		listener := listenTCP()
		w.config.KTLS, w.config.Listener = kernelTLS, notingListener{listener.(*net.TCPListener), sockets}
		w.connect = func() net.Conn { return must(net.Dial("tcp", listener.Addr().String())) }
		w.config.Dial = func(ctx context.Context, kind, addr string) (net.Conn, error) {
			return sockets.note(new(net.Dialer).DialContext(ctx, kind, addr))
		}
		l := w.serveLoopback()
		var edge *client
		if relayAllocations(func() { edge = w.open(l.route) }) == 0 {
			t.Error("the profile missed the making of a relay, so it would miss all else")
		}
		app := must(l.apps.Accept())
		var total float64
		awaitCounted := func() {
			w.eventually("the count", func() bool { return w.counted("bytes_total", "in")+w.counted("bytes_total", "out") == total })
		}

		for direction, ends := range map[string][2]net.Conn{"upload": {edge, app}, "download": {app, edge}} {
			transfer(ends[0], ends[1], 1<<20) // fills the pools
			total += 1 << 20
			awaitCounted()
			total += size
			var allocations int64
			calls := trace(sockets, func() {
				allocations = relayAllocations(func() { transfer(ends[0], ends[1], size) })
				awaitCounted() // the relay's last call may return after its bytes have been read
			})
			t.Logf("%s %s: %d bytes copied, %d spliced, %d allocations for %d records, %d system calls per GB",
				w.forwarder.path(), direction, calls.copied, calls.spliced, allocations, records, calls.count*1e9/size)
			if kernelTLS && (calls.copied != 0 || calls.spliced != 2*size) || !kernelTLS && calls.copied < 2*size {
				t.Error("the bytes did not take the path that they should")
			}
			if allocations > records/4 {
				t.Error("that is allocation by the record")
			}
		}
		_, _ = edge.Close(), app.Close()
	}
}

// relayAllocations counts what relays allocate while f runs. The rest of the process
// allocates by the second, so a count of all would depend on how busy the host is.
func relayAllocations(f func()) int64 {
	sofar := func() (total int64) {
		runtime.GC() // the profile is as of the last collection
		var profile []runtime.MemProfileRecord
		n, whole := 0, false
		for !whole {
			profile = make([]runtime.MemProfileRecord, n+64)
			n, whole = runtime.MemProfile(profile, true)
		}
		for _, site := range profile[:n] {
			for frames, more := runtime.CallersFrames(site.Stack()), true; more; {
				var frame runtime.Frame
				frame, more = frames.Next()
				if strings.Contains(frame.Function, "/internal/relay.") {
					total += site.AllocObjects
					break
				}
			}
		}
		return total
	}
	before, rate := sofar(), runtime.MemProfileRate
	runtime.MemProfileRate = 1
	f()
	runtime.MemProfileRate = rate
	return sofar() - before
}

func transfer(from io.Writer, to io.Reader, size int) {
	out, in := make([]byte, 256<<10), make([]byte, 256<<10)
	var sender sync.WaitGroup
	sender.Go(func() {
		for range size / len(out) {
			must(from.Write(out))
		}
	})
	for range size / len(in) {
		must(io.ReadFull(to, in))
	}
	sender.Wait()
}

// A socketSet holds the forwarder's descriptors, in hex as the trace shows them.
type socketSet struct{ sync.Map }

func (s *socketSet) note(conn net.Conn, err error) (net.Conn, error) {
	if err == nil {
		err = must(conn.(*net.TCPConn).SyscallConn()).Control(func(fd uintptr) { s.Store(strconv.FormatInt(int64(fd), 16), true) })
	}
	return conn, err
}

func (s *socketSet) has(fd string) bool {
	_, ok := s.Load(fd)
	return ok
}

type notingListener struct {
	*net.TCPListener
	sockets *socketSet
}

func (l notingListener) Accept() (net.Conn, error) { return l.sockets.note(l.TCPListener.Accept()) }

type systemCalls struct{ count, copied, spliced int }

// trace sums up the system calls on the sockets while f runs.
func trace(sockets *socketSet, f func()) (calls systemCalls) {
	const dir, splice = "/sys/kernel/tracing/", "275"
	// On amd64: read, write, readv, writev, sendto, recvfrom, sendmsg and recvmsg.
	copying := []string{"0", "1", "19", "20", "44", "45", "46", "47"}
	set := func(file, value string) { check(os.WriteFile(dir+file, []byte(value), 0)) }
	set("trace", "")
	set("buffer_size_kb", "8192")
	set("events/raw_syscalls/filter", "id == "+strings.Join(append(copying, splice), " || id == "))
	set("events/raw_syscalls/enable", "1")
	f()
	set("events/raw_syscalls/enable", "0")

	event := regexp.MustCompile(`-(\d+) [^:]*: sys_(?:enter: NR (\d+) \((\w+), \w+, (\w+),|exit: NR \d+ = (-?\d+))`)
	entered := map[string]string{} // by thread, the call on one of the sockets that it is in
	for line := range strings.Lines(string(must(os.ReadFile(dir + "trace")))) {
		e := event.FindStringSubmatch(line)
		if e == nil {
			continue
		}
		thread, number, first, third, result := e[1], e[2], e[3], e[4], e[5]
		if result == "" {
			entered[thread] = ""
			if sockets.has(first) || number == splice && sockets.has(third) {
				entered[thread] = number
				calls.count++
			}
			continue
		}
		if n := max(0, must(strconv.Atoi(result))); entered[thread] == splice {
			calls.spliced += n
		} else if slices.Contains(copying, entered[thread]) {
			calls.copied += n
		}
	}
	return calls
}

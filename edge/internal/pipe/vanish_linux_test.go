package pipe

import (
	"errors"
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandmesh/sandmesh/internal/testenv"
)

func TestAPeerThatHasVanishedIsAbortedAndOneThatDoesNotReadIsNot(t *testing.T) {
	const limit = 500 * time.Millisecond
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	defer l.Close()
	aborted := make(chan string, 2)
	connect := func(name string) (client, server *net.TCPConn) {
		near, err := net.Dial("tcp", l.Addr().String())
		check(err)
		far, err := l.Accept()
		check(err)
		stop := AbortWhenVanished(far, limit, func() { aborted <- name })
		t.Cleanup(func() { stop(); near.Close(); far.Close() })
		return near.(*net.TCPConn), far.(*net.TCPConn)
	}

	_, stalled := connect("the peer that does not read")
	for err = nil; err == nil; {
		check(stalled.SetWriteDeadline(time.Now().Add(limit)))
		_, err = stalled.Write(make([]byte, 1<<20))
	}

	// A filter that accepts no packet makes a socket deaf, as a pulled cable does.
	client, server := connect("the peer that has vanished")
	raw, err := client.SyscallConn()
	check(err)
	dropAll := &unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
	check(raw.Control(func(fd uintptr) {
		err = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, dropAll)
	}))
	if errors.Is(err, unix.EPERM) {
		testenv.Lacks(t, "root, which this kernel demands for a filter on a TCP socket")
	}
	check(err)
	_, err = server.Write([]byte("heartbeat"))
	check(err)

	select {
	case name := <-aborted:
		if name != "the peer that has vanished" {
			t.Errorf("%s was aborted", name)
		}
	case <-time.After(time.Minute):
		t.Error("nobody was aborted")
	}
}

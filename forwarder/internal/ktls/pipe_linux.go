package ktls

import (
	"fmt"
	"os"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sandmesh/sandmesh/internal/record"
)

// wantedPipeSize is what a pipe is enlarged to: with pages of 4 KiB, room for 21 records.
const wantedPipeSize = 512 << 10

// A pipe is an empty kernel pipe, or one that holds bytes of a single tunnel.
type pipe struct {
	ends
	size    int             // in bytes, as the kernel reports it
	cleanup runtime.Cleanup // closes the pipe once the pool has dropped it
}

type ends struct{ read, write int }

func (e ends) close() { _, _ = unix.Close(e.read), unix.Close(e.write) }

var emptyPipes sync.Pool

// borrowPipe returns an empty pipe, or nil if the process may open no more.
func borrowPipe() *pipe {
	if p, ok := emptyPipes.Get().(*pipe); ok {
		return p
	}
	var fds [2]int
	if unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
		return nil
	}
	p := &pipe{ends: ends{read: fds[0], write: fds[1]}}
	p.cleanup = runtime.AddCleanup(p, ends.close, p.ends)
	p.enlarge()
	return p
}

// enlarge asks for the wanted size, and notes the size that the pipe then has. The kernel
// refuses once the user's pipes hold fs.pipe-user-pages-soft pages between them.
func (p *pipe) enlarge() {
	var err error
	if p.size, err = unix.FcntlInt(uintptr(p.read), unix.F_SETPIPE_SZ, wantedPipeSize); err != nil {
		p.size, _ = unix.FcntlInt(uintptr(p.read), unix.F_GETPIPE_SZ, 0) // a failure's -1 has room for no record
	}
}

// records returns how many TLS records the pipe is sure to take whole.
//
// That must be known beforehand. Kernels without commit 7e7be31bfdb0 splice as much of a
// record as fits, drop the rest, and report no error. A pipe's room is counted in slots, one
// for each page of its size, and a slot takes one piece of memory however short. A record is
// decrypted into fresh pages, which are all apart when memory is fragmented. So it may need
// a slot for each page that it fills, and one more at either end.
func (p *pipe) records() int {
	page := os.Getpagesize()
	return p.size / page / (record.MaxPayload/page + 2)
}

func (p *pipe) giveBack() { emptyPipes.Put(p) }

// discard closes a pipe that still holds a tunnel's bytes, so that no other tunnel gets them.
func (p *pipe) discard() {
	p.cleanup.Stop()
	p.close()
}

// decryptsIntoPages reports whether [pipe.records] holds on this kernel. Before Linux 6.0
// a record was decrypted where it had arrived, in as many pieces as the network had made of it.
var decryptsIntoPages = sync.OnceValue(func() bool {
	var (
		name  unix.Utsname
		major int
	)
	if unix.Uname(&name) == nil {
		_, _ = fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.", &major) // if it is unknown, it stays 0
	}
	return major >= 6
})

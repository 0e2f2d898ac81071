package socket

import (
	"os"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// yield parks a stream that has had its turn until every other goroutine that can run has, and
// the runtime has asked the kernel which sockets are ready.
//
// Go asks that only when a processor has nothing to run, and otherwise every 10 ms. A bulk stream
// always has bytes and never parks, and the thread that runs it is usually the one that was waiting
// in epoll. So a small request on another socket goes unnoticed for up to 10 ms, even beside an idle
// processor. [runtime.Gosched] does not help once all processors are busy, because the run queues come
// before the poll. The stream therefore waits for the poll itself, on an event that is ready at once.
func yield() {
	if p := sharedPoll(); p != nil {
		p.await()
	} else {
		runtime.Gosched()
	}
}

// A poll lets goroutines wait for the runtime's next look at the network. The first to come
// waits on the event, and those that come meanwhile go on with it.
type poll struct {
	event    *os.File // an eventfd, which is never read: every write makes epoll report it again
	raw      syscall.RawConn
	signal   func(fd uintptr) bool
	signaled bool // belongs to the goroutine that waits on the event

	mu      sync.Mutex // guards the fields below; never held across I/O
	done    sync.Cond
	waiting bool
	round   uint64
}

// sharedPoll is one for the process, as the runtime's poller is. Simulated streams never get here.
var sharedPoll = sync.OnceValue(func() *poll {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil
	}
	p := &poll{event: os.NewFile(uintptr(fd), "turns")}
	p.raw, _ = p.event.SyscallConn() // fails only for a nil File
	p.done.L, p.signal = &p.mu, p.signalOnce
	return p
})

func (p *poll) await() {
	p.mu.Lock()
	if p.waiting {
		for round := p.round; p.round == round; {
			p.done.Wait()
		}
		p.mu.Unlock()
		return
	}
	p.waiting = true
	p.mu.Unlock()

	_ = p.raw.Read(p.signal) // a failure only shortens the wait

	p.mu.Lock()
	p.waiting = false
	p.round++
	p.mu.Unlock()
	p.done.Broadcast()
}

// signalOnce is called twice for a wait: it sets the event off, and then finds it reported.
func (p *poll) signalOnce(fd uintptr) (done bool) {
	if !p.signaled {
		one := uint64(1)
		_, _, errno := syscall.RawSyscall(unix.SYS_WRITE, fd, uintptr(unsafe.Pointer(&one)), unsafe.Sizeof(one))
		p.signaled = errno == 0
		return !p.signaled
	}
	p.signaled = false
	return true
}

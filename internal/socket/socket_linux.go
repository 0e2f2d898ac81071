package socket

import (
	"net"
	"syscall"
	"unsafe"
)

// maxVector is the most buffers that one system call takes.
const maxVector = 16

func rawConn(conn net.Conn) syscall.RawConn {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return nil
	}
	raw, _ := tcp.SyscallConn() // fails only for a zero TCPConn
	return raw
}

type readv struct{ room Room }

func (r *readv) Do(fd uintptr) (int, syscall.Errno) {
	n, errno := vectorCall(syscall.SYS_READV, fd, r.room.Lend())
	if n == 0 {
		r.room.Unused()
	}
	return n, errno
}

type writev struct{ buffers [][]byte }

func (w *writev) Do(fd uintptr) (int, syscall.Errno) {
	return vectorCall(syscall.SYS_WRITEV, fd, w.buffers)
}

// vectorCall does not tell the scheduler of the call. It never blocks, but a large
// copy lasts long enough for the runtime to hand the processor to another thread
// and take it back, which costs more than it gains.
func vectorCall(trap, fd uintptr, buffers [][]byte) (int, syscall.Errno) {
	var vector [maxVector]syscall.Iovec
	count := min(len(buffers), maxVector)
	for i, b := range buffers[:count] {
		vector[i].Base = unsafe.SliceData(b)
		vector[i].SetLen(len(b))
	}
	n, _, errno := syscall.RawSyscall(trap, fd, uintptr(unsafe.Pointer(&vector)), uintptr(count))
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

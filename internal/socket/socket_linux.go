package socket

import (
	"net"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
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

type receive struct{ room Room }

func (r *receive) Do(fd uintptr) (int, syscall.Errno) {
	n, errno := transfer(unix.SYS_RECVFROM, unix.SYS_RECVMSG, fd, r.room.Lend(), 0)
	if n == 0 {
		r.room.Unused()
	}
	return n, errno
}

type send struct{ buffers [][]byte }

func (s *send) Do(fd uintptr) (int, syscall.Errno) {
	return transfer(unix.SYS_SENDTO, unix.SYS_SENDMSG, fd, s.buffers, unix.MSG_NOSIGNAL)
}

// transfer makes the system call for one buffer or that for many. Both are a socket's
// own, which skip the file layer that read and write go through.
//
// It does not tell the scheduler. The call never blocks, but it lasts long enough for the
// runtime to hand the processor to another thread and take it back, which costs more than it gains.
func transfer(one, many, fd uintptr, buffers [][]byte, flags uintptr) (int, syscall.Errno) {
	var (
		n     uintptr
		errno syscall.Errno
	)
	if len(buffers) == 1 {
		n, _, errno = syscall.RawSyscall6(one, fd, uintptr(unsafe.Pointer(unsafe.SliceData(buffers[0]))), uintptr(len(buffers[0])), flags, 0, 0)
	} else {
		var vector [maxVector]unix.Iovec
		count := min(len(buffers), maxVector)
		for i, b := range buffers[:count] {
			vector[i].Base = unsafe.SliceData(b)
			vector[i].SetLen(len(b))
		}
		message := unix.Msghdr{Iov: &vector[0]}
		message.SetIovlen(count)
		n, _, errno = syscall.RawSyscall(many, fd, uintptr(unsafe.Pointer(&message)), flags)
	}
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

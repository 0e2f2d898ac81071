//go:build !linux

package socket

import (
	"net"
	"syscall"
)

// Outside Linux every stream takes the portable path, so these Ops are never run.
func rawConn(net.Conn) syscall.RawConn { return nil }

type readv struct{ room Room }

func (*readv) Do(uintptr) (int, syscall.Errno) { return 0, syscall.ENOSYS }

type writev struct{ buffers [][]byte }

func (*writev) Do(uintptr) (int, syscall.Errno) { return 0, syscall.ENOSYS }

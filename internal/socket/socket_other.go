//go:build !linux

package socket

import (
	"net"
	"syscall"
)

// Outside Linux every stream takes the portable path, so these Ops are never run.
func rawConn(net.Conn) syscall.RawConn { return nil }

type receive struct{ room Room }

func (*receive) Do(uintptr) (int, syscall.Errno) { return 0, syscall.ENOSYS }

type send struct{ buffers [][]byte }

func (*send) Do(uintptr) (int, syscall.Errno) { return 0, syscall.ENOSYS }

func yield() {}

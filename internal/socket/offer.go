package socket

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Offer is Write that returns where it would wait, with what the kernel has taken by then.
// Off the fast path that is always nothing.
func (c *Conn) Offer(p []byte) (int, error) {
	if !c.Native() || len(p) == 0 {
		return 0, nil
	}
	c.only.out[0] = p
	c.send.buffers = c.only.out[:]
	c.out.op, c.out.wait = &c.send, false
	err := c.raw.Write(c.out.try)
	c.only.out[0], c.send.buffers = nil, nil
	switch {
	case err != nil:
		return 0, err
	case c.out.errno != 0 && c.out.errno != syscall.EAGAIN:
		return 0, os.NewSyscallError("write", c.out.errno)
	}
	return c.out.n, nil
}

// LimitUnsent has the kernel take no more writes while about n bytes wait to be sent, so that
// what is written next does not queue behind megabytes. It does nothing off the fast path.
func (c *Conn) LimitUnsent(n int) {
	if c.Native() {
		_ = c.raw.Control(func(fd uintptr) { // without the limit the stream still works
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, n)
		})
	}
}

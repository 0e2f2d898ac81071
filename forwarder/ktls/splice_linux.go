package ktls

import (
	"errors"
	"io"
	"os"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/internal/socket"
)

// pipeSize is the most that one round of splices moves: sixteen full records.
const pipeSize = 16 * record.MaxPayload

// SendFrom sends all that src does, and returns nil at its end, which it does not pass on.
func (c *Conn) SendFrom(src *socket.Conn, moved func(n int)) error {
	h := new(hop)
	defer h.release()
	for {
		var errWrite error
		_, errRead := src.ReadWith((*fill)(h))
		if errRead == nil {
			errWrite = h.drainTo(c.sock, moved)
		} else if lacksPipe(errRead) {
			errRead, errWrite = c.copyOnce(src.Read, c.sock, moved)
		}
		switch {
		case errors.Is(errRead, io.EOF):
			return nil
		case errRead != nil:
			return record.PlainError{Err: errRead}
		case errWrite != nil:
			return errWrite
		}
	}
}

// ReceiveTo writes all that the peer sends to dst, and returns nil after its close_notify.
func (c *Conn) ReceiveTo(dst *socket.Conn, moved func(n int)) error {
	h := &hop{gather: true}
	defer h.release()
	for c.readErr == nil {
		_, err := c.sock.ReadWith((*fill)(h))
		switch {
		case errors.Is(err, unix.EINVAL):
			c.readErr = c.takeControl()
		case socket.IsTimeout(err):
			return err
		case lacksPipe(err):
			// Read remembers an end, and a timeout comes again.
			if _, err := c.copyOnce(c.Read, dst, moved); err != nil {
				return record.PlainError{Err: err}
			}
		case err != nil:
			c.readErr = streamError(err)
		default:
			if err := h.drainTo(dst, moved); err != nil {
				return record.PlainError{Err: err}
			}
		}
	}
	if errors.Is(c.readErr, io.EOF) {
		return nil
	}
	return c.readErr
}

func lacksPipe(err error) bool { return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) }

// copyOnce moves one read through this process. It keeps a tunnel open while there is no descriptor for a pipe.
func (c *Conn) copyOnce(read func([]byte) (int, error), dst *socket.Conn, moved func(n int)) (errRead, errWrite error) {
	buf := make([]byte, record.MaxPayload)
	n, err := read(buf)
	if err != nil {
		return err, nil
	}
	c.copied(n)
	return nil, dst.WriteAll([][]byte{buf[:n]}, moved)
}

// takeControl reads the record that splice refused, which holds no data.
func (c *Conn) takeControl() error {
	message := &receive{payload: make([]byte, 64)} // an alert has 2 bytes, a KeyUpdate 5
	n, err := c.sock.ReadWith(message)
	if err != nil {
		return streamError(err)
	}
	return record.Control(message.kind, message.payload[:n])
}

// A hop moves bytes from one socket to another through a pipe, which it holds only while they are in it.
type hop struct {
	pipe *pipe
	held int
	// gather is for a TLS source, which gives one record to a splice. Those that have
	// arrived are collected, so that they share the splice that takes them out.
	gather bool
	later  syscall.Errno // what ended the last gathering; the kernel reports a reset only once
}

// fill and drain are a hop's two [socket.Op]s.
type (
	fill  hop
	drain hop
)

func (h *fill) Do(fd uintptr) (int, syscall.Errno) {
	if failure := h.later; failure != 0 {
		h.later = 0
		return 0, failure
	}
	var failure syscall.Errno
	if h.pipe, failure = borrowPipe(); failure != 0 {
		return 0, failure
	}
	for {
		n, err := unix.Splice(int(fd), nil, h.pipe.write, nil, pipeSize-h.held, unix.SPLICE_F_NONBLOCK)
		if failure = errno(err); failure != 0 || n == 0 {
			break
		}
		// A record that is not full ends its sender's write, so another is unlikely to be waiting.
		if h.held += int(n); !h.gather || n < record.MaxPayload || h.held > pipeSize-record.MaxPayload {
			break
		}
	}
	if h.held == 0 {
		(*hop)(h).release()
		return 0, failure
	}
	if failure != unix.EAGAIN {
		h.later = failure
	}
	return h.held, 0
}

func (h *drain) Do(fd uintptr) (int, syscall.Errno) {
	n, err := unix.Splice(h.pipe.read, nil, int(fd), nil, h.held, unix.SPLICE_F_NONBLOCK)
	return int(n), errno(err)
}

func (h *hop) drainTo(dst *socket.Conn, moved func(n int)) error {
	for h.held > 0 {
		n, err := dst.WriteWith((*drain)(h))
		if err != nil {
			return err
		}
		if n == 0 {
			return os.NewSyscallError("splice", io.ErrNoProgress)
		}
		h.held -= n
		moved(n)
	}
	h.release()
	return nil
}

// release lets go of the pipe. One that still holds a tunnel's bytes is never used again.
func (h *hop) release() {
	switch {
	case h.pipe == nil:
	case h.held == 0:
		emptyPipes.Put(h.pipe)
	default:
		h.pipe.cleanup.Stop()
		h.pipe.close()
	}
	h.pipe, h.held = nil, 0
}

type pipe struct {
	ends
	cleanup runtime.Cleanup // closes the pipe once the pool has dropped it
}

type ends struct{ read, write int }

func (e ends) close() { _, _ = unix.Close(e.read), unix.Close(e.write) }

var emptyPipes sync.Pool

func borrowPipe() (*pipe, syscall.Errno) {
	if p, ok := emptyPipes.Get().(*pipe); ok {
		return p, 0
	}
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, errno(err)
	}
	// A pipe's capacity is counted in pages, and a record may straddle one more than it fills.
	_, _ = unix.FcntlInt(uintptr(fds[0]), unix.F_SETPIPE_SZ, 2*pipeSize) // a smaller pipe only costs more calls
	p := &pipe{ends: ends{read: fds[0], write: fds[1]}}
	p.cleanup = runtime.AddCleanup(p, ends.close, p.ends)
	return p, 0
}

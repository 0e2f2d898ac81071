package ktls

import (
	"errors"
	"io"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/internal/socket"
)

const (
	// maxRecords is the most full records that one round of splices moves.
	maxRecords = 16
	// copySize is the most that one round moves when it has no pipe.
	copySize = 4 * record.MaxPayload
)

// SendFrom sends all that src does, and returns nil at its end, which it does not pass on.
func (c *Conn) SendFrom(src *socket.Conn, moved func(n int)) error {
	h := &hop{copied: c.copied}
	defer h.release()
	for {
		if _, err := src.ReadWith((*fill)(h)); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return record.PlainError{Err: err}
		}
		c.out.Add(h.held)
		if c.out.Exceeded() {
			return record.ErrKeyLimit
		}
		if err := h.flushTo(c.sock, moved); err != nil {
			return err
		}
	}
}

// ReceiveTo writes all that the peer sends to dst, and returns nil after its close_notify.
func (c *Conn) ReceiveTo(dst *socket.Conn, moved func(n int)) error {
	h := &hop{copied: c.copied, fromTLS: true}
	defer h.release()
	for c.readErr == nil {
		n, err := c.sock.ReadWith((*fill)(h))
		c.in.Add(n)
		switch {
		case c.in.Exceeded():
			c.readErr = record.ErrKeyLimit
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.EIO): // how splice and read refuse a control record
			c.readErr = c.takeControl()
		case socket.IsTimeout(err):
			return err
		case err != nil:
			c.readErr = streamError(err)
		default:
			if err := h.flushTo(dst, moved); err != nil {
				return record.PlainError{Err: err}
			}
		}
	}
	if errors.Is(c.readErr, io.EOF) {
		return nil
	}
	return c.readErr
}

// Splice is [Conn.SendFrom] between two plain sockets, with the same pipes.
func Splice(dst, src *socket.Conn, moved, copied func(n int)) error {
	h := &hop{copied: copied, plain: true}
	defer h.release()
	for {
		if _, err := src.ReadWith((*fill)(h)); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return record.PlainError{Err: err}
		}
		if err := h.flushTo(dst, moved); err != nil {
			return err
		}
	}
}

// takeControl reads the next record, which holds no data.
func (c *Conn) takeControl() error {
	message := &receive{payload: make([]byte, 64)} // an alert has 2 bytes, a KeyUpdate 5
	n, err := c.sock.ReadWith(message)
	if err != nil {
		return streamError(err)
	}
	return record.Control(message.kind, message.payload[:n])
}

// A hop moves bytes from one socket to another through a pipe. Where no pipe will do, it
// copies them through a buffer. It holds either only while bytes are in it.
type hop struct {
	fromTLS bool
	plain   bool // neither socket has TLS
	copied  func(n int)

	pipe   *pipe
	buffer *[copySize]byte
	held   int
	later  syscall.Errno // what ended the last gathering; the kernel reports a reset only once
}

var buffers = sync.Pool{New: func() any { return new([copySize]byte) }}

// fill and flush are a hop's two [socket.Op]s.
type (
	fill  hop
	flush hop
)

func (h *fill) Do(fd uintptr) (int, syscall.Errno) {
	failure := h.later
	h.later = 0
	if failure != 0 {
		return 0, failure
	}
	if splices := h.takePipe(); splices > 0 {
		failure = h.splice(int(fd), splices)
	} else {
		failure = h.copy(int(fd))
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

// takePipe borrows a pipe, and returns how many splices may go into it. For 0 it keeps none.
func (h *fill) takePipe() (splices int) {
	if h.fromTLS && !decryptsIntoPages() {
		return 0
	}
	h.pipe = borrowPipe()
	if h.pipe == nil {
		return 0
	}
	if !h.fromTLS {
		return 1 // plain TCP keeps what does not fit
	}
	if h.pipe.records() == 0 {
		h.pipe.enlarge() // other pipes may have been closed since it was made
	}
	splices = min(h.pipe.records(), maxRecords)
	if splices == 0 {
		(*hop)(h).release()
	}
	return splices
}

// splice fills the pipe. A TLS socket gives one record to a splice, so those that have
// arrived are gathered, and share the splice that takes them out.
func (h *fill) splice(fd, splices int) syscall.Errno {
	if h.plain {
		n, failure := rawSplice(fd, h.pipe.write, wantedPipeSize)
		h.held = n
		return failure
	}
	for range splices {
		n, err := unix.Splice(fd, nil, h.pipe.write, nil, maxRecords*record.MaxPayload, unix.SPLICE_F_NONBLOCK)
		if err != nil {
			return errno(err)
		}
		h.held += int(n)
		if n < record.MaxPayload {
			break // it ends its sender's write, so another record is unlikely to be waiting
		}
	}
	return 0
}

func (h *fill) copy(fd int) syscall.Errno {
	h.buffer = buffers.Get().(*[copySize]byte)
	n, err := unix.Read(fd, h.buffer[:])
	h.held = max(n, 0)
	return errno(err)
}

// rawSplice does not tell the scheduler. Without encryption the call is short, and waking
// the runtime's monitor to hand the processor on would cost a good part of what it does.
func rawSplice(from, to, size int) (int, syscall.Errno) {
	n, _, failure := syscall.RawSyscall6(unix.SYS_SPLICE, uintptr(from), 0, uintptr(to), 0, uintptr(size), unix.SPLICE_F_NONBLOCK)
	if failure != 0 {
		return 0, failure
	}
	return int(n), 0
}

func (h *flush) Do(fd uintptr) (int, syscall.Errno) {
	if h.plain {
		return rawSplice(h.pipe.read, int(fd), h.held)
	}
	n, err := unix.Splice(h.pipe.read, nil, int(fd), nil, h.held, unix.SPLICE_F_NONBLOCK)
	return int(n), errno(err)
}

func (h *hop) flushTo(dst *socket.Conn, moved func(n int)) error {
	defer h.release()
	if h.pipe == nil {
		h.copied(h.held)
		return dst.WriteAll([][]byte{h.buffer[:h.held]}, moved)
	}
	for h.held > 0 {
		n, err := dst.WriteWith((*flush)(h))
		if err != nil {
			return err
		}
		if n == 0 {
			return os.NewSyscallError("splice", io.ErrNoProgress)
		}
		h.held -= n
		moved(n)
	}
	return nil
}

func (h *hop) release() {
	switch {
	case h.buffer != nil:
		buffers.Put(h.buffer)
	case h.pipe == nil:
	case h.held == 0:
		h.pipe.giveBack()
	default:
		h.pipe.discard()
	}
	h.pipe, h.buffer, h.held = nil, nil, 0
}

package ktls

import (
	"errors"
	"io"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/internal/socket"
)

// A Conn is a socket whose records the kernel seals and opens.
// One goroutine may read while another writes.
type Conn struct {
	sock    *socket.Conn
	copied  func(n int)
	in, out record.Usage // of the payload alone: the kernel does not say how it was divided into records
	// readErr is how the peer's stream ended. The kernel does not remember a close_notify.
	readErr error
}

// Socket returns the socket, for deadlines and closing.
func (c *Conn) Socket() *socket.Conn { return c.sock }

// Read copies bytes into this process, as the preamble needs. It returns [io.EOF]
// only after the peer's close_notify.
func (c *Conn) Read(p []byte) (int, error) {
	for c.readErr == nil && len(p) > 0 {
		message := &receive{payload: p}
		n, err := c.sock.ReadWith(message)
		switch {
		case socket.IsTimeout(err):
			return 0, err
		case err != nil:
			c.readErr = streamError(err)
		case message.kind == record.Data:
			return n, nil
		default:
			c.readErr = record.Control(message.kind, p[:n])
		}
	}
	return 0, c.readErr
}

// ResumeReading lets reads go on behind the peer's close_notify. It does nothing after any other end.
func (c *Conn) ResumeReading() {
	if errors.Is(c.readErr, io.EOF) {
		c.readErr = nil
	}
}

// ResumeWriting has nothing to do, because the kernel gives no meaning to an alert.
func (*Conn) ResumeWriting() {}

// streamError names the kernel's errors as package record does.
func streamError(err error) error {
	switch {
	case errors.Is(err, io.EOF): // a bare FIN, perhaps inside a record
		return record.ErrCut
	case errors.Is(err, unix.EBADMSG), errors.Is(err, unix.EMSGSIZE), errors.Is(err, unix.EINVAL):
		return record.ErrCorrupt
	}
	return err
}

// Write copies p to the peer, as the status needs.
func (c *Conn) Write(p []byte) (int, error) { return c.sock.Write(p) }

// End ends this direction with an alert, behind all that was written.
func (c *Conn) End(alert string) error {
	if _, err := c.sock.WriteWith(sendAlert(alert)); err != nil {
		return err
	}
	// The kernel accepts a record that it has no room to send, and drops it if the
	// socket is closed before there is.
	_, err := c.sock.WriteWith(awaitRoom{})
	return err
}

// receive is the [socket.Op] that reads from one record, and learns its type.
type receive struct {
	payload []byte
	kind    record.Type
}

func (r *receive) Do(fd uintptr) (int, syscall.Errno) {
	control := make([]byte, unix.CmsgSpace(1))
	n, controlSize, _, _, err := unix.Recvmsg(int(fd), r.payload, control, 0)
	if err != nil {
		return 0, errno(err)
	}
	r.kind = record.Data
	if controlSize > 0 {
		header, data, _, err := unix.ParseOneSocketControlMessage(control[:controlSize])
		if err == nil && header.Level == unix.SOL_TLS && header.Type == getRecordType && len(data) > 0 {
			r.kind = record.Type(data[0])
		}
	}
	return n, 0
}

type sendAlert string

func (a sendAlert) Do(fd uintptr) (int, syscall.Errno) {
	control := make([]byte, unix.CmsgSpace(1))
	header := (*unix.Cmsghdr)(unsafe.Pointer(&control[0]))
	header.Level, header.Type = unix.SOL_TLS, setRecordType
	header.SetLen(unix.CmsgLen(1))
	control[unix.CmsgLen(0)] = byte(record.Alert)
	n, err := unix.SendmsgN(int(fd), []byte(a), control, nil, unix.MSG_NOSIGNAL)
	return n, errno(err)
}

type awaitRoom struct{}

func (awaitRoom) Do(fd uintptr) (int, syscall.Errno) {
	ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, 0)
	if err == nil && ready == 0 {
		return 0, unix.EAGAIN
	}
	return 0, errno(err)
}

// errno unwraps what package unix returns, which is an Errno or nil.
func errno(err error) syscall.Errno {
	number, _ := err.(syscall.Errno) //nolint:errorlint // never wrapped, and errors.As would allocate
	return number
}

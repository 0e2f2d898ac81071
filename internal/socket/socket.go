// Package socket moves bytes on a stream as cheaply as the platform allows: many
// buffers in one system call, and none held while the stream is silent. Bulk streams
// take turns with the rest.
//
// The fast path needs a Linux TCP socket. Any other [net.Conn] works too, with one
// buffer a call, held while it waits.
package socket

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

const (
	// glance is how long a read that should not wait does wait, on a stream that has no descriptor to ask.
	glance = 200 * time.Microsecond
	// watchEvery is how often a stalled write looks at the stream that feeds it.
	watchEvery = time.Second
	// turnSize is how much a stream may read without waiting before the others get a turn.
	turnSize = 256 << 10
)

var errSourceFailed = errors.New("the stream that feeds this one has failed")

// A Conn is a stream for one reading and one writing goroutine. Any goroutine may close it.
type Conn struct {
	net.Conn
	raw syscall.RawConn // nil off the fast path

	source *Conn // see Watch
	turn   int   // see SetTurn

	in, out call
	receive receive
	send    send
	only    struct{ in, out single } // the buffers of Read and Write

	// The kernel reports a reset once. If a write takes it, reads see a clean end.
	resetMu sync.Mutex // held across a write's system call, which never waits
	reset   bool
}

// An Op is one system call on a non-blocking descriptor. It returns [syscall.EAGAIN]
// to be called again once the descriptor is ready.
type Op interface {
	Do(fd uintptr) (int, syscall.Errno)
}

// A call carries an Op through [syscall.RawConn] without allocating.
type call struct {
	try    func(fd uintptr) bool
	op     Op
	wait   bool
	n      int
	errno  syscall.Errno
	streak int // bytes moved since the last wait
}

func (c *call) do(fd uintptr) (done bool) {
	for c.errno = syscall.EINTR; c.errno == syscall.EINTR; {
		c.n, c.errno = c.op.Do(fd)
	}
	if c.errno == syscall.EAGAIN && c.wait {
		c.streak = 0
		return false
	}
	c.streak += max(c.n, 0)
	return true
}

// New takes over a stream.
func New(conn net.Conn) *Conn {
	c := &Conn{Conn: conn, raw: rawConn(conn), turn: turnSize}
	c.in.try, c.out.try = c.in.do, c.tryWrite
	return c
}

func (c *Conn) tryWrite(fd uintptr) bool {
	c.resetMu.Lock()
	defer c.resetMu.Unlock()
	done := c.out.do(fd)
	c.reset = c.reset || c.out.errno == syscall.ECONNRESET || c.out.errno == syscall.ETIMEDOUT
	return done
}

// SetTurn says how much the stream may read without waiting before the others get a turn. Call it from the reading goroutine.
func (c *Conn) SetTurn(bytes int) { c.turn = bytes }

// Native reports whether the stream is a kernel socket, which ReadWith and WriteWith need.
func (c *Conn) Native() bool { return c.raw != nil }

// ReadWith waits until op has read something. It returns [io.EOF] at a FIN.
func (c *Conn) ReadWith(op Op) (int, error) { return c.readWith(op, true) }

func (c *Conn) readWith(op Op, wait bool) (int, error) {
	if wait && c.in.streak >= c.turn {
		c.in.streak = 0
		yield()
	}
	c.in.op, c.in.wait = op, wait
	if err := c.raw.Read(c.in.try); err != nil {
		return 0, err
	}
	switch {
	case c.in.errno == syscall.EAGAIN:
		return 0, nil
	case c.in.errno != 0:
		return 0, os.NewSyscallError("read", c.in.errno)
	case c.in.n > 0:
		return c.in.n, nil
	}
	c.resetMu.Lock()
	defer c.resetMu.Unlock()
	if c.reset {
		return 0, os.NewSyscallError("read", syscall.ECONNRESET)
	}
	return 0, io.EOF
}

// WriteWith waits until op has written something.
func (c *Conn) WriteWith(op Op) (int, error) {
	c.out.op, c.out.wait = op, c.source == nil
	err := c.raw.Write(c.out.try)
	if err == nil && c.out.errno == syscall.EAGAIN {
		err = c.writeWatching()
	}
	if err != nil {
		return 0, err
	}
	if c.out.errno != 0 {
		return 0, os.NewSyscallError("write", c.out.errno)
	}
	return c.out.n, nil
}

// Watch makes a stalled write give up when source fails. A relay that is stuck in
// a write does not read, and would otherwise never learn of it. Watch takes over the write deadline.
func (c *Conn) Watch(source *Conn) {
	if source.Native() {
		c.source = source
	}
}

func (c *Conn) writeWatching() error {
	defer c.SetWriteDeadline(time.Time{}) //nolint:errcheck // fails only when closed
	for c.out.wait = true; ; {
		_ = c.SetWriteDeadline(time.Now().Add(watchEvery))
		if err := c.raw.Write(c.out.try); !IsTimeout(err) {
			return err
		}
		alive := false
		_ = c.source.raw.Control(func(fd uintptr) { alive = connected(fd) }) // a closed one is not alive
		if !alive {
			return errSourceFailed
		}
	}
}

func connected(fd uintptr) bool {
	_, err := syscall.Getpeername(int(fd))
	return err == nil
}

// A Room lends memory to a read for only as long as there are bytes to put in it.
type Room interface {
	// Lend returns the buffers to fill, in order. None is empty.
	Lend() [][]byte
	// Unused says that nothing was put in them.
	Unused()
}

// ReadInto waits for bytes and reads as many as have come. It returns bytes or an error, never both.
func (c *Conn) ReadInto(room Room) (int, error) {
	if c.Native() {
		c.receive.room = room
		return c.readWith(&c.receive, true)
	}
	n, err := c.Conn.Read(room.Lend()[0])
	if n > 0 {
		return n, nil // a stream repeats its error
	}
	room.Unused()
	return 0, err
}

// Read implements [io.Reader].
func (c *Conn) Read(p []byte) (int, error) {
	if !c.Native() || len(p) == 0 {
		return c.Conn.Read(p)
	}
	c.only.in[0] = p
	defer clear(c.only.in[:])
	return c.ReadInto(&c.only.in)
}

// Poll is Read that returns 0 where it would wait. Off the fast path it always returns 0.
func (c *Conn) Poll(p []byte) (int, error) {
	if !c.Native() || len(p) == 0 {
		return 0, nil
	}
	c.only.in[0] = p
	defer clear(c.only.in[:])
	return c.PollInto(&c.only.in)
}

// Write implements [io.Writer].
func (c *Conn) Write(p []byte) (written int, err error) {
	if !c.Native() {
		return c.Conn.Write(p)
	}
	c.only.out[0] = p
	err = c.WriteAll(c.only.out[:], func(n int) { written += n })
	return written, err
}

// A single is one buffer that its caller holds.
type single [1][]byte

func (s *single) Lend() [][]byte { return s[:] }
func (*single) Unused()          {}

// PollInto is ReadInto that returns 0 where it would wait. It may clear the read deadline.
func (c *Conn) PollInto(room Room) (int, error) {
	if c.Native() {
		c.receive.room = room
		return c.readWith(&c.receive, false)
	}
	_ = c.SetReadDeadline(time.Now().Add(glance)) // fails only when closed, and then so does the read
	n, err := c.ReadInto(room)
	_ = c.SetReadDeadline(time.Time{})
	if IsTimeout(err) {
		return 0, nil
	}
	return n, err
}

// IsTimeout reports whether err comes from a deadline, after which the stream is still usable.
func IsTimeout(err error) bool {
	netErr, ok := errors.AsType[net.Error](err)
	return ok && netErr.Timeout() && !errors.Is(err, syscall.ETIMEDOUT)
}

// WriteAll writes the buffers in order, and tells progress of each step, unless it is nil.
// It uses up the list: the slices in it are changed, though not their bytes.
func (c *Conn) WriteAll(buffers [][]byte, progress func(n int)) error {
	defer clear(buffers) // so that the list keeps no memory alive
	for len(buffers) > 0 {
		n, err := c.writeSome(buffers)
		if n > 0 && progress != nil {
			progress(n)
		}
		if err != nil {
			return err
		}
		for len(buffers) > 0 && n >= len(buffers[0]) {
			n -= len(buffers[0])
			buffers = buffers[1:]
		}
		if n > 0 {
			buffers[0] = buffers[0][n:]
		}
	}
	return nil
}

func (c *Conn) writeSome(buffers [][]byte) (int, error) {
	if !c.Native() {
		return c.Conn.Write(buffers[0])
	}
	c.send.buffers = buffers
	n, err := c.WriteWith(&c.send)
	c.send.buffers = nil
	return n, err
}

// CloseWrite sends a FIN and leaves the other direction open.
func (c *Conn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

// Abort closes the stream with a reset, and drops what it has not sent yet.
func (c *Conn) Abort() {
	switch conn := c.Conn.(type) {
	case interface{ Abort() }:
		conn.Abort()
		return
	case interface{ SetLinger(int) error }:
		_ = conn.SetLinger(0) // fails only when closed already
	}
	_ = c.Close()
}

// AwaitFailure is for a reader that has seen the end of its data. It blocks until
// the stream is reset, times out or is closed, and returns an error. It returns
// nil at once where it cannot tell.
func (c *Conn) AwaitFailure() error {
	if !c.Native() {
		return nil
	}
	if err := c.raw.Read(func(fd uintptr) bool { return !connected(fd) }); err != nil {
		return err
	}
	return syscall.ECONNRESET
}

package record

import (
	"errors"
	"net"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/internal/socket"
)

// closeTimeout is how long Close waits for room to send close_notify.
const closeTimeout = 100 * time.Millisecond

var errWriting = errors.New("a write is under way")

// A Conn is a TLS connection after its handshake. One goroutine may read while
// another writes, and any may close it.
//
// A read that meets its deadline can be repeated. A write that does leaves half a
// record behind, so all later writes fail.
type Conn struct {
	net.Conn // for addresses and deadlines

	sock *socket.Conn
	in   inbound

	writeMu  sync.Mutex // held across a write, so that Close can tell that one is under way
	out      half
	writeErr error
}

// New carries on a connection whose handshake has just ended.
func New(raw net.Conn, keys Keys) (*Conn, error) {
	in, errIn := keys.Read.half()
	out, errOut := keys.Write.half()
	if err := errors.Join(errIn, errOut); err != nil {
		return nil, err
	}
	return &Conn{Conn: raw, sock: socket.New(raw), in: inbound{half: in}, out: out}, nil
}

// Socket returns the stream that carries the records.
func (c *Conn) Socket() *socket.Conn { return c.sock }

// Fresh reports whether both keys have nearly all of their limit left. It counts as a read and as a write.
func (c *Conn) Fresh() bool { return c.in.usage.fresh() && c.out.usage.fresh() }

// EndSoon sees to it that this direction has ended, unless that would take long.
// It changes the write deadline.
func (c *Conn) EndSoon() error {
	if !c.writeMu.TryLock() {
		return errWriting
	}
	defer c.writeMu.Unlock()
	if errors.Is(c.writeErr, errEnded) {
		return nil
	}
	_ = c.SetWriteDeadline(time.Now().Add(closeTimeout)) // fails only when closed, and then so does the write
	return c.end(CloseNotify)
}

// Close ends the connection cleanly if it can do so at once, and otherwise as [Conn.Abort] does.
func (c *Conn) Close() error {
	if c.EndSoon() != nil {
		c.Abort()
		return nil
	}
	return c.sock.Close()
}

// Abort ends both directions at once. The peer sees a cut.
func (c *Conn) Abort() { c.sock.Abort() }

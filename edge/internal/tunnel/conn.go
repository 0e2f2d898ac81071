package tunnel

import (
	"errors"
	"net"
	"sync/atomic"
	"time"
)

// bulkWrite is the size above which writes soon fill the socket's buffer, so that their progress shows a live peer.
const bulkWrite = 8 << 10

// A Conn is a tunnel to one port of an app. Read returns io.EOF only after a clean end.
// One goroutine may read while another writes, and any may end it.
//
// The TLS connection under it may carry another sandbox's tunnel next. So the first call of
// Close, Finish or Abort is the only one that counts, and no method reaches the connection after it.
type Conn struct {
	transport *transport
	worker    *worker
	opened    time.Duration
	calls     atomic.Int32 // how many are using the transport, and the bit ended

	due   atomic.Bool  // an answer is expected, and none has begun
	asked atomic.Int64 // when the question last made progress, on the Dialer's clock
	alarm *time.Timer  // runs checkWorker while an answer is due

	abandoned atomic.Bool // it ended because its worker had fallen silent
}

const ended = 1 << 30

func newConn(t *transport) *Conn {
	c := &Conn{transport: t, worker: t.worker, opened: t.worker.d.now()}
	c.alarm = time.AfterFunc(recheckEvery, c.checkWorker)
	c.alarm.Stop()
	return c
}

// enter reports whether the tunnel still has its transport, which it then keeps until leave.
// Every call needs a leave, whatever it returned.
func (c *Conn) enter() bool { return c.calls.Add(1)&ended == 0 }
func (c *Conn) leave()      { c.calls.Add(-1) }

// end reports whether this call is the one that ends the tunnel, and whether others are still using the transport.
func (c *Conn) end() (first, busy bool) {
	calls := c.calls.Or(ended)
	c.settle()
	return calls&ended == 0, calls != 0
}

// Expect says that an answer is due. Until its first byte, the tunnel fails with
// [ErrUnreachable] if the worker turns out to be dead. The app may take for ever.
func (c *Conn) Expect() {
	if !c.due.Load() {
		c.asked.Store(int64(c.worker.d.now()))
		c.due.Store(true)
		c.alarm.Reset(suspectAfter)
	}
}

func (c *Conn) checkWorker() {
	if c.calls.Load()&ended != 0 {
		return
	}
	w := c.worker
	asked := time.Duration(c.asked.Load())
	next := max(asked, w.lastHeard()) + suspectAfter - w.d.now()
	if next <= 0 && c.due.Load() {
		p := w.probe(suspectAfter)
		<-p.done
		if errors.Is(p.err, errSilent) && c.due.Load() && c.asked.Load() == int64(asked) && w.lastHeard() <= p.began {
			c.abandon()
			return
		}
		next = suspectAfter
	}
	if w.d.now()-asked > maxSilence {
		next = recheckEvery
	}
	if c.due.Load() {
		c.alarm.Reset(next)
	}
}

func (c *Conn) settle() {
	if c.due.Load() {
		c.alarm.Stop()
		c.due.Store(false)
	}
}

// abandon cuts a tunnel because of its worker.
func (c *Conn) abandon() {
	c.abandoned.Store(true)
	c.Abort()
}

func (c *Conn) explain(err error) error {
	if err != nil && (c.abandoned.Load() || c.transport.abandoned.Load()) {
		return unreachable(errSilent)
	}
	return err
}

// Wait blocks until Read would not.
func (c *Conn) Wait() error {
	defer c.leave()
	if !c.enter() {
		return c.explain(net.ErrClosed)
	}
	return c.explain(c.transport.records.Wait())
}

func (c *Conn) Read(p []byte) (int, error) {
	defer c.leave()
	if !c.enter() {
		return 0, c.explain(net.ErrClosed)
	}
	n, err := c.transport.records.Read(p)
	if n > 0 {
		c.worker.hear()
		c.settle()
	}
	return n, c.explain(err)
}

func (c *Conn) Write(p []byte) (int, error) {
	defer c.leave()
	if !c.enter() {
		return 0, c.explain(net.ErrClosed)
	}
	n, err := c.transport.records.Write(p)
	if len(p) > bulkWrite && c.due.Load() {
		// An upload that fills the link could starve the trial handshake.
		c.asked.Store(int64(c.worker.d.now()))
	}
	return n, c.explain(err)
}

// Quiet reports whether an idle tunnel is fit for use: still open, with nothing to read.
func (c *Conn) Quiet() bool {
	defer c.leave()
	return c.enter() && c.Current() && c.transport.records.Quiet()
}

// Current reports whether the tunnel may take new requests: it is not too old, and
// its worker has not drained, fallen silent or changed its address since it was made.
func (c *Conn) Current() bool { return c.transport.current() && c.worker.d.now()-c.opened < maxReuse }

// CloseWrite ends this direction cleanly.
func (c *Conn) CloseWrite() error {
	defer c.leave()
	if !c.enter() {
		return net.ErrClosed
	}
	return c.transport.records.CloseWrite()
}

// Close ends the tunnel cleanly, without waiting. Unless a read or write is under way,
// or the app sends more, its TLS connection serves another tunnel afterwards.
func (c *Conn) Close() error {
	c.close(false)
	return nil
}

// Finish is Close for a tunnel whose app has said that it will close. It lets the app do so
// first, because whoever closes first keeps a port in TIME_WAIT, and that should not be the worker.
func (c *Conn) Finish() { c.close(true) }

func (c *Conn) close(appFirst bool) {
	switch first, busy := c.end(); {
	case !first:
	case busy:
		c.transport.close()
	default:
		c.transport.recycle(appFirst)
	}
}

// Abort cuts the tunnel, so that the app sees a reset.
func (c *Conn) Abort() {
	if first, _ := c.end(); first {
		c.transport.abort()
	}
}

// LocalAddr implements [net.Conn].
func (c *Conn) LocalAddr() net.Addr { return c.transport.records.LocalAddr() }

// RemoteAddr implements [net.Conn]. It is the forwarder's.
func (c *Conn) RemoteAddr() net.Addr { return c.transport.records.RemoteAddr() }

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(at time.Time) error { return c.setDeadline(net.Conn.SetDeadline, at) }

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(at time.Time) error {
	return c.setDeadline(net.Conn.SetReadDeadline, at)
}

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(at time.Time) error {
	return c.setDeadline(net.Conn.SetWriteDeadline, at)
}

func (c *Conn) setDeadline(set func(net.Conn, time.Time) error, at time.Time) error {
	defer c.leave()
	if !c.enter() {
		return net.ErrClosed
	}
	return set(c.transport.records, at)
}

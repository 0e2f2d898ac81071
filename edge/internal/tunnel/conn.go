package tunnel

import (
	"errors"
	"net"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/record"
)

// A Conn is a tunnel to one port of an app. Read returns io.EOF only after a clean end.
type Conn struct {
	net.Conn
	records *record.Conn
	worker  *worker
	binding preamble.Binding
	born    time.Duration
	era     uint32

	due       atomic.Bool  // an answer is expected, and none has begun
	asked     atomic.Int64 // when the question last made progress, on the Dialer's clock
	alarm     *time.Timer  // runs checkWorker while an answer is due
	abandoned atomic.Bool
}

func newConn(w *worker, records *record.Conn) *Conn {
	c := &Conn{Conn: records, records: records, worker: w, born: w.d.now(), era: w.era.Load()}
	c.alarm = time.AfterFunc(recheckEvery, c.checkWorker)
	c.alarm.Stop()
	return c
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

// abandon cuts a tunnel because of its worker.
func (c *Conn) abandon() {
	c.abandoned.Store(true)
	c.Abort()
}

// Wait blocks until Read would not.
func (c *Conn) Wait() error { return c.explain(c.records.Wait()) }

func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.records.Read(p)
	if n > 0 {
		c.worker.hear()
		c.settle()
	}
	return n, c.explain(err)
}

func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.records.Write(p)
	if len(p) > bulkWrite && c.due.Load() {
		// An upload that fills the link could starve the trial handshake.
		c.asked.Store(int64(c.worker.d.now()))
	}
	return n, c.explain(err)
}

// bulkWrite is the size above which writes soon fill the socket's buffer, so that their progress shows a live peer.
const bulkWrite = 8 << 10

func (c *Conn) explain(err error) error {
	if err != nil && c.abandoned.Load() {
		return unreachable(errSilent)
	}
	return err
}

func (c *Conn) settle() {
	if c.due.Load() {
		c.alarm.Stop()
		c.due.Store(false)
	}
}

// Quiet reports whether an idle tunnel is fit for use: still open, with nothing to read.
func (c *Conn) Quiet() bool { return c.Current() && c.records.Quiet() }

// Current reports whether the tunnel may take new requests: it is not too old, and
// its worker has not drained, fallen silent or changed its address since it was made.
func (c *Conn) Current() bool {
	return c.era == c.worker.era.Load() && c.worker.d.now()-c.born < maxReuse
}

// CloseWrite ends this direction cleanly.
func (c *Conn) CloseWrite() error { return c.records.CloseWrite() }

// Close ends the tunnel cleanly.
func (c *Conn) Close() error {
	c.settle()
	c.worker.forget(c)
	return c.records.Close()
}

// Abort cuts the tunnel, so that the app sees a reset.
func (c *Conn) Abort() {
	c.settle()
	c.worker.forget(c)
	c.records.Abort()
}

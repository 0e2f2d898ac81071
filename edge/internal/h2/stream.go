package h2

import (
	"slices"
	"sync"
	"time"

	"golang.org/x/net/http2"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// A stream is a request, its response, and the goroutine that runs its handler.
//
// Once that has returned, the stream may be parked and used for another request, which
// spares the allocations and a new goroutine's growing its stack. A stream that has failed is
// never used again: whoever failed it may be about to tell its request, without the lock.
type stream struct {
	conn     *conn
	request  httpmsg.Request
	hold     budget.Holder
	body     body
	response response

	// Guarded by the connection's mutex.
	id       uint32 // 0 while parked
	refusal  error  // why Handler.Refuse answers in place of Handler.Serve
	err      error  // why it has failed
	wake     sync.Cond
	parkedAt time.Time // zero once a parked stream is dismissed
}

// start has a handler run for a request's head. It needs c.mu.
func (c *conn) start(b *headerBlock, refusal error) {
	var st *stream
	if last := len(c.parked) - 1; last >= 0 {
		st, c.parked[last], c.parked = c.parked[last], nil, c.parked[:last]
		c.hold.Shrink(streamCost)
		st.wake.Signal()
	} else {
		st = &stream{conn: c}
		st.wake.L, st.body.wake.L = &c.mu, &c.mu
		st.body.stream, st.response.stream = st, st
		st.request.Proto, st.request.Client, st.request.Hold = httpmsg.HTTP2, c.client, &st.hold
		c.goroutines.Go(st.work)
	}
	r := &st.request
	st.id, st.refusal = b.id, refusal
	b.fill(r)
	st.body.bodyState = bodyState{left: b.length, ended: b.endStream, window: streamWindow}
	st.response.responseState = responseState{method: r.Method, window: c.initialWindow}
	switch {
	case refusal != nil:
		st.body.err = httpmsg.ErrBodyStopped
		r.Reset()
		b.size = 0
	case r.Length != 0 || !b.endStream && r.Header.Has("trailer"):
		r.Body = &st.body
	}
	c.streams[st.id] = st
	c.handlers++
	c.hold.OpenChild(&st.hold, streamCost+b.size, st)
}

func (st *stream) work() {
	c := st.conn
	c.mu.Lock() // start has filled in the stream by then
	for again := true; again; again = st.park() {
		c.mu.Unlock()
		st.handle()
		st.hold.Close()
		c.mu.Lock()
		st.finish()
	}
	c.mu.Unlock()
}

func (st *stream) handle() {
	server := st.conn.server
	defer func() {
		if p := recover(); p != nil {
			server.Panicked(p)
		}
		st.request.Reset()
	}()
	if st.refusal != nil {
		server.Handler.Refuse(&st.response, st.refusal)
	} else {
		server.Handler.Serve(&st.response, &st.request)
	}
}

// finish closes what the handler has left open. Like all that follows in this file but Evict, it needs the connection's mutex.
func (st *stream) finish() {
	c := st.conn
	switch {
	case !st.response.ended:
		st.reset(http2.ErrCodeInternal, httpmsg.ErrAborted)
	case !st.body.ended:
		st.reset(http2.ErrCodeNo, httpmsg.ErrBodyStopped) // the response is whole, and the rest of the request is not needed
	}
	st.body.fail(httpmsg.ErrBodyStopped)
	st.response.trim()
	c.flush()
	c.handlers--
	if c.handlers == 0 {
		c.becomeIdle()
	}
}

// park waits for the stream's next request, and reports whether one has come.
func (st *stream) park() bool {
	c := st.conn
	if st.err != nil || c.phase >= leaving || len(c.parked) >= maxParked || !c.hold.TryGrow(streamCost) {
		return false
	}
	st.id, st.parkedAt = 0, time.Now()
	c.wakeBy(st.parkedAt.Add(parkTime))
	c.parked = append(c.parked, st)
	for st.id == 0 && !st.parkedAt.IsZero() {
		st.wake.Wait()
	}
	return st.id != 0
}

// dismiss ends the n goroutines that have been parked the longest.
func (c *conn) dismiss(n int) {
	for _, st := range c.parked[:n] {
		st.parkedAt = time.Time{}
		st.wake.Signal()
	}
	c.parked = slices.Delete(c.parked, 0, n)
	c.hold.Shrink(n * streamCost)
}

// isOpen reports whether the client may still send frames on the stream, or expects some.
func (st *stream) isOpen() bool { return st.err == nil && (!st.body.ended || !st.response.ended) }

// closeIfDone frees the stream's place as soon as the client may count it free.
func (st *stream) closeIfDone() {
	if !st.isOpen() {
		delete(st.conn.streams, st.id)
	}
}

// fail ends both directions, and sends nothing.
func (st *stream) fail(cause error) {
	if st.err == nil {
		st.err = cause
	}
	st.body.fail(cause)
	st.wake.Signal()
	st.closeIfDone()
}

// reset fails the stream, and queues the frame that tells the client.
func (st *stream) reset(code http2.ErrCode, cause error) {
	if c := st.conn; st.isOpen() && c.phase != closing {
		c.out.reset(st.id, code)
		c.history.noteReset(st.id)
	}
	st.fail(cause)
}

// Evict implements budget.Evicter.
func (st *stream) Evict() {
	st.abort(http2.ErrCodeEnhanceYourCalm, budget.ErrEvicted)
	st.request.SetGone(budget.ErrEvicted)
}

// abort takes the connection's mutex.
func (st *stream) abort(code http2.ErrCode, cause error) {
	c := st.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if st.response.ended {
		code = http2.ErrCodeNo // or the client might discard a whole response
	}
	st.reset(code, cause)
	c.flushLater()
}

func (st *stream) onData(f *http2.DataFrame) error {
	b, data := &st.body, f.Data()
	b.window -= int(f.Length)
	if b.window < 0 {
		return streamError(st.id, http2.ErrCodeFlowControl)
	}
	if b.left >= 0 {
		b.left -= int64(len(data))
		if b.left < 0 || b.left > 0 && f.StreamEnded() {
			return streamError(st.id, http2.ErrCodeProtocol)
		}
	}
	b.put(data, f.StreamEnded())
	if int(f.Length) > len(data) {
		b.refill() // no read would give the padding back
	}
	st.closeIfDone()
	return nil
}

func (st *stream) onTrailer(block *headerBlock) error {
	b := &st.body
	switch {
	case b.ended:
		return streamError(st.id, http2.ErrCodeStreamClosed)
	case !block.isTrailer(), b.left > 0:
		return streamError(st.id, http2.ErrCodeProtocol)
	}
	b.trailer = slices.Clone(block.header)
	st.hold.Grow(block.size)
	b.put(nil, true)
	st.closeIfDone()
	return nil
}

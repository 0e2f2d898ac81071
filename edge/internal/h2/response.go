package h2

import (
	"errors"
	"net/http"
	"time"

	"golang.org/x/net/http2"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

// maxGathered is how much of a body a stream copies together before it is queued. It
// is also the size of a response that counts as small, and need not wait for its turn.
const maxGathered = 4 << 10

var (
	errOutOfOrder = errors.New("h2: the response's parts are out of order")
	errNoUpgrade  = errors.New("h2: a stream cannot switch protocols")
)

// A response implements httpmsg.ResponseWriter.
type response struct {
	stream *stream
	block  []byte // a head or trailer that is encoded, and not yet queued
	data   []byte // likewise of the body
	responseState
}

// A responseState is what starts afresh with each request.
type responseState struct {
	// The handler's own.
	method   string
	started  bool // the final head is written
	bodiless bool
	owed     int64 // of a declared length; negative without one
	err      error

	// Guarded by the connection's mutex.
	window  int64 // how much more the client takes on this stream
	fromApp bool
	due     time.Time // when the client must have taken a response of the edge's own
	ended   bool
}

// ready returns why nothing more can be written, given whether the final head should have been.
func (w *response) ready(headWritten bool) error {
	if w.err == nil && (w.started != headWritten || w.ended) {
		w.err = errOutOfOrder
	}
	return w.err
}

func (w *response) WriteHead(head *httpmsg.Response) error {
	if w.ready(false) == nil && head.Status == http.StatusSwitchingProtocols {
		w.err = errNoUpgrade
	}
	if w.err != nil {
		return w.err
	}
	w.block = appendHead(w.block, head)
	w.started, w.bodiless, w.owed = !head.Interim(), !httpmsg.HasBody(w.method, head.Status), head.Length

	st, c := w.stream, w.stream.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	w.due = time.Time{}
	switch {
	case !head.FromApp:
		w.due = c.dueIn(httpmsg.AnswerTimeout)
	case w.started:
		w.fromApp, st.body.due = true, time.Time{}
		c.allowance.earn(usefulFrame)
	}
	w.err = st.err
	if w.err != nil || w.started && (cap(w.block) <= maxGathered || w.bodiless || w.owed == 0) {
		return w.err
	}
	w.queue(nil, false)
	if !w.started {
		w.due = time.Time{}
	}
	c.flush()
	return w.err
}

func (w *response) Write(p []byte) (int, error) {
	if err := w.ready(true); err != nil {
		return 0, err
	}
	switch {
	case w.bodiless:
		return len(p), nil
	case w.owed >= 0 && int64(len(p)) > w.owed:
		w.err = httpmsg.ErrBodyLength
		return 0, w.err
	case w.owed >= 0:
		w.owed -= int64(len(p))
	}
	if len(w.data)+len(p) <= maxGathered {
		w.data = append(w.data, p...)
		return len(p), nil
	}
	c := w.stream.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	w.queue(p, false)
	if w.err != nil {
		return 0, w.err
	}
	if w.owed != 0 { // or else End follows, and shares the write
		c.flush()
	}
	return len(p), nil
}

func (w *response) Flush() error {
	if w.err != nil {
		return w.err
	}
	c := w.stream.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	w.queue(nil, false)
	c.flush()
	return w.err
}

func (w *response) End(trailer httpmsg.Header) error {
	if w.ready(true) == nil && !w.bodiless && w.owed > 0 {
		_ = w.Flush() // what there is goes out, and the error that follows is the one to tell
		w.err = httpmsg.ErrBodyLength
	}
	if w.err != nil {
		return w.err
	}
	st, c := w.stream, w.stream.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(trailer) > 0 && !w.bodiless {
		w.queue(nil, false)
		w.block = appendTrailer(w.block, trailer)
	}
	w.queue(nil, true)
	if w.err != nil {
		return w.err
	}
	w.ended, w.due = true, time.Time{}
	c.out.owed = c.out.owed || w.fromApp
	st.closeIfDone()
	c.flush()
	return nil
}

func (w *response) Hijack() (pipe.Conn, error) { return nil, errNoUpgrade }

func (w *response) Abort() { w.stream.abort(http2.ErrCodeInternal, httpmsg.ErrAborted) }

// queue passes the pending block and data to the connection, and then p. With last, the final frame
// ends the stream. It sets w.err. Like the two methods that follow, it needs the connection's mutex.
func (w *response) queue(p []byte, last bool) {
	st, c := w.stream, w.stream.conn
	if cap(w.block) > maxGathered {
		st.hold.Grow(cap(w.block))
		defer st.hold.Shrink(cap(w.block))
	}
	endsWithBlock := last && len(w.block) > 0 && len(w.data) == 0
	if len(w.block) > 0 && c.awaitRoom(st, 0) >= 0 {
		c.out.headers(st.id, w.block, endsWithBlock, c.tableReset)
		c.tableReset = false
	}
	if len(w.data) > 0 || last && !endsWithBlock {
		w.queueData(w.data, last)
	}
	if len(p) > 0 {
		w.queueData(p, false)
	}
	w.trim()
	w.err = st.err
}

func (w *response) queueData(p []byte, last bool) {
	st, c := w.stream, w.stream.conn
	for {
		n := c.awaitRoom(st, len(p))
		if n < 0 {
			return
		}
		frames := c.out.data(st.id, p[:n], last && n == len(p))
		w.window -= int64(n)
		c.allowance.sent(frames)
		p = p[n:]
		if len(p) == 0 {
			return
		}
	}
}

// trim empties the buffers, and keeps their memory unless a large head has grown it.
func (w *response) trim() {
	w.block, w.data = w.block[:0], w.data[:0]
	if cap(w.block) > maxGathered {
		w.block = nil
	}
}

package h1

import (
	"bytes"
	"errors"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

const (
	// outputSize is how much is copied together before it is sent: what one TLS record carries.
	outputSize = 16 << 10
	// chunkOverhead is the most that framing adds to a piece that fits the output.
	chunkOverhead = 16
)

var errOutOfOrder = errors.New("h1: the response's parts are out of order")

var outputs = sync.Pool{New: func() any { return new([outputSize]byte) }}

// A response implements httpmsg.ResponseWriter for a connection's current request.
type response struct {
	conn   *conn
	method string
	proto  httpmsg.Proto

	room *[outputSize]byte // borrowed while out is not empty
	out  []byte            // not yet sent

	status   int // of the final head, once that is written
	bodiless bool
	chunked  bool
	owed     int64 // of a declared length; httpmsg.UnknownLength without one
	closing  bool
	timed    bool // the stream has a write deadline
	hijacked bool // set with the connection's mutex held
	err      error

	ended, aborted atomic.Bool
}

func (w *response) reset(c *conn, method string, proto httpmsg.Proto, closing bool) {
	*w = response{conn: c, method: method, proto: proto, closing: closing, owed: httpmsg.UnknownLength}
}

// ready returns why nothing more can be written, given whether the final head should have been.
func (w *response) ready(headWritten bool) error {
	switch {
	case w.err != nil:
	case w.aborted.Load():
		w.err = httpmsg.ErrAborted
	case headWritten != (w.status != 0), w.hijacked, w.ended.Load():
		w.err = errOutOfOrder
	}
	return w.err
}

func (w *response) WriteHead(head *httpmsg.Response) error {
	if err := w.ready(false); err != nil || head.Interim() && w.proto == httpmsg.HTTP10 {
		return err
	}
	w.setTimed(!head.FromApp)
	reason := head.Reason
	if reason == "" || !httpmsg.ValidValue(reason) {
		reason = http.StatusText(head.Status)
	}
	w.borrow()
	w.out = strconv.AppendInt(append(w.out, "HTTP/1.1 "...), int64(head.Status), 10)
	w.out = append(append(append(w.out, ' '), reason...), "\r\n"...)
	length := head.Length
	if head.Status < http.StatusOK || head.Status == http.StatusNoContent {
		length = httpmsg.UnknownLength
	}
	w.out = httpmsg.AppendFields(w.out, head.Header, length)
	if head.Status >= http.StatusOK {
		w.frame(head)
	}
	w.out = append(w.out, "\r\n"...)
	if head.Interim() {
		return w.Flush()
	}
	w.status = head.Status
	return nil
}

// frame chooses how the body ends and whether the connection goes on, and says so.
func (w *response) frame(head *httpmsg.Response) {
	unfinished := w.conn.body.answer(head.FromApp)
	// A client that is refused may never send the rest of its request.
	refused := unfinished && (head.Status >= http.StatusMultipleChoices || !head.FromApp)
	w.closing = w.closing || refused || w.conn.server.Draining.Err() != nil
	w.bodiless = !httpmsg.HasBody(w.method, head.Status)
	switch {
	case w.bodiless:
	case head.Length >= 0:
		w.owed = head.Length
	case w.proto == httpmsg.HTTP11:
		w.chunked = true
		w.out = httpmsg.AppendField(w.out, "Transfer-Encoding", "chunked")
	default:
		w.closing = true
	}
	if w.closing {
		w.out = httpmsg.AppendField(w.out, "Connection", "close")
	} else if w.proto == httpmsg.HTTP10 {
		w.out = httpmsg.AppendField(w.out, "Connection", "keep-alive")
	}
}

// setTimed gives the client httpmsg.AnswerTimeout to take what is written from now on, or for ever.
func (w *response) setTimed(timed bool) {
	var deadline time.Time
	if timed {
		deadline = time.Now().Add(httpmsg.AnswerTimeout)
	}
	if timed || w.timed {
		_ = w.conn.stream.SetWriteDeadline(deadline) // on a closed connection the write fails anyway
	}
	w.timed = timed
}

func (w *response) Write(p []byte) (int, error) {
	if err := w.ready(true); err != nil {
		return 0, err
	}
	switch {
	case w.bodiless || len(p) == 0:
		return len(p), nil
	case w.owed >= 0 && int64(len(p)) > w.owed:
		w.err = httpmsg.ErrBodyLength
		return 0, w.err
	case w.owed >= 0:
		w.owed -= int64(len(p))
	}
	fits := len(w.out)+len(p)+chunkOverhead <= outputSize
	w.borrow()
	var end []byte
	if w.chunked {
		w.out, end = httpmsg.AppendChunkSize(w.out, len(p)), crlf
	}
	if fits {
		w.out = append(append(w.out, p...), end...)
		return len(p), nil
	}
	// The stream gathers the records in a buffer, which a client that does not read keeps.
	hold, size := &w.conn.requestHold, len(pipe.Buffer{})+w.excess()
	hold.Grow(size)
	w.err = w.conn.stream.WriteAll(w.out, p, end)
	hold.Shrink(size)
	w.release()
	if w.err != nil {
		return 0, w.err
	}
	return len(p), nil
}

var crlf = []byte("\r\n")

func (w *response) Flush() error {
	if w.err == nil && w.aborted.Load() {
		w.err = httpmsg.ErrAborted
	}
	if len(w.out) > 0 && w.err == nil {
		var size int
		if w.excess() > 0 {
			size = len(pipe.Buffer{}) + w.excess()
		}
		w.conn.requestHold.Grow(size)
		_, w.err = w.conn.stream.Write(w.out)
		w.conn.requestHold.Shrink(size)
	}
	w.release()
	return w.err
}

func (w *response) End(trailer httpmsg.Header) error {
	if err := w.ready(true); err != nil {
		return err
	}
	if w.chunked {
		w.borrow()
		w.out = httpmsg.AppendLastChunk(w.out, trailer)
	}
	if w.Flush() == nil && w.owed > 0 {
		return httpmsg.ErrBodyLength
	}
	w.setTimed(false)
	w.ended.Store(w.err == nil)
	return w.err
}

func (w *response) borrow() {
	if w.room == nil {
		w.room = outputs.Get().(*[outputSize]byte)
		w.out = w.room[:0]
	}
}

// excess returns the size of the output if a large head has made it outgrow what was borrowed.
func (w *response) excess() int {
	if cap(w.out) > outputSize {
		return cap(w.out)
	}
	return 0
}

func (w *response) release() {
	if w.room != nil {
		outputs.Put(w.room)
	}
	w.room, w.out = nil, nil
}

func (w *response) Hijack() (pipe.Conn, error) {
	if w.ready(true) == nil && w.status != http.StatusSwitchingProtocols {
		w.err = errOutOfOrder
	}
	if err := w.Flush(); err != nil {
		return nil, err
	}
	c := w.conn
	c.stopWatch()
	w.setTimed(false)
	c.mu.Lock()
	w.hijacked = true
	c.setReadDeadline(time.Time{})
	c.mu.Unlock()
	c.stream.Unread(bytes.Clone(c.in.buffered()))
	c.in.release()
	c.requestHold.Shrink(outputSize)
	return c.stream, nil
}

// Abort spares the connection of a response that is whole, since a reset could discard that.
func (w *response) Abort() {
	w.conn.body.Stop()
	if !w.ended.Load() {
		w.aborted.Store(true)
		w.conn.stream.Abort()
	}
}

// breakOff ends the connection so that the client cannot take the response for whole.
// A reset may discard what was sent, so it is spared where the framing shows the lack.
func (w *response) breakOff() {
	if w.err != nil || !w.chunked && w.owed <= 0 {
		w.conn.stream.Abort()
	}
}

package h1

import (
	"bufio"
	"bytes"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
)

const (
	// maxGathered is how much is copied together before it is sent.
	maxGathered = 16 << 10
	// maxKept is the largest buffer that a connection keeps between requests.
	maxKept = 4 << 10
	// hijackBufferSize suits a hijacker that does its own buffering, or writes small frames.
	hijackBufferSize = 512
)

// A response is the http.ResponseWriter of a connection's current request.
type response struct {
	conn   *conn
	header http.Header
	out    []byte // not yet sent

	request  *http.Request
	body     *body
	started  bool
	bodiless bool
	chunked  bool
	owed     int64 // of a declared length; -1 without one
	closing  bool
	hijacked bool
	err      error
}

func (w *response) reset(r *http.Request, b *body) {
	clear(w.header)
	*w = response{conn: w.conn, header: w.header, out: w.out, request: r, body: b, owed: -1}
}

func (w *response) Header() http.Header { return w.header }

func (w *response) WriteHeader(status int) {
	interim := status < http.StatusOK && status != http.StatusSwitchingProtocols
	if w.started || (interim && w.request.ProtoMinor == 0) {
		return
	}
	w.out = strconv.AppendInt(append(w.out, "HTTP/1.1 "...), int64(status), 10)
	w.out = append(append(append(w.out, ' '), http.StatusText(status)...), "\r\n"...)
	w.started, w.bodiless = !interim, true
	if status >= http.StatusOK {
		w.frame(status)
	}
	w.out = append(AppendFields(w.out, w.header), "\r\n"...)
	if interim {
		w.Flush()
	}
}

// frame chooses how the body ends and whether the connection goes on, and says so.
func (w *response) frame(status int) {
	r := w.request
	w.bodiless = r.Method == http.MethodHead || status == http.StatusNoContent || status == http.StatusNotModified
	// A client that is refused may never send the rest of its request.
	w.closing = r.Close || w.conn.server.Draining.Err() != nil || (status >= http.StatusMultipleChoices && w.body.unfinished())
	switch length := w.header["Content-Length"]; {
	case w.bodiless:
	case len(length) > 0:
		w.owed, w.err = strconv.ParseInt(length[0], 10, 64)
	case r.ProtoMinor > 0:
		w.chunked = true
		w.out = AppendField(w.out, "Transfer-Encoding", "chunked")
	default:
		w.closing = true
	}
	if w.closing {
		w.out = AppendField(w.out, "Connection", "close")
	} else if r.ProtoMinor == 0 {
		w.out = AppendField(w.out, "Connection", "keep-alive")
	}
}

func (w *response) Write(p []byte) (int, error) {
	w.WriteHeader(http.StatusOK)
	switch {
	case w.err != nil:
		return 0, w.err
	case w.bodiless || len(p) == 0:
		return len(p), nil
	case w.owed >= 0 && int64(len(p)) > w.owed:
		return 0, http.ErrContentLength
	case w.owed >= 0:
		w.owed -= int64(len(p))
	}
	var end []byte
	if w.chunked {
		w.out, end = AppendChunkSize(w.out, len(p)), []byte("\r\n")
	}
	if len(w.out)+len(p) <= maxGathered {
		w.out = append(append(w.out, p...), end...)
		return len(p), nil
	}
	if w.err = w.conn.stream.WriteAll(w.out, p, end); w.err != nil {
		return 0, w.err
	}
	w.out = w.out[:0]
	return len(p), nil
}

func (w *response) Flush() { _ = w.FlushError() } // the error is kept

// FlushError is what http.ResponseController calls.
func (w *response) FlushError() error {
	if len(w.out) > 0 && w.err == nil {
		_, w.err = w.conn.stream.Write(w.out)
	}
	w.out = w.out[:0]
	return w.err
}

func (w *response) finish() {
	w.WriteHeader(http.StatusOK)
	if w.chunked {
		w.out = AppendChunkSize(w.out, 0)
		for key, values := range w.header {
			if name, ok := strings.CutPrefix(key, http.TrailerPrefix); ok && httpguts.ValidTrailerHeader(name) {
				for _, value := range values {
					w.out = AppendField(w.out, name, value)
				}
			}
		}
		w.out = append(w.out, "\r\n"...)
	}
	w.Flush()
	if w.owed > 0 && w.err == nil {
		w.err = io.ErrShortWrite
	}
	if cap(w.out) > maxKept {
		w.out = nil
	}
}

func (w *response) SetReadDeadline(t time.Time) error  { return w.conn.stream.SetReadDeadline(t) }
func (w *response) SetWriteDeadline(t time.Time) error { return w.conn.stream.SetWriteDeadline(t) }

// Hijack sends what has been written and hands over the connection, a *pipe.Stream,
// with any bytes that were read ahead put back.
func (w *response) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	if w.hijacked {
		return nil, nil, http.ErrHijacked
	}
	c := w.conn
	c.stopWatch()
	if err := w.FlushError(); err != nil {
		return nil, nil, err
	}
	c.setDeadline(0)
	ahead, _ := c.in.Peek(c.in.Buffered())
	c.stream.Unread(bytes.Clone(ahead))
	w.hijacked, w.out, c.in, c.head = true, nil, nil, nil
	in, out := bufio.NewReaderSize(c.stream, hijackBufferSize), bufio.NewWriterSize(c.stream, hijackBufferSize)
	return c.stream, bufio.NewReadWriter(in, out), nil
}

package upstream

import (
	"io"
	"net/http"
	"net/textproto"
	"slices"

	"golang.org/x/net/http2"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// nextHead waits for an interim or the final head, and puts it in the exchange.
func (st *stream) nextHead() error {
	res := &st.x.Response
	st.session.mu.Lock()
	for len(st.interim) == 0 && st.head.Status == 0 && st.err == nil {
		st.news.Wait()
	}
	var err error
	switch {
	case len(st.interim) > 0:
		*res = st.interim[0]
		st.interim = slices.Delete(st.interim, 0, 1)
	case st.head.Status != 0:
		res.Header.Reset()
		res.Header, st.head.Header = st.head.Header, res.Header
		res.Status, res.Reason, res.Length = st.head.Status, "", st.head.Length
	default:
		err = st.err
	}
	st.session.mu.Unlock()
	if err != nil {
		return err
	}
	res.Header.StripHopByHop()
	if st.x.Request.Proto != httpmsg.HTTP2 {
		for i := range res.Header {
			res.Header[i].Name = textproto.CanonicalMIMEHeaderKey(res.Header[i].Name)
		}
		// HTTP/1.1 has trailers only after chunks.
		if res.Header.Has("Trailer") && httpmsg.HasBody(st.x.Request.Method, res.Status) {
			res.Length = httpmsg.UnknownLength
		}
	}
	return nil
}

// gotHeaders takes a head or the trailer from the session's reader.
func (st *stream) gotHeaders(b *headerBlock) {
	isTrailer := st.head.Status != 0
	switch {
	case b.err != nil:
		st.cancel(b.err, http2.ErrCodeProtocol)
	case st.gotAll, isTrailer != (b.status == 0), isTrailer && !b.endStream:
		st.malformed("headers out of place")
	case isTrailer:
		st.trailer = slices.Clone(b.fields)
		st.x.Request.Hold.Grow(b.decoded)
	case b.status == http.StatusSwitchingProtocols: // which an HTTP/1.1 client would take for the end of HTTP
		st.malformed("HTTP/2 has no status 101")
	case b.status < http.StatusOK && (b.endStream || st.interims == maxInterim):
		st.malformed("interim responses without a final one")
	case b.status < http.StatusOK:
		st.interims++
		st.interim = append(st.interim, httpmsg.Response{Status: b.status, Header: slices.Clone(b.fields), Length: httpmsg.UnknownLength})
		st.x.Request.Hold.Grow(b.decoded)
	default:
		length, err := b.fields.ContentLength()
		if err != nil || b.status == http.StatusNoContent {
			length = httpmsg.UnknownLength // the frames say where the body ends
		}
		st.head = httpmsg.Response{Status: b.status, Header: append(st.head.Header, b.fields...), Length: length}
		if st.interims > 0 { // the request's goroutine may be stuck in passing one on
			st.x.Request.Hold.Grow(b.decoded)
		}
		st.owed = length
		if !st.hasBody() {
			st.owed = httpmsg.UnknownLength
		}
	}
	if b.endStream && !st.over {
		st.gotEnd()
	}
	st.news.Signal()
}

func (st *stream) hasBody() bool { return httpmsg.HasBody(st.x.Request.Method, st.head.Status) }

// gotData takes a piece of the body from the session's reader.
func (st *stream) gotData(f *http2.DataFrame) {
	p := f.Data()
	st.unacked += int(f.Length)
	switch {
	case st.head.Status == 0, st.gotAll:
		st.malformed("data out of place")
		return
	case st.unacked > st.window:
		st.malformed("it exceeds its window")
		return
	case st.owed >= 0 && int64(len(p)) > st.owed:
		st.malformed("the body is longer than it says")
		return
	case st.owed >= 0:
		st.owed -= int64(len(p))
	}
	for len(p) > 0 {
		if n := len(st.data); n == 0 || len(st.data[n-1]) == st.data[n-1].size() {
			buf := borrow(st.window == bulkWindow)
			st.data, st.held = append(st.data, buf[:0]), st.held+buf.size()
			st.account()
		}
		tail := &st.data[len(st.data)-1]
		n := min(len(p), tail.size()-len(*tail))
		*tail, p = append(*tail, p[:n]...), p[n:]
	}
	if padding := int(f.Length) - len(f.Data()); padding > 0 {
		st.acknowledge(padding)
	}
	if f.StreamEnded() {
		st.gotEnd()
	}
	st.news.Signal()
}

func (st *stream) gotEnd() {
	if st.owed > 0 {
		st.cancel(io.ErrUnexpectedEOF, http2.ErrCodeProtocol)
		return
	}
	st.gotAll = true
}

// account brings the budget up to date.
func (st *stream) account() {
	due := max(st.held, st.window-defaultWindow)
	if due > st.charged {
		st.x.Request.Hold.Grow(due - st.charged)
	} else {
		st.x.Request.Hold.Shrink(st.charged - due)
	}
	st.charged = due
}

// acknowledge lets the app send n more bytes.
func (st *stream) acknowledge(n int) {
	st.unacked -= n
	if n >= smallSize/2 && st.window < bulkWindow && !st.gotAll && st.x.Request.Hold.TryGrow(bulkWindow-st.window) {
		n, st.charged, st.window = n+bulkWindow-st.window, st.charged+bulkWindow-st.window, bulkWindow
	}
	if !st.over && !st.gotAll {
		st.session.wrote(st.session.framer.WriteWindowUpdate(st.id, uint32(n)))
	}
}

func (st *stream) copyBody(dst Sink) (httpmsg.Header, error) {
	s := st.session
	s.mu.Lock()
	defer s.mu.Unlock()
	for passed, flushed := 0, false; st.hasBody(); {
		var err error
		switch {
		case len(st.data) > 0:
			buf := st.data[0]
			st.data = slices.Delete(st.data, 0, 1)
			s.mu.Unlock()
			_, err = dst.Write(buf)
			buf.giveBack()
			s.mu.Lock()
			passed += len(buf)
			if passed >= st.window/4 {
				st.acknowledge(passed)
				passed = 0
			}
			st.held, flushed = st.held-buf.size(), false
			st.account()
		case st.gotAll:
			st.complete = true
			return st.trailer, nil
		case st.err != nil:
			return nil, st.err
		case !flushed:
			s.mu.Unlock()
			err, flushed = dst.Flush(), true
			s.mu.Lock()
		default:
			st.news.Wait()
		}
		if err != nil {
			return nil, err
		}
	}
	st.complete = true
	return nil, nil
}

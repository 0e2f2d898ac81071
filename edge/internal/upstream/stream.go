package upstream

import (
	"encoding/binary"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// bulkWindow is what a stream's window grows to once it proves to be bulk, if the budget has room.
const bulkWindow = 1 << 20

// A stream is one attempt in a session. The session's mutex guards it, from begin to close.
type stream struct {
	x       *Exchange
	session *session
	id      uint32    // 0 until the head is sent
	news    sync.Cond // wakes the request's goroutine
	err     error     // why the response will not be completed
	over    bool      // the session has forgotten the stream, so nothing more is sent or received

	sendWindow  int64
	sentAll     bool
	unconfirmed bool // the body waits until the app has shown that it took the head

	interim  []httpmsg.Response // not yet passed on
	interims int
	head     httpmsg.Response // the final one, once it has a status
	owed     int64            // of the declared length, or UnknownLength
	data     []buffer         // not yet passed on
	trailer  httpmsg.Header
	gotAll   bool
	complete bool // all of it has been passed on

	window  int // the most of the response that the edge may come to hold
	unacked int // how much of that the app has used
	held    int // the size of the buffers that hold it
	charged int // to the budget, for the larger of held and the window's growth
}

// init keeps the memory of the exchange's earlier streams.
func (st *stream) init(x *Exchange, s *session) {
	*st = stream{x: x, session: s, window: defaultWindow, head: httpmsg.Response{Header: st.head.Header}, data: st.data[:0]}
	st.news.L = &s.mu
}

// begin sends the request in a session that has been reserved, and waits for the head of the response.
func (st *stream) begin(x *Exchange, s *session) error {
	st.init(x, s)
	x.waitOn(st)
	s.tunnel.Expect()
	if err := st.sendHead(); err != nil {
		return err
	}
	if x.body.streams() {
		x.startUpload(st, x.Request.Length <= maxReplay)
	}
	for {
		if err := st.nextHead(); err != nil || !x.Response.Interim() {
			return err
		}
		x.Interim()
	}
}

// sendHead queues the request's head and what is at hand of its body.
//
// An app may say GOAWAY to an idle session just as a request sets out, and the request then goes to
// a new one. A large body could not be sent twice, so on an idle session it waits for the answer to
// a ping that follows the head. The app reads frames in order, so a GOAWAY would have come first.
func (st *stream) sendHead() error {
	s, x := st.session, st.x
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.queue.bytes) >= maxQueued && st.err == nil && s.failure == nil {
		s.room.Wait()
	}
	switch {
	case st.err != nil:
		return st.err
	case s.failure != nil && s.nextID == 1:
		return s.failure
	case s.ending.Load():
		return errRefused
	}
	st.unconfirmed = x.Request.Length > maxReplay && len(s.streams) == 0 && s.nextID > 1
	st.id, st.sendWindow = s.nextID, s.initialWindow
	s.streams[st.id] = st
	s.nextID += 2
	if s.nextID > maxStreamID {
		s.ending.Store(true)
	}
	st.encodeHead()
	st.sendBlock(x.Request.Body == nil)
	if st.unconfirmed {
		var data [8]byte
		binary.BigEndian.PutUint32(data[:], st.id)
		s.wrote(s.framer.WritePing(false, data))
	}
	for st.unconfirmed && !st.over && st.head.Status == 0 {
		st.news.Wait()
	}
	if x.Request.Body != nil {
		st.sendBody(x.body.kept, !x.body.streams())
	}
	if st.head.Status == 0 {
		return st.err
	}
	return nil
}

func (st *stream) encodeHead() {
	r, scheme := st.x.Request, "http"
	if st.session.key.protocol == catalog.HTTPS {
		scheme = "https"
	}
	st.encode(":method", r.Method)
	st.encode(":scheme", scheme)
	st.encode(":authority", r.Host)
	st.encode(":path", r.Target)
	for _, f := range r.Header {
		if !f.Is("Host") && !f.Is("Content-Length") {
			st.encode(f.Name, f.Value)
		}
	}
	if length := st.x.length(); length >= 0 {
		st.encode("content-length", strconv.FormatInt(length, 10))
	}
}

// encode adds a field to the session's next block. A session is shared by many visitors, so credentials
// stay out of its table, where one could guess at another's by how well its own compress.
func (st *stream) encode(name, value string) {
	// Both may be slices of a large head, which an entry of the table would keep alive. One copy serves the two.
	line := strings.ToLower(name) + ":" + value
	name, value = line[:len(name)], line[len(name)+1:]
	field := hpack.HeaderField{Name: name, Value: value, Sensitive: name == "authorization" || name == "cookie"}
	_ = st.session.encoder.WriteField(field) // a bytes.Buffer takes all
}

// sendBlock queues what has been encoded.
func (st *stream) sendBlock(endStream bool) {
	s := st.session
	piece := s.encoded.Next(frameSize)
	s.wrote(s.framer.WriteHeaders(http2.HeadersFrameParam{StreamID: st.id, BlockFragment: piece, EndStream: endStream, EndHeaders: s.encoded.Len() == 0}))
	for s.encoded.Len() > 0 {
		piece = s.encoded.Next(frameSize)
		s.wrote(s.framer.WriteContinuation(st.id, s.encoded.Len() == 0, piece))
	}
	st.sentAll = endStream
}

// sendBody queues a piece of the body as the app's windows allow, unless the stream is over first.
func (st *stream) sendBody(p []byte, last bool) {
	s := st.session
	var trailer httpmsg.Header
	if last {
		trailer = allowedTrailers(st.x.Request.Trailer)
	}
	for !st.over && (len(p) > 0 || last && !st.sentAll) {
		n := int(max(0, min(int64(len(p)), frameSize, st.sendWindow, s.sendWindow)))
		switch {
		case len(s.queue.bytes) >= maxQueued, n == 0 && len(p) > 0:
			s.room.Wait()
		case len(p) == 0 && len(trailer) > 0:
			for _, f := range trailer {
				st.encode(f.Name, f.Value)
			}
			st.sendBlock(true)
		default:
			st.sendWindow, s.sendWindow = st.sendWindow-int64(n), s.sendWindow-int64(n)
			st.sentAll = last && n == len(p) && len(trailer) == 0
			s.wrote(s.framer.WriteData(st.id, st.sentAll, p[:n]))
			p = p[n:]
		}
	}
}

func (st *stream) writeBody(buf []byte, n int, last bool) error {
	if n > 0 {
		buf = buf[framingRoom:]
	}
	st.session.mu.Lock()
	defer st.session.mu.Unlock()
	st.sendBody(buf[:n], last)
	if st.over && !st.sentAll {
		return io.ErrClosedPipe
	}
	return nil
}

// lose ends a stream that the app or the session has ended. A response that has all arrived stays good.
func (st *stream) lose(err error) {
	delete(st.session.streams, st.id)
	st.over = true
	if st.err == nil {
		st.err = err
	}
	st.news.Signal()
	st.session.room.Broadcast()
}

// cancel ends a stream from this side.
func (st *stream) cancel(err error, code http2.ErrCode) {
	open := st.id != 0 && !st.over && (!st.sentAll || !st.gotAll)
	st.lose(err)
	if open {
		st.session.wrote(st.session.framer.WriteRSTStream(st.id, code))
	}
}

func (st *stream) malformed(why string) {
	st.cancel(fmt.Errorf("%w: %s", errMalformed, why), http2.ErrCodeProtocol)
}

// Abort resets the stream.
func (st *stream) Abort() {
	st.session.mu.Lock()
	defer st.session.mu.Unlock()
	st.cancel(ErrAborted, http2.ErrCodeCancel)
}

func (st *stream) close() {
	s, x := st.session, st.x
	s.mu.Lock()
	wanted := st.complete && !st.over
	s.mu.Unlock()
	x.stopUpload(st, wanted)
	x.waitOn(nil)
	s.mu.Lock()
	st.cancel(ErrAborted, http2.ErrCodeCancel)
	s.reserved--
	s.mu.Unlock()

	for _, buf := range st.data {
		buf.giveBack()
	}
	clear(st.data)
	x.Request.Hold.Shrink(st.charged)
	st.head.Header.Reset()
	*st = stream{head: httpmsg.Response{Header: st.head.Header}, data: st.data[:0]}
	s.pool.leave(s, true)
}

package h2

import (
	"io"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// chunkSize makes a chunk fill the allocator's class of 16 KiB.
const chunkSize = 16<<10 - 32

// A chunk is a piece of the queue in which an upload waits for its reader.
type chunk struct {
	next       *chunk
	start, end int
	data       [chunkSize]byte
}

var chunks = sync.Pool{New: func() any { return new(chunk) }}

// A body implements httpmsg.Body. The connection's mutex guards it.
type body struct {
	stream *stream
	wake   sync.Cond
	bodyState
}

// A bodyState is what starts afresh with each request.
type bodyState struct {
	first, last *chunk // each is charged to the stream
	buffered    int
	window      int   // how much more the client may send
	left        int64 // of a declared length; negative without one
	ended       bool  // the client has sent all
	trailer     httpmsg.Header
	due         time.Time // of a wait that has a deadline
	err         error
}

// put queues what has arrived, unless nobody will read it.
func (b *body) put(data []byte, last bool) {
	if len(data) == 0 && !last {
		return
	}
	for b.err == nil && len(data) > 0 {
		if b.last == nil || b.last.end == chunkSize {
			b.push()
		}
		n := copy(b.last.data[b.last.end:], data)
		b.last.end += n
		b.buffered += n
		data = data[n:]
	}
	b.ended, b.due = last, time.Time{}
	b.wake.Signal()
}

func (b *body) push() {
	b.stream.hold.Grow(chunkSize)
	next := chunks.Get().(*chunk)
	if b.last == nil {
		b.first = next
	} else {
		b.last.next = next
	}
	b.last = next
}

func (b *body) pop() {
	used := b.first
	b.first = used.next
	if b.first == nil {
		b.last = nil
	}
	b.buffered -= used.end - used.start
	used.next, used.start, used.end = nil, 0, 0
	chunks.Put(used)
	b.stream.hold.Shrink(chunkSize)
}

// fail drops what is queued, and makes reads fail.
func (b *body) fail(cause error) {
	if b.err == nil {
		b.err = cause
	}
	for b.first != nil {
		b.pop()
	}
	b.due = time.Time{}
	b.wake.Signal()
}

func (b *body) Read(p []byte) (n int, err error) {
	c := b.stream.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := b.await(); err != nil {
		return 0, err
	}
	for n < len(p) && b.first != nil {
		copied := copy(p[n:], b.first.data[b.first.start:b.first.end])
		n += copied
		b.buffered -= copied
		b.first.start += copied
		if b.first.start == b.first.end {
			b.pop()
		}
	}
	if b.ended && b.first == nil {
		b.stream.request.Trailer, b.err = b.trailer, io.EOF
		return n, io.EOF
	}
	if b.refill() {
		c.flush()
	}
	return n, nil
}

// refill gives the client back its window once a quarter of that is free, and reports whether it has.
func (b *body) refill() bool {
	st, used := b.stream, b.buffered+b.window
	if b.ended || b.err != nil || b.left >= 0 && b.left <= int64(b.window) || used > wideWindow/4*3 {
		return false
	}
	size := streamWindow
	if st.hold.HasRoom(wideWindow) {
		size = wideWindow
	}
	if used > size/4*3 || st.conn.phase == closing {
		return false
	}
	st.conn.out.windowUpdate(st.id, size-used)
	b.window += size - used
	return true
}

func (b *body) Wait() error {
	c := b.stream.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	return b.await()
}

func (b *body) await() error {
	for st := b.stream; b.err == nil && b.first == nil && !b.ended; b.wake.Wait() {
		if !st.response.fromApp && !st.request.Unhurried && b.due.IsZero() {
			b.due = st.conn.dueIn(httpmsg.BodyTimeout)
		}
	}
	return b.err
}

func (b *body) Stop() {
	c := b.stream.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	b.fail(httpmsg.ErrBodyStopped)
}

package h2

import (
	"encoding/binary"
	"runtime"
	"slices"

	"golang.org/x/net/http2"

	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

const (
	// maxBatch is how far bulk data may fill the queue: one read from an app, behind its head.
	maxBatch = pipe.BufferSize + 1<<10
	// maxSmall is how far small responses may fill it, and so pass the bulk data that waits in line.
	maxSmall = maxBatch + 16<<10
	// maxQueue is reached only by a client that asks for answers, as with PING, and reads none.
	maxQueue = 3 * pipe.BufferSize
	// turnSize is how much a stream may queue while another waits.
	turnSize = 2 * maxFrame
	// maxUnsent is how much waits in the kernel, where a small response cannot overtake it.
	maxUnsent = 128 << 10
	// maxOffers is how many writes a goroutine makes for others before it goes back to its own work.
	maxOffers = 4
	// blockedCost is what a connection holds while its socket is full:
	// the frames being sent, their TLS records, and the frames that wait.
	blockedCost = 3 * len(pipe.Buffer{})
)

// An output is the frames that wait to be sent, in their final order. The connection's mutex guards it.
//
// The queue is short, so a small response is never behind much. A stream with more to send than
// fits waits in line, queues one turn's worth when it is first, and goes to the back.
type output struct {
	room   *pipe.Buffer // borrowed while the queue is not empty
	queue  []byte
	window int64     // how much more DATA the client takes on the connection
	line   []*stream // those that wait for room in the queue, or in that window
	busy   bool      // some goroutine is sending, and will send the queue too
	owed   bool      // the end of an app's response has not reached the kernel yet
	shut   bool      // nothing more can be sent
}

// awaitRoom waits until a stream may queue a header block or an empty frame, if want is 0, and otherwise
// some of want bytes of data. It returns how many, or -1 if the stream has failed. It needs c.mu.
func (c *conn) awaitRoom(st *stream, want int) (n int) {
	o, inLine := &c.out, false
	for {
		n = int(max(0, min(int64(want), st.response.window, o.window)))
		starved := want > 0 && st.response.window <= 0
		first := len(o.line) == 0 || o.line[0] == st
		small := want <= maxGathered && n == want && len(o.queue) < maxSmall
		turn := first && (n > 0 || want == 0) && len(o.queue) < maxBatch
		failed := st.err != nil
		if inLine && (failed || starved || small || turn) {
			i := slices.Index(o.line, st)
			o.line, inLine = slices.Delete(o.line, i, i+1), false
			o.callNext()
		}
		switch {
		case failed:
			return -1
		case small:
			return n
		case turn && len(o.line) > 0:
			return min(n, maxBatch-len(o.queue), turnSize)
		case turn:
			return min(n, maxBatch-len(o.queue))
		case !inLine && !starved:
			o.line, inLine = append(o.line, st), true
		}
		if len(o.queue) > 0 && !o.busy {
			c.flush()
		} else {
			st.wake.Wait()
		}
	}
}

// callNext has the first in line look whether it can go on.
func (o *output) callNext() {
	if len(o.line) > 0 {
		o.line[0].wake.Signal()
	}
}

// flush sees to it that the queue is sent, and never waits for the client: a stream must be able
// to end while the socket is full. It needs c.mu, which it lets go of meanwhile.
func (c *conn) flush() {
	o := &c.out
	if o.busy || len(o.queue) == 0 {
		return
	}
	o.busy = true
	if c.handlers > 1 && len(o.queue) < maxFrame {
		// Other responses that are ready can share this write.
		c.mu.Unlock()
		runtime.Gosched()
		c.mu.Lock()
	}
	for range maxOffers {
		if len(o.queue) > pipe.MaxOffer || c.phase == closing {
			break
		}
		room, batch := o.take()
		c.mu.Unlock()
		whole, err := c.stream.Offer(batch)
		room.Return()
		if err != nil {
			c.stream.Abort() // the reader ends the streams
		}
		c.mu.Lock()
		if !whole && err == nil {
			break
		}
		if len(o.queue) == 0 && c.phase != closing {
			c.rest()
			return
		}
	}
	c.goroutines.Go(c.write)
}

// flushLater is flush for a caller that may not let go of c.mu.
func (c *conn) flushLater() {
	if o := &c.out; !o.busy && !o.shut && (len(o.queue) > 0 || c.phase == closing) {
		o.busy = true
		c.goroutines.Go(c.write)
	}
}

// write sends until the queue is empty, however long the client takes.
func (c *conn) write() {
	c.hold.Grow(blockedCost)
	defer c.hold.Shrink(blockedCost)
	o := &c.out
	err := c.stream.Finish()
	c.mu.Lock()
	defer c.mu.Unlock()
	for err == nil && len(o.queue) > 0 {
		room, batch := o.take()
		c.mu.Unlock()
		_, err = c.stream.Write(batch)
		room.Return()
		c.mu.Lock()
	}
	if err == nil && c.phase != closing {
		c.rest()
		return
	}
	o.shut = true // and it stays busy
	c.mu.Unlock()
	if err != nil || c.stream.CloseWrite() != nil {
		c.stream.Abort()
	}
	c.mu.Lock()
}

// rest notes that all has been sent.
func (c *conn) rest() {
	owed := c.out.owed
	c.out.busy, c.out.owed = false, false
	if owed && c.handlers == 0 {
		c.becomeIdle()
	}
}

// take empties the queue. The caller must return the room.
func (o *output) take() (room *pipe.Buffer, batch []byte) {
	room, batch = o.room, o.queue
	o.room, o.queue = nil, nil
	o.callNext()
	if o.window <= 0 {
		for _, st := range o.line { // the first may have to wait on, but a head needs no window
			st.wake.Signal()
		}
	}
	return room, batch
}

// frame queues a frame's header. The caller appends its payload. These few
// lines stand in for the Framer's writing half, which would copy each payload twice.
func (o *output) frame(kind http2.FrameType, flags http2.Flags, id uint32, length int) {
	if o.room == nil {
		o.room = pipe.Borrow()
		o.queue = o.room[:0]
	}
	o.queue = append(o.queue, byte(length>>16), byte(length>>8), byte(length), byte(kind), byte(flags))
	o.word(id)
}

func (o *output) word(n uint32) { o.queue = binary.BigEndian.AppendUint32(o.queue, n) }

func (o *output) data(id uint32, p []byte, last bool) (frames int) {
	o.window -= int64(len(p))
	for ; frames == 0 || len(p) > 0; frames++ {
		n := min(len(p), maxFrame)
		var flags http2.Flags
		if last && n == len(p) {
			flags = http2.FlagDataEndStream
		}
		o.frame(http2.FrameData, flags, id, n)
		o.queue, p = append(o.queue, p[:n]...), p[n:]
	}
	return frames
}

func (o *output) headers(id uint32, block []byte, last, resetTable bool) {
	if resetTable {
		block = append([]byte{emptyTable}, block...)
	}
	kind, flags := http2.FrameHeaders, http2.Flags(0)
	if last {
		flags = http2.FlagHeadersEndStream
	}
	for ; len(block) > 0; kind, flags = http2.FrameContinuation, 0 {
		n := min(len(block), maxFrame)
		if n == len(block) {
			flags |= http2.FlagHeadersEndHeaders
		}
		o.frame(kind, flags, id, n)
		o.queue, block = append(o.queue, block[:n]...), block[n:]
	}
}

func (o *output) settings(all ...http2.Setting) {
	o.frame(http2.FrameSettings, 0, 0, 6*len(all))
	for _, s := range all {
		o.queue = binary.BigEndian.AppendUint16(o.queue, uint16(s.ID))
		o.word(s.Val)
	}
}

func (o *output) windowUpdate(id uint32, n int) {
	o.frame(http2.FrameWindowUpdate, 0, id, 4)
	o.word(uint32(n))
}

func (o *output) reset(id uint32, code http2.ErrCode) {
	o.frame(http2.FrameRSTStream, 0, id, 4)
	o.word(uint32(code))
}

func (o *output) ping(flags http2.Flags, payload [8]byte) {
	o.frame(http2.FramePing, flags, 0, len(payload))
	o.queue = append(o.queue, payload[:]...)
}

func (o *output) goAway(last uint32, code http2.ErrCode) {
	o.frame(http2.FrameGoAway, 0, 0, 8)
	o.word(last)
	o.word(uint32(code))
}

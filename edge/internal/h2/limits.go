package h2

import (
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// What HTTP/2 itself fixes.
const (
	defaultWindow   = 1<<16 - 1
	maxWindow       = 1<<31 - 1
	maxFrame        = 16 << 10 // the size that every peer takes, and the only one that we use
	frameHeaderSize = 9
	hpackTableSize  = 4 << 10
)

const (
	// maxStreams bounds the requests under way on one connection.
	maxStreams = 1024
	// maxHandlers also counts the streams that were reset, and whose handlers have yet to notice.
	maxHandlers = 2 * maxStreams
	// maxParked bounds the goroutines that wait for a connection's next requests, and parkTime their wait.
	maxParked = 64
	parkTime  = 2 * time.Second

	// streamWindow is how much of an upload is buffered for an app that does not read.
	streamWindow = 256 << 10
	// wideWindow takes its place once the app has begun to read, while memory is plentiful.
	wideWindow = 1 << 20
	// connWindow is given back as data arrives, not as it is read, so that stalled uploads hold
	// up no other. The streams' windows and the budget are what bound the memory.
	connWindow = 1 << 30

	// maxBlock bounds a header block on the wire, and maxBlockFrames the frames that it comes in.
	// The client of a block that is only somewhat too long is still told so.
	maxBlock       = 2 * httpmsg.MaxHead
	maxBlockFrames = 128

	// inputSize is that of the read buffer. The Framer reads larger frames past it.
	inputSize = 4 << 10
	// connCost and streamCost are what the budget is charged for the Framer's buffer
	// and the HPACK table, and for a stream's goroutine, state and share of a tunnel.
	connCost   = 32 << 10
	streamCost = 40 << 10

	// drainGrace is how long a client has to confirm that it has seen the warning of a drain.
	drainGrace = time.Second
	// briefLinger is how long a client has to take a GOAWAY that no response precedes.
	briefLinger = time.Second
)

// An allowance bounds the frames that make work and carry nothing: pings, settings, priorities, empty
// frames, and streams that are reset, by either side, before they are answered. Each costs one. Time and
// useful frames earn them back, so that a busy client may cancel and ping in proportion to its traffic.
type allowance struct {
	left  int
	since time.Time // up to when time has been counted
	// updates is how many small WINDOW_UPDATEs are free. Some clients send two for each
	// DATA frame, however small, and more frames than maxAllowance may be on their way to one.
	updates int
}

const (
	// maxAllowance lets a client cancel all its streams at once, twice over.
	maxAllowance = 2*maxStreams + 256
	// allowanceEvery is the time that earns one frame.
	allowanceEvery = 10 * time.Millisecond
	// usefulFrame is what a frame of a response's body earns, and an app's answer.
	usefulFrame = 3
	// smallIncrement is the least that a WINDOW_UPDATE must grant to cost nothing.
	smallIncrement = 1 << 10
	maxUpdates     = 1 << 20
)

func (a *allowance) earn(n int) { a.left = min(a.left+n, maxAllowance) }

// sent counts frames of a response's body.
func (a *allowance) sent(frames int) {
	a.earn(frames * usefulFrame)
	a.updates = min(a.updates+2*frames, maxUpdates)
}

// spend reports whether the client is still within its allowance.
func (a *allowance) spend() bool {
	if earned := time.Since(a.since).Truncate(allowanceEvery); earned > 0 {
		a.since = a.since.Add(earned)
		a.earn(int(min(earned/allowanceEvery, maxAllowance)))
	}
	a.left--
	return a.left >= 0
}

// A history tells what has become of a stream that is not open.
type history struct {
	last    uint32    // the highest id that the client has used
	skipped [2]uint32 // it left out the ids between these, and did so last
	reset   []uint32  // the latest streams that we have reset, on which frames may still be under way
	next    int       // where reset is overwritten, once it is full
}

func (h *history) open(id uint32) {
	if id > h.last+2 {
		h.skipped = [2]uint32{h.last, id}
	}
	h.last = id
}

// isIdle reports whether a stream has yet to be opened. The even ones are a server's, and we open none.
func (h *history) isIdle(id uint32) bool { return id > h.last || id%2 == 0 }

func (h *history) wasSkipped(id uint32) bool { return h.skipped[0] < id && id < h.skipped[1] }

func (h *history) wasReset(id uint32) bool { return slices.Contains(h.reset, id) }

func (h *history) noteReset(id uint32) {
	if len(h.reset) < maxStreams {
		h.reset = append(h.reset, id)
		return
	}
	h.reset[h.next], h.next = id, (h.next+1)%maxStreams
}

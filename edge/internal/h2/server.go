// Package h2 serves HTTP/2 on one connection, for a proxy. x/net's Framer and HPACK
// decoder read the wire; streams, flow control and scheduling are this package's.
//
// The connection's goroutine reads frames (read.go) and never waits for anything but the client.
// Each stream's handler has a goroutine, which stays for the next stream if one comes soon.
// There is no goroutine for writing: whoever has queued frames offers them to the socket,
// and only what that does not take at once is left to one (output.go).
//
// One mutex guards the connection and all its streams. It is never held across I/O, a
// call of the handler, or [httpmsg.Request.SetGone].
package h2

import (
	"bufio"
	"context"
	"errors"
	"io"
	"math"
	"sync"
	"time"

	"golang.org/x/net/http2"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

// A Server holds what its connections share.
type Server struct {
	Handler httpmsg.Handler
	// Draining ends when connections are to close once their streams have ended.
	Draining context.Context
	// Dropped counts a connection that was closed for its client's conduct.
	Dropped func(reason string)
	// Panicked is called, from a deferred function, with what a handler has panicked with.
	Panicked func(value any)
}

type conn struct {
	server      *Server
	stream      *pipe.Stream
	client      *httpmsg.Client
	hold        *budget.Holder
	idleTimeout time.Duration
	goroutines  sync.WaitGroup // the streams' and the writer's

	// The reading goroutine's own.
	in       *bufio.Reader
	readErr  error
	framer   *http2.Framer
	block    headerBlock
	received int // bytes of DATA since the connection's window was last filled up

	mu        sync.Mutex
	streams   map[uint32]*stream // those that are open for the client
	handlers  int                // streams whose handler has not returned, open or not
	parked    []*stream          // whose goroutines wait for a next request, the latest last
	history   history
	allowance allowance
	out       output

	initialWindow int64 // of each stream, for what we send
	tableReset    bool  // the next header block must acknowledge the client's new size of the HPACK table

	phase     phase
	alarm     alarm
	headDue   time.Time // when the preface, or the header block under way, must be whole
	drainDue  time.Time // when a client that was warned is told anyway
	idleSince time.Time // when the last handler returned
}

// A phase is how near its end a connection is.
type phase uint8

const (
	serving phase = iota
	warned        // of a drain, by a GOAWAY that still lets in the requests that are on their way
	leaving       // takes no new stream
	closing       // sends what is queued, and discards what it reads
)

// Serve answers requests until the connection ends, and closes it. The end of ctx cuts it.
// Buffers and requests are charged to hold.
func (s *Server) Serve(ctx context.Context, link *pipe.Stream, client *httpmsg.Client, hold *budget.Holder, idleTimeout time.Duration) {
	c := &conn{
		server: s, stream: link, client: client, hold: hold, idleTimeout: idleTimeout,
		streams: make(map[uint32]*stream), initialWindow: defaultWindow, idleSince: time.Now(),
		allowance: allowance{left: maxAllowance, since: time.Now()}, out: output{window: defaultWindow},
	}
	hold.Grow(connCost)
	link.LimitUnsent(maxUnsent)
	c.in = bufio.NewReaderSize(c, inputSize)
	c.framer = http2.NewFramer(nil, c.in)
	c.framer.SetMaxReadFrameSize(maxFrame)
	c.framer.SetReuseFrames()
	c.block.init()
	c.greet()
	defer context.AfterFunc(ctx, func() { c.cut(context.Cause(ctx)) })()
	defer context.AfterFunc(s.Draining, c.drain)()
	defer c.finish()

	err := c.readFrames()
	if code, ok := errors.AsType[http2.ConnectionError](err); ok {
		c.expel(http2.ErrCode(code))
	}
	c.failStreams(httpmsg.ErrClientGone)
	if c.readErr == nil {
		_, _ = io.Copy(io.Discard, c.in) // until the client closes, so that no reset overtakes the GOAWAY
	}
}

func (c *conn) greet() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.out.settings(
		http2.Setting{ID: http2.SettingMaxConcurrentStreams, Val: maxStreams},
		http2.Setting{ID: http2.SettingInitialWindowSize, Val: streamWindow},
		http2.Setting{ID: http2.SettingMaxHeaderListSize, Val: httpmsg.MaxHead},
	)
	c.out.windowUpdate(0, connWindow-defaultWindow)
	c.headDue = c.dueIn(httpmsg.HeadTimeout)
}

// Read feeds the Framer. What the frames so far have called for is sent before it waits for more.
func (c *conn) Read(p []byte) (n int, err error) {
	c.mu.Lock()
	c.flush()
	c.mu.Unlock()
	n, c.readErr = c.stream.Read(p)
	return n, c.readErr
}

// expel ends the connection for an error of the client's.
func (c *conn) expel(code http2.ErrCode) {
	if code == http2.ErrCodeEnhanceYourCalm {
		c.server.Dropped("http2_flood")
	} else {
		c.server.Dropped("http2_protocol")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.phase != closing {
		c.out.goAway(c.history.last, code)
		c.close(briefLinger)
	}
}

// cut ends the connection at once.
func (c *conn) cut(cause error) {
	c.failStreams(cause)
	c.stream.Abort()
}

// failStreams ends every stream, and lets no other begin.
func (c *conn) failStreams(cause error) {
	c.mu.Lock()
	c.close(briefLinger)
	var failed []*stream
	for _, st := range c.streams {
		st.fail(cause)
		failed = append(failed, st)
	}
	c.mu.Unlock()
	for _, st := range failed {
		st.request.SetGone(cause)
	}
}

func (c *conn) finish() {
	c.failStreams(httpmsg.ErrClientGone) // again, in case of a panic
	c.goroutines.Wait()
	c.hold.Shrink(connCost + cap(c.block.pieces))
	c.stream.Close()
}

// close has what is queued sent, and the connection then closed. The client
// has that long to take it and to close its own side. It needs c.mu.
func (c *conn) close(linger time.Duration) {
	if c.phase == closing {
		return
	}
	c.phase = closing
	c.alarm.stop()
	c.dismiss(len(c.parked))
	_ = c.stream.SetDeadline(time.Now().Add(linger)) // on a closed connection nothing waits
	if !c.out.busy {
		c.flushLater()
	}
}

// drainPing is the payload of the PING whose answer shows that a client has seen the warning.
var drainPing = [8]byte{'d', 'r', 'a', 'i', 'n'}

// drain begins the graceful shutdown of RFC 9113, section 6.8, which refuses no request.
func (c *conn) drain() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.phase == serving {
		c.phase, c.drainDue = warned, c.dueIn(drainGrace)
		c.out.goAway(math.MaxInt32, http2.ErrCodeNo)
		c.out.ping(0, drainPing)
		c.flushLater()
	}
}

// leave tells the client which of its streams is the last to be served. It needs c.mu.
func (c *conn) leave() {
	if c.phase >= leaving {
		return
	}
	c.phase, c.drainDue = leaving, time.Time{}
	c.out.goAway(c.history.last, http2.ErrCodeNo)
	if c.handlers == 0 && !c.out.owed {
		c.close(briefLinger)
	}
	c.flushLater()
}

// becomeIdle is called when no handler is left, and again once the last one's response is sent. It needs c.mu.
func (c *conn) becomeIdle() {
	c.idleSince = time.Now()
	c.wakeBy(c.idleSince.Add(c.idleTimeout))
	if c.phase == leaving && !c.out.owed {
		c.close(httpmsg.AnswerTimeout) // the end of a download may still be on its way
	}
}

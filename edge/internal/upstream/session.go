package upstream

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

const (
	// defaultWindow, frameSize and tableSize are HTTP/2's own defaults.
	defaultWindow = 65535
	frameSize     = 16 << 10
	tableSize     = 4 << 10
	// sessionWindow costs no memory: the streams' windows bound what the app may send, and this one is
	// given back as frames arrive. So a stalled stream never holds up another.
	sessionWindow = 1 << 30

	// presumedStreams is how many streams a session takes until the app's settings say.
	presumedStreams = 100
	// maxStreams bounds what they may say.
	maxStreams = 1024
	// maxStreamID leaves ids for all the streams that may have been reserved.
	maxStreamID = math.MaxInt32 - 2*maxStreams

	// maxQueued is how much may wait for the writer before requests have to wait too.
	maxQueued = 64 << 10
	// maxBacklog ends a session whose app provokes frames and does not read them.
	maxBacklog = 4 * maxQueued
)

var errSessionClosed = errors.New("the edge closed the session")

// A session is a tunnel that speaks HTTP/2, shared by many requests.
//
// It has two goroutines. The reader hands each frame to its stream and never waits for a
// client, since the stream's window has room for whatever may come. The writer sends what the
// streams have queued, so no request is ever stuck in a write, and a burst shares one system call.
type session struct {
	pool    *pool
	sandbox string
	key     key
	serial  uint64        // rises along the pool's list
	ready   chan struct{} // closed once conn and tunnel are set, or opening has failed
	conn    appConn
	tunnel  carrier
	openErr error       // why opening failed, unless its opener merely gave up
	ending  atomic.Bool // it takes no more streams

	// Guarded by the pool's mutex.
	users    int
	lastUsed time.Time

	block headerBlock // the reader's

	mu       sync.Mutex // guards the rest and the streams; never held across I/O
	failure  error
	streams  map[uint32]*stream
	reserved int // streams, counting those that have no id yet
	limit    int
	nextID   uint32

	sendWindow, initialWindow int64 // the app's: the session's, and each new stream's
	received                  int   // of sessionWindow, and not yet given back

	queue   sendQueue
	framer  *http2.Framer // writes to queue
	encoder *hpack.Encoder
	encoded bytes.Buffer
	queued  sync.Cond // wakes the writer
	room    sync.Cond // wakes the streams that wait to send
}

// A sendQueue holds frames until the writer takes them.
type sendQueue struct {
	buf   buffer
	bytes []byte // in buf, unless they have outgrown it
}

func (q *sendQueue) Write(p []byte) (int, error) {
	if q.buf == nil {
		q.buf = borrow(true)
		q.bytes = q.buf[:0]
	}
	q.bytes = append(q.bytes, p...)
	return len(p), nil
}

// greet readies the session to speak, with one stream reserved.
func (s *session) greet() {
	s.streams, s.reserved, s.limit, s.nextID = make(map[uint32]*stream), 1, presumedStreams, 1
	s.sendWindow, s.initialWindow = defaultWindow, defaultWindow
	s.queued.L, s.room.L = &s.mu, &s.mu
	s.framer, s.encoder = http2.NewFramer(&s.queue, nil), hpack.NewEncoder(&s.encoded)
	s.block.decoder = hpack.NewDecoder(tableSize, s.block.add)
	s.block.decoder.SetMaxStringLength(httpmsg.MaxHead)

	_, err := io.WriteString(&s.queue, http2.ClientPreface)
	s.wrote(err)
	s.wrote(s.framer.WriteSettings(
		http2.Setting{ID: http2.SettingEnablePush, Val: 0}, http2.Setting{ID: http2.SettingMaxHeaderListSize, Val: httpmsg.MaxHead}))
	s.wrote(s.framer.WriteWindowUpdate(0, sessionWindow-defaultWindow))
}

// reserve reports whether the session has room for another stream, which is then the caller's.
func (s *session) reserve() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ending.Load() || s.reserved >= s.limit {
		return false
	}
	s.reserved++
	return true
}

func (s *session) full() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.reserved >= s.limit
}

// wrote follows each frame that is put in the queue. The mutex is held.
func (s *session) wrote(err error) {
	if err == nil && len(s.queue.bytes) > maxBacklog {
		err = fmt.Errorf("%w: it does not read", errMalformed)
	}
	if err != nil {
		s.fail(err)
	}
	s.queued.Signal()
}

// fail ends the session and all its streams. The mutex is held.
func (s *session) fail(err error) {
	if s.failure != nil {
		return
	}
	s.failure = err
	s.ending.Store(true)
	for _, st := range s.streams {
		st.lose(err)
	}
	s.queued.Signal()
	s.room.Broadcast()
	if !errors.Is(err, errSessionClosed) {
		s.conn.Abort()
	}
}

func (s *session) failWith(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fail(err)
}

// close ends a session that has no streams.
func (s *session) close() {
	if s.conn != nil {
		s.failWith(errSessionClosed)
		s.tunnel.Close()
	}
}

func (s *session) write() {
	for {
		s.mu.Lock()
		for s.queue.buf == nil && s.failure == nil {
			s.queued.Wait()
		}
		batch, failed := s.queue, s.failure != nil
		s.queue = sendQueue{}
		s.room.Broadcast()
		s.mu.Unlock()
		if failed {
			return
		}
		_, err := s.conn.Write(batch.bytes)
		batch.buf.giveBack()
		if err != nil {
			// The reader meets the same failure, but only after the answers that came before it.
			s.ending.Store(true)
			return
		}
	}
}

func (s *session) read() {
	frames := http2.NewFramer(nil, s.conn)
	frames.SetMaxReadFrameSize(frameSize)
	frames.SetReuseFrames()
	for {
		frame, err := frames.ReadFrame()
		if err == nil {
			err = s.handle(frame)
		}
		if bad, ok := errors.AsType[http2.StreamError](err); ok {
			s.withStream(bad.StreamID, func(st *stream) { st.cancel(errMalformed, bad.Code) })
		} else if err != nil {
			s.failWith(sessionError(err))
			return
		}
	}
}

// sessionError names the end of a session's reader.
func sessionError(err error) error {
	_, invalid := errors.AsType[http2.ConnectionError](err)
	switch {
	case errors.Is(err, errMalformed):
		return err
	case invalid, errors.Is(err, http2.ErrFrameTooLarge):
		return fmt.Errorf("%w: it does not speak HTTP/2", errMalformed)
	}
	return unanswered(err)
}

// withStream calls act with the mutex held, unless the stream is over.
func (s *session) withStream(id uint32, act func(*stream)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if st := s.streams[id]; st != nil {
		act(st)
	}
}

func (s *session) handle(frame http2.Frame) error {
	switch f := frame.(type) {
	case *http2.HeadersFrame:
		s.block.begin(f.StreamEnded())
		return s.decode(f.FrameHeader, f.HeaderBlockFragment(), f.HeadersEnded())
	case *http2.ContinuationFrame:
		return s.decode(f.FrameHeader, f.HeaderBlockFragment(), f.HeadersEnded())
	case *http2.PushPromiseFrame:
		return http2.ConnectionError(http2.ErrCodeProtocol)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	st := s.streams[frame.Header().StreamID]
	switch f := frame.(type) {
	case *http2.DataFrame:
		s.received += int(f.Length)
		if s.received >= sessionWindow/2 {
			s.wrote(s.framer.WriteWindowUpdate(0, uint32(s.received)))
			s.received = 0
		}
		if st != nil {
			st.gotData(f)
		}
	case *http2.RSTStreamFrame:
		if st != nil && f.ErrCode == http2.ErrCodeRefusedStream {
			st.lose(errRefused)
		} else if st != nil {
			st.lose(fmt.Errorf("%w: %v", ErrCut, f.ErrCode))
		}
	case *http2.WindowUpdateFrame:
		if st != nil {
			st.sendWindow = min(st.sendWindow+int64(f.Increment), math.MaxInt32)
		} else if f.StreamID == 0 {
			s.sendWindow = min(s.sendWindow+int64(f.Increment), math.MaxInt32)
		}
		s.room.Broadcast()
	case *http2.SettingsFrame:
		if !f.IsAck() {
			return s.applySettings(f)
		}
	case *http2.PingFrame:
		s.gotPing(f)
	case *http2.GoAwayFrame:
		s.ending.Store(true)
		for id, st := range s.streams {
			if id > f.LastStreamID {
				st.lose(errRefused)
			}
		}
	}
	return s.failure
}

// decode takes one piece of a header block. Every block is decoded, even that of
// a stream that is over, because each changes the table that the next refers to.
func (s *session) decode(frame http2.FrameHeader, fragment []byte, last bool) error {
	if err := s.block.write(fragment, last); err != nil || !last {
		return err
	}
	s.withStream(frame.StreamID, func(st *stream) { st.gotHeaders(&s.block) })
	s.block.fields.Reset()
	return nil
}

func (s *session) applySettings(f *http2.SettingsFrame) error {
	if _, limited := f.Value(http2.SettingMaxConcurrentStreams); !limited && s.limit == presumedStreams {
		s.limit = maxStreams
	}
	before := s.initialWindow
	err := f.ForeachSetting(func(setting http2.Setting) error {
		switch setting.ID {
		case http2.SettingMaxConcurrentStreams:
			s.limit = int(min(setting.Val, maxStreams))
		case http2.SettingHeaderTableSize:
			s.encoder.SetMaxDynamicTableSize(setting.Val)
		case http2.SettingInitialWindowSize:
			s.initialWindow = int64(setting.Val)
		}
		return setting.Valid()
	})
	if s.initialWindow != before {
		for _, st := range s.streams {
			st.sendWindow += s.initialWindow - before
		}
		s.room.Broadcast()
	}
	s.wrote(s.framer.WriteSettingsAck())
	return err
}

// gotPing answers the app's pings. The edge's own carry the id of the stream that waits for the answer.
func (s *session) gotPing(f *http2.PingFrame) {
	if !f.IsAck() {
		s.wrote(s.framer.WritePing(true, f.Data))
	} else if st := s.streams[binary.BigEndian.Uint32(f.Data[:])]; st != nil {
		st.unconfirmed = false
		st.news.Signal()
	}
}

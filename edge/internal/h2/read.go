package h2

import (
	"errors"
	"io"
	"time"

	"golang.org/x/net/http2"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// The errors that end a connection.
const (
	errProtocol    = http2.ConnectionError(http2.ErrCodeProtocol)
	errFlowControl = http2.ConnectionError(http2.ErrCodeFlowControl)
	errFlood       = http2.ConnectionError(http2.ErrCodeEnhanceYourCalm)
)

// readFrames acts on frames until the connection fails or is closing. An http2.ConnectionError is the client's fault.
func (c *conn) readFrames() error {
	var preface [len(http2.ClientPreface)]byte
	if _, err := io.ReadFull(c.in, preface[:]); err != nil {
		return err
	}
	if string(preface[:]) != http2.ClientPreface {
		return errProtocol
	}
	for first := true; ; first = false {
		frame, err := c.readFrame(first)
		if err == nil {
			err = c.decode(frame)
		}
		c.mu.Lock()
		if c.phase == closing {
			c.mu.Unlock()
			return nil
		}
		var gone *stream
		if err == nil {
			gone, err = c.apply(frame)
		}
		if ofStream, ok := errors.AsType[http2.StreamError](err); ok {
			gone, err = c.onStreamError(ofStream)
		}
		if len(c.out.queue) > maxQueue {
			err = errFlood // it asks for answers and reads none
		}
		if !c.block.open {
			c.headDue = time.Time{}
		}
		c.mu.Unlock()
		if gone != nil {
			gone.request.SetGone(httpmsg.ErrClientGone)
		}
		if err != nil {
			return err
		}
	}
}

func (c *conn) readFrame(first bool) (http2.Frame, error) {
	header, err := c.framer.ReadFrameHeader()
	switch {
	case errors.Is(err, http2.ErrFrameTooLarge):
		return nil, http2.ConnectionError(http2.ErrCodeFrameSize)
	case err != nil:
		return nil, err
	case first && header.Type != http2.FrameSettings:
		return nil, errProtocol
	case header.Type == http2.FrameHeaders && (!header.Flags.Has(http2.FlagHeadersEndHeaders) || c.in.Buffered() < int(header.Length)):
		c.mu.Lock()
		c.headDue = c.dueIn(httpmsg.HeadTimeout)
		c.mu.Unlock()
	}
	frame, err := c.framer.ReadFrameForHeader(header)
	if err == nil || c.readErr != nil {
		return frame, err
	}
	// A header block that is not decoded would leave the HPACK table out of step, so that is no error of one stream.
	_, ofStream := errors.AsType[http2.StreamError](err)
	if _, ofConn := errors.AsType[http2.ConnectionError](err); ofConn || ofStream && header.Type != http2.FrameHeaders {
		return nil, err
	}
	return nil, errProtocol
}

// decode does the part of a frame's work that needs no lock.
func (c *conn) decode(frame http2.Frame) error {
	switch f := frame.(type) {
	case *http2.HeadersFrame:
		c.hold.Pace()
		c.block.begin(f)
		return c.block.add(f.HeaderBlockFragment(), f.HeadersEnded(), c.hold)
	case *http2.ContinuationFrame:
		return c.block.add(f.HeaderBlockFragment(), f.HeadersEnded(), c.hold)
	}
	return nil
}

// apply acts on a frame, and returns the stream that the client has reset with it, if any.
// Like all that follows in this file, it needs c.mu.
func (c *conn) apply(frame http2.Frame) (gone *stream, err error) {
	switch f := frame.(type) {
	case *http2.HeadersFrame, *http2.ContinuationFrame:
		if c.block.open {
			return nil, c.spend()
		}
		defer c.block.end()
		return nil, c.onHeaders(&c.block)
	case *http2.DataFrame:
		return nil, c.onData(f)
	case *http2.WindowUpdateFrame:
		return nil, c.onWindowUpdate(f)
	case *http2.RSTStreamFrame:
		return c.onReset(f)
	case *http2.SettingsFrame:
		err = c.onSettings(f)
	case *http2.PingFrame:
		c.onPing(f)
	case *http2.PriorityFrame:
		if f.StreamDep == f.StreamID {
			return nil, streamError(f.StreamID, http2.ErrCodeProtocol)
		}
	case *http2.PushPromiseFrame:
		err = errProtocol
	}
	if err != nil {
		return nil, err
	}
	return nil, c.spend()
}

func streamError(id uint32, code http2.ErrCode) error {
	return http2.StreamError{StreamID: id, Code: code}
}

// onStreamError resets a stream for an error of the client's, and returns it if it was open.
func (c *conn) onStreamError(e http2.StreamError) (gone *stream, fatal error) {
	if c.history.isIdle(e.StreamID) {
		return nil, http2.ConnectionError(e.Code) // an idle stream may not be reset
	}
	gone = c.streams[e.StreamID]
	if gone != nil {
		gone.reset(e.Code, httpmsg.ErrMalformed)
	} else {
		c.out.reset(e.StreamID, e.Code)
		c.history.noteReset(e.StreamID)
	}
	return gone, c.spend()
}

// spend counts a frame against the client's allowance.
func (c *conn) spend() error {
	if !c.allowance.spend() {
		return errFlood
	}
	return nil
}

func (c *conn) onHeaders(b *headerBlock) error {
	st := c.streams[b.id]
	switch {
	case st != nil:
		return st.onTrailer(b)
	case b.id%2 == 0, c.history.wasSkipped(b.id):
		return errProtocol
	case b.id <= c.history.last && c.history.wasReset(b.id):
		return c.spend()
	case b.id <= c.history.last:
		return http2.ConnectionError(http2.ErrCodeStreamClosed)
	}
	c.history.open(b.id)
	if c.phase == leaving || len(c.streams) >= maxStreams || c.handlers >= maxHandlers {
		return streamError(b.id, http2.ErrCodeRefusedStream)
	}
	refusal, ok := b.judge()
	if !ok {
		return streamError(b.id, http2.ErrCodeProtocol)
	}
	c.start(b, refusal)
	if refusal != nil {
		return c.spend()
	}
	return nil
}

func (c *conn) onData(f *http2.DataFrame) error {
	if c.history.isIdle(f.StreamID) {
		return errProtocol
	}
	c.received += int(f.Length)
	if c.received >= connWindow/2 {
		c.out.windowUpdate(0, c.received)
		c.received = 0
	}
	st := c.streams[f.StreamID]
	switch {
	case st == nil && !c.history.wasReset(f.StreamID), st != nil && st.body.ended:
		return streamError(f.StreamID, http2.ErrCodeStreamClosed)
	case st != nil:
		if err := st.onData(f); err != nil {
			return err
		}
	}
	if len(f.Data()) == 0 && (st == nil || !f.StreamEnded()) {
		return c.spend()
	}
	return nil
}

func (c *conn) onWindowUpdate(f *http2.WindowUpdateFrame) error {
	switch st := c.streams[f.StreamID]; {
	case f.StreamID == 0:
		c.out.window += int64(f.Increment)
		if c.out.window > maxWindow {
			return errFlowControl
		}
		c.out.callNext()
	case c.history.isIdle(f.StreamID):
		return errProtocol
	case st != nil:
		st.response.window += int64(f.Increment)
		if st.response.window > maxWindow {
			return streamError(f.StreamID, http2.ErrCodeFlowControl)
		}
		st.wake.Signal()
	}
	switch {
	case f.Increment >= smallIncrement:
	case c.allowance.updates > 0:
		c.allowance.updates--
	default:
		return c.spend()
	}
	return nil
}

func (c *conn) onReset(f *http2.RSTStreamFrame) (gone *stream, err error) {
	if c.history.isIdle(f.StreamID) {
		return nil, errProtocol
	}
	gone = c.streams[f.StreamID]
	if gone != nil {
		gone.fail(httpmsg.ErrClientGone)
	}
	return gone, c.spend()
}

func (c *conn) onSettings(f *http2.SettingsFrame) error {
	if f.IsAck() {
		return nil
	}
	initial := c.initialWindow
	for i := range f.NumSettings() {
		setting := f.Setting(i)
		if err := setting.Valid(); err != nil {
			return err
		}
		switch setting.ID {
		case http2.SettingInitialWindowSize:
			initial = int64(setting.Val)
		case http2.SettingHeaderTableSize:
			c.tableReset = c.tableReset || setting.Val < hpackTableSize
		}
	}
	if change := initial - c.initialWindow; change != 0 {
		c.initialWindow = initial
		for _, st := range c.streams {
			st.response.window += change
			if st.response.window > maxWindow {
				return errFlowControl
			}
			st.wake.Signal()
		}
	}
	c.out.frame(http2.FrameSettings, http2.FlagSettingsAck, 0, 0)
	return nil
}

func (c *conn) onPing(f *http2.PingFrame) {
	switch {
	case !f.IsAck():
		c.out.ping(http2.FlagPingAck, f.Data)
	case c.phase == warned && f.Data == drainPing:
		c.leave()
	}
}

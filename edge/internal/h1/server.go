// Package h1 serves HTTP/1.0 and HTTP/1.1 on one connection, for a proxy.
//
// The connection's goroutine reads a head, calls the handler, and sends what that writes.
// A request that is answered quickly starts no goroutine and moves no timer. Whatever
// two readers could frame differently is refused, and "100 Continue" is left to the handler.
package h1

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

const (
	// drainGrace lets an idle client send one more request, whose response says
	// that the connection closes. Closing at once could cross that request.
	drainGrace = 2 * time.Second
	// watchAfter is how long a request runs before the connection is watched for the client's leaving.
	watchAfter = 100 * time.Millisecond
	// lingerFor is how long unread input is discarded, so that no reset overtakes the last response.
	lingerFor = 2 * time.Second
	// idleSlack is how much sooner than due an idle connection may be closed.
	// It lets a busy connection keep one deadline for many requests.
	idleSlack = time.Second
)

// longAgo is a deadline that interrupts a read.
var longAgo = time.Unix(1, 0)

// A Server holds what its connections share.
type Server struct {
	Handler httpmsg.Handler
	// Draining ends when connections are to close after their next response.
	Draining context.Context
}

type conn struct {
	server      *Server
	stream      *pipe.Stream
	hold        *budget.Holder
	idleTimeout time.Duration
	in          input

	// The request under way.
	request     httpmsg.Request
	requestHold budget.Holder
	body        body
	response    response

	// mu guards the rest, and the stream's read deadline, which the connection's
	// goroutine shares with the body's reader, the watch and a drain.
	mu        sync.Mutex
	idle      bool
	idleSince time.Time // when the read deadline was set for idling; zero if it has been set otherwise since
	watch     watch
}

// Serve answers requests until the connection ends, and closes it. The end of ctx cuts it.
// Buffers and requests are charged to hold.
func (s *Server) Serve(ctx context.Context, stream *pipe.Stream, client *httpmsg.Client, hold *budget.Holder, idleTimeout time.Duration) {
	c := &conn{server: s, stream: stream, hold: hold, idleTimeout: idleTimeout, in: input{src: stream, hold: hold}}
	c.request.Client, c.request.Hold = client, &c.requestHold
	defer context.AfterFunc(ctx, func() { c.cut(context.Cause(ctx)) })()
	defer context.AfterFunc(s.Draining, c.hurry)()
	defer c.closeWatch()

	c.readWithin(httpmsg.HeadTimeout)
	// A cut that came between two requests was forgotten with the first, so ctx is asked again.
	for first := true; c.await(first) && ctx.Err() == nil && c.serveOne(first); first = false {
	}
	stream.Close()
}

func (c *conn) cut(cause error) {
	c.stream.Abort()
	c.request.SetGone(cause)
}

// Evict implements budget.Evicter for the request under way.
func (c *conn) Evict() { c.cut(budget.ErrEvicted) }

// await waits for the first byte of a request.
func (c *conn) await(first bool) bool {
	if !first {
		c.in.shrink()
		c.setIdle(true)
		defer c.setIdle(false)
	}
	// RFC 9112 asks servers to overlook an empty line before a request.
	for range len("\r\n\r\n") {
		if len(c.in.buffered()) == 0 && c.in.fill() != nil {
			return false
		}
		if next := c.in.buffered()[0]; next != '\r' && next != '\n' {
			break
		}
		c.in.discard(1)
	}
	return true
}

func (c *conn) setIdle(idle bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.idle = idle
	switch {
	case !idle:
	case c.server.Draining.Err() != nil:
		c.setReadDeadline(time.Now().Add(drainGrace))
	case c.idleSince.IsZero() || time.Since(c.idleSince) > idleSlack:
		now := time.Now()
		c.setReadDeadline(now.Add(c.idleTimeout))
		c.idleSince = now
	}
}

func (c *conn) hurry() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.idle {
		c.setReadDeadline(time.Now().Add(drainGrace))
	}
}

// readWithin bounds reads from now on.
func (c *conn) readWithin(d time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.setReadDeadline(time.Now().Add(d))
}

// setReadDeadline needs c.mu.
func (c *conn) setReadDeadline(t time.Time) {
	c.idleSince = time.Time{}
	_ = c.stream.SetReadDeadline(t) // on a closed connection the read fails anyway
}

// serveOne reports whether the connection can take another request.
func (c *conn) serveOne(first bool) bool {
	r, w := &c.request, &c.response
	head, err := c.readHead(first)
	var closes bool
	if err == nil {
		closes, err = parseHead(head, r)
	}
	if err != nil {
		c.refuse(err)
		return false
	}
	c.body = body{conn: c, left: r.Length, chunked: r.Length == httpmsg.UnknownLength, done: r.Length == 0}
	w.reset(c, r.Method, r.Proto, closes)
	c.handle(len(head) + cap(r.Header)*httpmsg.FieldSize)

	switch {
	case w.hijacked:
	case !w.ended.Load():
		w.breakOff()
	case !c.body.done || w.closing && len(c.in.buffered()) > 0:
		c.linger()
	default:
		return !w.closing
	}
	return false
}

func (c *conn) handle(headSize int) {
	r := &c.request
	c.hold.OpenChild(&c.requestHold, headSize+outputSize, c)
	defer func() { // also after a panic
		c.stopWatch()
		c.requestHold.Close()
		c.response.release()
		c.response.method = "" // which would keep the whole head alive on an idle connection
		r.Reset()
	}()
	if c.body.done {
		c.startWatch()
	} else {
		r.Body = &c.body
	}
	c.server.Handler.Serve(&c.response, r)
}

// readHead returns io.EOF when there is no one left to answer.
func (c *conn) readHead(first bool) (string, error) {
	var lineChecked bool
	for seen := 0; ; {
		got := c.in.buffered()
		end := httpmsg.HeadEnd(got, seen)
		switch {
		case end >= 0:
			c.in.discard(end)
			return string(got[:end]), nil
		case len(got) >= httpmsg.MaxHead:
			return "", httpmsg.ErrHeadTooLong
		case !lineChecked && hasLineEnd(got[seen:]):
			// What is no HTTP may never send an empty line.
			line, _ := httpmsg.CutLine(string(got))
			if err := parseRequestLine(line, new(httpmsg.Request)); err != nil {
				return "", err
			}
			lineChecked = true
		}
		if seen == 0 && !first {
			c.readWithin(httpmsg.HeadTimeout)
		}
		seen = len(got)
		err := c.in.fill()
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return "", httpmsg.ErrHeadTimeout
		} else if err != nil {
			return "", io.EOF
		}
	}
}

func (c *conn) refuse(reason error) {
	if errors.Is(reason, io.EOF) {
		return
	}
	c.request.Reset()
	c.in.release()
	c.body = body{conn: c, done: true}
	c.response.reset(c, "GET", httpmsg.HTTP11, true)
	defer c.response.release()
	c.server.Handler.Refuse(&c.response, reason)
	c.linger()
}

func (c *conn) linger() {
	c.in.release()
	_ = c.stream.SetWriteDeadline(time.Now().Add(httpmsg.AnswerTimeout)) // if it is closed, CloseWrite says so
	if c.stream.CloseWrite() == nil {
		c.readWithin(lingerFor)
		_, _ = io.Copy(io.Discard, c.stream) // ends with the client or the deadline
	}
}

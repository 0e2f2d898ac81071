package vnet

import (
	"bytes"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"
)

const (
	// maxUnread bounds what a stream without a window holds for its reader. Beyond it, Write fails.
	maxUnread = 256 << 20

	// Retransmissions back off between these, as on Linux.
	minRetransmit = 200 * time.Millisecond
	maxRetransmit = 2 * time.Minute
	// Go's default keepalives: how often an idle stream probes, and how long it outlives its path.
	keepaliveInterval = 15 * time.Second
	keepaliveTimeout  = 10 * keepaliveInterval

	tcpHeader  = 52 // IPv4, and TCP with timestamps
	tcpPayload = 1448
)

// An ending is how a segment ends its stream.
type ending uint8

const (
	more ending = iota
	finish
	reset
)

type segment struct {
	data []byte
	end  ending
	due  time.Time // when it arrives; zero while the path is cut
}

// A conn is one end of a stream. It holds the segments on their way to it.
type conn struct {
	net *Net
	endpoint
	at   binding // of the listener that it was made to
	peer *conn

	inbound   []segment
	unread    int       // bytes in inbound
	lastDue   time.Time // keeps segments in order
	heldSince time.Time // when the first segment without a due time was sent
	resetAt   time.Time // when the peer's reset arrives
	timeoutAt time.Time // when keepalives give up; zero while the path works
	probeAt   time.Time // when a keepalive finds that the peer has forgotten the stream
	bell      bell      // wakes Read
	room      bell      // wakes Write

	readDeadline, writeDeadline time.Time

	abort       bool // Close resets
	writeClosed bool
	closed      bool
	failure     error
}

func (c *conn) LocalAddr() net.Addr {
	if c.at.path != "" {
		return &net.UnixAddr{Net: "unix", Name: c.at.path}
	}
	return net.TCPAddrFromAddrPort(c.addr)
}

func (c *conn) RemoteAddr() net.Addr { return c.peer.LocalAddr() }

func (c *conn) Read(p []byte) (int, error) {
	c.net.mu.Lock()
	defer c.net.mu.Unlock()
	for {
		now := time.Now()
		if err := c.unusable(c.readDeadline, now); err != nil {
			return 0, c.opError("read", err)
		}
		if n := c.take(p, now); n > 0 || len(p) == 0 {
			return n, nil
		}
		next := earliest(c.readDeadline, earliest(c.timeoutAt, c.probeAt))
		if len(c.inbound) > 0 {
			head := c.inbound[0]
			switch {
			case !reached(head.due, now):
				next = earliest(next, head.due)
			case head.end == finish:
				return 0, io.EOF
			default:
				return 0, c.opError("read", syscall.ECONNRESET)
			}
		}
		c.bell.wait(&c.net.mu, next)
	}
}

// take moves the bytes that have arrived into p.
func (c *conn) take(p []byte, now time.Time) (n int) {
	for n < len(p) && len(c.inbound) > 0 {
		head := &c.inbound[0]
		if head.end != more || !reached(head.due, now) {
			break
		}
		copied := copy(p[n:], head.data)
		n += copied
		head.data = head.data[copied:]
		if len(head.data) == 0 {
			*head, c.inbound = segment{}, c.inbound[1:]
		}
	}
	c.unread -= n
	if n > 0 {
		c.peer.room.ring()
	}
	return n
}

func (c *conn) Write(p []byte) (n int, _ error) {
	c.net.mu.Lock()
	defer c.net.mu.Unlock()
	for {
		now, size := time.Now(), len(p)-n
		if window := c.net.window; window > 0 {
			size = min(size, window-c.peer.unread)
		}
		err := c.unusable(c.writeDeadline, now)
		switch {
		case err != nil:
		case c.writeClosed || reached(c.resetAt, now):
			err = syscall.EPIPE
		case c.peer.unread+size > maxUnread:
			err = syscall.ENOBUFS
		}
		if err != nil {
			return n, c.opError("write", err)
		}
		if size > 0 {
			c.send(segment{data: bytes.Clone(p[n : n+size])})
			n += size
		}
		if n == len(p) {
			return n, nil
		}
		if c.peer.unread >= c.net.window {
			c.room.wait(&c.net.mu, earliest(earliest(c.writeDeadline, c.resetAt), earliest(c.timeoutAt, c.probeAt)))
		}
	}
}

// wake has whoever waits on c look again, and a peer's Write that waits for c to read.
func (c *conn) wake() {
	c.bell.ring()
	c.room.ring()
	c.peer.room.ring()
}

// unusable returns why an operation with this deadline cannot go on, or nil.
func (c *conn) unusable(deadline, now time.Time) error {
	c.checkKeepalive(now)
	switch {
	case c.closed:
		return net.ErrClosed
	case c.failure != nil:
		return c.failure
	case reached(deadline, now):
		return os.ErrDeadlineExceeded
	}
	return nil
}

func (c *conn) checkKeepalive(now time.Time) {
	switch {
	case c.failure != nil:
	case reached(c.probeAt, now):
		c.fail(syscall.ECONNRESET)
	case reached(c.timeoutAt, now):
		c.fail(syscall.ETIMEDOUT)
	}
}

// fail ends c without a word to the peer.
func (c *conn) fail(err error) {
	c.failure, c.inbound, c.unread = err, nil, 0
	c.wake()
}

// gone reports whether c's host has forgotten the stream.
func (c *conn) gone() bool { return c.closed || c.failure != nil }

// reaches reports whether c's segments get to the peer's address, where a later
// boot may answer by now.
func (c *conn) reaches() bool {
	return c.net.passes("tcp", c.current(), c.peer.current())
}

func (c *conn) current() endpoint { return endpoint{c.net.hosts[c.host.addr], c.addr} }

// send puts s on its way to the peer.
func (c *conn) send(s segment) {
	to, now := c.peer, time.Now()
	if c.host != to.host {
		size := int64(len(s.data) + (len(s.data)/tcpPayload+1)*tcpHeader)
		c.host.traffic.Sent += size
		c.net.byPort[netip.AddrPortFrom(c.host.addr, c.at.port)] += size
		if c.reaches() {
			to.host.traffic.Received += size
			c.net.byPort[netip.AddrPortFrom(to.host.addr, c.at.port)] += size
		}
	}
	if to.heldSince.IsZero() && !c.reaches() {
		to.heldSince = now
	}
	if to.heldSince.IsZero() {
		c.schedule(&s, now)
	}
	if !to.gone() {
		to.inbound = append(to.inbound, s)
		to.unread += len(s.data)
		to.bell.ring()
	} else if !s.due.IsZero() && s.end == more {
		to.answerWithReset(s.due)
	}
}

// schedule decides when s, sent at the given time, arrives at the peer.
func (c *conn) schedule(s *segment, sent time.Time) {
	link := c.net.link(c.host, c.peer.host)
	s.due = sent.Add(c.net.latency(link))
	for wait := minRetransmit + 2*link.Delay; wait < maxRetransmit && c.net.chance(link.Loss); wait *= 2 {
		s.due = s.due.Add(wait)
	}
	if s.due.Before(c.peer.lastDue) {
		s.due = c.peer.lastDue
	}
	c.peer.lastDue = s.due
	if s.end == reset {
		c.peer.resetAt = earliest(c.peer.resetAt, s.due)
	}
}

// answerWithReset is the host's reply to a segment for a stream that it has forgotten.
func (c *conn) answerWithReset(at time.Time) {
	if to := c.peer; !to.gone() && to.resetAt.IsZero() && c.reaches() {
		s := segment{end: reset}
		c.schedule(&s, at)
		to.inbound = append(to.inbound, s)
		to.wake()
	}
}

// reviewPath brings c up to date after the topology has changed.
func (c *conn) reviewPath() {
	now, peer := time.Now(), c.peer
	c.checkKeepalive(now)
	peer.checkKeepalive(now)
	if c.gone() {
		return
	}
	defer c.wake()
	if peer.reaches() && !c.heldSince.IsZero() {
		c.release(now)
	}
	if !c.reaches() || !peer.reaches() {
		c.timeoutAt, c.probeAt = earliest(c.timeoutAt, now.Add(keepaliveTimeout)), time.Time{}
		return
	}
	c.timeoutAt = time.Time{}
	if peer.gone() && !peer.heldSince.IsZero() {
		peer.answerWithReset(retransmission(peer.heldSince, now))
		peer.heldSince = time.Time{}
	} else if peer.failure != nil {
		c.probeAt = earliest(c.probeAt, now.Add(keepaliveInterval))
	}
}

// release schedules the segments that a cut held up.
func (c *conn) release(now time.Time) {
	sent := retransmission(c.heldSince, now)
	c.heldSince = time.Time{}
	for i := range c.inbound {
		switch s := &c.inbound[i]; {
		case !s.due.IsZero():
		case c.peer.failure != nil: // nobody is left to send it again
			for _, lost := range c.inbound[i:] {
				c.unread -= len(lost.data)
			}
			c.inbound = c.inbound[:i]
			return
		default:
			c.peer.schedule(s, sent)
		}
	}
}

// retransmission returns when, from now on, a segment is next sent again.
func retransmission(first, now time.Time) time.Time {
	for wait := minRetransmit; first.Before(now); wait = min(2*wait, maxRetransmit) {
		first = first.Add(wait)
	}
	return first
}

// CloseWrite ends this direction of the stream, and leaves the other open.
func (c *conn) CloseWrite() error {
	c.net.mu.Lock()
	defer c.net.mu.Unlock()
	if err := c.unusable(time.Time{}, time.Now()); err != nil {
		return c.opError("close", err)
	}
	if !c.writeClosed {
		c.writeClosed = true
		c.send(segment{end: finish})
		c.wake()
	}
	return nil
}

// SetLinger with 0 makes Close reset the stream, as on a [net.TCPConn].
func (c *conn) SetLinger(seconds int) error {
	c.net.mu.Lock()
	defer c.net.mu.Unlock()
	c.abort = seconds == 0
	return nil
}

// Close ends the stream, with a reset if bytes that have arrived were never read.
func (c *conn) Close() error {
	c.net.mu.Lock()
	defer c.net.mu.Unlock()
	switch {
	case c.closed:
		return c.opError("close", net.ErrClosed)
	case c.abort || c.unread > 0 && reached(c.inbound[0].due, time.Now()):
		c.close(reset)
	default:
		c.close(finish)
	}
	return nil
}

func (c *conn) close(end ending) {
	c.checkKeepalive(time.Now())
	if c.failure == nil && !c.host.dead && (end == reset || !c.writeClosed) {
		c.send(segment{end: end})
	}
	c.closed, c.inbound, c.unread = true, nil, 0
	if !c.host.dead { // a dead host's streams tell its next boot whom to reset
		delete(c.host.conns, c)
	}
	c.wake()
}

func (c *conn) SetDeadline(t time.Time) error {
	return c.setDeadlines(t, &c.readDeadline, &c.writeDeadline)
}

func (c *conn) SetReadDeadline(t time.Time) error  { return c.setDeadlines(t, &c.readDeadline) }
func (c *conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.writeDeadline) }

func (c *conn) setDeadlines(t time.Time, deadlines ...*time.Time) error {
	c.net.mu.Lock()
	defer c.net.mu.Unlock()
	if c.closed {
		return c.opError("set", net.ErrClosed)
	}
	for _, deadline := range deadlines {
		*deadline = t
	}
	c.wake()
	return nil
}

func (c *conn) opError(op string, err error) error {
	local := c.LocalAddr()
	return &net.OpError{Op: op, Net: local.Network(), Source: local, Addr: c.RemoteAddr(), Err: err}
}

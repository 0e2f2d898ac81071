package front

import (
	"encoding/binary"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// holdPart is the longest that the start of a frame waits for its rest.
	holdPart = time.Millisecond
	// holdHeaders is the longest that a finished response's headers wait for its body.
	// Only a busy edge, or a client with no room for the body, takes that long.
	holdHeaders = 10 * time.Millisecond
	// serverBuffer is the size of the write buffer of net/http's HTTP/2 server.
	serverBuffer = 4 << 10
)

// A lentConn is a client's connection as net/http's HTTP/2 server sees it. That server
// sends a response's headers apart from its body, and the start of a large frame apart
// from its rest. Each pair leaves here in one system call.
type lentConn struct {
	net.Conn
	once sync.Once
	used chan struct{} // closed when the server has begun to speak

	finishing atomic.Bool // a handler has returned since the last write, so the rest of its response is on the way

	mu      sync.Mutex // keeps writes in order, so it is held across them, as in crypto/tls
	held    []byte
	release *time.Timer
}

func lend(conn net.Conn) *lentConn {
	c := &lentConn{Conn: conn, used: make(chan struct{})}
	c.release = time.AfterFunc(time.Hour, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		_ = c.send(nil) // the next write fails too
	})
	c.release.Stop()
	return c
}

func (c *lentConn) Write(p []byte) (int, error) {
	c.once.Do(func() { close(c.used) })
	c.mu.Lock()
	defer c.mu.Unlock()
	if hold := holdFor(p, c.finishing.Swap(false)); hold > 0 && len(c.held) == 0 {
		c.held = append(c.held, p...)
		c.release.Reset(hold)
		return len(p), nil
	}
	if err := c.send(p); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (c *lentConn) send(p []byte) (err error) {
	if len(c.held) > 0 {
		c.release.Stop()
		p = append(c.held, p...)
		c.held = p[:0]
	}
	if len(p) > 0 {
		_, err = c.Conn.Write(p)
	}
	return err
}

// holdFor says how long a write may wait for the next: if it is a full buffer, or just
// the headers of a response whose body is at hand. The headers of a stream never wait.
func holdFor(p []byte, finishing bool) time.Duration {
	const frameHeader, typeHeaders, endStream = 9, 1, 1
	switch {
	case len(p) == serverBuffer:
		return holdPart
	case finishing && len(p) > frameHeader && len(p) < serverBuffer &&
		binary.BigEndian.Uint32(p) == uint32(len(p)-frameHeader)<<8|typeHeaders && p[4]&endStream == 0:
		return holdHeaders
	}
	return 0
}

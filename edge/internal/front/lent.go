package front

import (
	"encoding/binary"
	"net"
	"sync"
	"time"
)

const (
	// holdFor is the longest that a write waits for the one that should follow it.
	holdFor = time.Millisecond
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
	if len(c.held) == 0 && moreFollows(p) {
		c.held = append(c.held, p...)
		c.release.Reset(holdFor)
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

// moreFollows guesses that a write is a full buffer, or just the headers of a response
// with a body. A wrong guess costs holdFor.
func moreFollows(p []byte) bool {
	const frameHeader, typeHeaders, endStream = 9, 1, 1
	if len(p) == serverBuffer {
		return true
	}
	return len(p) > frameHeader && len(p) < serverBuffer &&
		binary.BigEndian.Uint32(p) == uint32(len(p)-frameHeader)<<8|typeHeaders && p[4]&endStream == 0
}

// Package wstunnel carries one TCP stream in a WebSocket, for `sandmesh connect`.
//
// Binary messages hold the bytes, and their boundaries mean nothing. Under the
// subprotocol "sandmesh-tcp.v1" the text message "eof" ends its sender's direction
// and leaves the other open. A normal closure ends both; any other end is a cut.
// A peer that names no subprotocol gets the same, without half-close.
package wstunnel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"

	"github.com/coder/websocket"
)

const (
	// Subprotocol is the name by which a WebSocket asks for a tunnel.
	Subprotocol = "sandmesh-tcp.v1"
	endOfStream = "eof"
)

// A Conn is one end of a tunnel. One goroutine may read while another writes.
type Conn struct {
	ws      *websocket.Conn
	message io.Reader     // the binary message being read, if any
	ended   atomic.Bool   // the peer has sent "eof"
	drained chan struct{} // closed when the WebSocket ends after the peer's "eof"

	writeFailed atomic.Bool
}

func newConn(ws *websocket.Conn) *Conn {
	ws.SetReadLimit(-1) // messages are streamed, never held
	return &Conn{ws: ws, drained: make(chan struct{})}
}

// Read returns [io.EOF] only after a clean end.
func (c *Conn) Read(p []byte) (int, error) {
	for !c.ended.Load() {
		if c.message == nil {
			if err := c.next(); err != nil {
				return 0, err
			}
			continue
		}
		n, err := c.message.Read(p)
		if err == io.EOF { // a wrapped EOF is a cut, not the end of the message
			c.message, err = nil, nil
		}
		if n > 0 || err != nil || len(p) == 0 {
			return n, cut(err)
		}
	}
	return 0, io.EOF
}

func (c *Conn) next() error {
	kind, message, err := c.ws.Reader(context.Background())
	switch status := websocket.CloseStatus(err); {
	case status == websocket.StatusNormalClosure, status == websocket.StatusNoStatusRcvd:
		return io.EOF
	case err != nil:
		return cut(err)
	case kind == websocket.MessageBinary, c.ws.Subprotocol() != Subprotocol:
		c.message = message
		return nil
	}
	text, err := io.ReadAll(io.LimitReader(message, int64(len(endOfStream))+1))
	if err != nil {
		return cut(err)
	}
	if string(text) != endOfStream {
		return errors.New("unknown text message in a tunnel")
	}
	c.ended.Store(true)
	go func() { // someone must go on reading, to answer pings and the peer's close
		defer close(c.drained)
		_, _, _ = c.ws.Reader(context.Background())
	}()
	return nil
}

// cut hides io.EOF in the error of a connection that broke.
func cut(err error) error {
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("the tunnel was cut: %w", io.ErrUnexpectedEOF)
	}
	return err
}

func (c *Conn) Write(p []byte) (int, error) {
	if err := c.ws.Write(context.Background(), websocket.MessageBinary, p); err != nil {
		c.writeFailed.Store(true)
		return 0, err
	}
	return len(p), nil
}

// CloseWrite ends this side's direction. Without the subprotocol it ends both.
func (c *Conn) CloseWrite() error {
	if c.ws.Subprotocol() != Subprotocol {
		return c.Close()
	}
	return c.ws.Write(context.Background(), websocket.MessageText, []byte(endOfStream))
}

// Close ends both directions cleanly. It waits up to ten seconds for the peer to agree.
func (c *Conn) Close() error {
	err := c.ws.Close(websocket.StatusNormalClosure, "")
	c.wait()
	if errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}

// Abort ends both directions at once, so that the peer sees a cut.
func (c *Conn) Abort() {
	_ = c.ws.CloseNow() // fails only when already closed
	c.wait()
}

func (c *Conn) wait() {
	if c.ended.Load() {
		<-c.drained
	}
}

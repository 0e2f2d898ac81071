package egress

import (
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/forwarder/egress/internal/sniff"
	"github.com/sandmesh/sandmesh/forwarder/egress/viaedge"
	"github.com/sandmesh/sandmesh/forwarder/internal/ktls"
	"github.com/sandmesh/sandmesh/forwarder/internal/relay"
	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/internal/socket"
)

const (
	// keepAliveAfter is the age at which TCP keepalive is turned on. Most connections are gone by then, and spared its eight system calls.
	keepAliveAfter = 30 * time.Second
	// linger is how long the answer of a server that takes no more bytes may still take to arrive.
	linger = 5 * time.Second
	// spliceTurn is about a millisecond's work. The usual turn suits bytes that are encrypted or copied; a
	// single splice can move that many, and a yield after each would add a tenth to a download's cost.
	spliceTurn = 4 << 20
	// copySize is the buffer of a stream that is not the kernel's.
	copySize = 32 << 10
)

// relay moves the bytes of a direct connection. The server's flow from the start, so one that speaks
// first waits for nothing. The client's flow once its opening has passed, and a refusal is that of the opening.
func (c *conn) relay(upstream *socket.Conn) *failure {
	if !c.attach(upstream) {
		upstream.Abort()
		return nil
	}
	c.client.Watch(upstream)
	upstream.Watch(c.client)
	var downloading sync.WaitGroup
	downloading.Go(func() {
		if err := c.copy(c.client, upstream, c.MovedIn); err != nil {
			c.cut(nil)
		} else {
			c.finish(c.client, upstream)
		}
	})
	defer downloading.Wait()

	veto, err := c.sendOpening(upstream)
	if veto != nil {
		if _, first := c.end(veto); first {
			upstream.Abort()
			_ = c.client.SetWriteDeadline(time.Unix(1, 0)) // the download may be waiting for the client to read
			downloading.Wait()
			c.tell(veto)
		}
		return nil
	}
	if err == nil {
		err = c.copy(upstream, c.client, c.MovedOut)
	}
	switch {
	case errors.As(err, new(record.PlainError)):
		c.cut(nil)
	case err != nil: // the server may have answered before it closed, as with a 413
		_ = upstream.SetReadDeadline(time.Now().Add(linger))
		c.finish(nil, nil)
	default:
		c.finish(upstream, c.client)
	}
	return nil
}

// sendOpening passes on the client's first bytes, unless they name a host that it may not reach.
func (c *conn) sendOpening(upstream *socket.Conn) (veto *failure, err error) {
	o := &c.opening
	defer func() { o.bytes = nil }()
	for sent := 0; ; {
		if o.hello() != c.hello { // which only this goroutine changes
			if veto = c.judge(); veto != nil {
				return veto, nil
			}
			if g := c.grant(); g != nil && c.asksForSecret(g) {
				return lateSecret, nil
			}
		}
		if o.State != sniff.Incomplete && sent < len(o.bytes) {
			if err := upstream.WriteAll([][]byte{o.bytes[sent:]}, c.MovedOut); err != nil {
				return nil, err
			}
			sent = len(o.bytes)
		}
		if o.State == sniff.Complete {
			return nil, nil
		}
		if err := o.read(c.client.Read); err != nil {
			return nil, record.PlainError{Err: err}
		}
	}
}

// copy returns nil at the end of src, and a [record.PlainError] if that fails.
func (c *conn) copy(dst, src *socket.Conn, moved func(n int)) error {
	if dst.Native() && src.Native() {
		src.SetTurn(spliceTurn)
		return ktls.Splice(dst, src, moved, c.service.metrics.addCopied)
	}
	return copyThroughBuffer(dst, src, moved)
}

func copyThroughBuffer(dst, src *socket.Conn, moved func(n int)) error {
	for buffer := make([]byte, copySize); ; {
		n, err := src.Read(buffer)
		if n > 0 {
			if err := dst.WriteAll([][]byte{buffer[:n]}, moved); err != nil {
				return err
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return record.PlainError{Err: err}
		}
	}
}

// finish ends one direction. The first to end passes a half-close on to dst, if there is one, and
// then watches src: nobody reads it any more, and a silent peer must not keep the connection once it has gone.
func (c *conn) finish(dst, src *socket.Conn) {
	c.mu.Lock()
	c.flowing--
	last := c.flowing == 0
	c.mu.Unlock()
	if !last {
		if dst == nil {
			return
		}
		_ = dst.CloseWrite() // if it is gone, the other direction finds out
		if src.AwaitFailure() == nil {
			return
		}
	}
	if upstream, first := c.end(nil); first { // the kernel goes on sending what it holds
		_, _ = c.client.Close(), upstream.Close()
	}
}

// relayByEdge takes the result of dialling a tunnel.
func (c *conn) relayByEdge(tunnel *viaedge.Conn, err error) *failure {
	if err != nil {
		return dialFailure(err)
	}
	defer tunnel.Abort()
	if !c.attach(tunnel.Socket()) {
		return nil
	}
	if len(c.opening.bytes) > 0 {
		if _, err := tunnel.Write(c.opening.bytes); err != nil {
			return dialFailure(err)
		}
		c.MovedOut(len(c.opening.bytes))
		c.opening.bytes = nil
	}
	observer := tunnelObserver{c, make(chan struct{})}
	relay.New(tunnel, c.client, false, observer).Start()
	<-observer.ended
	c.end(nil)
	return nil
}

type tunnelObserver struct {
	*conn
	ended chan struct{}
}

func (o tunnelObserver) Ended(relay.Reason, bool) { close(o.ended) }

// MovedIn counts bytes towards the sandbox.
func (c *conn) MovedIn(n int) {
	c.in.Add(int64(n))
	c.meter.In.Add(uint64(n))
	c.meter.Touch(c.service.config.Now())
	c.service.metrics.bytesIn.Add(float64(n))
}

// MovedOut counts bytes from the sandbox.
func (c *conn) MovedOut(n int) {
	c.out.Add(int64(n))
	c.meter.Out.Add(uint64(n))
	c.meter.Touch(c.service.config.Now())
	c.service.metrics.bytesOut.Add(float64(n))
}

func (c *conn) keepAlive() {
	c.mu.Lock()
	sides := []*socket.Conn{c.client, c.upstream}
	c.mu.Unlock()
	for _, side := range sides {
		if side != nil && side.Native() {
			_ = side.Conn.(*net.TCPConn).SetKeepAliveConfig(net.KeepAliveConfig{Enable: true}) // fails only once closed
		}
	}
}

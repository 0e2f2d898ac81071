// Package pipe moves bytes between connections in large batches, and holds no
// buffer for a connection that is silent.
package pipe

import (
	"errors"
	"io"
	"sync"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
)

const (
	// BufferSize is how much one read may bring.
	BufferSize = 128 << 10
	// slack lets a buffer hold BufferSize bytes again after framing and encryption.
	slack = 8 << 10
	// relayUnsent is how much of a relay's bytes wait in the kernel, which would take megabytes for a peer that does not read.
	relayUnsent = 4 * BufferSize
)

// A Buffer is borrowed for as long as bytes are in it.
type Buffer [BufferSize + slack]byte

var buffers = sync.Pool{New: func() any { return new(Buffer) }}

var recordBuffers = sync.Pool{New: func() any { return new([recordSize]byte) }}

// Borrow returns a buffer with stale contents.
func Borrow() *Buffer { return buffers.Get().(*Buffer) }

// Return gives the buffer back. Nothing may refer to it afterwards.
func (b *Buffer) Return() { buffers.Put(b) }

// A Conn is a byte stream that tells a clean end from a cut.
type Conn interface {
	io.ReadWriteCloser

	// Wait blocks until Read would not. An error that it returns, Read returns too.
	Wait() error
	// CloseWrite ends this direction cleanly, and leaves the other open.
	CloseWrite() error
	// Abort closes at once, so that the peer sees a failure. It never blocks.
	Abort()
}

// Relay copies both ways until both have ended, and closes both connections.
// It passes on half-closes. An error aborts both. Its buffers are charged to hold.
// It returns how many bytes it has read from each.
func Relay(a, b Conn, hold *budget.Holder) (fromA, fromB int64, _ error) {
	abort := func() { a.Abort(); b.Abort() }
	var (
		once  sync.Once
		first error
		back  sync.WaitGroup
	)
	run := func(dst, src Conn) int64 {
		if stream, ok := dst.(*Stream); ok {
			stream.LimitUnsent(relayUnsent)
		}
		total, err := forward(dst, src, hold)
		if err != nil {
			once.Do(func() { first = err; abort() })
		}
		return total
	}
	back.Go(func() { fromB = run(a, b) })
	fromA = run(b, a)
	back.Wait()
	a.Close()
	b.Close()
	return fromA, fromB, first
}

func forward(dst, src Conn, hold *budget.Holder) (total int64, _ error) {
	for n := 0; ; {
		var err error
		// A read that took exactly what Wait had peeked at is the start of something larger.
		if _, peeks := src.(*peeking); !peeks || n != peekSize {
			err = src.Wait()
		}
		if err == nil {
			n, err = move(dst, src, hold)
			total += int64(n)
		}
		if errors.Is(err, io.EOF) {
			// A peer that has already gone shows in the other direction.
			_ = dst.CloseWrite()
			return total, nil
		}
		if err != nil {
			return total, err
		}
	}
}

// move passes on one read. A bulk write takes a second Buffer for its TLS records,
// and holds both for as long as dst is stalled. When memory is short, it moves one record.
func move(dst, src Conn, hold *budget.Holder) (int, error) {
	const bulkCost, recordCost = 2 * len(Buffer{}), 2 * recordSize
	if hold.TryGrow(bulkCost) {
		defer hold.Shrink(bulkCost)
		buf := Borrow()
		defer buf.Return()
		return moveWith(dst, src, buf[:BufferSize])
	}
	hold.Grow(recordCost)
	defer hold.Shrink(recordCost)
	buf := recordBuffers.Get().(*[recordSize]byte)
	defer recordBuffers.Put(buf)
	return moveWith(dst, src, buf[:])
}

func moveWith(dst, src Conn, buf []byte) (int, error) {
	n, err := src.Read(buf)
	if n > 0 {
		if _, err := dst.Write(buf[:n]); err != nil {
			return n, err
		}
	}
	return n, err
}

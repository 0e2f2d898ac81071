package sshgw

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
)

const (
	// copySize is what one read of a channel may bring.
	copySize = 32 << 10
	// costPerByte covers the smallest packets, whose bookkeeping outweighs them.
	costPerByte = 2
	// settleTime is how long nothing must have been passed on before all that arrived counts as gone.
	settleTime = time.Second
)

// A backlog charges the budget with what one peer has sent, and the other has not yet been given.
//
// The library buffers up to 2 MiB for each channel, and does not say how much it holds. In packets of one byte
// that takes a hundred times as much memory. So a backlog counts the bytes that come off the connection, and
// subtracts those that are taken from the library. Framing and keepalives are never taken, and the count
// would creep up. It is therefore cleared whenever the library must be empty: when nothing of this peer's
// is being passed on, and either a read has just come up short, or that has been so for settleTime.
type backlog struct {
	net.Conn
	hold *budget.Holder

	passed atomic.Int64 // bytes of channels, for the log

	mu        sync.Mutex
	bytes     int
	busy      int // how many are passing something on, and so not reading
	idleSince time.Time
}

func (b *backlog) Read(p []byte) (int, error) {
	n, err := b.Conn.Read(p)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.busy == 0 && time.Since(b.idleSince) >= settleTime {
		b.set(0)
	} else {
		b.set(b.bytes + n)
	}
	return n, err
}

// set is called with the lock held.
func (b *backlog) set(bytes int) {
	if change := costPerByte * (bytes - b.bytes); change > 0 {
		b.hold.Grow(change)
	} else {
		b.hold.Shrink(-change)
	}
	b.bytes = bytes
}

// begin notes that n bytes were taken from the library, and are being passed on until end.
// emptied means that their channel had no more.
func (b *backlog) begin(n int, emptied bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if emptied && b.busy == 0 {
		n = b.bytes
	}
	b.set(max(0, b.bytes-n))
	b.busy++
}

func (b *backlog) end() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.busy--
	b.idleSince = time.Now()
}

// copy passes on one stream of a channel. Once the other side has closed, it discards the rest.
func (b *backlog) copy(to io.Writer, from io.Reader) {
	buf := make([]byte, copySize)
	for {
		n, err := from.Read(buf)
		if err != nil {
			return
		}
		b.passed.Add(int64(n))
		b.begin(n, n < len(buf))
		_, _ = to.Write(buf[:n]) // fails only when that side has closed, which its own passTo passes on
		b.end()
	}
}

// Package session makes members of workers that accept no connection.
//
// Such a [Worker] keeps a session, which is a call that stays open, to each of two
// writers. These are its carriers. A [Carrier] does three things for it:
//
//   - It passes on datagrams, between the session and UDP.
//   - It splices a member's call to a connection that the worker opens for it. TLS
//     runs from the caller to the worker, so the carrier can neither read nor forge a call.
//   - It vouches for the worker to all reachable members, and tells the worker who is down.
//     The worker takes no part in memberlist.
//
// A vouch is also a route, which each reachable member keeps in its [Routes]. The rest of
// gossip knows nothing of this. It sends to the worker's [roster.SessionAddr] and dials
// that address, and the datagram socket and the peer port hand both to this package.
package session

import (
	"bufio"
	"context"
	"net"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	callSession = "session"
	callSplice  = "splice"
	callPickUp  = "pickup"

	// heartbeat is the longest that either side stays silent. It keeps a NAT's mapping
	// alive, and if that is gone all the same, it draws the reset that says so.
	heartbeat = 2 * time.Second
	// linkTimeout ends a session on which nothing arrives, or nothing can be sent.
	linkTimeout = 5 * time.Second
	// maxQueued bounds the bytes that wait to be sent on one session. It holds the
	// largest push twice. Datagrams beyond it are dropped, as a network would drop them.
	maxQueued = 512 << 10
)

// Config is what the parts of this package need.
type Config struct {
	Self    *identity.Self
	Region  string
	Roster  *roster.Roster
	Socket  *datagram.Socket
	Port    *peer.Port
	Tasks   *task.Group
	Metrics *metrics.Set
	Ready   func() bool // the node has finished its first sync
}

// A link is one end of a session. It is safe for concurrent use.
type link struct {
	conn    net.Conn
	metrics *metrics.Set
	queued  wait.Signal

	mu      sync.Mutex // guards what follows
	queue   []byte     // encoded frames
	closing bool       // the session ends once the queue is sent
	heard   time.Time
}

func newLink(conn net.Conn, counts *metrics.Set) *link {
	return &link{conn: conn, metrics: counts, queued: wait.NewSignal(), heard: time.Now()}
}

// send never blocks. Only datagrams are dropped: the other frames are few, and
// a link that cannot get rid of them ends within linkTimeout.
func (l *link) send(f wire.Frame) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if f.Type == wire.FrameDatagram && len(l.queue) >= maxQueued {
		l.metrics.Drop(metrics.QueueFull)
		return
	}
	l.queue = f.Append(l.queue)
	l.queued.Raise()
}

// finish ends the session after the frames that are queued.
func (l *link) finish() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closing = true
	l.queued.Raise()
}

func (l *link) lastHeard() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.heard
}

// run hands each frame to take, until the session ends, and returns why it did. Cut closes the connection.
func (l *link) run(ctx context.Context, cut func(), take func(wire.Frame)) error {
	ctx, cancel := context.WithCancel(ctx)
	var writing sync.WaitGroup
	defer writing.Wait()
	defer cut()
	defer cancel()
	writing.Go(func() {
		defer cut()
		l.write(ctx)
	})
	for in := bufio.NewReader(l.conn); ; {
		_ = l.conn.SetReadDeadline(time.Now().Add(linkTimeout)) // a closed connection fails the read too
		f, err := wire.ReadFrame(in)
		if err != nil {
			return err
		}
		l.mu.Lock()
		l.heard = time.Now()
		l.mu.Unlock()
		take(f)
	}
}

func (l *link) write(ctx context.Context) {
	for l.queued.Wait(ctx, heartbeat) {
		l.mu.Lock()
		frames, last := l.queue, l.closing
		l.queue = nil
		l.mu.Unlock()
		if len(frames) == 0 {
			frames = wire.Frame{Type: wire.FrameHeartbeat}.Append(nil)
		}
		_ = l.conn.SetWriteDeadline(time.Now().Add(linkTimeout))
		if _, err := l.conn.Write(frames); err != nil || last {
			return
		}
	}
}

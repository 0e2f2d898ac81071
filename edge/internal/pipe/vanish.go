package pipe

import (
	"net"
	"sync"
	"time"
)

// MaxSilence is how long a client may acknowledge nothing of what it is sent.
// With the time between two looks, it is the 150 s that keepalives give an idle connection.
const MaxSilence = 145 * time.Second

// AbortWhenVanished calls abort once a TCP peer has acknowledged nothing for limit, though it is being sent
// bytes. Keepalives are off while bytes are in flight, and the kernel alone would retransmit for a quarter
// of an hour. Meanwhile an app's heartbeats would keep its sandbox awake for a client that is gone.
//
// TCP_USER_TIMEOUT would also end a client that is there and merely does not read, such as a paused download.
func AbortWhenVanished(conn net.Conn, limit time.Duration, abort func()) (stop func()) {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return func() {}
	}
	var (
		mu      sync.Mutex // guards both
		timer   *time.Timer
		stopped bool
	)
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(limit, func() {
		silence, retransmitting, err := lastAck(tcp)
		mu.Lock()
		defer mu.Unlock()
		switch {
		case stopped || err != nil:
		case retransmitting && silence >= limit:
			abort()
		default:
			timer.Reset(max(limit-silence, limit/30))
		}
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		stopped = true
		timer.Stop()
	}
}

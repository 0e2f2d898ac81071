package transport

import (
	"container/list"
	"net"
	"sync"
)

// Pending bounds the inbound connections that have not yet shown who they are.
//
// When it is full, the oldest is closed to make room. A member needs a few round
// trips, so connections that only sit there cannot keep it out: they would have
// to arrive at the rate of the whole limit in that time.
type Pending struct {
	Limit int

	mu    sync.Mutex
	conns list.List // of net.Conn, oldest first
}

// Add admits a connection, and reports whether another had to give way. The caller
// calls done, once or more, when the connection has proved itself or is closed.
func (p *Pending) Add(conn net.Conn) (done func(), evicted bool) {
	var oldest net.Conn
	p.mu.Lock()
	if p.conns.Len() >= p.Limit {
		oldest = p.conns.Remove(p.conns.Front()).(net.Conn)
	}
	place := p.conns.PushBack(conn)
	p.mu.Unlock()
	if oldest != nil {
		_ = oldest.Close() // its owner sees the error
	}
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.conns.Remove(place) // does nothing if it has left the list
	}, oldest != nil
}

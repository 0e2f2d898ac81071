package forwarder

import (
	"container/list"
	"net"
	"sync"
)

// maxHandshakes bounds the connections that have not proved who they are.
const maxHandshakes = 1024

// handshakes holds those connections, oldest first. When it is full the oldest gives way, and never
// the newcomer: an edge is through in a round trip or two, so only idle connections grow old.
type handshakes struct {
	mu    sync.Mutex // guards conns; never held across I/O
	conns list.List  // of net.Conn
}

// add returns the entry to give to remove. It closes the oldest connection if there are too many.
func (h *handshakes) add(conn net.Conn) *list.Element {
	var oldest net.Conn
	h.mu.Lock()
	if h.conns.Len() == maxHandshakes {
		entry := h.conns.Front()
		oldest, entry.Value = h.conns.Remove(entry).(net.Conn), nil
	}
	entry := h.conns.PushBack(conn)
	h.mu.Unlock()
	if oldest != nil {
		_ = oldest.Close() // which fails its handshake
	}
	return entry
}

// remove ends a handshake, and reports whether its connection had to give way before.
func (h *handshakes) remove(entry *list.Element) (evicted bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.conns.Remove(entry) == nil
}

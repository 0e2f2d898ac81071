package pipe

import (
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/internal/socket"
)

// A wire is what crypto/tls sees of the connection.
type wire struct {
	*socket.Conn
	ahead []byte
	hurry bool // Read fails with a timeout, which crypto/tls survives, instead of waiting
	empty bool // the last read took all that the socket had, so a hurried one need not ask again

	// mu keeps records in order, as crypto/tls also writes from its Read. Like the
	// lock in crypto/tls itself, it is held while writing.
	mu     sync.Mutex
	corked *Buffer
	sent   int // corked[sent:held] is yet to be written
	held   int

	keepDeadline atomic.Bool // crypto/tls may not set a write deadline of its own
}

func (w *wire) SetWriteDeadline(t time.Time) error {
	if w.keepDeadline.Load() {
		return nil
	}
	return w.Conn.SetWriteDeadline(t)
}

func (w *wire) Read(p []byte) (n int, err error) {
	switch {
	case len(w.ahead) > 0:
		n = copy(p, w.ahead)
		w.ahead = w.ahead[n:]
		if len(w.ahead) == 0 {
			w.ahead = nil
		}
		return n, nil
	case !w.hurry:
		n, err = w.Conn.Read(p)
	case !w.empty:
		n, err = w.Poll(p)
	}
	w.empty = n < len(p)
	if w.hurry && n == 0 && err == nil {
		return 0, os.ErrDeadlineExceeded
	}
	return n, err
}

func (w *wire) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.corked != nil {
		if w.held+len(p) > len(w.corked) {
			if err := w.flush(); err != nil {
				return 0, err
			}
		}
		if len(p) <= len(w.corked) {
			w.held += copy(w.corked[w.held:], p)
			return len(p), nil
		}
	}
	return w.Conn.Write(p)
}

func (w *wire) cork() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.corked = Borrow()
}

func (w *wire) uncork() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.corked == nil {
		return nil
	}
	err := w.flush()
	w.corked.Return()
	w.corked = nil
	return err
}

// offer is uncork, unless the socket has no room for all that is held. It then stays corked.
func (w *wire) offer() (whole bool, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	n, err := w.Offer(w.corked[w.sent:w.held])
	w.sent += n
	if err == nil && w.sent < w.held {
		return false, nil
	}
	w.corked.Return()
	w.corked, w.sent, w.held = nil, 0, 0
	return err == nil, err
}

func (w *wire) flush() (err error) {
	if w.held > 0 {
		_, err = w.Conn.Write(w.corked[w.sent:w.held])
		w.sent, w.held = 0, 0
	}
	return err
}

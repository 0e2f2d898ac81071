package h1

import (
	"errors"
	"os"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// A watch learns that a client has left while its request is being answered. That takes
// a goroutine that waits on the connection, which a quick request should not pay for.
//
// So a request only notes when it was read. The timer is started if it is not running, and
// is never stopped. When it fires it looks at whichever request is then under way, and
// either waits out the rest of that one's time, or becomes the goroutine that watches.
//
// The connection's mutex guards it.
type watch struct {
	timer   *time.Timer
	running bool          // the timer will fire
	since   time.Time     // when the request was read to its end; zero without one
	reading chan struct{} // closed when the watching read has returned; nil when there is none
}

// startWatch is called once the whole request has been read.
func (c *conn) startWatch() {
	c.mu.Lock()
	defer c.mu.Unlock()
	w := &c.watch
	w.since = time.Now()
	switch {
	case w.timer == nil:
		w.timer = time.AfterFunc(watchAfter, c.watchClient)
	case !w.running:
		w.timer.Reset(watchAfter)
	}
	w.running = true
}

func (c *conn) watchClient() {
	done := c.beginWatching()
	if done == nil {
		return
	}
	defer close(done)
	if err := c.stream.Wait(); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
		c.request.SetGone(httpmsg.ErrClientGone)
	}
}

// beginWatching returns nil if there is nothing to watch yet.
func (c *conn) beginWatching() (done chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	w := &c.watch
	// A client that has sent its next request may well have closed its side, and still wait for both.
	if w.since.IsZero() || len(c.in.buffered()) > 0 {
		w.running = false
		return nil
	}
	if left := watchAfter - time.Since(w.since); left > 0 {
		w.timer.Reset(left)
		return nil
	}
	w.running, w.reading = false, make(chan struct{})
	c.setReadDeadline(time.Time{})
	return w.reading
}

// stopWatch returns once the connection is the caller's to read again. It may leave a deadline that has passed.
func (c *conn) stopWatch() {
	c.mu.Lock()
	done := c.watch.reading
	c.watch.since, c.watch.reading = time.Time{}, nil
	if done != nil {
		c.setReadDeadline(longAgo)
	}
	c.mu.Unlock()
	if done != nil {
		<-done
	}
}

func (c *conn) closeWatch() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watch.timer != nil {
		c.watch.timer.Stop()
	}
}

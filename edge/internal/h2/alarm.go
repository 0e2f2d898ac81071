package h2

import (
	"os"
	"time"

	"golang.org/x/net/http2"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// alarmGap is the least time between two rounds over a connection's deadlines.
const alarmGap = 250 * time.Millisecond

// An alarm is the one timer of a connection and its streams. A deadline is a plain field
// that its owner sets and clears. The timer is moved only to make it earlier, and when it
// fires it looks at every deadline, so a request that is answered in time never touches it.
type alarm struct {
	timer *time.Timer
	at    time.Time // zero while the timer is not running
}

func (a *alarm) stop() {
	if a.timer != nil {
		a.timer.Stop()
	}
}

// dueIn returns a deadline that the alarm will not miss. It needs c.mu.
func (c *conn) dueIn(d time.Duration) time.Time {
	due := time.Now().Add(d)
	c.wakeBy(due)
	return due
}

// wakeBy needs c.mu.
func (c *conn) wakeBy(due time.Time) {
	a := &c.alarm
	if c.phase == closing || !a.at.IsZero() && !due.Before(a.at) {
		return
	}
	a.at = due
	wait := max(time.Until(due), alarmGap)
	if a.timer == nil {
		a.timer = time.AfterFunc(wait, c.ring)
	} else {
		a.timer.Reset(wait)
	}
}

// ring tells the requests that expire has reset. Nothing else would, as they have left the connection's
// streams, and one whose interim response was not taken would otherwise wait for its app for ever.
func (c *conn) ring() {
	for _, st := range c.expire() {
		st.request.SetGone(httpmsg.ErrClientGone)
	}
}

// expire acts on the deadlines that have passed, and sets the alarm for the next. It returns the streams that it has reset.
func (c *conn) expire() (gone []*stream) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.phase == closing {
		return nil
	}
	c.alarm.at = time.Time{}
	now := time.Now()
	passed := func(due time.Time) bool {
		if due.After(now) {
			c.wakeBy(due)
		}
		return !due.IsZero() && !due.After(now)
	}
	for _, st := range c.streams {
		if passed(st.response.due) {
			st.reset(http2.ErrCodeCancel, os.ErrDeadlineExceeded)
			gone = append(gone, st)
		} else if passed(st.body.due) {
			st.body.fail(httpmsg.ErrBodyTimeout)
		}
	}
	var stale int
	for stale < len(c.parked) && passed(c.parked[stale].parkedAt.Add(parkTime)) {
		stale++
	}
	c.dismiss(stale)

	switch idle := c.handlers == 0 && !c.out.owed; {
	case passed(c.headDue):
		// The reader is stuck in the middle of a frame, and nothing else can follow on this connection.
		c.out.goAway(c.history.last, http2.ErrCodeProtocol)
		c.close(briefLinger / 2)
	case passed(c.drainDue), idle && passed(c.idleSince.Add(c.idleTimeout)):
		c.leave()
	}
	c.flushLater()
	return gone
}

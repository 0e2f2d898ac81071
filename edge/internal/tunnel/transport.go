package tunnel

import (
	"errors"
	"io"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/internal/socket"
)

const (
	// appCloseWait is how long [Conn.Finish] lets an app take to close its connection first.
	appCloseWait = 250 * time.Millisecond
	// recycleWait is how long a tunnel that the edge has ended may take to end at the forwarder.
	recycleWait = 2 * time.Second
)

// A transport is one TLS connection to a forwarder. It carries one tunnel at a time, and is a
// spare in between. It has one owner at a time: a [Conn], its recycling, or the worker's spares.
// Any goroutine may close it.
type transport struct {
	records    *record.Conn
	worker     *worker
	generation uint32

	preambles preamble.Sequence
	idleSince time.Duration // when it became a spare

	recycling atomic.Bool
	abandoned atomic.Bool
}

// current reports whether the worker has neither drained, fallen silent nor changed its address since the handshake.
func (t *transport) current() bool { return t.generation == t.worker.generation.Load() }

func (t *transport) close() {
	t.worker.forget(t)
	_ = t.records.Close() // it aborts what it cannot close
}

func (t *transport) abort() {
	t.worker.forget(t)
	t.records.Abort()
}

// abandon cuts the connection because of its worker.
func (t *transport) abandon() {
	t.abandoned.Store(true)
	t.abort()
}

// recycle ends a tunnel cleanly, and makes its connection a spare if the forwarder agrees.
// It does not wait for that. With appFirst, the app gets a moment to close before it is sent a FIN.
func (t *transport) recycle(appFirst bool) {
	if !t.current() || !t.records.Fresh() {
		t.close()
		return
	}
	if !appFirst && t.records.EndSoon() != nil {
		t.abort()
		return
	}
	t.recycling.Store(true)
	started := t.worker.d.spawn(func() {
		ready := t.awaitReady(appFirst)
		t.recycling.Store(false)
		if ready {
			t.worker.addSpare(t, maxSpares)
		} else {
			t.close()
		}
	})
	if !started {
		t.close()
	}
}

// awaitReady reports whether the tunnel has ended cleanly at both ends, with no byte of it unread.
//
// Having sent and received a close_notify does not prove that. The forwarder may still be
// writing the upload to an app that does not read it, and the next tunnel would wait behind
// that app. Only [preamble.Ready] does, and since it follows the forwarder's close_notify, no
// app can forge it. A forwarder that does not reuse connections closes this one instead.
func (t *transport) awaitReady(appFirst bool) bool {
	if appFirst {
		_ = t.records.SetReadDeadline(time.Now().Add(appCloseWait)) // fails only when closed, and then so does the read
		if err := t.records.Wait(); !errors.Is(err, io.EOF) && !socket.IsTimeout(err) {
			return false
		}
		if t.records.EndSoon() != nil {
			return false
		}
	}
	_ = t.records.SetReadDeadline(time.Now().Add(recycleWait))
	if !errors.Is(t.records.Wait(), io.EOF) {
		return false
	}
	t.records.ResumeReading()
	if status, _ := preamble.ReadStatus(t.records); status != preamble.Ready {
		return false
	}
	t.worker.hear()
	t.records.ResumeWriting()
	_ = t.records.SetDeadline(time.Time{})
	return true
}

// Package relay moves a tunnel's bytes between an edge and an app. It parses
// nothing, and passes on each direction's end as it came: clean or cut.
package relay

import (
	"errors"
	"io"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/internal/socket"
)

// linger is how long an edge gets to read what a failed app had sent. Closing
// sooner, with the edge's bytes unread, would reset the connection and lose it.
const linger = 5 * time.Second

// A Conn is the TLS connection to an edge, in userspace or in the kernel.
// SendFrom and ReceiveTo return a [record.PlainError] when the app's side fails.
type Conn interface {
	io.ReadWriter
	SendFrom(app *socket.Conn, moved func(n int)) error
	ReceiveTo(app *socket.Conn, moved func(n int)) error
	End(alert string) error
	ResumeReading()
	ResumeWriting()
	Socket() *socket.Conn
}

// A Reason says how a tunnel ended. It is a metric's label.
type Reason string

// The ends that a relay finds by itself. Its owner may [Relay.Cut] it for others.
const (
	Clean         Reason = "clean"
	EdgeCut       Reason = "edge_cut"
	AppCut        Reason = "app_cut"
	CorruptRecord Reason = "corrupt_record"
	KeyUpdate     Reason = "key_update"
	KeyLimit      Reason = "key_limit"
)

// An Observer hears of a relay's progress, from two goroutines.
type Observer interface {
	MovedIn(n int)  // towards the app
	MovedOut(n int) // from the app
	// Ended is called once, last. The app's socket is closed, and unless edgeOpen so is the edge's.
	// An open one is the observer's again: both its directions have ended with a close_notify,
	// nothing of the tunnel is left in it, and no late [Relay.Cut] will touch it.
	Ended(reason Reason, edgeOpen bool)
}

// A Relay is one open tunnel.
type Relay struct {
	edge     Conn
	app      *socket.Conn
	observer Observer

	mu       sync.Mutex // guards the fields below
	flowing  int        // directions that have not ended
	running  int        // goroutines
	reason   Reason     // the first that was not Clean
	uploaded bool       // the app has been sent all of the edge's bytes, and their end
	keepEdge bool       // the edge's connection is to stay open; cleared by any failure
}

// New joins the two connections, which it then owns. With keepEdge, a clean end leaves the edge's open.
func New(edge Conn, app *socket.Conn, keepEdge bool, observer Observer) *Relay {
	app.Watch(edge.Socket())
	return &Relay{edge: edge, app: app, observer: observer, flowing: 2, running: 2, reason: Clean, keepEdge: keepEdge}
}

// Start sets the bytes moving. It uses new goroutines, because the caller's stack
// has grown through a handshake, and an idle tunnel is little more than its stacks.
func (r *Relay) Start() {
	go r.upload()
	go r.download()
}

func (r *Relay) upload() {
	defer r.exit()
	err := r.edge.ReceiveTo(r.app, r.observer.MovedIn)
	if err == nil {
		r.endUpload()
		return
	}
	if isApps(err) {
		// The app takes no more, but may have answered. The other direction finds out how it ended.
		r.startLinger()
		_, err = io.Copy(io.Discard, r.edge)
	}
	if err != nil {
		r.Cut(reasonFor(err))
		return
	}
	r.endDirection()
}

func (r *Relay) endUpload() {
	_ = r.app.CloseWrite() // if the app is gone, the other direction finds out
	r.mu.Lock()
	r.uploaded = true
	r.mu.Unlock()
	// An app that neither answers nor closes must not keep the tunnel after the edge has left.
	// The wait also ends with the other direction, and then it is too late for a cut.
	last := r.endDirection()
	if !last && r.edge.Socket().AwaitFailure() != nil {
		r.Cut(EdgeCut)
	}
}

func (r *Relay) download() {
	defer r.exit()
	err := r.edge.SendFrom(r.app, r.observer.MovedOut)
	switch {
	case err == nil:
		err = r.edge.End(record.CloseNotify)
	case isApps(err):
		r.blame(AppCut)
		r.startLinger()
		err = r.edge.End(record.InternalError)
	}
	if err != nil {
		r.Cut(reasonFor(err))
		return
	}
	r.endDirection()
}

func isApps(err error) bool {
	_, ok := errors.AsType[record.PlainError](err)
	return ok
}

func reasonFor(err error) Reason {
	switch {
	case errors.Is(err, record.ErrCorrupt):
		return CorruptRecord
	case errors.Is(err, record.ErrKeyUpdate):
		return KeyUpdate
	case errors.Is(err, record.ErrKeyLimit):
		return KeyLimit
	case socket.IsTimeout(err): // the only deadline is the linger
		return AppCut
	}
	return EdgeCut
}

func (r *Relay) startLinger() {
	r.mu.Lock()
	r.keepEdge = false
	r.mu.Unlock()
	_ = r.edge.Socket().SetDeadline(time.Now().Add(linger)) // fails only when closed
}

// blame keeps the first reason, unless both directions have ended already.
func (r *Relay) blame(reason Reason) (inTime, uploaded bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.flowing > 0 && r.reason == Clean {
		r.reason, r.keepEdge = reason, false
	}
	return r.flowing > 0, r.uploaded
}

// Cut resets both connections. It may be called at any time, from any goroutine.
func (r *Relay) Cut(reason Reason) {
	inTime, uploaded := r.blame(reason)
	if !inTime {
		return
	}
	r.edge.Socket().Abort()
	if uploaded && reason == EdgeCut {
		_ = r.app.Close() // a reset would drop the rest of an upload that ended cleanly
	} else {
		r.app.Abort()
	}
}

func (r *Relay) endDirection() (last bool) {
	r.mu.Lock()
	r.flowing--
	last, keepEdge := r.flowing == 0, r.keepEdge
	r.mu.Unlock()
	if !last {
		return false
	}
	_ = r.app.Close() // the kernel goes on sending what it holds
	if keepEdge {
		_ = r.edge.Socket().SetReadDeadline(time.Unix(1, 0)) // ends the wait in endUpload
	} else {
		_ = r.edge.Socket().Close()
	}
	return true
}

func (r *Relay) exit() {
	r.mu.Lock()
	r.running--
	last, reason, edgeOpen := r.running == 0, r.reason, r.keepEdge
	r.mu.Unlock()
	if last {
		r.observer.Ended(reason, edgeOpen)
	}
}

package forwarder

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/forwarder/internal/meter"
	"github.com/sandmesh/sandmesh/forwarder/internal/relay"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/socket"
)

// A tunnel is one admitted preamble, from its judging to the end of its relay.
//
// It enters the table before it is judged, so no change of its row is missed. Until
// it is committed a change only marks it dirty, and it is judged again; after
// that the change decides whether it stays open.
type tunnel struct {
	forwarder *Forwarder
	route     preamble.Route
	edge      identity.Key
	release   func(edgeOpen bool) // hands the edge's connection back when the relay has ended

	device, mac string // of its row, if the worker has that; only the goroutine that opens it uses them

	keepsAwake atomic.Bool
	lastByte   atomic.Int64 // Unix nanoseconds

	mu          sync.Mutex // guards the fields below; never held across I/O
	idleTimeout time.Duration
	dirty       bool
	meter       *meter.Meter // set at commit, as opened is; neither changes after
	opened      time.Time
	relay       *relay.Relay
	ended       relay.Reason // set once it is cut, even before it has a relay
	closeTimer  *time.Timer  // cuts it later, for closeFor
	closeFor    relay.Reason
}

// learn takes from the row what decides how the tunnel's bytes count.
func (t *tunnel) learn(v view) {
	keepsAwake := t.route.KeepsAwake
	if v.knowsAccess(t.route) {
		port, _ := v.row.Port(t.route.Port)
		keepsAwake = port.KeepsAwake
	}
	t.keepsAwake.Store(keepsAwake)
	if v.row == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.idleTimeout = v.row.Settings.IdleTimeout
	if t.meter != nil {
		t.meter.SetIdleTimeout(t.idleTimeout)
	}
}

// markDirty reports whether the tunnel is still opening, and if so has it judged again.
func (t *tunnel) markDirty() (opening bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.dirty = t.meter == nil
	return t.dirty
}

func (t *tunnel) takeDirty() (dirty bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	dirty, t.dirty = t.dirty, false
	return dirty
}

// commit ends the opening, unless the tunnel must be judged again first. A probe never counts as open.
func (t *tunnel) commit() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.dirty {
		t.dirty = false
		return false
	}
	if !t.route.Probe {
		t.meter, t.opened = t.forwarder.ledger.Open(t.route.Sandbox, t.route.Life), t.forwarder.config.Now()
		t.meter.SetIdleTimeout(t.idleTimeout)
	}
	return true
}

// start tells the edge that the app has accepted, and sets the bytes moving.
func (t *tunnel) start(edge relay.Conn, app *socket.Conn) {
	t.forwarder.metrics.opened.Inc()
	r := relay.New(edge, app, t.route.Reuse, t)
	t.mu.Lock()
	t.relay = r
	ended := t.ended
	t.mu.Unlock()
	if ended != stillAllowed {
		r.Cut(ended)
	} else if _, err := edge.Write([]byte{byte(preamble.OK)}); err != nil {
		r.Cut(relay.EdgeCut)
	}
	r.Start()
}

func (t *tunnel) cut(reason relay.Reason) {
	t.mu.Lock()
	if t.ended == stillAllowed {
		t.ended = reason
	}
	r := t.relay
	t.mu.Unlock()
	if r != nil {
		r.Cut(reason)
	}
}

// scheduleClose replaces the close that was scheduled, unless that had the same reason.
func (t *tunnel) scheduleClose(delay time.Duration, reason relay.Reason) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closeFor == reason {
		return
	}
	if t.closeTimer != nil {
		t.closeTimer.Stop()
	}
	t.closeTimer, t.closeFor = nil, reason
	if reason != stillAllowed {
		t.closeTimer = time.AfterFunc(delay, func() { t.cut(reason) })
	}
}

func (t *tunnel) cancelClose() { t.scheduleClose(0, stillAllowed) }

// awaitsWake reports whether the tunnel was spared from a pause, and is still waiting.
func (t *tunnel) awaitsWake() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.closeFor == endUnwoken && t.ended == stillAllowed
}

// MovedIn implements [relay.Observer].
func (t *tunnel) MovedIn(n int) {
	t.meter.In.Add(uint64(n))
	t.forwarder.metrics.bytesIn.Add(float64(n))
	t.touch()
}

// MovedOut implements [relay.Observer].
func (t *tunnel) MovedOut(n int) {
	t.meter.Out.Add(uint64(n))
	t.forwarder.metrics.bytesOut.Add(float64(n))
	t.touch()
}

func (t *tunnel) touch() {
	if t.keepsAwake.Load() {
		now := t.forwarder.config.Now()
		t.lastByte.Store(now.UnixNano())
		t.meter.Touch(now)
	}
}

// Ended implements [relay.Observer].
func (t *tunnel) Ended(reason relay.Reason, edgeOpen bool) {
	f := t.forwarder
	t.cancelClose()
	f.metrics.closed.WithLabelValues(string(reason)).Inc()
	f.ledger.Close(t.meter)
	f.tunnels.remove(t)
	t.release(edgeOpen)
}

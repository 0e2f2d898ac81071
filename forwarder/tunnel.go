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
// it is committed a change only makes it doubted, and it is judged again; after
// that the change decides its fate.
type tunnel struct {
	forwarder *Forwarder
	route     preamble.Route
	edge      identity.Key

	keepsAwake atomic.Bool
	lastByte   atomic.Int64 // Unix nanoseconds

	mu          sync.Mutex // guards the fields below; never held across I/O
	idleTimeout time.Duration
	doubted     bool
	meter       *meter.Meter // set at commit, as opened is; neither changes after
	opened      time.Time
	relay       *relay.Relay
	ended       relay.Reason // set once it is cut, even before it has a relay
	doom        *time.Timer  // cuts it later, for doomedBy
	doomedBy    relay.Reason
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
	if t.idleTimeout = v.row.Settings.IdleTimeout; t.meter != nil {
		t.meter.SetIdleTimeout(t.idleTimeout)
	}
}

// doubt reports whether the tunnel is still opening, and if so has it judged again.
func (t *tunnel) doubt() (opening bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.doubted = t.meter == nil
	return t.doubted
}

func (t *tunnel) takeDoubt() (doubted bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	doubted, t.doubted = t.doubted, false
	return doubted
}

// commit ends the opening, unless the tunnel must be judged again first. A probe never counts as open.
func (t *tunnel) commit() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.doubted {
		t.doubted = false
		return false
	}
	if !t.route.Probe {
		t.meter, t.opened = t.forwarder.ledger.Open(t.route.Sandbox, t.route.Life), t.forwarder.config.Now()
		t.meter.SetIdleTimeout(t.idleTimeout)
	}
	return true
}

// start tells the edge that the app has accepted, and sets the bytes moving.
func (t *tunnel) start(edge relay.Link, app *socket.Conn) {
	t.forwarder.metrics.opened.Inc()
	r := relay.New(edge, app, t)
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

// cutAfter replaces what was to become of the tunnel, unless that had the same reason.
func (t *tunnel) cutAfter(delay time.Duration, reason relay.Reason) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.doomedBy == reason {
		return
	}
	if t.doom != nil {
		t.doom.Stop()
	}
	if t.doom, t.doomedBy = nil, reason; reason != stillAllowed {
		t.doom = time.AfterFunc(delay, func() { t.cut(reason) })
	}
}

func (t *tunnel) reprieve() { t.cutAfter(0, stillAllowed) }

// awaitsWake reports whether the tunnel was spared from a pause, and is still waiting.
func (t *tunnel) awaitsWake() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.doomedBy == endUnwoken && t.ended == stillAllowed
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
func (t *tunnel) Ended(reason relay.Reason) {
	f := t.forwarder
	t.reprieve()
	f.metrics.closed.WithLabelValues(string(reason)).Inc()
	f.ledger.Close(t.meter)
	f.tunnels.remove(t)
	f.conns.Done()
}

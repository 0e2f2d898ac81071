package tunnel

import (
	"context"
	"crypto/tls"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/record"
)

// A state is what the latest handshake with a worker showed.
type state int32

const (
	presumed state = iota // nothing against gossip's opinion
	vouched               // it answered, though gossip has lost it
	refusing              // it failed at once, so trying again costs little
	silent                // it did not answer
)

// A worker is what the edge knows of one forwarder.
type worker struct {
	d    *Dialer
	name string
	key  identity.Key
	tls  *tls.Config

	verdict    atomic.Int32  // a state
	heard      atomic.Int64  // when bytes last came from it, on the Dialer's clock
	generation atomic.Uint32 // rises when its idle connections can no longer be trusted
	refill     chan struct{}

	mu        sync.Mutex // never held across I/O
	node      catalog.Node
	endpoint  endpoint // of the latest handshake
	live      bool
	conns     map[*transport]struct{} // all that are open; nil once dismissed
	spares    []*transport            // newest last, so that those beyond the need age out
	used      time.Duration
	warming   bool
	lastProbe *probe
}

// A probe is one trial handshake, shared by all who want to know.
type probe struct {
	began time.Duration
	done  chan struct{}
	err   error
}

func newWorker(d *Dialer, node catalog.Node, live bool) *worker {
	w := &worker{
		d: d, name: node.Name, key: node.Key, tls: d.cfg.Self.PinnedTLS(node.Key),
		node: node, live: live, refill: make(chan struct{}, 1), conns: make(map[*transport]struct{}),
	}
	w.heard.Store(int64(-maxHandshake))
	return w
}

func (w *worker) state() state             { return state(w.verdict.Load()) }
func (w *worker) lastHeard() time.Duration { return time.Duration(w.heard.Load()) }
func (w *worker) hear()                    { w.heard.Store(int64(w.d.now())) }

// outdate lets no connection made so far take another request.
func (w *worker) outdate() {
	w.generation.Add(1)
	w.d.cfg.Outdated()
}

// connect does one handshake. It gives up once the worker has been silent, on all connections, for patience.
//
// A dial that succeeds renews this attempt's patience, but is no sign of life: the
// worker's kernel accepts connections for a forwarder that is stopped or stuck.
func (w *worker) connect(ctx context.Context, patience time.Duration) (*transport, error) {
	attempt, cancel := context.WithCancelCause(ctx)
	var watchdog sync.WaitGroup
	var dialled atomic.Int64
	watchdog.Go(func() { w.watch(attempt, patience, &dialled, cancel) })
	c, err := w.handshake(attempt, &dialled)
	gaveUp := errors.Is(context.Cause(attempt), errSilent)
	cancel(nil)
	watchdog.Wait()

	verdict := presumed
	switch {
	case err == nil:
		if !w.d.cfg.Live(w.name) {
			verdict = vouched
		}
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case gaveUp:
		w.generation.Add(1)
		verdict, err = silent, unreachable(errSilent)
	default:
		if errors.Is(err, syscall.ECONNREFUSED) && w.state() != refusing { // it drains, with no successor
			w.outdate()
		}
		verdict, err = refusing, unreachable(err)
	}
	w.verdict.Store(int32(verdict))
	return c, err
}

func (w *worker) watch(ctx context.Context, patience time.Duration, dialled *atomic.Int64, cancel context.CancelCauseFunc) {
	began := w.d.now()
	timer := time.NewTimer(patience)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		}
		left := min(max(w.lastHeard(), time.Duration(dialled.Load()))+patience, began+maxHandshake) - w.d.now()
		if left <= 0 {
			cancel(errSilent)
			return
		}
		timer.Reset(left)
	}
}

func (w *worker) handshake(ctx context.Context, dialled *atomic.Int64) (*transport, error) {
	w.mu.Lock()
	node := w.node
	w.mu.Unlock()
	raw, err := w.d.cfg.Dial(ctx, node)
	if err != nil {
		return nil, err
	}
	dialled.Store(int64(w.d.now()))
	conn, session, err := record.Client(ctx, raw, w.tls)
	if err != nil {
		raw.Close()
		return nil, err
	}
	w.hear()
	w.foundAt(endpoint{node, remoteAddr(raw)})
	c := &transport{records: conn, worker: w, generation: w.generation.Load()}
	binding, err := preamble.Bind(session)
	if err == nil {
		c.preambles = preamble.NewSequence(binding)
		err = w.adopt(c)
	}
	if err != nil {
		c.abort()
		return nil, err
	}
	return c, nil
}

func (w *worker) adopt(c *transport) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.conns == nil {
		return net.ErrClosed
	}
	w.conns[c] = struct{}{}
	return nil
}

func (w *worker) forget(c *transport) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.conns, c)
}

// stopRecycling closes the connections whose tunnels are ending. A cut could drop the end of an upload.
func (w *worker) stopRecycling() {
	w.mu.Lock()
	conns := slices.Collect(maps.Keys(w.conns))
	w.mu.Unlock()
	for _, c := range conns {
		if c.recycling.Load() {
			c.close()
		}
	}
}

// dismiss cuts every connection, and allows no more.
func (w *worker) dismiss() {
	w.mu.Lock()
	conns := slices.Collect(maps.Keys(w.conns))
	w.conns, w.spares = nil, nil
	w.mu.Unlock()
	for _, c := range conns {
		c.abandon()
	}
}

// probe returns the trial under way, or one that began within maxAge, or else starts one.
func (w *worker) probe(maxAge time.Duration) *probe {
	w.mu.Lock()
	defer w.mu.Unlock()
	if p := w.lastProbe; p != nil {
		select {
		case <-p.done:
			if w.d.now()-p.began < maxAge {
				return p
			}
		default:
			return p
		}
	}
	p := &probe{began: w.d.now(), done: make(chan struct{})}
	w.lastProbe = p
	started := w.d.spawn(func() {
		defer close(p.done)
		var c *transport
		if c, p.err = w.connect(w.d.ctx, maxSilence-suspectAfter); p.err == nil {
			w.addSpare(c, minSpares)
		}
	})
	if !started {
		p.err = unreachable(net.ErrClosed)
		close(p.done)
	}
	return p
}

func (w *worker) setLive(live bool) {
	w.mu.Lock()
	changed := w.live != live
	w.live = live
	w.mu.Unlock()
	switch {
	case changed && live:
		w.verdict.Store(int32(presumed))
	case changed:
		w.probe(0) // so that the answer is there before a request asks
	}
}

func (w *worker) setNode(node catalog.Node) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if old := w.node; old.Advertise != node.Advertise || old.BackhaulPort != node.BackhaulPort || old.ForwarderPort != node.ForwarderPort {
		w.generation.Add(1)
		w.verdict.Store(int32(presumed))
	}
	w.node = node
}

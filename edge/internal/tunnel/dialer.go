// Package tunnel opens tunnels through workers' forwarders. It keeps handshaken
// connections ready for the workers in use, takes each back when its tunnel has
// ended cleanly, and finds out when a worker has died.
package tunnel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// minSpares is how many handshaken connections are kept waiting for each worker in use.
	minSpares = 4
	// maxSpares bounds them, together with those that ended tunnels have left.
	maxSpares = 256
	// maxTries is how many connections one tunnel may try.
	maxTries = 3
	// warmFor is how long after its last tunnel a worker counts as in use.
	warmFor = 15 * time.Minute
	// spareAge is when a spare is replaced: before the forwarder would close it.
	spareAge = preamble.MaxSpareAge * 3 / 4
	// surplusAge is when an unused spare beyond minSpares is closed.
	surplusAge = 10 * time.Second
	// maxReuse is how long a tunnel takes new requests. It frees a forwarder
	// that has handed over even if the canary missed that.
	maxReuse = 2 * time.Minute

	// A worker is dead when it has sent nothing, on any connection, for
	// maxSilence while an answer was due. After suspectAfter of that silence a
	// fresh handshake tells a slow app from a dead worker.
	maxSilence   = 2750 * time.Millisecond
	suspectAfter = time.Second
	// recheckEvery is how often the worker of a request that goes on waiting is checked.
	recheckEvery = 10 * time.Second
	// maxHandshake bounds a handshake with a worker that is not silent, only busy.
	maxHandshake = 15 * time.Second
	// gossipGrace is how long requests wait for a worker to prove gossip wrong.
	gossipGrace = 500 * time.Millisecond
	// retryEvery spaces the handshakes with a worker that is known to be down.
	retryEvery = time.Second
)

var (
	// ErrUnreachable means that the worker or its forwarder does not answer.
	ErrUnreachable = errors.New("the worker cannot be reached")
	// ErrUnconfirmed comes with ErrUnreachable when early bytes may have reached the app.
	ErrUnconfirmed = errors.New("the forwarder gave no status")

	errSilent = errors.New("it does not answer")
)

// A Refusal is a forwarder's reason not to open a tunnel. Nothing reached the app.
type Refusal preamble.Status

func (r Refusal) Error() string { return "the forwarder answered " + preamble.Status(r).String() }

// Config is what a Dialer needs.
type Config struct {
	Self *identity.Self
	Dial func(ctx context.Context, worker catalog.Node) (net.Conn, error)
	Node func(name string) (catalog.Node, error) // a current member
	Live func(name string) bool                  // gossip's opinion
	// Opened is told of each tunnel, and whether a spare connection served it.
	Opened func(warm bool)
	// Outdated is told when a forwarder wants its tunnels back. They are no longer [Conn.Current].
	Outdated func()
}

// A Dialer is safe for concurrent use.
type Dialer struct {
	cfg   Config
	began time.Time
	ctx   context.Context // of the background work
	stop  context.CancelFunc
	tasks sync.WaitGroup

	mu      sync.RWMutex // guards workers, and orders tasks.Go before tasks.Wait
	workers map[string]*worker
}

// NewDialer returns a Dialer, which must be closed.
func NewDialer(cfg Config) *Dialer {
	d := &Dialer{cfg: cfg, began: time.Now(), workers: make(map[string]*worker)}
	d.ctx, d.stop = context.WithCancel(context.Background())
	return d
}

// Close cuts every tunnel and waits for the background work.
func (d *Dialer) Close() {
	d.mu.Lock()
	d.stop()
	d.mu.Unlock()
	for _, w := range d.known() {
		w.stopRecycling()
	}
	d.tasks.Wait()
	for _, w := range d.known() {
		w.dismiss()
	}
}

// Open returns a tunnel that the app has accepted. The early bytes travel right
// behind the preamble; repeatable says that the app may be sent them twice.
func (d *Dialer) Open(ctx context.Context, route preamble.Route, early []byte, repeatable bool) (*Conn, error) {
	w, err := d.worker(route.Worker)
	if err != nil {
		return nil, err
	}
	defer w.keepWarm()
	route.Reuse = true
	t := w.takeSpare(&route)
	for try := 1; ; try++ {
		warm := t != nil
		if !warm {
			t, err = w.connect(ctx, maxSilence)
		}
		if t != nil {
			c := newConn(t)
			if err = c.open(ctx, route, early); err == nil {
				d.cfg.Opened(warm)
				return c, nil
			}
		}
		// A forwarder that hands over closes what has no preamble yet, and a new connection reaches its successor.
		closed := errors.Is(err, ErrUnreachable) && !errors.Is(err, errSilent) && !errors.Is(err, syscall.ECONNREFUSED)
		if !closed || try == maxTries || (errors.Is(err, ErrUnconfirmed) && !repeatable) {
			return nil, err
		}
		t = nil
	}
}

// open sends the preamble and reads the status. On an error the connection is closed.
func (c *Conn) open(ctx context.Context, route preamble.Route, early []byte) error {
	stop := context.AfterFunc(ctx, c.Abort)
	err := c.ask(route, early)
	if !stop() {
		return errors.Join(context.Cause(ctx), ErrUnconfirmed)
	}
	if err != nil {
		c.Abort()
	}
	return err
}

func (c *Conn) ask(route preamble.Route, early []byte) error {
	frame, err := c.transport.preambles.Append(nil, route, c.worker.d.cfg.Self.PrivateKey)
	if err != nil {
		return err
	}
	c.Expect()
	// The worker is alive, or Expect would have ended the wait sooner. So it is this
	// connection's path that is lost, and each of the others would cost a request as well.
	late := time.AfterFunc(preamble.MaxAnswerTime+maxSilence, func() {
		c.worker.outdate()
		c.abandon()
	})
	defer late.Stop()
	if _, err := c.Write(append(frame, early...)); err != nil {
		return unreachable(err)
	}
	status, err := preamble.ReadStatus(c)
	switch {
	case errors.Is(err, io.EOF), err != nil && len(early) == 0:
		// A forwarder relays only after its status, so a clean end before it proves that it did not.
		return unreachable(err)
	case err != nil:
		return fmt.Errorf("%w: %w", ErrUnconfirmed, unreachable(err))
	case status != preamble.OK:
		return Refusal(status)
	}
	return nil
}

func unreachable(err error) error {
	if errors.Is(err, ErrUnreachable) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrUnreachable, err)
}

// Check fails for a worker that gossip has lost, unless its forwarder proves to
// be there: gossip also loses a worker whose node service alone has stopped.
func (d *Dialer) Check(ctx context.Context, name string) error {
	if d.cfg.Live(name) {
		return nil
	}
	w, err := d.worker(name)
	if err != nil {
		return err
	}
	switch w.state() {
	case vouched:
		return nil
	case silent:
		w.probe(retryEvery)
		return unreachable(errSilent)
	}
	p := w.probe(0)
	grace := time.NewTimer(gossipGrace - (d.now() - p.began))
	defer grace.Stop()
	select {
	case <-p.done:
		return p.err
	case <-grace.C:
		if d.now()-w.lastHeard() < suspectAfter {
			return nil
		}
		return unreachable(errSilent)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Suspect reports, without waiting, whether a worker is probably down.
func (d *Dialer) Suspect(name string) bool {
	w, err := d.worker(name)
	if err != nil {
		return true
	}
	if state := w.state(); state == vouched || (state == presumed && d.cfg.Live(name)) {
		return false
	}
	w.probe(retryEvery)
	return true
}

// Reaches reports whether a worker's forwarder completes a handshake.
func (d *Dialer) Reaches(ctx context.Context, node catalog.Node) bool {
	w, err := d.worker(node.Name)
	if err != nil {
		return false
	}
	p := w.probe(retryEvery)
	select {
	case <-p.done:
		return p.err == nil
	case <-ctx.Done():
		return false
	}
}

// LivenessChanged looks at the workers about which gossip has changed its mind.
func (d *Dialer) LivenessChanged() {
	for _, w := range d.known() {
		w.setLive(d.cfg.Live(w.name))
	}
}

// NodesChanged cuts the tunnels to workers that have left the mesh, and forgets
// what it knew of those that have a new address.
func (d *Dialer) NodesChanged() {
	for _, w := range d.known() {
		node, err := d.cfg.Node(w.name)
		switch {
		case errors.Is(err, catalog.ErrNotFound), err == nil && node.Key != w.key:
			d.mu.Lock()
			delete(d.workers, w.name)
			d.mu.Unlock()
			w.dismiss()
		case err == nil:
			w.setNode(node)
		}
	}
}

func (d *Dialer) known() []*worker {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return slices.Collect(maps.Values(d.workers))
}

func (d *Dialer) worker(name string) (*worker, error) {
	d.mu.RLock()
	w := d.workers[name]
	d.mu.RUnlock()
	if w != nil {
		return w, nil
	}
	node, err := d.cfg.Node(name)
	if err != nil || !node.Roles.Has(identity.Worker) {
		return nil, unreachable(errors.New("no worker of that name is in the mesh"))
	}
	live := d.cfg.Live(name)
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.workers[name] == nil {
		d.workers[name] = newWorker(d, node, live)
	}
	return d.workers[name], nil
}

// spawn runs background work, unless the Dialer is closed.
func (d *Dialer) spawn(task func()) bool {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if d.ctx.Err() != nil {
		return false
	}
	d.tasks.Go(task)
	return true
}

// now is a monotonic clock that fits an atomic.
func (d *Dialer) now() time.Duration { return time.Since(d.began) }

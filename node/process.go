package node

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/backhaul"
	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/logqueue"
	"github.com/sandmesh/sandmesh/internal/typed"
	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/node/internal/handover"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
	"github.com/sandmesh/sandmesh/node/internal/probe"
)

// allServices is in the order of starting. They stop in reverse, so that the
// node is there to take the forwarder's last counts.
var allServices = []string{ipc.Node, ipc.Backhaul, ipc.Forwarder, ipc.Egress, ipc.Edge}

// overlaps reports whether two processes may run a service at once, in a handover.
func overlaps(service string) bool {
	return service == ipc.Edge || service == ipc.Forwarder || service == ipc.Egress
}

func only(name string) func(string) bool { return func(service string) bool { return service == name } }

func every(string) bool { return true }

// A process is the services that run together. One goroutine drives it.
type process struct {
	Options
	dir      datadir.Dir
	self     *identity.Self
	config   *config.Config
	inputs   inputs
	handover *handover.Process

	hostNet    bool // Network is the host's
	ownProcess bool // nothing else runs in this process

	// Both are nil if the caller gave a log. A reader of stderr that stalls must stop no service.
	stderr   *logqueue.Writer
	logDrops prometheus.Counter

	reader  *catalog.Reader
	overlay *backhaul.Backhaul
	bound   struct{ gossip, peer, backhaul, forwarder, https, outbound uint16 } // the ports opened, for where the config says 0
	running map[string]*service

	reloadFailure atomic.Pointer[string] // why the last handover failed; the services' statuses read it

	damaged wait.Signal     // the node service stopped for a lost or corrupt catalog
	failed  context.Context // ends, with the cause, when a service does
	fail    context.CancelCauseFunc
}

// A service is one of the five, opened and perhaps running.
type service struct {
	name    string
	log     *slog.Logger
	metrics *prometheus.Registry
	ipc     *ipc.Client // nil for node

	lock    *os.File
	probe   net.Listener  // nil for node
	routes  http.ServeMux // of the probe
	closers []io.Closer
	bound   map[string]string // listeners' addresses, by config key

	// Set by the function that opens it. The last two may be nil.
	run      func(context.Context) error
	status   func() client.Service
	withdraw func(context.Context)
	drain    func(context.Context) error

	stop func() // nil until it runs
}

func newProcess(options Options, h *handover.Process) (*process, error) {
	p := &process{Options: options, handover: h, hostNet: options.Network == nil, running: map[string]*service{}}
	p.Network = networkOr(p.Network)
	if p.Now == nil {
		p.Now = time.Now
	}
	var err error
	if p.dir, p.self, p.config, err = load(p.Dir, p.Environ); err != nil {
		return nil, err
	}
	if err := options.checkOutbound(p.self.Roles, p.config); err != nil {
		return nil, err
	}
	if p.Services, err = choose(p.Services, p.self.Roles, p.config); err != nil {
		return nil, err
	}
	if p.inputs, err = readInputs(p.dir, p.self.Roles, p.config, p.Services); err != nil {
		return nil, err
	}
	if p.Log == nil {
		p.logDrops = prometheus.NewCounter(prometheus.CounterOpts{
			Name: "sandmesh_log_dropped_lines_total", Help: "Lines of the process's log that stderr did not take.",
		})
		p.stderr = logqueue.New(os.Stderr, func(lines int) { p.logDrops.Add(float64(lines)) })
		p.Log = newLogger(p.config, p.stderr)
	}
	p.reader = catalog.OpenReader(p.dir.Path(datadir.CatalogFile))
	p.reader.LogTo(p.Log)
	p.damaged = wait.NewSignal()
	p.failed, p.fail = context.WithCancelCause(context.Background())
	return p, nil
}

func newLogger(c *config.Config, to io.Writer) *slog.Logger {
	var level slog.Level
	_ = level.UnmarshalText([]byte(c.Log.Level)) // the config admits only slog's names
	if c.Log.Format == "json" {
		return slog.New(slog.NewJSONHandler(to, &slog.HandlerOptions{Level: level}))
	}
	return slog.New(slog.NewTextHandler(to, &slog.HandlerOptions{Level: level}))
}

// ErrUnknownService means that a name is none of the five services.
var ErrUnknownService = errors.New("unknown service")

// ErrNotNeeded means that the node's roles and config have no use for a service.
var ErrNotNeeded = errors.New("not needed")

// Check returns what [Run] would say of the directory, the config, the files that it names and the services, and starts nothing.
func Check(options Options) error {
	dir, self, c, err := load(options.Dir, options.Environ)
	if err != nil {
		return err
	}
	if err := options.checkOutbound(self.Roles, c); err != nil {
		return err
	}
	services, err := choose(options.Services, self.Roles, c)
	if err != nil {
		return err
	}
	_, err = readInputs(dir, self.Roles, c, services)
	if slices.Contains(services, ipc.Egress) {
		err = errors.Join(err, checkEgress(c, options.Network == nil))
	}
	return err
}

// choose returns the services to run, in the order of starting.
func choose(named []string, roles identity.Roles, c *config.Config) ([]string, error) {
	needed := probe.Needed(roles, c)
	if len(named) == 0 {
		named = needed
	}
	for _, name := range named {
		if !slices.Contains(allServices, name) {
			guess, _ := typed.Nearest(strings.ToLower(name), allServices)
			return nil, fmt.Errorf("%w %q; did you mean %q?", ErrUnknownService, name, guess)
		}
		if name == ipc.Egress && !slices.Contains(needed, name) {
			return nil, fmt.Errorf("%s is %w except on a worker that has egress.networks set", name, ErrNotNeeded)
		}
		if !slices.Contains(needed, name) {
			return nil, fmt.Errorf("%s is %w on a node with roles %s and backhaul.mode %s: run %s",
				name, ErrNotNeeded, roles, c.Backhaul.Mode, strings.Join(needed, ", "))
		}
	}
	chosen := slices.DeleteFunc(slices.Clone(allServices), func(s string) bool { return !slices.Contains(named, s) })
	if len(chosen) == len(needed) {
		return chosen, nil
	}
	switch {
	case c.Backhaul.Mode == "netstack" && slices.Contains(needed, ipc.Backhaul):
		return nil, errors.New("backhaul.mode netstack keeps its network inside one process: use plain `sandmesh run`, or another mode")
	case slices.Contains(needed, ipc.Backhaul) && c.Backhaul.Port == 0, roles.Has(identity.Worker) && c.Forwarder.Port == 0,
		roles.Has(identity.Edge) && (strings.HasSuffix(c.Edge.HTTPS, ":0") || c.Edge.EgressPort == 0):
		return nil, errors.New("the node cannot announce a port 0 that another process opens: use plain `sandmesh run`, or fix the ports")
	}
	return chosen, nil
}

// start opens every service, and only then runs them, so that a failure leaves no client half served.
func (p *process) start(ctx context.Context) error {
	if p.handover.HasPredecessor() {
		// What can fail is tried while the old process still runs whole.
		if err := p.openAll(ctx, overlaps); err != nil {
			return err
		}
		if err := p.handover.AwaitTurn(); err != nil {
			return err
		}
		if err := p.resumeBackhaul(ctx); err != nil {
			return err
		}
	}
	if err := p.openAll(ctx, every); err != nil {
		return err
	}
	for _, name := range p.Services {
		if s := p.running[name]; s.stop == nil {
			p.launch(ctx, s)
		}
	}
	return nil
}

// resumeBackhaul ends the gap that a handover makes in the overlay, without waiting for the catalog to open.
func (p *process) resumeBackhaul(ctx context.Context) error {
	if err := p.openAll(ctx, only(ipc.Backhaul)); err != nil {
		return err
	}
	if s := p.running[ipc.Backhaul]; s != nil && s.stop == nil {
		p.launch(ctx, s)
	}
	return nil
}

func (p *process) openAll(ctx context.Context, wanted func(service string) bool) error {
	for _, name := range p.Services {
		if p.running[name] != nil || !wanted(name) {
			continue
		}
		s := &service{name: name, log: p.Log.With("service", name), metrics: prometheus.NewRegistry(), bound: map[string]string{}}
		p.running[name] = s
		if err := p.open(ctx, s); err != nil {
			if errors.Is(err, datadir.ErrLocked) {
				return err
			}
			return fmt.Errorf("start %s: %w", name, err)
		}
	}
	return nil
}

func (p *process) launch(ctx context.Context, s *service) {
	// The session outlasts the service, which may have a last word for the node.
	ipcCtx, cancelIPC := context.WithCancel(context.WithoutCancel(ctx))
	runCtx, cancel := context.WithCancel(ipcCtx)
	var tasks sync.WaitGroup
	tasks.Go(func() {
		defer cancelIPC()
		switch err := s.run(runCtx); {
		case runCtx.Err() != nil:
		case s.name == ipc.Node && errors.Is(err, catalog.ErrDamaged):
			s.log.Error("opening the catalog anew", "err", err)
			p.damaged.Raise()
		default:
			p.fail(fmt.Errorf("%s stopped: %w", s.name, err))
		}
	})
	if s.ipc != nil {
		tasks.Go(func() { s.ipc.Run(ipcCtx, s.name, s.log) })
		tasks.Go(func() { p.serveProbe(ipcCtx, s) })
	}
	s.stop = func() {
		cancel()
		tasks.Wait()
	}
}

// reloadError is why the last handover failed, or "".
func (p *process) reloadError() string {
	if reason := p.reloadFailure.Load(); reason != nil {
		return *reason
	}
	return ""
}

// restartNode leaves the other services, and their streams, alone.
func (p *process) restartNode(ctx context.Context) {
	p.stop(only(ipc.Node))
	if err := p.start(ctx); err != nil {
		p.fail(err)
	}
}

// Readiness is polled, as it is asked for only while starting.
const (
	firstReadyPoll = 10 * time.Millisecond
	lastReadyPoll  = time.Second
)

func (p *process) awaitReady(ctx context.Context) bool {
	for pause := firstReadyPoll; !p.ready(); pause = min(pause*3/2, lastReadyPoll) {
		select {
		case <-time.After(pause):
		case <-p.damaged:
			p.restartNode(ctx)
		case <-p.failed.Done():
			return false
		case <-ctx.Done():
			return false
		}
	}
	return true
}

func (p *process) ready() bool {
	for _, s := range p.running {
		if s.stop == nil || !s.status().Ready {
			return false
		}
	}
	return true
}

// stop ends the chosen services, and frees their sockets and locks.
func (p *process) stop(chosen func(service string) bool) {
	for _, name := range slices.Backward(allServices) {
		s := p.running[name]
		if s == nil || !chosen(name) {
			continue
		}
		if s.stop != nil {
			s.stop()
		}
		for _, closer := range slices.Backward(s.closers) {
			closer.Close()
		}
		s.release()
		delete(p.running, name)
	}
}

// release leaves the service's name in the data directory to the next process.
func (s *service) release() {
	if s.probe != nil {
		s.probe.Close()
	}
	if s.lock != nil {
		s.lock.Close()
	}
}

func (p *process) close() {
	p.stop(every)
	p.reader.Close()
	p.fail(nil)
	if p.stderr != nil {
		p.stderr.Close()
	}
}

package forwarder

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/netip"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/internal/vnet"
)

const patience = 2 * time.Minute

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(err error) { must(0, err) }

// A world is an edge's catalog and a worker's, whose writes the test carries by hand,
// and the worker's forwarder. The test plays the edge, the node and the apps.
type world struct {
	t             *testing.T
	authority     *identity.Authority
	edge, worker  *identity.Self
	written, seen *catalog.Store // the edge's and the worker's
	config        Config
	forwarder     *Forwarder
	stop          func()
	connect       func() net.Conn // to the forwarder
	dials         atomic.Int64
	nodeDown      atomic.Bool
	host          *vnet.Host // the worker's, in a virtual world

	mu      sync.Mutex
	reports []catalog.UsageReport
	wakes   []catalog.WakeRequest
}

func newWorld(t *testing.T) *world {
	w := &world{t: t, authority: must(identity.NewAuthority())}
	w.edge = w.enrol("edge", identity.Edge|identity.Control)
	w.worker = w.enrol("worker", identity.Worker)
	w.written, w.seen = w.openStore(w.edge, true), w.openStore(w.worker, true)
	w.config = Config{
		Self: w.worker, Reader: w.seen.Reader(), Signal: w.seen.Wait, Dir: t.TempDir(),
		Report: func(_ context.Context, r catalog.UsageReport) error {
			if w.nodeDown.Load() {
				return errors.New("node is down")
			}
			w.mu.Lock()
			defer w.mu.Unlock()
			w.reports = append(w.reports, r)
			return nil
		},
		Wake: func(_ context.Context, wake catalog.WakeRequest) error {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.wakes = append(w.wakes, wake)
			return nil
		},
	}
	return w
}

func (w *world) enrol(name string, roles identity.Roles) *identity.Self {
	return must(w.authority.Enrol(identity.Grant{Name: name, Roles: roles}))
}

func (w *world) openStore(self *identity.Self, ready bool) *catalog.Store {
	store := must(catalog.Open(catalog.Config{Path: filepath.Join(w.t.TempDir(), "catalog.db"), Self: self, Founder: ready, Volatile: true}))
	w.t.Cleanup(func() { store.Close() })
	return store
}

func (w *world) start() {
	w.config.Metrics = prometheus.NewRegistry()
	f := must(New(w.config))
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- f.Run(ctx) }()
	w.forwarder, w.stop = f, sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			w.t.Errorf("Run: %v", err)
		}
	})
	w.t.Cleanup(w.stop)
}

// virtually runs a test on virtual time and a virtual network, where no dial can leave the process.
// The worker is 10.0.0.1, and its sandboxes are in 10.8.0.0/24.
func virtually(t *testing.T, test func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		w, network := newWorld(t), vnet.New(1)
		w.host = network.Host(netip.MustParseAddr("10.0.0.1"))
		edge := network.Host(netip.MustParseAddr("10.0.0.2"))
		w.connect = func() net.Conn { return must(edge.DialContext(t.Context(), "tcp", "10.0.0.1:7443")) }
		w.config.Networks = []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("127.0.0.0/8")}
		w.config.OwnPorts = []uint16{7443}
		w.config.HostAddrs = func() ([]netip.Addr, error) { return []netip.Addr{w.host.Addr()}, nil }
		w.config.Dial = func(ctx context.Context, kind, addr string) (net.Conn, error) {
			w.dials.Add(1)
			return w.host.DialContext(ctx, kind, addr)
		}
		w.restart()
		test(t, w)
	})
}

// restart starts a virtual world's forwarder, after stopping the one before.
func (w *world) restart() {
	if w.stop != nil {
		w.stop()
	}
	w.config.Listener = must(w.host.Listen(w.t.Context(), "tcp", ":7443"))
	w.start()
	synctest.Wait()
}

// echoAt runs an app in a virtual world.
func (w *world) echoAt(addr string) {
	if at := netip.MustParseAddrPort(addr).Addr(); !at.IsLoopback() {
		w.host.AddLocal(at)
	}
	listener := must(w.host.Listen(w.t.Context(), "tcp", addr))
	w.t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
}

// write changes the edge's catalog only.
func (w *world) write(sql string, args ...any) {
	must(w.written.Exec(w.t.Context(), catalog.Statement{SQL: sql, Args: args}))
}

// deliver brings the worker up to date.
func (w *world) deliver() {
	for _, write := range w.written.Replica().Take() {
		must(w.seen.Replica().Apply(w.t.Context(), w.edge.Member, [][]byte{write.Data}))
	}
	if w.host != nil {
		synctest.Wait()
	}
}

func (w *world) change(sql string, args ...any) {
	w.write(sql, args...)
	w.deliver()
}

const insert = `INSERT INTO sandboxes (id, worker, target, ports) VALUES (?, 'worker', ?, ?)`

// publish puts a sandbox on port 3000 of a target, and returns the route to it.
func (w *world) publish(id, target string) preamble.Route {
	w.change(insert, id, target, "[3000]")
	return w.route(id, 3000)
}

func (w *world) route(id string, port uint16) preamble.Route {
	sandbox := must(w.written.Reader().Sandbox(id))
	options, _ := sandbox.Port(port)
	return preamble.NewRoute(sandbox, options)
}

// A client is the edge's end of a connection.
type client struct {
	*record.Conn
	w         *world
	binding   preamble.Binding
	preambles preamble.Sequence
}

func (w *world) clientTLS(as *identity.Self) *tls.Config { return as.PinnedTLS(w.worker.Key) }

func (w *world) handshake(as *identity.Self) *client {
	raw := w.connect()
	w.t.Cleanup(func() { raw.Close() })
	conn, state, err := record.Client(w.t.Context(), raw, w.clientTLS(as))
	check(err)
	binding := must(preamble.Bind(state))
	return &client{Conn: conn, w: w, binding: binding, preambles: preamble.NewSequence(binding)}
}

func (c *client) frame(r preamble.Route) []byte {
	return must(preamble.Append(nil, r, c.w.edge.PrivateKey, c.binding))
}

func (c *client) ask(frame []byte) preamble.Status {
	must(c.Write(frame))
	return must(preamble.ReadStatus(c))
}

func (w *world) ask(r preamble.Route) preamble.Status {
	c := w.handshake(w.edge)
	defer c.Close()
	return c.ask(c.frame(r))
}

func (w *world) open(r preamble.Route) *client {
	w.t.Helper()
	c := w.handshake(w.edge)
	if status := c.ask(c.frame(r)); status != preamble.OK {
		w.t.Fatalf("the tunnel to %s was refused: %s", r.Sandbox, status)
	}
	return c
}

func (c *client) wantEcho() {
	c.w.t.Helper()
	_, errWrite := c.Write([]byte("ping"))
	got := make([]byte, 4)
	if _, err := io.ReadFull(c, got); errWrite != nil || err != nil || string(got) != "ping" {
		c.w.t.Fatalf("the echo is %q: %v", got, errors.Join(errWrite, err))
	}
}

// wantCut checks, in a virtual world, that the tunnel has been cut already.
func (c *client) wantCut() {
	c.w.t.Helper()
	synctest.Wait()
	if c.Quiet() {
		c.w.t.Fatal("the tunnel is still open")
	}
	if _, err := io.ReadAll(c); err == nil {
		c.w.t.Fatal("the tunnel ended cleanly")
	}
}

func (w *world) eventually(what string, holds func() bool) {
	w.t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			w.t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// counted returns a counter, such as "refused_total", for one value of its label.
func (w *world) counted(name, label string) (total float64) {
	for _, family := range must(w.config.Metrics.(*prometheus.Registry).Gather()) {
		for _, m := range family.GetMetric() {
			if family.GetName() == "sandmesh_forwarder_"+name && (label == "" || m.GetLabel()[0].GetValue() == label) {
				total += m.GetCounter().GetValue()
			}
		}
	}
	return total
}

func (w *world) wantCounted(name, label string, want float64) {
	w.t.Helper()
	w.eventually(name+" "+label, func() bool { return w.counted(name, label) == want })
}

// usage adds up, as a node does, the latest totals of each counter.
func (w *world) usage(sandbox string) (total catalog.Usage) {
	w.mu.Lock()
	defer w.mu.Unlock()
	latest := map[uint64]catalog.Usage{}
	for _, report := range w.reports {
		for _, u := range report.Usage {
			if u.Sandbox == sandbox {
				latest[report.Counter] = u
			}
		}
	}
	for _, u := range latest {
		total.BytesIn, total.BytesOut = total.BytesIn+u.BytesIn, total.BytesOut+u.BytesOut
		if u.LastActive.After(total.LastActive) {
			total.LastActive = u.LastActive
		}
	}
	return total
}

func (w *world) takeReports() (reports []catalog.UsageReport) {
	w.mu.Lock()
	defer w.mu.Unlock()
	reports, w.reports = w.reports, nil
	return reports
}

func (w *world) takeWakeRequests() (wakes []catalog.WakeRequest) {
	w.mu.Lock()
	defer w.mu.Unlock()
	wakes, w.wakes = w.wakes, nil
	return wakes
}

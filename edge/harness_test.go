package edge_test

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge"
	"github.com/sandmesh/sandmesh/edge/certadmin"
	"github.com/sandmesh/sandmesh/forwarder"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/policy"
	"github.com/sandmesh/sandmesh/internal/vnet"
)

const (
	testDomain = "mesh.test"
	// patience bounds every wait for something that should happen.
	patience = time.Minute
	// ages is longer than any timeout of the edge's.
	ages = 3 * time.Minute
)

// A mesh is a real edge and real forwarders on one real catalog. In place of gossip, the test says who is live.
type mesh struct {
	t           testing.TB
	net         *vnet.Net // nil on loopback
	hosts       int
	authority   *identity.Authority
	self        *identity.Self // the edge's
	store       *catalog.Store
	catalogFile string
	caPEM       []byte
	roots       *x509.CertPool
	node        *fakeNode
	feeds       []*feed

	edge    *testEdge
	worker  *testWorker // the first, named "w1"
	outside network.Network
	client  *http.Client // HTTP/1.1; it follows no redirect
	client2 *http.Client // HTTP/2
}

type testEdge struct {
	*edge.Edge
	addr        netip.Addr
	https, http string // listening addresses
	feed        *feed
	metrics     *prometheus.Registry
	accessLog   lockedBuffer
	stop        func()
}

type testWorker struct {
	m    *mesh
	self *identity.Self
	net  network.Network
	addr netip.Addr
	port uint16
	feed *feed
	*forwarder.Forwarder
	stop func()

	deaf  atomic.Bool  // its apps neither accept nor refuse
	dials atomic.Int32 // of apps
}

// An option changes the edge's configuration before it starts.
type option func(*mesh, *edge.Config)

// onLoopback starts a mesh on real sockets and the real clock.
func onLoopback(t testing.TB, options ...option) *mesh { return startMesh(t, nil, options) }

// simulate runs a story on a virtual network and clock.
func simulate(t *testing.T, story func(t *testing.T, m *mesh), options ...option) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { story(t, startMesh(t, vnet.New(1), options)) })
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (m *mesh) ok(err error) {
	m.t.Helper()
	if err != nil {
		m.t.Fatal(err)
	}
}

func startMesh(t testing.TB, virtual *vnet.Net, options []option) *mesh {
	t.Helper()
	m := &mesh{t: t, net: virtual, authority: must(identity.NewAuthority()), roots: x509.NewCertPool()}
	m.self = must(m.authority.Enrol(identity.Grant{Name: "e1", Roles: identity.Control | identity.Edge}))
	m.store = m.openStore(m.self)
	m.node = &fakeNode{store: m.store, dead: map[string]bool{}, rtt: map[string]time.Duration{}, changed: make(chan struct{}, 1)}
	records, caPEM, err := certadmin.FoundingSecrets(m.self, time.Now())
	m.ok(err)
	for _, record := range records {
		m.ok(m.store.PutRecord(t.Context(), record))
	}
	m.caPEM = caPEM
	m.roots.AppendCertsFromPEM(caPEM)
	m.ok(m.store.RaiseLevel(t.Context()))
	m.sql("INSERT INTO domains (name) VALUES (?)", testDomain)

	m.outside, _ = m.newHost()
	m.worker = m.addWorker("w1", "ams")
	m.edge = m.startEdge(options...)
	m.client, m.client2 = m.newClient(false), m.newClient(true)
	return m
}

func (m *mesh) openStore(self *identity.Self) *catalog.Store {
	file := filepath.Join(m.t.TempDir(), "catalog.db")
	m.catalogFile = cmp.Or(m.catalogFile, file)
	store := must(catalog.Open(catalog.Config{Path: file, Self: self, Founder: true, Volatile: true}))
	m.t.Cleanup(func() { store.Close() })
	return store
}

func (m *mesh) newHost() (network.Network, netip.Addr) {
	if m.net == nil {
		return new(network.System), netip.MustParseAddr("127.0.0.1")
	}
	m.hosts++
	addr := netip.AddrFrom4([4]byte{10, 0, 0, byte(m.hosts)})
	return m.net.Host(addr), addr
}

func (m *mesh) listen(on network.Network, addr netip.Addr, port uint16) (net.Listener, uint16) {
	l := must(on.Listen(m.t.Context(), "tcp", netip.AddrPortFrom(addr, port).String()))
	m.t.Cleanup(func() { l.Close() })
	return l, l.Addr().(*net.TCPAddr).AddrPort().Port()
}

// run runs a service until the test ends or stop is called.
func (m *mesh) run(f *feed, service func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- service(ctx) }()
	stop = sync.OnceFunc(func() {
		f.acted.Store(1 << 62)
		cancel()
		if err := <-ended; err != nil {
			m.t.Errorf("Run: %v", err)
		}
	})
	m.t.Cleanup(stop)
	m.feeds = append(m.feeds, f)
	m.settle()
	return stop
}

func (m *mesh) startEdge(options ...option) *testEdge {
	host, addr := m.newHost()
	e := &testEdge{addr: addr, feed: &feed{store: m.store}, metrics: prometheus.NewRegistry()}
	cfg := edge.Config{
		Self: m.self, Reader: m.store.Reader(), Signal: e.feed.signal, Node: m.node, Metrics: e.metrics, AccessLog: &e.accessLog,
		Dial: func(ctx context.Context, worker catalog.Node) (net.Conn, error) {
			return host.DialContext(ctx, "tcp", netip.AddrPortFrom(worker.Advertise, worker.ForwarderPort).String())
		},
	}
	var port uint16
	cfg.HTTPS, port = m.listen(host, addr, 0)
	cfg.HTTP, _ = m.listen(host, addr, 0)
	var egressPort uint16
	cfg.Egress.Listener, egressPort = m.listen(host, addr, 0)
	cfg.Egress.Dial = host.DialContext
	m.ok(m.store.SetNodeInfo(m.t.Context(), catalog.NodeInfo{Region: "ams", Advertise: addr, HTTPSPort: port, EgressPort: egressPort, PublicIPs: []netip.Addr{addr}}))
	for _, change := range options {
		change(m, &cfg)
	}
	e.https, e.http = cfg.HTTPS.Addr().String(), cfg.HTTP.Addr().String()
	e.Edge = must(edge.New(cfg))
	e.stop = m.run(e.feed, e.Run)
	return e
}

func (m *mesh) addWorker(name, region string) *testWorker {
	w := &testWorker{m: m, self: must(m.authority.Enrol(identity.Grant{Name: name, Roles: identity.Worker}))}
	w.net, w.addr = m.newHost()
	w.start()
	// A node signs its own row, so the worker needs a store for a moment.
	own := m.openStore(w.self)
	governed := policy.Worker{Networks: []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")}}
	m.ok(own.SetNodeInfo(m.t.Context(), catalog.NodeInfo{Region: region, Advertise: w.addr, BackhaulMode: "direct", ForwarderPort: w.port, Egress: governed}))
	for _, write := range own.Replica().Take() {
		must(m.store.Replica().Apply(m.t.Context(), w.self.Member, [][]byte{write.Data}))
	}
	own.Close()
	m.settle()
	return w
}

// start runs the worker's forwarder, on the port that it had before if it had one.
func (w *testWorker) start() {
	m := w.m
	w.feed = &feed{store: m.store}
	var l net.Listener
	l, w.port = m.listen(w.net, w.addr, w.port)
	w.Forwarder = must(forwarder.New(forwarder.Config{
		Self: w.self, Reader: m.store.Reader(), Signal: w.feed.signal, Listener: l, Dial: w.dialApp,
		Networks:  []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("::1/128")},
		HostAddrs: func() ([]netip.Addr, error) { return []netip.Addr{w.addr}, nil },
	}))
	w.stop = m.run(w.feed, w.Run)
}

func (w *testWorker) dialApp(ctx context.Context, kind, addr string) (net.Conn, error) {
	w.dials.Add(1)
	if w.deaf.Load() {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return w.net.DialContext(ctx, kind, addr)
}

var loopback = netip.MustParseAddr("127.0.0.1")

// serve starts an app on the worker's loopback that speaks HTTP/1.1 and h2c, and returns its port.
func (w *testWorker) serve(handler http.HandlerFunc) uint16 {
	l, port := w.m.listen(w.net, loopback, 0)
	w.serveOn(l, &http.Server{Handler: handler})
	return port
}

func (w *testWorker) serveOn(l net.Listener, server *http.Server) {
	server.Protocols = new(http.Protocols)
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(l) })
	w.m.t.Cleanup(func() { server.Close(); serving.Wait() })
}

// serveConns starts an app that is given each connection, and returns its port.
func (w *testWorker) serveConns(handle func(net.Conn)) uint16 {
	l, port := w.m.listen(w.net, loopback, 0)
	ctx := w.m.t.Context()
	var serving sync.WaitGroup
	serving.Go(func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			serving.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(ctx, func() { conn.Close() })()
				handle(conn)
			})
		}
	})
	w.m.t.Cleanup(func() { l.Close(); serving.Wait() })
	return port
}

// A feed is one service's view of the change feed, which a test can hold back.
type feed struct {
	store *catalog.Store
	acted atomic.Int64
	gate  atomic.Pointer[chan struct{}]
}

func (f *feed) signal(ctx context.Context, cursor int64) {
	if cursor > f.acted.Load() {
		f.acted.Store(cursor)
	}
	f.store.Wait(ctx, cursor)
	if gate := f.gate.Load(); gate != nil {
		select {
		case <-*gate:
		case <-ctx.Done():
		}
	}
}

// lag keeps changes from the service, which goes on with what it has cached, until catchUp is called.
func (f *feed) lag() (catchUp func()) {
	gate := make(chan struct{})
	f.gate.Store(&gate)
	return func() { f.gate.Store(nil); close(gate) }
}

// settle waits until every service that does not lag has acted on all changes.
func (m *mesh) settle() {
	m.t.Helper()
	cursor := m.store.Cursor()
	m.eventually("the services have followed the catalog", func() bool {
		return !slices.ContainsFunc(m.feeds, func(f *feed) bool { return f.gate.Load() == nil && f.acted.Load() < cursor })
	})
}

func (m *mesh) eventually(what string, holds func() bool) {
	m.t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			m.t.Fatalf("waited in vain until %s", what)
		}
	}
}

// sql writes to the catalog, and returns once the services have acted on it.
func (m *mesh) sql(statement string, args ...any) {
	m.t.Helper()
	_, err := m.store.Exec(context.Background(), catalog.Statement{SQL: statement, Args: args})
	m.ok(err)
	m.settle()
}

// A row holds columns of the sandboxes table.
type row map[string]any

// publish writes a sandbox. Unless the rows say otherwise it is public, on the
// first worker's loopback, and its port 80 leads to the app's port.
func (m *mesh) publish(id string, app uint16, rows ...row) {
	m.t.Helper()
	all := row{"id": id, "worker": "w1", "target": "127.0.0.1", "access": "public", "ports": ports(app, "")}
	for _, r := range rows {
		maps.Copy(all, r)
	}
	names := slices.Sorted(maps.Keys(all))
	var values []any
	for _, name := range names {
		values = append(values, all[name])
	}
	m.sql(fmt.Sprintf("REPLACE INTO sandboxes (%s) VALUES (?%s)", strings.Join(names, ", "), strings.Repeat(", ?", len(names)-1)), values...)
}

// ports spells a list of one port, 80, with further JSON fields if any.
func ports(app uint16, fields string) string {
	if fields != "" {
		fields = ", " + fields
	}
	return fmt.Sprintf(`[{"port": 80, "target_port": %d%s}]`, app, fields)
}

func private(token string) row { return row{"access": "private", "token_sha256": hash(token)} }

func hash(token string) string {
	sum := sha256.Sum256([]byte(token))
	return hex.EncodeToString(sum[:])
}

// link lets a token in at port 80 of a sandbox.
func (m *mesh) link(token, id string, ttl time.Duration) {
	m.t.Helper()
	m.sql("INSERT INTO links (token_sha256, sandbox, port, expires) VALUES (?, ?, 80, ?)", hash(token), id, time.Now().Add(ttl).UnixMilli())
}

// hostOf and urlOf name port 80 of a sandbox, an app or a link.
func hostOf(name string) string { return "80-" + name + "." + testDomain }
func urlOf(name string) string  { return "https://" + hostOf(name) }

// says is an app that always answers with the same text.
func says(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, text) }
}

// metric sums the edge's series of a name, of those with the label value if one is given.
func (e *testEdge) metric(name, label string) (sum float64) {
	for _, family := range must(e.metrics.Gather()) {
		for _, series := range family.GetMetric() {
			if family.GetName() == "sandmesh_edge_"+name && (label == "" || series.GetLabel()[0].GetValue() == label) {
				sum += series.GetCounter().GetValue() + series.GetGauge().GetValue()
			}
		}
	}
	return sum
}

type lockedBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

// delay sets the one-way delay between all hosts but the client's, which is next to every edge.
func (m *mesh) delay(d time.Duration) {
	outside := netip.MustParseAddr("10.0.0.1")
	m.net.SetLinks(func(from, to netip.Addr) vnet.Link {
		if from == outside || to == outside || from == to {
			return vnet.Link{}
		}
		return vnet.Link{Delay: d}
	})
}

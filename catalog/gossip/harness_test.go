package gossip

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/vnet"
)

// oneWay is the delay between any two nodes of a test.
const oneWay = 40 * time.Millisecond

// A world is a mesh of real stores on a virtual network.
type world struct {
	t      *testing.T
	net    *vnet.Net
	ca     *identity.Authority
	proofs *catalog.ProofCache
	nodes  []*node // the founder first
	hosts  *int    // addresses given out
}

type node struct {
	w    *world
	self *identity.Self
	dir  string
	addr netip.Addr
	skew time.Duration
	tune func(*Config)

	ended chan error // if set, takes what Run returns

	// These belong to one boot.
	*Node
	replica *catalog.Replica
	db      *catalog.Store
	metered *prometheus.Registry
	halt    func() // nil while the node is down
}

// inWorld runs a story on virtual time, in a mesh that has formed. A node's name
// gives its roles: the first is also a control node, one with "edge" in its name
// an edge, any other a worker, and one that ends in "-ro" is read-only.
// One that begins with "nat" is outbound-only.
func inWorld(t *testing.T, names string, story func(w *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, net: vnet.New(1), hosts: new(int)}
		w.net.SetLink(vnet.Link{Delay: oneWay})
		defer w.found(names)()
		story(w)
	})
}

// found forms the mesh, and returns the function that ends it.
func (w *world) found(names string) func() {
	w.ca, w.proofs = must(identity.NewAuthority()), catalog.NewProofCache()
	end := func() {
		for _, n := range w.nodes {
			n.stop()
		}
	}
	formed := false
	defer func() {
		if !formed {
			end()
		}
	}()
	for name := range strings.FieldsSeq(names) {
		w.enrol(name).start()
	}
	w.converge(30 * time.Second)
	time.Sleep(10 * time.Second) // until nobody is live on trust alone
	w.within(30*time.Second, "all are live", w.allLive)
	formed = true
	return end
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func (w *world) check(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) freshAddr() netip.Addr {
	*w.hosts++
	return netip.AddrFrom4([4]byte{10, 0, byte(*w.hosts >> 8), byte(*w.hosts)})
}

func (w *world) enrol(name string) *node {
	grant := identity.Grant{Name: name, Roles: identity.Worker, ReadOnly: strings.HasSuffix(name, "-ro")}
	if strings.Contains(name, "edge") {
		grant.Roles = identity.Edge
	}
	if len(w.nodes) == 0 {
		grant.Roles |= identity.Control
	}
	n := &node{w: w, self: must(w.ca.Enrol(grant)), dir: w.t.TempDir(), addr: w.freshAddr()}
	w.nodes = append(w.nodes, n)
	return n
}

func (w *world) node(name string) *node {
	return w.nodes[slices.IndexFunc(w.nodes, func(n *node) bool { return n.self.Name == name })]
}

func (n *node) dbPath() string { return filepath.Join(n.dir, "catalog.db") }

// start boots the node. Only its first boot is told where the founder is.
func (n *node) start() *node {
	w, first := n.w, n.db == nil
	w.t.Helper()
	log := slog.New(slog.DiscardHandler)
	if os.Getenv("SANDMESH_TEST_LOG") != "" {
		log = slog.New(slog.NewTextHandler(w.t.Output(), &slog.HandlerOptions{Level: slog.LevelDebug})).With("node", n.self.Name)
	}
	now := func() time.Time { return time.Now().Add(n.skew) }
	n.db = must(catalog.Open(catalog.Config{
		Path: n.dbPath(), Self: n.self, Log: log, Volatile: true, Proofs: w.proofs, Founder: first && n == w.nodes[0],
		Now: now,
	}))
	n.metered = prometheus.NewRegistry()
	host := w.net.Host(n.addr)
	cfg := Config{
		Self: n.self, Store: n.db, Dir: n.dir, Network: host, Log: log, Metrics: n.metered, Now: now,
		Advertise: n.addr, GossipPort: 7946, PeerPort: 7947,
	}
	if first && n != w.nodes[0] {
		cfg.Seeds = []netip.AddrPort{netip.AddrPortFrom(w.nodes[0].addr, 7947)}
	}
	info := catalog.NodeInfo{Region: "test", Advertise: n.addr, GossipPort: 7946, PeerPort: 7947, BackhaulMode: "direct", ForwarderPort: 7443, Level: catalog.TopLevel}
	if strings.HasPrefix(n.self.Name, "nat") {
		cfg.OutboundOnly, cfg.Advertise = true, netip.Addr{}
		info.OutboundOnly, info.Advertise, info.GossipPort, info.PeerPort = true, netip.Addr{}, 0, 0
	}
	if n.tune != nil {
		n.tune(&cfg)
	}
	n.Node, n.replica = must(New(cfg)), n.db.Replica()
	n.Calls.Handle("echo", 8, echo)

	ctx, cancel := context.WithCancel(context.Background())
	var services errgroup.Group
	services.Go(func() error { return n.db.Run(ctx) })
	err := n.db.SetNodeInfo(ctx, info)
	services.Go(func() error {
		if n.ended == nil {
			return n.Run(ctx)
		}
		n.ended <- n.Run(ctx)
		return nil
	})
	n.halt = func() {
		host.Kill()
		cancel()
		if err := errors.Join(services.Wait(), n.db.Close()); err != nil && !errors.Is(err, context.Canceled) {
			w.t.Errorf("%s: %v", n.self.Name, err)
		}
	}
	if !errors.Is(err, catalog.ErrRemoved) {
		w.check(err)
	}
	return n
}

func (n *node) Live(name string) bool { return n.Members.Live(name) }

// stop cuts the node's power.
func (n *node) stop() {
	if n.halt != nil {
		n.halt()
		n.halt = nil
	}
}

func (n *node) restore(backup string) {
	must(catalog.Restore(n.dbPath(), backup, n.self, false))
}

func (n *node) loseCatalog() {
	for _, path := range must(filepath.Glob(n.dbPath() + "*")) {
		n.w.check(os.Remove(path))
	}
}

func (w *world) up() []*node {
	return slices.DeleteFunc(slices.Clone(w.nodes), func(n *node) bool { return n.halt == nil })
}

func (w *world) addrs(names string) (addrs []netip.Addr) {
	for name := range strings.FieldsSeq(names) {
		addrs = append(addrs, w.node(name).addr)
	}
	return addrs
}

func (w *world) partition(one, other string) { w.net.Partition(w.addrs(one), w.addrs(other)) }

// within fails the test unless done comes true in time, and returns how long it took.
func (w *world) within(limit time.Duration, what string, done func() bool) time.Duration {
	w.t.Helper()
	start := time.Now()
	for synctest.Wait(); !done(); synctest.Wait() {
		if time.Since(start) >= limit {
			w.t.Fatalf("not within %s: %s", limit, what)
		}
		time.Sleep(min(limit/20, 100*time.Millisecond))
	}
	return time.Since(start)
}

func (w *world) allLive() bool {
	return !slices.ContainsFunc(w.up(), func(n *node) bool { s := n.Status(); return s.Live != s.Members })
}

// converge waits until the running nodes hold the same writes, and checks that they show the same rows.
func (w *world) converge(limit time.Duration) {
	w.t.Helper()
	up := w.up()
	w.within(limit, "all nodes agree", func() bool {
		return !slices.ContainsFunc(up, func(n *node) bool { return !n.db.Ready() || n.replica.Digest() != up[0].replica.Digest() })
	})
	const rows = "SELECT * FROM sandboxes ORDER BY id"
	want := up[0].query(rows)
	for _, n := range up[1:] {
		if got := n.query(rows); got != want {
			w.t.Fatalf("%s holds %.500s\nbut %s holds %.500s", n.self.Name, got, up[0].self.Name, want)
		}
	}
}

func (n *node) exec(sql string, args ...any) catalog.Result {
	n.w.t.Helper()
	result, err := n.db.Exec(context.Background(), catalog.Statement{SQL: sql, Args: args})
	n.w.check(err)
	return result
}

func (n *node) query(sql string) string {
	n.w.t.Helper()
	return fmt.Sprint(n.exec(sql).Answers[0].Rows)
}

func (n *node) publish(id string) catalog.Result {
	n.w.t.Helper()
	return n.exec("REPLACE INTO sandboxes (id, worker, target, ports, access) VALUES (?, ?, '10.8.0.2', '[80]', 'public')", id, n.self.Name)
}

// publishMany writes rows in one transaction.
func (n *node) publishMany(prefix string, count int) {
	n.w.t.Helper()
	n.exec(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)
		INSERT INTO sandboxes (id, worker, target, labels) SELECT ? || i, ?, '10.8.0.2', json_object('pad', hex(zeroblob(500))) FROM n`,
		count, prefix, n.self.Name)
}

func (n *node) unpublish(id string) {
	n.w.t.Helper()
	n.exec("DELETE FROM sandboxes WHERE id = ?", id)
}

// sandbox returns the row as the node's edge would read it, or nil.
func (n *node) sandbox(id string) *catalog.Sandbox {
	n.w.t.Helper()
	s, err := n.db.Reader().Sandbox(id)
	if errors.Is(err, catalog.ErrNotFound) {
		return nil
	}
	n.w.check(err)
	return s
}

func (w *world) everywhere(id string) func() bool {
	return func() bool { return !slices.ContainsFunc(w.up(), func(n *node) bool { return n.sandbox(id) == nil }) }
}

func (w *world) wantAbsent(id string) {
	w.t.Helper()
	for _, n := range w.up() {
		if n.sandbox(id) != nil {
			w.t.Errorf("%s holds %s", n.self.Name, id)
		}
	}
}

// counted sums a metric over the series that have all the given label values.
func (n *node) counted(name string, labels ...string) (sum int) {
	for _, family := range must(n.metered.Gather()) {
		for _, series := range family.GetMetric() {
			matches := 0
			for _, label := range series.GetLabel() {
				if slices.Contains(labels, label.GetValue()) {
					matches++
				}
			}
			if family.GetName() == "sandmesh_gossip_"+name && matches == len(labels) {
				sum += int(series.GetCounter().GetValue() + series.GetGauge().GetValue())
			}
		}
	}
	return sum
}

func (w *world) counted(name string, labels ...string) (sum int) {
	for _, n := range w.up() {
		sum += n.counted(name, labels...)
	}
	return sum
}

// traffic returns the bytes that all nodes have sent.
func (w *world) traffic() (sent int64) {
	for _, n := range w.nodes {
		sent += w.net.Traffic(n.addr).Sent
	}
	return sent
}

func (n *node) hasTombstones() bool { return must(n.replica.Tombstones(context.Background())) }

func (w *world) collected() bool { return !slices.ContainsFunc(w.up(), (*node).hasTombstones) }

package backhaul

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	patience      = time.Minute
	forwarderPort = 7443
)

var localhost = netip.MustParseAddr("127.0.0.1")

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(err error) { must(0, err) }

// A mesh is nodes that all read one catalog, as if gossip took no time.
type mesh struct {
	t         *testing.T
	authority *identity.Authority
	catalog   *catalog.Store
}

type node struct {
	*Backhaul
	mesh *mesh
	self *identity.Self
	own  *catalog.Store // signs its row
	stop func()
}

func newMesh(t *testing.T) *mesh {
	m := &mesh{t: t, authority: must(identity.NewAuthority())}
	m.catalog = m.enrol("control", identity.Control).own
	return m
}

func (m *mesh) enrol(name string, roles identity.Roles) *node {
	self := must(m.authority.Enrol(identity.Grant{Name: name, Roles: roles}))
	own := must(catalog.Open(catalog.Config{Path: filepath.Join(m.t.TempDir(), "catalog.db"), Self: self, Founder: true, Volatile: true}))
	m.t.Cleanup(func() { own.Close() })
	return &node{mesh: m, self: self, own: own}
}

// start runs the node's backhaul, and announces it at config.Bind.
func (n *node) start(config Config) *node {
	config.Self, config.Reader, config.Signal = n.self, n.mesh.catalog.Reader(), n.mesh.catalog.Wait
	b := must(New(config))
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := b.Run(ctx); err != nil {
			n.mesh.t.Errorf("Run on %s: %v", n.self.Name, err)
		}
	})
	n.Backhaul, n.stop = b, func() { cancel(); running.Wait(); b.Close() }
	n.mesh.t.Cleanup(n.stop)
	n.mesh.eventually(n.self.Name+" to be ready", func() bool { return b.Status().Ready })

	_, key := n.self.WireGuard()
	n.announce(catalog.NodeInfo{
		Advertise: config.Bind, BackhaulMode: string(config.Mode), BackhaulPort: b.Port(), WireGuardKey: key, ForwarderPort: forwarderPort,
	})
	return n
}

func (n *node) announce(info catalog.NodeInfo) {
	check(n.own.SetNodeInfo(n.mesh.t.Context(), info))
	for _, write := range n.own.Replica().Take() {
		must(n.mesh.catalog.Replica().Apply(n.mesh.t.Context(), n.self.Member, [][]byte{write.Data}))
	}
}

func (m *mesh) netstack(name string, roles identity.Roles) *node {
	return m.enrol(name, roles).start(Config{Mode: Netstack, Bind: localhost})
}

func (m *mesh) eventually(what string, holds func() bool) {
	m.t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			m.t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func (n *node) echo() *node {
	listener := must(n.Listen(n.mesh.t.Context(), forwarderPort))
	n.mesh.t.Cleanup(func() { listener.Close() })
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
	return n
}

// wantPeers waits until the node has a session with each of the named, and no other peer.
func (n *node) wantPeers(names string) {
	n.mesh.t.Helper()
	n.mesh.eventually(n.self.Name+" to have the peers "+names, func() bool {
		var got []string
		for _, p := range n.Status().Peers {
			got = append(got, p.Name)
			if !p.Connected(time.Now()) {
				return false
			}
		}
		return strings.Join(got, " ") == names
	})
}

func (n *node) dial(worker string) net.Conn {
	ctx, cancel := context.WithTimeout(n.mesh.t.Context(), patience)
	defer cancel()
	conn := must(n.Dial(ctx, must(n.mesh.catalog.Reader().Node(worker))))
	n.mesh.t.Cleanup(func() { conn.Close() })
	return conn
}

func wantEcho(t *testing.T, conn net.Conn) {
	t.Helper()
	sent, got := make([]byte, 200_000), make([]byte, 200_000)
	must(rand.NewChaCha8([32]byte{}).Read(sent))
	check(conn.SetDeadline(time.Now().Add(patience)))
	go func() { _, _ = conn.Write(sent) }()
	if _, err := io.ReadFull(conn, got); err != nil || !bytes.Equal(got, sent) {
		t.Fatalf("the echo differs: %v", err)
	}
}

func TestPeersFollowTheCatalog(t *testing.T) {
	m := newMesh(t)
	worker := m.netstack("worker", identity.Worker).echo()
	edge := m.netstack("edge", identity.Edge)
	edge.wantPeers("worker")
	stream := edge.dial("worker")
	wantEcho(t, stream)
	before := worker.Status().Peers[0]

	both := m.netstack("both", identity.Edge|identity.Worker).echo()
	m.netstack("other", identity.Worker)
	worker.wantPeers("both edge")
	edge.wantPeers("both other worker")
	wantEcho(t, both.dial("both"))
	wantEcho(t, both.dial("worker"))

	check(m.catalog.RemoveKey(t.Context(), "both", must(m.catalog.Reader().Node("both")).Key))
	worker.wantPeers("edge")
	edge.wantPeers("other worker")
	wantEcho(t, stream)
	if after := worker.Status().Peers[0]; after.Received <= before.Received || before.Received < 200_000 {
		t.Errorf("the edge's session was disturbed: %+v became %+v", before, after)
	}
}

func TestANodeReturnsAtANewAddress(t *testing.T) {
	m := newMesh(t)
	edge, worker := m.netstack("edge", identity.Edge), m.netstack("worker", identity.Worker)
	edge.wantPeers("worker")
	worker.stop()
	worker.start(Config{Mode: Netstack, Bind: localhost}).echo()
	m.eventually("the new endpoint", func() bool { return edge.Status().Peers[0].Endpoint.Port() == worker.Port() })
	wantEcho(t, edge.dial("worker"))
}

func TestANodeThatAnnouncesAnothersKeyBreaksNoSession(t *testing.T) {
	m := newMesh(t)
	edge, worker := m.netstack("edge", identity.Edge), m.netstack("worker", identity.Worker).echo()
	edge.wantPeers("worker")
	stream := edge.dial("worker")
	wantEcho(t, stream)
	before := edge.Status().Peers[0]

	_, key := worker.self.WireGuard()
	nowhere := must(net.ListenPacket("udp", "127.0.0.1:0"))
	defer nowhere.Close()
	for _, name := range []string{"a-liar", "z-liar"} { // before and behind the worker, in any order of names
		m.enrol(name, identity.Worker).announce(catalog.NodeInfo{
			Advertise: localhost, BackhaulPort: uint16(nowhere.LocalAddr().(*net.UDPAddr).Port), WireGuardKey: key,
		})
		m.eventually("the edge to hear of "+name, func() bool { return strings.Contains(edge.Status().Peers[0].Name, name) })
		if after := edge.Status().Peers[0]; after.Endpoint != before.Endpoint || after.Received < before.Received {
			t.Fatalf("the session was disturbed: %+v became %+v", before, after)
		}
		wantEcho(t, stream)
	}
}

func TestDirectModeIsOnlyForThoseWhoAskForIt(t *testing.T) {
	m := newMesh(t)
	direct := m.enrol("direct", identity.Edge|identity.Worker).start(Config{Mode: Direct, Bind: localhost})
	listener := must(direct.Listen(t.Context(), 0))
	defer listener.Close()
	row := must(m.catalog.Reader().Node("direct"))
	row.ForwarderPort = uint16(listener.Addr().(*net.TCPAddr).Port)
	must(direct.Dial(t.Context(), row)).Close()

	edge := m.netstack("edge", identity.Edge)
	if _, err := edge.Dial(t.Context(), row); err == nil || !strings.Contains(err.Error(), "backhaul.mode") || len(edge.Status().Peers) > 0 {
		t.Errorf("a WireGuard edge dialled a direct worker: %v", err)
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	running := newMesh(t).netstack("edge", identity.Edge)
	for want, config := range map[string]Config{
		"backhaul.mode": {Mode: "wireguard"},
		"backhaul.mtu":  {MTU: 1200},
		"backhaul.port": {Mode: Netstack, Bind: localhost, Port: running.Port()},
	} {
		config.Self = running.self
		if _, err := New(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("New = %v, which does not name %s", err, want)
		}
	}
}

func TestANetstackListenerActsAsTheKernels(t *testing.T) {
	n := newMesh(t).netstack("both", identity.Edge|identity.Worker)
	listener := must(n.Listen(t.Context(), forwarderPort))
	dialled, accepted := n.dial("both"), must(listener.Accept())
	check(accepted.(interface{ SetLinger(int) error }).SetLinger(0))
	accepted.Close()
	if _, err := io.ReadAll(dialled); err == nil {
		t.Error("a reset was read as a clean end")
	}
	time.AfterFunc(10*time.Millisecond, func() { listener.Close() })
	if _, err := listener.Accept(); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Accept on a closed listener = %v", err)
	}
}

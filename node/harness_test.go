package node_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/vnet"
	"github.com/sandmesh/sandmesh/node"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

const domain = "mesh.test"

// A mesh is whole nodes on a virtual network, in virtual time.
type mesh struct {
	t     *testing.T
	net   *vnet.Net
	hosts int
	log   lockedBuffer

	locate func(worker string) netip.Addr // lets an outbound-only worker run in direct mode; see [node.Options]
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

func newMesh(t *testing.T) *mesh {
	m := &mesh{t: t, net: vnet.New(1)}
	m.net.SetLink(vnet.Link{Delay: 10 * time.Millisecond})
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(m.log.String())
		}
		time.Sleep(5 * time.Minute) // for the network's last timers
	})
	return m
}

// inMesh tells a story that begins with one running control node, called home.
func inMesh(t *testing.T, roles string, story func(t *testing.T, m *mesh, home *member), set ...string) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		m := newMesh(t)
		home := m.newMember("home", set...)
		_, err := node.Init(t.Context(), node.InitOptions{Setup: home.Setup, Roles: roles, Domain: domain})
		check(t, err)
		story(t, m, home.up())
	})
}

// A member is a data directory on a host.
type member struct {
	node.Setup
	*client.Client
	mesh    *mesh
	host    *vnet.Host
	skew    time.Duration     // of its wall clock
	durable bool              // runs as in production, which is slower
	stops   map[string]func() // by the services that they stop
}

func (m *mesh) newMember(name string, set ...string) *member {
	m.hosts++
	return m.newMemberAt(netip.AddrFrom4([4]byte{192, 0, 2, byte(m.hosts)}), name, set...)
}

func (m *mesh) newMemberAt(addr netip.Addr, name string, set ...string) *member {
	n := &member{mesh: m, host: m.net.Host(addr), stops: map[string]func(){}, Setup: node.Setup{
		Dir: filepath.Join(m.t.TempDir(), name), Name: name, Region: "ams", Advertise: addr,
		Set: append([]string{"backhaul.mode=direct", "forwarder.ktls=off", "forwarder.networks=127.0.0.0/8"}, set...),
	}}
	n.Client = client.New(client.Config{Socket: datadir.APISocket, Dial: ipc.Dialer(datadir.Dir(n.Dir), n.host, datadir.APISocket)})
	m.t.Cleanup(n.down)
	return n
}

func (n *member) invite(options node.InviteOptions) string {
	n.mesh.t.Helper()
	options.Dir = n.Dir
	token, err := node.Invite(options)
	check(n.mesh.t, err)
	return token
}

func (n *member) join(token string) error {
	_, err := node.Join(n.mesh.t.Context(), node.JoinOptions{Setup: n.Setup, Token: token, Network: n.host})
	return err
}

// admit joins a new node through this control node, without starting it.
func (n *member) admit(name, roles string, set ...string) *member {
	n.mesh.t.Helper()
	newcomer := n.mesh.newMember(name, set...)
	check(n.mesh.t, newcomer.join(n.invite(node.InviteOptions{Roles: roles})))
	return newcomer
}

func (n *member) options(services ...string) node.Options {
	log := slog.New(slog.NewTextHandler(&n.mesh.log, nil)).With("node", n.Name)
	skew := n.skew
	now := func() time.Time { return time.Now().Add(skew) }
	return node.Options{Dir: n.Dir, Services: services, Network: n.host, Log: log, Now: now, Volatile: !n.durable, Locate: n.mesh.locate}
}

// start runs the services, or all of them, as one process would.
func (n *member) start(services ...string) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := node.Run(ctx, n.options(services...)); err != nil {
			n.mesh.t.Errorf("%s: %v", n.Name, err)
		}
	}()
	n.stops[strings.Join(services, " ")] = func() { cancel(); <-done }
	synctest.Wait()
}

func (n *member) stop(services string) {
	n.stops[services]()
	delete(n.stops, services)
}

// up runs the whole node, and waits until it is ready.
func (n *member) up() *member {
	n.mesh.t.Helper()
	n.start()
	n.awaitReady()
	return n
}

func (n *member) down() {
	for services := range n.stops {
		n.stop(services)
	}
	n.Close()
}

func (n *member) status(wait time.Duration) client.Status {
	n.mesh.t.Helper()
	status, err := node.Status(n.mesh.t.Context(), node.StatusOptions{Dir: n.Dir, Network: n.host, Wait: wait})
	check(n.mesh.t, err)
	return status
}

func (n *member) awaitReady() {
	n.mesh.t.Helper()
	if status := n.status(time.Minute); !status.Ready {
		n.mesh.t.Fatalf("%s is not ready: %+v", n.Name, status)
	}
}

// sees returns how this node lists another; the status is empty if it does not.
func (n *member) sees(name string) client.Node {
	n.mesh.t.Helper()
	nodes, err := n.Nodes(n.mesh.t.Context())
	check(n.mesh.t, err)
	for _, other := range nodes {
		if other.Name == name {
			return other
		}
	}
	return client.Node{}
}

func (n *member) holds(id string) bool {
	_, err := n.Get(n.mesh.t.Context(), id)
	return err == nil
}

// serve runs an app on this host that answers with the text, and returns its port.
func (n *member) serve(text, addr string) int {
	t := n.mesh.t
	t.Helper()
	ln, err := n.host.Listen(t.Context(), "tcp", addr)
	check(t, err)
	app := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, text) })}
	go func() { _ = app.Serve(ln) }() // ends at Close
	t.Cleanup(func() { app.Close() })
	return ln.Addr().(*net.TCPAddr).Port
}

// publish runs a public sandbox on this worker, which answers with its id.
func (n *member) publish(id string) {
	t := n.mesh.t
	t.Helper()
	ports := []client.Port{{Port: 80, TargetPort: n.serve(id, "127.0.0.1:0")}}
	_, err := n.Put(t.Context(), client.Sandbox{ID: id, Worker: n.Name, Target: "127.0.0.1", Access: client.Public, Ports: ports}, client.Wait(5*time.Second))
	check(t, err)
}

// visit fetches a sandbox through this edge, and returns the status and the body.
func (n *member) visit(id string) string {
	return n.fetch("https://80-"+id+"."+domain, "127.0.0.1:443")
}

func (n *member) admin(path string) string { return n.fetch("http://localhost"+path, "127.0.0.1:7900") }

func (n *member) fetch(url, addr string) string {
	visitor := http.Client{Timeout: time.Minute, Transport: &http.Transport{
		DisableKeepAlives: true, TLSClientConfig: n.trusting(datadir.CAFile),
		DialContext: func(ctx context.Context, kind, _ string) (net.Conn, error) {
			return n.host.DialContext(ctx, kind, addr)
		},
	}}
	resp, err := visitor.Get(url)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body) // a short body fails the caller's comparison
	return fmt.Sprintf("%d %s", resp.StatusCode, body)
}

func (n *member) trusting(name string) *tls.Config {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(n.read(name))
	return &tls.Config{RootCAs: roots}
}

func (n *member) path(name string) string { return filepath.Join(n.Dir, name) }

func (n *member) read(name string) []byte {
	n.mesh.t.Helper()
	file, err := os.ReadFile(n.path(name))
	check(n.mesh.t, err)
	return file
}

// within fails the test unless the condition comes to hold in that much virtual time.
func within(t *testing.T, limit time.Duration, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(limit); !holds(); time.Sleep(limit / 40) {
		if time.Now().After(deadline) {
			t.Fatalf("not within %s: %s", limit, what)
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantText checks the printed form of a value, such as an error.
func wantText(t *testing.T, got any, want string) {
	t.Helper()
	if text := fmt.Sprintf("%+v", got); !strings.Contains(text, want) {
		t.Fatalf("got %.3000s, want it to hold %q", text, want)
	}
}

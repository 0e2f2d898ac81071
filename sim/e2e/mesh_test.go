package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// patience bounds every wait. It is long because a slow machine is no failure.
const patience = 90 * time.Second

var (
	binDir string
	binary = sync.OnceValues(func() (string, error) { return rig.Build(context.Background(), binDir, "cmd/sandmesh") })
)

func TestMain(m *testing.M) {
	var err error
	if binDir, err = os.MkdirTemp("", "sandmesh-e2e-"); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	defer os.RemoveAll(binDir)
	m.Run()
}

// A mesh is a rig whose failures fail the test.
type mesh struct {
	*rig.Rig
	t       *testing.T
	visitor *rig.Host // where clients connect from
}

// A member is a node and its running processes, by service. One process for all is under "".
type member struct {
	*rig.Node
	process map[string]*rig.Process
}

// onLoopback makes a mesh that needs no root, in direct mode.
func onLoopback(t *testing.T) *mesh { return newMesh(t, false) }

// inNamespaces makes a mesh with a host for each node, on tun WireGuard.
func inNamespaces(t *testing.T) *mesh {
	testenv.Root(t)
	return newMesh(t, true)
}

func newMesh(t *testing.T, namespaces bool) *mesh {
	t.Helper()
	path, err := binary()
	check(t, err)
	return meshOf(t, rig.Config{Binary: path, Namespaces: namespaces})
}

func meshOf(t *testing.T, config rig.Config) *mesh {
	t.Helper()
	r, err := rig.New(config)
	check(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			for _, p := range r.Processes() {
				log := p.Log()
				t.Logf("%s\n%s", p.Name, log[max(0, len(log)-4000):])
			}
		}
		check(t, r.Close())
	})
	visitor, err := r.AddHost("visitor")
	check(t, err)
	return &mesh{Rig: r, t: t, visitor: visitor}
}

// add sets up a node and runs it as one process.
func (m *mesh) add(spec rig.NodeSpec) *member {
	m.t.Helper()
	n := m.setUp(spec)
	m.start(n, "")
	return n
}

// addSplit sets up a node and runs each of its services as a process.
func (m *mesh) addSplit(spec rig.NodeSpec) *member {
	m.t.Helper()
	n := m.setUp(spec)
	m.start(n, n.Services()...)
	return n
}

func (m *mesh) setUp(spec rig.NodeSpec) *member {
	m.t.Helper()
	node, err := m.AddNode(m.t.Context(), spec)
	check(m.t, err)
	return &member{Node: node, process: map[string]*rig.Process{}}
}

// start runs a process for each service, and waits until the node is ready.
func (m *mesh) start(n *member, services ...string) {
	m.t.Helper()
	for _, service := range services {
		p, err := n.Serve(strings.Fields(service)...)
		check(m.t, err)
		n.process[service] = p
	}
	check(m.t, n.WaitReady(m.t.Context()))
}

// sandmesh runs a command on a node, and returns its trimmed stdout.
func (m *mesh) sandmesh(n *member, args ...string) string {
	m.t.Helper()
	out, err := n.Sandmesh(m.t.Context(), args...)
	check(m.t, err)
	return strings.TrimSpace(out)
}

// app serves HTTP in a new sandbox on a worker, and returns its address and port.
func (m *mesh) app(worker *member, handler http.Handler) (target string, port int) {
	m.t.Helper()
	box, err := worker.AddSandbox("app")
	check(m.t, err)
	ln, err := box.Listen(m.t.Context(), "tcp", net.JoinHostPort(box.Addr.String(), "0"))
	check(m.t, err)
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(ln) }() // ends at Close
	m.t.Cleanup(func() { server.Close() })
	return box.Addr.String(), ln.Addr().(*net.TCPAddr).Port
}

// publish serves HTTP as a new public sandbox on a worker, and returns its URL.
func (m *mesh) publish(worker *member, id string, handler http.Handler, flags ...string) string {
	m.t.Helper()
	target, port := m.app(worker, handler)
	m.sandmesh(worker, append([]string{"publish", id, "--public", "--target", target, "--port", "80:" + strconv.Itoa(port)}, flags...)...)
	return rig.URL(id, 80)
}

// client sends the visitor's requests to one edge.
func (m *mesh) client(edge *member) *http.Client {
	m.t.Helper()
	transport, err := edge.Transport(m.visitor)
	check(m.t, err)
	m.t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}
}

// says is an app that answers every request with the same text.
func says(text string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, text) })
}

// answers checks that a GET returns the status and a body that holds the text.
func answers(client *http.Client, url string, status int, text string) error {
	resp, err := client.Get(url)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil {
		return err
	}
	if resp.StatusCode != status || !strings.Contains(string(body), text) {
		return fmt.Errorf("GET %s = %d %q, want %d with %q", url, resp.StatusCode, body, status, text)
	}
	return nil
}

// eventually waits until the condition returns nil, and returns how long that took.
func eventually(t *testing.T, condition func() error) time.Duration {
	t.Helper()
	start := time.Now()
	for {
		err := condition()
		if err == nil {
			return time.Since(start)
		}
		if time.Since(start) > patience {
			t.Fatal(err)
		}
		time.Sleep(20 * time.Millisecond)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

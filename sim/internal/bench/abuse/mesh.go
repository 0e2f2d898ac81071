// Package abuse puts hostile loads on a real edge on loopback, and checks that it stays within
// its memory and goes on serving others. The hostile client, an honest visitor and an office full
// of WebSockets each have an address of their own. It needs Linux, for those and for /proc.
package abuse

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

const (
	// patience bounds each wait for something that should happen, on however busy a machine.
	patience = time.Minute
	// overhead is the least that an edge may take beyond its budget: its code, its caches and its garbage.
	overhead = 128 << 20
	// strays allows for what is kept warm: spare tunnels, and the catalog's readers.
	strays = 60
	// warmConns is how many connections to a worker an edge keeps for a minute and a half. A run without holds does not wait for that.
	warmConns = 256
	// spareDescriptors is what this process needs beside its connections.
	spareDescriptors = 700
)

// Settings describe one edge, and how hard it is pressed.
type Settings struct {
	MemoryMiB      int
	MaxConnections int // 0 leaves the default
	WebSockets     int // honest ones, which stay open through every load

	Size float64       // multiplies the loads
	Hold time.Duration // how long a load stays once it is built up
}

func (s Settings) String() string {
	text := fmt.Sprintf("size %g, edge.max_memory = %dMiB", s.Size, s.MemoryMiB)
	if s.MaxConnections != 0 {
		text += fmt.Sprintf(", edge.max_connections = %d", s.MaxConnections)
	}
	if s.WebSockets != 0 {
		text += fmt.Sprintf(", beside %d WebSockets", s.WebSockets)
	}
	return text
}

// maxResident is the bound on the edge's resident memory.
func (s Settings) maxResident() int64 {
	budget := int64(s.MemoryMiB) << 20
	return budget + max(overhead, budget/2)
}

// A Mesh is an edge and two workers, each service a process, with the apps in this one.
type Mesh struct {
	Settings
	rig       *rig.Rig
	binaryDir string

	edge, worker, second *rig.Node
	edgeProcess          *rig.Process
	secondForwarder      *rig.Process
	api                  *client.Client
	tls                  *tls.Config
	apps                 apps

	descriptors int // that a load may use in this process
	sockets     []net.Conn
	baseline    footprint
}

// Start starts a mesh, and opens its WebSockets. It must be closed.
func Start(ctx context.Context, settings Settings) (_ *Mesh, err error) {
	m := &Mesh{Settings: settings}
	defer func() {
		if err != nil {
			err = errors.Join(err, m.Close())
		}
	}()
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		return nil, err
	}
	m.descriptors = int(min(limit.Cur, 1<<20)) - 2*m.WebSockets - spareDescriptors
	if m.descriptors < spareDescriptors {
		return nil, fmt.Errorf("a limit of %d descriptors leaves no room for a load: raise it with ulimit -n", limit.Cur)
	}
	if err := m.startNodes(ctx); err != nil {
		return nil, err
	}
	if err := errors.Join(m.publish(ctx, "visited", answers, client.Sandbox{}), m.publish(ctx, "office", echoes, client.Sandbox{})); err != nil {
		return nil, err
	}
	if err := m.visit(ctx, false); err != nil {
		return nil, err
	}
	if m.baseline, err = m.footprint(ctx); err != nil {
		return nil, err
	}
	return m, m.openSockets(ctx)
}

func (m *Mesh) startNodes(ctx context.Context) (err error) {
	if m.binaryDir, err = os.MkdirTemp("", "sandmesh-bench-"); err != nil {
		return err
	}
	binary, err := rig.FindBinary(ctx, m.binaryDir)
	if err != nil {
		return err
	}
	if m.rig, err = rig.New(rig.Config{Binary: binary}); err != nil {
		return err
	}
	set := map[string]string{"edge.max_memory": fmt.Sprintf("%dMiB", m.MemoryMiB), "edge.ssh": fmt.Sprintf("127.0.0.1:%d", m.rig.FreePort())}
	if m.MaxConnections != 0 {
		set["edge.max_connections"] = strconv.Itoa(m.MaxConnections)
	}
	if m.worker, _, err = m.startNode(ctx, rig.NodeSpec{Name: "worker", Roles: "worker"}); err != nil {
		return err
	}
	if m.second, m.secondForwarder, err = m.startNode(ctx, rig.NodeSpec{Name: "second", Roles: "worker"}); err != nil {
		return err
	}
	if m.edge, m.edgeProcess, err = m.startNode(ctx, rig.NodeSpec{Name: "edge", Roles: "edge", Set: set}); err != nil {
		return err
	}
	m.api = client.Local(m.worker.Dir)
	m.tls = &tls.Config{CurvePreferences: []tls.CurveID{tls.X25519}, ClientSessionCache: tls.NewLRUClientSessionCache(0)}
	m.tls.RootCAs, err = m.edge.Roots()
	return err
}

// startNode returns the process of the node's last service, which is its edge or its forwarder.
func (m *Mesh) startNode(ctx context.Context, spec rig.NodeSpec) (n *rig.Node, last *rig.Process, err error) {
	spec.Region = "here"
	if n, err = m.rig.AddNode(ctx, spec); err != nil {
		return nil, nil, err
	}
	for _, service := range n.Services() {
		if last, err = n.Serve(service); err != nil {
			return nil, nil, err
		}
	}
	return n, last, n.WaitReady(ctx)
}

// Close ends the mesh.
func (m *Mesh) Close() (err error) {
	m.closeSockets()
	if m.api != nil {
		m.api.Close()
	}
	if m.rig != nil {
		err = m.rig.Close()
	}
	m.apps.close()
	return errors.Join(err, os.RemoveAll(m.binaryDir))
}

// publish starts an app, and returns once the edge serves it on a public port 80. row may say more.
func (m *Mesh) publish(ctx context.Context, id string, app http.HandlerFunc, row client.Sandbox) error {
	port, err := m.apps.start(app)
	if err != nil {
		return err
	}
	if row.Worker == "" {
		row.Worker = m.worker.Name
	}
	if len(row.Ports) == 0 {
		row.Ports = []client.Port{{}}
	}
	row.ID, row.Target, row.Access, row.Ports[0].Port, row.Ports[0].TargetPort = id, "127.0.0.1", "public", 80, int(port)
	_, err = m.api.Put(ctx, row, client.Wait(patience))
	return err
}

func hostOf(name string) string { return "80-" + name + "." + rig.Domain }

// A footprint is what the edge holds for its clients.
type footprint struct{ goroutines, descriptors, chargedBytes int }

func (m *Mesh) footprint(ctx context.Context) (footprint, error) {
	goroutines, err := m.metric(ctx, "go_goroutines")
	if err != nil {
		return footprint{}, err
	}
	charged, errMetric := m.metric(ctx, "sandmesh_edge_budget_bytes")
	usage, err := m.edgeProcess.Usage()
	return footprint{int(goroutines), usage.Descriptors, int(charged)}, errors.Join(errMetric, err)
}

// AwaitBaseline closes the WebSockets, and waits until the edge has given back its goroutines, its descriptors and its budget.
func (m *Mesh) AwaitBaseline(ctx context.Context) error {
	m.closeSockets()
	descriptors := m.baseline.descriptors + strays
	if m.Hold == 0 {
		descriptors += warmConns
	}
	return eventually(ctx, 3*patience, func() error {
		now, err := m.footprint(ctx)
		if err == nil && (now.goroutines > m.baseline.goroutines+strays || now.descriptors > descriptors || now.chargedBytes > 0) {
			return fmt.Errorf("the edge began with %+v, and is left with %+v", m.baseline, now)
		}
		return err
	})
}

// eventually returns nil once check does, or else its last error.
func eventually(ctx context.Context, limit time.Duration, check func() error) error {
	for deadline := time.Now().Add(limit); ; time.Sleep(100 * time.Millisecond) {
		if err := check(); err == nil || ctx.Err() != nil || time.Now().After(deadline) {
			return err
		}
	}
}

// metric sums the series of one of the edge's own metrics.
func (m *Mesh) metric(ctx context.Context, name string) (sum float64, _ error) {
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", filepath.Join(m.edge.Dir, "edge.sock"))
	}}
	text, err := fetch(ctx, transport, "http://edge/metrics")
	for line := range strings.Lines(text) {
		if strings.HasPrefix(line, name+"{") || strings.HasPrefix(line, name+" ") {
			value, _ := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64) // the format is Prometheus's
			sum += value
		}
	}
	return sum, err
}

// fetch returns the body of a 200. The headers are given as name, value, name, value.
func fetch(ctx context.Context, via http.RoundTripper, url string, headers ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	r, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	r.Host = r.Header.Get("Host")
	response, err := via.RoundTrip(r)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", response.Status, strings.TrimSpace(string(body)))
	}
	return string(body), err
}

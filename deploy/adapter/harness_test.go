package adapter_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/deploy/adapter"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/vnet"
	"github.com/sandmesh/sandmesh/node"
)

// A world is real nodes and a stand-in runtime, on a virtual network and in virtual time.
type world struct {
	*runtime
	t            *testing.T
	net          *vnet.Net
	edge, worker *member
	stop         func() // the adapter; under the runtime's lock
}

type member struct {
	*client.Client
	node.Setup
	host *vnet.Host
}

// inWorld tells a story with an edge and a confined worker, or with one node that is both.
func inWorld(t *testing.T, confined bool, story func(t *testing.T, w *world)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(5 * time.Minute) }) // for the network's last timers
		w := &world{t: t, net: vnet.New(1), runtime: &runtime{objects: map[string]adapter.Object{}, outcomes: map[string]adapter.Outcome{}}}
		w.net.SetLink(vnet.Link{Delay: 10 * time.Millisecond})
		w.edge = w.newMember("edge", 1)
		_, err := node.Init(t.Context(), node.InitOptions{Setup: w.edge.Setup, Roles: "control,edge,worker", Domain: "mesh.test"})
		check(t, err)
		w.run(w.edge)
		w.worker = w.edge
		if confined {
			w.worker = w.newMember("worker", 2)
			token, err := node.Invite(node.InviteOptions{Dir: w.edge.Dir, Roles: "worker"})
			check(t, err)
			_, err = node.Join(t.Context(), node.JoinOptions{Setup: w.worker.Setup, Token: token, Network: w.worker.host})
			check(t, err)
			w.run(w.worker)
		}
		t.Cleanup(w.stopAdapter)
		w.startAdapter()
		story(t, w)
	})
}

func (w *world) newMember(name string, number byte) *member {
	addr := netip.AddrFrom4([4]byte{192, 0, 2, number})
	m := &member{host: w.net.Host(addr), Setup: node.Setup{
		Dir: filepath.Join(w.t.TempDir(), name), Name: name, Region: "ams", Advertise: addr,
		Set: []string{"backhaul.mode=direct", "forwarder.ktls=off", "forwarder.networks=127.0.0.0/8,10.8.0.0/16"},
	}}
	m.Client = client.New(client.Config{Socket: datadir.APISocket, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return datadir.Dir(m.Dir).Dial(ctx, m.host, datadir.APISocket)
	}})
	w.t.Cleanup(m.Close)
	return m
}

func (w *world) run(m *member) {
	ready := make(chan struct{})
	w.t.Cleanup(w.spawn(func(ctx context.Context) error {
		return node.Run(ctx, node.Options{Dir: m.Dir, Network: m.host, Log: slog.New(slog.DiscardHandler), Volatile: true, Ready: func() { close(ready) }})
	}))
	<-ready
}

func (w *world) spawn(run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := run(ctx); err != nil {
			w.t.Error(err)
		}
	}()
	return func() { cancel(); <-done }
}

// startAdapter starts one that remembers nothing. Stopping it abandons its requests where they are, as a kill does.
func (w *world) startAdapter() {
	log := slog.New(slog.NewTextHandler(w.t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	r := adapter.New(adapter.Config{API: w.worker.Client, Runtime: w.runtime, Owner: "test", Log: log})
	w.with(func() { w.changed, w.stop = r.Changed, w.spawn(r.Run) })
}

func (w *world) stopAdapter() {
	var stop func()
	w.with(func() { stop = w.stop })
	stop()
}

// object is a public, running one at 10.8.x.y.
func (w *world) object(name string, address int) adapter.Object {
	return adapter.Object{
		ID: name, Name: name, UID: name, State: adapter.Running, Worker: w.worker.Name, Target: fmt.Sprintf("10.8.%d.%d", address/200, 1+address%200),
		Settings: adapter.Settings{Ports: []client.Port{{Port: 80}}, Access: client.Public},
	}
}

// app is an object that answers with its name.
func (w *world) app(name string) adapter.Object {
	ln, err := w.worker.host.Listen(w.t.Context(), "tcp", "127.0.0.1:0")
	check(w.t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, name) })}
	go func() { _ = server.Serve(ln) }() // ends at Close
	w.t.Cleanup(func() { server.Close() })
	o := w.object(name, 0)
	o.Target, o.Ports[0].TargetPort = "127.0.0.1", ln.Addr().(*net.TCPAddr).Port
	return o
}

// visit returns the status and the body that a visitor gets.
func (w *world) visit(id, token string) string {
	pem, err := os.ReadFile(filepath.Join(w.edge.Dir, datadir.CAFile))
	check(w.t, err)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(pem)
	req, err := http.NewRequestWithContext(w.t.Context(), http.MethodGet, "https://80-"+id+".mesh.test", nil)
	check(w.t, err)
	if token != "" {
		req.Header.Set("Authorization", "Bearer "+token)
	}
	resp, err := (&http.Transport{
		DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: roots},
		DialContext: func(ctx context.Context, kind, _ string) (net.Conn, error) {
			return w.edge.host.DialContext(ctx, kind, "127.0.0.1:443")
		},
	}).RoundTrip(req)
	check(w.t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	check(w.t, err)
	return fmt.Sprintf("%d %s", resp.StatusCode, body)
}

// rows returns the edge's, by id.
func (w *world) rows() map[string]client.Sandbox {
	rows := map[string]client.Sandbox{}
	_, err := w.edge.Each(w.t.Context(), client.Filter{}, func(row client.Sandbox) error {
		rows[row.ID] = row
		return nil
	})
	check(w.t, err)
	return rows
}

// settle waits for less than a resync, so that what follows was done on events alone.
func settle() { time.Sleep(10 * time.Second) }

// A runtime holds objects by name.
type runtime struct {
	mu          sync.Mutex
	objects     map[string]adapter.Object
	outcomes    map[string]adapter.Outcome
	away        bool
	cannotPause bool
	lists, gets int
	changed     func()
}

var errAway = errors.New("the runtime is away")

func (r *runtime) with(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

func (r *runtime) put(objects ...adapter.Object) {
	r.with(func() {
		for _, o := range objects {
			r.objects[o.Name] = o
		}
		r.changed()
	})
}

func (r *runtime) state(name string) (state adapter.State) {
	r.with(func() { state = r.objects[name].State })
	return state
}

func (r *runtime) outcome(name string) (outcome adapter.Outcome) {
	r.with(func() { outcome = r.outcomes[name] })
	return outcome
}

func (r *runtime) List(context.Context) ([]adapter.Object, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lists++
	if r.away {
		return nil, errAway
	}
	return slices.Collect(maps.Values(r.objects)), nil
}

func (r *runtime) Get(_ context.Context, listed adapter.Object) (adapter.Object, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.gets++
	switch o := r.objects[listed.Name]; {
	case r.away:
		return adapter.Object{}, errAway
	case o.UID != listed.UID:
		return adapter.Object{}, adapter.ErrGone
	default:
		return o, nil
	}
}

func (r *runtime) Pause(_ context.Context, o adapter.Object) error {
	return r.become(o, adapter.Paused)
}

func (r *runtime) Resume(_ context.Context, o adapter.Object) error {
	return r.become(o, adapter.Running)
}

func (r *runtime) become(o adapter.Object, state adapter.State) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.cannotPause {
		return errors.New("no freezer")
	}
	o.State = state
	r.objects[o.Name] = o
	r.changed()
	return nil
}

func (r *runtime) Report(_ context.Context, o adapter.Object, outcome adapter.Outcome) error {
	r.with(func() { r.outcomes[o.Name] = outcome })
	return nil
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

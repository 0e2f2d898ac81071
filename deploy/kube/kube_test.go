package kube

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/deploy/adapter"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/kubename"
	"github.com/sandmesh/sandmesh/internal/vnet"
	"github.com/sandmesh/sandmesh/node"
)

// A world is the controller between a stand-in API server and a real node, n1, in virtual time.
// The namespaces a and b are in the project default, and team is in acme.
type world struct {
	*apiServer
	t    *testing.T
	host *vnet.Host
	dir  string
	mesh *client.Client

	stopNode, stopController func()
}

func inWorld(t *testing.T, story func(t *testing.T, w *world)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(5 * time.Minute) }) // for the network's last timers
		addr := netip.MustParseAddr("192.0.2.1")
		w := &world{apiServer: newAPIServer(), t: t, host: vnet.New(1).Host(addr), dir: filepath.Join(t.TempDir(), "n1")}
		_, err := node.Init(t.Context(), node.InitOptions{Roles: "control,edge,worker", Domain: "mesh.test", Setup: node.Setup{
			Dir: w.dir, Name: "n1", Region: "ams", Advertise: addr, Set: []string{"backhaul.mode=direct", "forwarder.ktls=off", "forwarder.networks=10.8.0.0/16"},
		}})
		w.check(err)
		w.mesh = client.New(client.Config{Socket: datadir.APISocket, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return datadir.Dir(w.dir).Dial(ctx, w.host, datadir.APISocket)
		}})
		t.Cleanup(w.mesh.Close)
		w.startNode()
		t.Cleanup(func() { w.stopNode() })
		_, err = w.mesh.PutProject(t.Context(), client.Project{Name: "acme", Prefix: "acme-"})
		w.check(err)
		w.startController()
		t.Cleanup(func() { w.stopController() })
		story(t, w)
	})
}

func (w *world) check(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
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

func (w *world) startNode(environ ...string) {
	ready := make(chan struct{})
	w.stopNode = w.spawn(func(ctx context.Context) error {
		return node.Run(ctx, node.Options{
			Dir: w.dir, Environ: environ, Network: w.host, Log: slog.New(slog.DiscardHandler), Volatile: true, Ready: func() { close(ready) },
		})
	})
	<-ready
}

func (w *world) startController() { w.stopController = w.control(w.apiServer) }

func (w *world) control(cluster *apiServer) (stop func()) {
	return w.spawn(func(ctx context.Context) error {
		return Run(ctx, Config{
			Mesh: w.mesh, Kubernetes: cluster, LeaseNamespace: "sandmesh",
			Projects: map[string]string{"a": DefaultProject, "b": DefaultProject, "team": "acme"},
			Log:      slog.New(slog.NewTextHandler(w.t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})),
		})
	})
}

func podKey(path string) key {
	namespace, name, _ := strings.Cut(path, "/")
	return key{pods.resource, namespace, name}
}

// putPod makes or changes the pod namespace/name on n1. It is ready unless its phase is Pending.
func (w *world) putPod(path, ip, phase, annotations string) {
	k := podKey(path)
	u := parse(w.t, `"annotations": {`+annotations+"}", strings.NewReplacer("n1.example", "n1", "10.8.0.2", ip, "Running", phase).Replace(ready))
	u.SetNamespace(k.namespace)
	u.SetName(k.name)
	u.SetUID(types.UID(path))
	w.edit(func() { w.store(k, u) })
}

const port = `"sandmesh.ports": "80"`

func (w *world) startPod(path, ip string) { w.putPod(path, ip, "Running", port) }
func (w *world) deletePod(path string)    { w.edit(func() { w.store(podKey(path), nil) }) }

// rows are by their pods' paths.
func (w *world) rows() map[string]client.Sandbox {
	rows := map[string]client.Sandbox{}
	_, err := w.mesh.Each(w.t.Context(), client.Filter{}, func(row client.Sandbox) error {
		rows[strings.TrimPrefix(fmt.Sprint(row.Labels[adapter.ObjectLabel]), "pod/")] = row
		return nil
	})
	w.check(err)
	return rows
}

// targets has the address of each row that runs, and "" for one that is paused without any.
type targets map[string]string

func (w *world) wantAfter(d time.Duration, want targets) {
	w.t.Helper()
	time.Sleep(d)
	got := targets{}
	for path, row := range w.rows() {
		got[path] = row.Target
		if (row.State == client.Running) != (row.Target != "") {
			got[path] += " " + row.State
		}
	}
	if !maps.Equal(got, want) {
		w.t.Fatalf("got the rows %q, want %q", got, want)
	}
}

// wantRefusal checks a pod's annotation, and that an Event says the same.
func (w *world) wantRefusal(path, want string) {
	w.t.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	got := w.objects[podKey(path)].GetAnnotations()[errorAnnotation]
	for k, u := range w.objects {
		if k.resource == events.resource && text(u, "involvedObject", "uid") == path && text(u, "message") == got && strings.Contains(got, want) {
			return
		}
	}
	w.t.Fatalf("%s has the error %q, want it and an Event to hold %q", path, got, want)
}

// soon is less than a resync, so that what is done by then was done on events.
const soon = 3 * time.Second

func TestAMinuteWithoutTheAPIServerEndsWithTheRightRows(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.startPod("a/stays", "10.8.0.2")
		w.startPod("a/goes", "10.8.0.3")
		w.startPod("b/moves", "10.8.0.4")
		w.wantAfter(soon, targets{"a/stays": "10.8.0.2", "a/goes": "10.8.0.3", "b/moves": "10.8.0.4"})
		before := w.rows()

		w.edit(func() { w.away = true })
		w.deletePod("a/goes")
		w.startPod("b/moves", "10.8.0.5")
		w.startPod("team/comes", "10.8.0.3") // the address passes to another project
		time.Sleep(30 * time.Second)
		w.stopController()
		w.startController()
		time.Sleep(30 * time.Second)
		if !maps.EqualFunc(before, w.rows(), func(a, b client.Sandbox) bool { return a.Version == b.Version }) {
			t.Fatalf("rows were written blindly: %+v", w.rows())
		}

		w.edit(func() { w.away = false })
		w.wantAfter(leaseDuration+2*soon, targets{"a/stays": "10.8.0.2", "b/moves": "10.8.0.5", "team/comes": "10.8.0.3"})
		if w.rows()["a/stays"].Version != before["a/stays"].Version {
			t.Error("a row that was right was written")
		}

		t.Log("and a minute through which one controller lives")
		w.edit(func() { w.away = true })
		w.deletePod("b/moves")
		w.wantAfter(time.Minute, targets{"a/stays": "10.8.0.2", "b/moves": "10.8.0.5", "team/comes": "10.8.0.3"})
		w.edit(func() { w.away = false })
		w.wantAfter(2*soon, targets{"a/stays": "10.8.0.2", "team/comes": "10.8.0.3"})
	})
}

func TestANamespaceThatShutsTheControllerOutLosesItsAddresses(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.startPod("a/stays", "10.8.0.2")
		w.startPod("a/goes", "10.8.0.3")
		open := targets{"a/stays": "10.8.0.2", "a/goes": "10.8.0.3"}
		w.wantAfter(soon, open)
		before := w.rows()["a/stays"]

		t.Log("the refusals of an API server that is starting change nothing")
		w.edit(func() { w.forbidden = "a" })
		time.Sleep(5 * time.Second)
		w.edit(func() { w.forbidden = "" })
		w.wantAfter(time.Minute, open)
		if w.rows()["a/stays"].Version != before.Version {
			t.Fatal("the row was written")
		}

		w.edit(func() { w.forbidden = "a" })
		w.deletePod("a/goes")
		w.startPod("team/next", "10.8.0.3")
		closed := targets{"a/stays": "", "a/goes": "", "team/next": "10.8.0.3"}
		w.wantAfter(4*time.Minute, closed)
		w.stopController()
		w.startController()
		w.wantAfter(time.Minute, closed)

		w.edit(func() { w.forbidden = "" })
		w.wantAfter(2*time.Minute, targets{"a/stays": "10.8.0.2", "team/next": "10.8.0.3"})
		if w.rows()["a/stays"].Life != before.Life {
			t.Error("the row was made anew, and lost its links")
		}
	})
}

func TestAnAddressThatTwoPodsHaveLeadsToNeither(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.startPod("a/stale", "10.8.0.2")
		w.wantAfter(soon, targets{"a/stale": "10.8.0.2"})
		w.putPod("b/plain", "10.8.0.2", "Pending", "")
		w.wantAfter(soon, targets{"a/stale": ""})
		w.wantRefusal("a/stale", "another pod on the node n1 has its address")
		w.putPod("b/plain", "10.8.0.2", "Failed", "")
		w.wantAfter(soon, targets{"a/stale": "10.8.0.2"})

		w.startPod("b/web", "10.8.0.2")
		w.wantAfter(soon, targets{"a/stale": ""})
		w.deletePod("a/stale")
		w.wantAfter(soon, targets{"b/web": "10.8.0.2"})
	})
}

func TestAPolicyIsEnforcedOrRefused(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		const policy, network = port + `, "sandmesh.egress": "{\"default\": \"deny\"}"`, port + `, "sandmesh.network": "lan", "sandmesh.app": "shop"`
		const remedy = "set SANDMESH_EGRESS_NETWORKS there to a range that holds "
		w.putPod("a/agent", "10.8.0.2", "Pending", policy) // its init container runs, and needs the network
		w.putPod("a/far", "10.8.1.2", "Running", policy)
		members := map[string]string{"a/web": "10.8.0.3", "a/web-2": "10.8.0.4", "b/web": "10.8.0.5", "team/web": "10.8.0.6"}
		for path, ip := range members {
			w.putPod(path, ip, "Running", network)
		}
		w.wantAfter(soon, targets{})
		w.wantRefusal("a/agent", remedy+"10.8.0.2")
		w.wantRefusal("b/web", "sandmesh.network: nothing enforces it")

		w.stopNode()
		w.startNode("SANDMESH_EGRESS_NETWORKS=10.8.0.0/24")
		want := targets{"a/agent": "10.8.0.2"}
		maps.Copy(want, members)
		w.wantAfter(workersInterval+2*soon, want)
		w.wantRefusal("a/far", remedy+"10.8.1.2")
		rows := w.rows()
		if got := rows["a/agent"].Egress; got == nil || got.Default != "deny" {
			t.Errorf("got the policy %+v", got)
		}
		for path := range members {
			k, project, prefix := podKey(path), DefaultProject, ""
			if k.namespace == "team" {
				project, prefix = "acme", "acme-"
			}
			row := rows[path]
			got := [...]string{row.Project, row.ID, row.App, row.Network}
			if got != [...]string{project, kubename.ID(prefix, k.namespace, k.name), kubename.App(prefix, k.namespace, "shop"), kubename.Network(k.namespace, "lan")} {
				t.Errorf("%s has %q", path, got)
			}
			if first := rows["a/web"]; (row.App == first.App || row.Network == first.Network) != (k.namespace == "a") {
				t.Errorf("%s has %q, and a/web %s and %s", path, got, first.App, first.Network)
			}
		}

		t.Log("a worker that ceases to govern is noticed")
		w.stopNode()
		w.startNode()
		for path := range want {
			want[path] = ""
		}
		w.wantAfter(workersInterval+2*soon, want)
		w.wantRefusal("a/agent", remedy+"10.8.0.2")
	})
}

func TestASandboxAPIThatComesLateIsNoticed(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.startPod("a/plain", "10.8.0.2")
		w.wantAfter(10*time.Minute, targets{"a/plain": "10.8.0.2"})
		box := parse(t, `"uid": "u1", `+annotated, `"spec": {"operatingMode": "Suspended"}`)
		w.edit(func() {
			w.noCRD = false
			w.store(key{sandboxes.resource, box.GetNamespace(), box.GetName()}, box)
		})
		w.wantAfter(time.Minute+catchUp+soon, targets{"a/plain": "10.8.0.2", "sandbox/team/web": ""})
	})
}

func TestASandboxAPIThatIsNotServedForAWhileCostsNoRow(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		box := parse(t, `"uid": "u1", `+annotated, `"spec": {"operatingMode": "Running"}`)
		pod := parse(t, `"uid": "u2", "ownerReferences": [{"apiVersion": "agents.x-k8s.io/v1beta1", "kind": "Sandbox", "uid": "u1", "controller": true}]`,
			strings.Replace(ready, "n1.example", "n1", 1))
		w.edit(func() {
			w.noCRD = false
			w.store(key{sandboxes.resource, box.GetNamespace(), box.GetName()}, box)
			w.store(key{pods.resource, pod.GetNamespace(), pod.GetName()}, pod)
		})
		w.wantAfter(2*time.Minute, targets{"sandbox/team/web": "10.8.0.2"})
		before := w.rows()["sandbox/team/web"]

		w.edit(func() { w.noCRD = true })
		w.startPod("team/plain", "10.8.0.3")
		closed := targets{"sandbox/team/web": "", "team/plain": "10.8.0.3"}
		w.wantAfter(4*time.Minute, closed)
		w.stopController()
		w.startController()
		w.wantAfter(time.Minute, closed)

		w.edit(func() { w.noCRD = false })
		w.wantAfter(2*time.Minute, targets{"sandbox/team/web": "10.8.0.2", "team/plain": "10.8.0.3"})
		if w.rows()["sandbox/team/web"].Life != before.Life {
			t.Error("the row was made anew, and lost its links")
		}
	})
}

func TestASecondClusterLeavesTheFirstOnesRowsAlone(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.startPod("a/web", "10.8.0.2")
		w.wantAfter(soon, targets{"a/web": "10.8.0.2"})
		before := w.rows()["a/web"]
		defer w.control(newAPIServer())()
		w.wantAfter(time.Minute, targets{"a/web": "10.8.0.2"})
		if w.rows()["a/web"].Version != before.Version {
			t.Error("the row was written")
		}
	})
}

//go:build linux

package kubernetes

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

const manifests = "../../../deploy/kubernetes"

// The nodes that run pods. The second is named as clouds name them.
const nodeA, nodeB = "node-a", "ip-192-0-2-2.example.internal"

// A world is a cluster with the manifests applied, on a mesh whose control node is outside it.
// The namespaces default and other are in the project default, and team is in acme. The controller is told to serve unbound, but has no rights there.
type world struct {
	*cluster
	mesh     *client.Client // of the control node
	edgeAPI  string
	edgeHTTP string
	visitor  *http.Client

	controllerToken string // of the last that was started; each has its own
	path            *path  // from the controllers to the API server
	controller      *rig.Process
	appPort         int
}

func newWorld(t *testing.T) *world {
	testenv.Tool(t, "kubernetes/bin")
	testenv.Tool(t, "agent-sandbox")
	r := must(rig.New(rig.Config{}))
	t.Cleanup(func() {
		for _, p := range r.Processes() {
			if log := p.Log(); t.Failed() {
				t.Logf("%.100s\n%s", p.Name, log[max(0, len(log)-3000):])
			}
		}
		check(t, r.Close())
	})
	sandmesh := must(rig.Build(t.Context(), r.Dir, "cmd/sandmesh"))
	must(rig.Build(t.Context(), r.Dir, "cmd/sandmesh-kube"))
	w := &world{cluster: startCluster(t, r), appPort: r.FreePort()}
	w.edgeAPI, w.edgeHTTP, w.path = w.loopback(), w.loopback(), w.newPath(t)
	w.visitor = &http.Client{Timeout: patience, Transport: &http.Transport{DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, w.edgeHTTP)
	}}}

	control := must(r.AddNode(t.Context(), rig.NodeSpec{Name: "control", Region: "default", Roles: "control", Binary: sandmesh}))
	must(control.Serve())
	check(t, control.WaitReady(t.Context()))
	w.mesh = client.Local(control.Dir)
	t.Cleanup(w.mesh.Close)
	cli := func(args ...string) string { return must(control.Sandmesh(t.Context(), args...)) }
	cli("sql", "INSERT INTO projects (name, prefix) VALUES ('acme', 'acme-')")
	cli("sql", "INSERT INTO domains (name, dialect, project) VALUES ('agents.test', 'agent-sandbox', 'acme')")

	// The steps of the guide.
	w.kubectl(t, "apply", "--validate=strict", "--warnings-as-errors", "-k", manifests)
	const secret = `{"metadata": {"name": %q}, "stringData": {%q: %q, "ca.pem": %q}}`
	ca := must(os.ReadFile(filepath.Join(control.Dir, "ca.pem")))
	for name, file := range map[string][2]string{
		"sandmesh-edge":   {"invite", cli("invite", "--roles", "edge")},
		"sandmesh-worker": {"invite", cli("invite", "--roles", "worker", "--uses", "0", "--ttl", "0", "--ephemeral", "1h")},
		"sandmesh-kube":   {"api-key", cli("apikey", "create", "kube")},
	} {
		w.do(t, "POST /api/v1/namespaces/sandmesh/secrets", secret, name, file[0], file[1], ca)
	}
	for _, namespace := range []string{"team", "other"} {
		w.do(t, "POST /api/v1/namespaces", `{"metadata": {"name": %q}}`, namespace)
		w.kubectl(t, "create", "rolebinding", "sandmesh-kube", "-n", namespace, "--clusterrole", "sandmesh-kube", "--serviceaccount", "sandmesh:sandmesh-kube")
	}
	for _, namespace := range []string{"sandmesh", "default", "team", "other"} {
		w.do(t, "POST /api/v1/namespaces/"+namespace+"/serviceaccounts", `{"metadata": {"name": "default"}}`)
	}

	w.startMember(t, "edge", "gateway", "SANDMESH_API_LISTEN="+w.edgeAPI, "SANDMESH_EDGE_HTTPS="+w.loopback(), "SANDMESH_EDGE_HTTP="+w.edgeHTTP,
		"SANDMESH_EDGE_HTTP_MODE=serve", "SANDMESH_EDGE_WAKE_TIMEOUT="+patience.String())
	w.startMember(t, "worker", nodeA)
	w.startMember(t, "worker", nodeB)
	w.controller = w.startController(t)
	waitForLog(t, w.controller, "only pods are published")
	// It must notice these. They come at once, since it asks less often the longer they lack.
	w.kubectl(t, "create", "-f", testenv.Tool(t, "agent-sandbox/crds.yaml"))
	return w
}

// startMember runs a DaemonSet's pod on loopback, and waits as its readiness probe would.
func (w *world) startMember(t *testing.T, role, node string, env ...string) {
	admin := w.loopback()
	env = append(env, "SANDMESH_ADMIN_LISTEN="+admin, "SANDMESH_BIND=127.0.0.1", "SANDMESH_BACKHAUL_MODE=direct",
		"SANDMESH_FORWARDER_KTLS=off", "SANDMESH_FORWARDER_NETWORKS=127.0.0.0/8")
	for _, key := range []string{"GOSSIP_PORT", "GOSSIP_PEER_PORT", "BACKHAUL_PORT", "FORWARDER_PORT"} {
		env = append(env, "SANDMESH_"+key+"="+strconv.Itoa(w.rig.FreePort()))
	}
	w.run(t, "daemonsets/sandmesh-"+role, node, env)
	eventually(t, node+" is ready", func() error {
		response, err := http.Get("http://" + admin + "/readyz")
		if err != nil {
			return err
		}
		defer response.Body.Close()
		return same(response.StatusCode, http.StatusOK)
	})
}

func (w *world) startController(t *testing.T) *rig.Process {
	w.controllerToken = w.do(t, "POST /api/v1/namespaces/sandmesh/serviceaccounts/sandmesh-kube/token", `{"spec": {}}`).Status.Token
	return w.run(t, "deployments/sandmesh-kube", "gateway", nil, "--api=https://"+w.edgeAPI,
		"--kubeconfig="+w.writeKubeconfig("controller", w.path.addr, w.controllerToken),
		"--namespace=other", "--namespace=unbound", "--namespace=team=acme", "--domain=acme=agents.test")
}

func waitForLog(t *testing.T, p *rig.Process, text string) {
	t.Helper()
	eventually(t, "the controller logs "+text, func() error { return contains(p.Log(), text) })
}

func same[T comparable](got, want T) error {
	if got != want {
		return fmt.Errorf("got %v, want %v", got, want)
	}
	return nil
}

func contains(text, want string) error {
	if !strings.Contains(text, want) {
		return fmt.Errorf("%.300q lacks %q", text, want)
	}
	return nil
}

// ports publishes the pods' program as a port.
func (w *world) ports(port int) string {
	return fmt.Sprintf(`"sandmesh.ports": "[{\"port\": %d, \"target_port\": %d}]"`, port, w.appPort)
}

// annotation waits until an object has one, and returns it.
func (w *world) annotation(t *testing.T, path, key string) (value string) {
	t.Helper()
	eventually(t, path+" has "+key, func() error {
		annotations := w.do(t, "GET "+path, "").Metadata.Annotations
		value = annotations[key]
		if value == "" {
			return fmt.Errorf("it has %v", annotations)
		}
		return nil
	})
	return value
}

// answers waits until a URL gives an answer: a pod's address, or the code of the edge's error.
func (w *world) answers(t *testing.T, url, token, want string) {
	t.Helper()
	eventually(t, url+" answers "+want, func() error {
		request := must(http.NewRequest(http.MethodGet, strings.Replace(url, "https:", "http:", 1), nil))
		if token != "" {
			request.Header.Set("Authorization", "Bearer "+token)
		}
		response, err := w.visitor.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if code := response.Header.Get("X-Sandmesh-Error"); code != "" {
			return same(code, want)
		}
		body, _ := io.ReadAll(response.Body) // a part of it is not the answer
		return contains(string(body), strconv.Quote(want))
	})
}

// rows returns the mesh's sandboxes by id.
func (w *world) rows(t *testing.T) map[string]client.Sandbox {
	rows := map[string]client.Sandbox{}
	_, err := w.mesh.Each(t.Context(), client.Filter{}, func(s client.Sandbox) error {
		rows[s.ID] = s
		return nil
	})
	check(t, err)
	return rows
}

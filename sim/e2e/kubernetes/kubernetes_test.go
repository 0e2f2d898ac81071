//go:build linux

package kubernetes

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/kubename"
	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

const (
	sandboxes = "/apis/agents.x-k8s.io/v1beta1/namespaces/team/sandboxes"
	claims    = "/apis/extensions.agents.x-k8s.io/v1beta1/namespaces/team/sandboxclaims"
)

// The stories share one cluster, in this order.
func TestTheControllerInACluster(t *testing.T) {
	w := newWorld(t)
	for _, story := range []struct {
		name string
		tell func(*testing.T)
	}{
		{"pods are published, each namespace apart", w.publishesPods},
		{"a wrong annotation is named, and harms no other pod", w.refuses},
		{"a Sandbox sleeps, and wakes on another node", w.sleepsAndWakes},
		{"an outage and a kill leave exactly the right rows", w.recovers},
		{"a new leader writes nothing", w.rests},
		{"the controller has the rights that it needs, and no more", w.hasLeastRights},
		{"the component for egress is accepted", w.takesEgress},
	} {
		if !t.Run(story.name, story.tell) {
			return
		}
	}
}

func (w *world) urlOf(t *testing.T, path string, port int) string {
	t.Helper()
	var urls map[int]string
	check(t, json.Unmarshal([]byte(w.annotation(t, path, "sandmesh.urls")), &urls))
	return urls[port]
}

func (w *world) publishesPods(t *testing.T) {
	addresses := map[string]string{"default": "127.0.1.1", "other": "127.0.1.2"}
	for namespace, ip := range addresses {
		serve(t, ip, w.appPort)
		w.startPod(t, namespace, "web", nodeA, ip, `"annotations": {`+w.ports(80)+`, "sandmesh.access": "public", "sandmesh.app": "shop"}`)
	}
	for namespace, ip := range addresses {
		pod := podsIn(namespace) + "/web"
		w.answers(t, w.urlOf(t, pod, 80), "", ip)
		w.answers(t, "https://80-"+w.annotation(t, pod, "sandmesh.app_id")+".mesh.test", "", ip)
	}

	pod := podsIn("other") + "/web"
	url := w.urlOf(t, pod, 80)
	w.do(t, "PATCH "+pod, `{"metadata": {"annotations": {"sandmesh.ports": null, "sandmesh.access": null, "sandmesh.app": null}}}`)
	w.answers(t, url, "", "unknown_sandbox")
	eventually(t, "the URLs are taken back", func() error { return same(len(w.do(t, "GET "+pod, "").Metadata.Annotations), 0) })
}

func (w *world) refuses(t *testing.T) {
	serve(t, "127.0.1.1", w.appPort)
	const secret = `{"metadata": {"name": %q}, "type": %q, "stringData": {"token": %q}}`
	w.do(t, "POST /api/v1/namespaces/default/secrets", secret, "elsewhere", "sandmesh/token", "first")
	w.do(t, "POST /api/v1/namespaces/other/secrets", secret, "opaque", "Opaque", "first")
	for i, c := range []struct{ name, node, annotation, want string }{
		{"misspelt", nodeA, `"sandmesh.acess": "private"`, "sandmesh.acess"},
		{"foreign-secret", nodeA, `"sandmesh.token_secret": "elsewhere"`, "sandmesh.token_secret"},
		{"opaque-secret", nodeA, `"sandmesh.token_secret": "opaque"`, "sandmesh/token"},
		{"too-fast", nodeA, `"sandmesh.rate_limit": "99999999"`, "sandmesh.rate_limit"},
		{"ungoverned", nodeA, `"sandmesh.egress": "{\"default\": \"deny\"}"`, "SANDMESH_EGRESS_NETWORKS"},
		{"huge", nodeA, `"sandmesh.app": "` + strings.Repeat("x", 200<<10) + `"`, "may have 65536"},
		{"no-worker", "bare-node", `"sandmesh.access": "private"`, "bare-node"},
	} {
		pod := w.startPod(t, "other", c.name, c.node, fmt.Sprintf("127.0.2.%d", i+1), `"annotations": {`+w.ports(80)+", "+c.annotation+"}")
		// Another refusal may come first, from a controller that has yet to hear of the worker.
		eventually(t, c.name+" is refused", func() error {
			return contains(w.do(t, "GET "+podsIn("other")+"/"+c.name, "").Metadata.Annotations["sandmesh.error"], c.want)
		})
		events := w.do(t, "GET /api/v1/namespaces/other/events?fieldSelector=type=Warning,involvedObject.uid="+pod.Metadata.UID, "").Items
		if !slices.ContainsFunc(events, func(event object) bool { return strings.Contains(event.Message, c.want) }) {
			t.Errorf("%s has the Events %+v", c.name, events)
		}
	}
	w.deletePod(t, "other", "no-worker")
	w.answers(t, w.urlOf(t, podsIn("default")+"/web", 80), "", "127.0.1.1")

	// A Secret that comes late mends its pod, and the row follows it from then on.
	serve(t, "127.0.2.2", w.appPort)
	w.do(t, "POST /api/v1/namespaces/other/secrets", secret, "elsewhere", "sandmesh/token", "second")
	url := w.urlOf(t, podsIn("other")+"/foreign-secret", 80)
	w.answers(t, url, "second", "127.0.2.2")
	w.answers(t, url, "first", "token_invalid")
	w.do(t, "PATCH /api/v1/namespaces/other/secrets/elsewhere", `{"stringData": {"token": "third"}}`)
	w.answers(t, url, "third", "127.0.2.2")
	w.do(t, "DELETE /api/v1/namespaces/other/secrets/elsewhere", "")
	w.answers(t, url, "third", "paused")
}

func (w *world) sleepsAndWakes(t *testing.T) {
	const box = sandboxes + "/box"
	for _, list := range []string{sandboxes, claims} {
		eventually(t, "the CRD is served", func() error { _, err := w.call("GET "+list, ""); return err })
	}
	w.do(t, "POST /api/v1/namespaces/team/secrets", `{"metadata": {"name": "box"}, "type": "sandmesh/token", "stringData": {"token": "secret\n"}}`)
	uid := w.do(t, "POST "+sandboxes, `{"apiVersion": "agents.x-k8s.io/v1beta1", "kind": "Sandbox", "metadata": {"name": "box"}, "spec": {"podTemplate": {
		"metadata": {"annotations": {%s, "sandmesh.token_secret": "box"}}, "spec": {"containers": [{"name": "app", "image": "app"}]}}}}`, w.ports(8888)).Metadata.UID
	w.do(t, "POST "+claims, `{"apiVersion": "extensions.agents.x-k8s.io/v1beta1", "kind": "SandboxClaim", "metadata": {"name": "claim"}, "spec": {"warmPoolRef": {"name": "pool"}}}`)
	w.do(t, "PATCH "+claims+"/claim/status", `{"status": {"sandbox": {"name": "box"}}}`)

	// What agent-sandbox's controller and a kubelet would do.
	owner := fmt.Sprintf(`"ownerReferences": [{"apiVersion": "agents.x-k8s.io/v1beta1", "kind": "Sandbox", "name": "box", "uid": %q, "controller": true}]`, uid)
	start := func(node, ip string) (stop func()) {
		stop = serve(t, ip, w.appPort)
		w.startPod(t, "team", "box", node, ip, owner+`, "annotations": {`+w.ports(8888)+"}")
		w.do(t, "PATCH "+box+"/status", `{"status": {"nodeName": %q, "podIPs": [%q], "conditions": [
			{"type": "Ready", "status": "True", "reason": "DependenciesReady", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"}]}}`, node, ip)
		return stop
	}
	mode := func(want string) {
		t.Helper()
		eventually(t, "the Sandbox is "+want, func() error { return same(w.do(t, "GET "+box, "").Spec.OperatingMode, want) })
	}
	// A pod of another namespace claims to be this Sandbox's, all along.
	w.startPod(t, "other", "box", nodeA, "127.0.3.9", owner)
	stop := start(nodeA, "127.0.3.1")
	url := w.urlOf(t, box, 8888)
	w.answers(t, url, "secret", "127.0.3.1")
	w.answers(t, url, "", "token_required")

	sdk := exec.CommandContext(t.Context(), testenv.Tool(t, "agent-sandbox/client"),
		"-url", "http://agents.test", "-edge", w.edgeHTTP, "-token", "secret", "-namespace", "team", "-claim", "claim")
	sdk.Env, sdk.Stderr = []string{"KUBECONFIG=" + w.kubeconfig}, os.Stderr
	commands, outputs := must(sdk.StdinPipe()), bufio.NewReader(must(sdk.StdoutPipe()))
	check(t, sdk.Start())
	fmt.Fprintln(commands, "hostname -i")
	check(t, same(must(outputs.ReadString('\n')), "127.0.3.1\n"))

	w.do(t, "PATCH "+box, `{"metadata": {"annotations": {"sandmesh.idle_timeout": "1"}}}`)
	mode("Suspended")
	stop()
	w.deletePod(t, "team", "box")
	// With no timeout it cannot fall asleep again before the request is through.
	w.do(t, "PATCH "+box, `{"metadata": {"annotations": {"sandmesh.idle_timeout": null, "sandmesh.wake": "true"}}}`)
	id := w.annotation(t, box, "sandmesh.id")
	eventually(t, "the row is paused", func() error {
		row := w.rows(t)[id]
		return same(fmt.Sprint(row.Project, row.State, row.Target, row.IdleTimeout), fmt.Sprint("acme", client.Paused, "", 0))
	})
	w.answers(t, url, "wrong", "token_invalid")
	mode("Suspended")

	fmt.Fprintln(commands, "hostname -i")
	mode("Running")
	start(nodeB, "127.0.3.2")
	check(t, same(must(outputs.ReadString('\n')), "127.0.3.2\n"))
	check(t, errors.Join(commands.Close(), sdk.Wait()))
	eventually(t, "the row has moved", func() error { return same(w.rows(t)[id].Worker, "ip-192-0-2-2-example-internal") })

	w.do(t, "DELETE "+box, "")
	w.answers(t, url, "secret", "unknown_sandbox")
	eventually(t, "the row is gone", func() error { return same(w.rows(t)[id].ID, "") })
}

const (
	manyPods = 2000
	asks     = `"annotations": {"sandmesh.ports": "80"}`
)

func (w *world) recovers(t *testing.T) {
	before := w.rows(t)

	// The controller loses the API server for longer than its Lease lasts, while pods come and go.
	w.path.cut(true)
	w.deletePod(t, "default", "web")
	var creates errgroup.Group
	creates.SetLimit(4)
	for i := range manyPods {
		creates.Go(func() error {
			_, err := w.call("POST "+podsIn("default"), podJSON(fmt.Sprint("p", i), nodeA, asks))
			return err
		})
	}
	check(t, creates.Wait())
	waitForLog(t, w.controller, "no longer leading")
	check(t, same(len(w.rows(t)), len(before)))

	// Neither of these may go: the one is not the controller's, and it cannot see the other's pod.
	mark := "kube/" + w.kubectl(t, "get", "namespace", "kube-system", "-o", "jsonpath={.metadata.uid}")
	check(t, same(fmt.Sprint(before[kubename.ID("", "default", "web")].Labels["sandmesh.adapter"]), mark))
	for id, labels := range map[string]client.Labels{"by-hand": {}, "unseen": {"sandmesh.adapter": mark, "sandmesh.object": "pod/unbound/web", "sandmesh.uid": "u1"}} {
		before[id] = must(w.mesh.Put(t.Context(), client.Sandbox{ID: id, State: client.Paused, Labels: labels}, client.Wait(time.Minute))).Sandbox
	}

	// It comes back, and is killed in the middle of its work. Pods that it has published go, and others come.
	w.path.cut(false)
	want := maps.Clone(before)
	delete(want, kubename.ID("", "default", "web"))
	waitForLog(t, w.controller, "name=pod/default/p")
	w.controller.Kill()
	published, replaced := w.rows(t), 0
	for i := range manyPods {
		name := fmt.Sprint("p", i)
		if published[kubename.ID("", "default", name)].ID != "" && replaced < 10 {
			w.deletePod(t, "default", name)
			name, replaced = fmt.Sprint("q", i), replaced+1
			w.do(t, "POST "+podsIn("default"), "%s", podJSON(name, nodeA, asks))
		}
		want[kubename.ID("", "default", name)] = client.Sandbox{}
	}
	w.do(t, "DELETE /apis/coordination.k8s.io/v1/namespaces/sandmesh/leases/sandmesh-kube", "") // rather than wait for it to expire
	w.controller = w.startController(t)

	// Listing thousands of rows or pods again and again would take longer than the work itself.
	waitForPods(t, w.controller)
	eventually(t, "the rows are right", func() error {
		if got := slices.Sorted(maps.Keys(w.rows(t))); !slices.Equal(got, slices.Sorted(maps.Keys(want))) {
			return fmt.Errorf("%d rows are not the %d that are due", len(got), len(want))
		}
		return nil
	})
	w.waitForReports(t, "after-recovery")
	eventually(t, "every pod has its URLs", func() error {
		pods := w.do(t, "GET "+podsIn("default"), "").Items
		return same(len(slices.DeleteFunc(pods, func(pod object) bool { return pod.Metadata.Annotations["sandmesh.urls"] == "" })), manyPods+1)
	})
}

func waitForPods(t *testing.T, controller *rig.Process) {
	t.Helper()
	eventually(t, "it has seen every pod", func() error {
		return same(strings.Count(controller.Log(), "msg=published name=pod/default/") >= manyPods, true)
	})
}

// waitForReports makes one more pod. Reports are queued in order, so once that has its URLs the others have had their turn.
func (w *world) waitForReports(t *testing.T, name string) {
	t.Helper()
	w.do(t, "POST "+podsIn("default"), "%s", podJSON(name, nodeA, asks))
	w.annotation(t, podsIn("default")+"/"+name, "sandmesh.urls")
}

func (w *world) rests(t *testing.T) {
	earlier := map[string]bool{}
	for _, r := range w.requests(t) {
		earlier[r.credential()] = true
	}
	next := w.startController(t)
	waitForLog(t, next, "standing by")
	check(t, errors.Join(w.controller.Signal(syscall.SIGTERM), w.controller.Wait(t.Context())))
	rows := w.rows(t)

	waitForPods(t, next)
	w.waitForReports(t, "last")
	requests := slices.DeleteFunc(w.requests(t), func(r request) bool { return earlier[r.credential()] })
	if len(requests) == 0 {
		t.Error("the audit log does not tell the leaders apart")
	}
	for _, r := range requests {
		if (r.Verb == "patch" || r.Verb == "create") && r.ObjectRef.Name != "last" {
			t.Errorf("it wrote to the cluster: %+v", r)
		}
	}
	now := w.rows(t)
	for id, row := range rows {
		if now[id].Version != row.Version {
			t.Errorf("it wrote the row %s", id)
		}
	}
}

func (w *world) hasLeastRights(t *testing.T) {
	used := map[string]bool{}
	for _, r := range w.requests(t) {
		if strings.Contains(r.RequestURI, "/namespaces/unbound/") {
			continue
		}
		used[r.Verb+" "+r.ObjectRef.Resource] = true
		if r.ResponseStatus.Code == http.StatusForbidden || r.ObjectRef.Resource == "secrets" && !strings.Contains(r.RequestURI, "type%3Dsandmesh%2Ftoken") {
			t.Errorf("it asked for too much: %+v", r)
		}
	}
	const rbac = "GET /apis/rbac.authorization.k8s.io/v1/"
	for _, rule := range slices.Concat(w.do(t, rbac+"clusterroles/sandmesh-kube", "").Rules, w.do(t, rbac+"namespaces/sandmesh/roles/sandmesh-kube-election", "").Rules) {
		for _, verb := range rule.Verbs {
			if len(rule.Resources) != 1 || !used[verb+" "+rule.Resources[0]] {
				t.Errorf("it may %s %v, and never did", verb, rule.Resources)
			}
		}
	}

	w.do(t, "POST "+sandboxes, `{"apiVersion": "agents.x-k8s.io/v1beta1", "kind": "Sandbox", "metadata": {"name": "plain"},
		"spec": {"podTemplate": {"spec": {"containers": [{"name": "app", "image": "app"}]}}}}`)
	last := "PATCH " + podsIn("default") + "/last?dryRun=All"
	for _, c := range []struct{ line, body, want string }{
		{"GET /api/v1/namespaces/sandmesh/secrets", "", "forbidden"},
		{last, `{"spec": {"activeDeadlineSeconds": 1}}`, "nothing in a spec"},
		{"PATCH " + sandboxes + "/plain", `{"spec": {"podTemplate": {"spec": {"containers": [{"name": "app", "image": "another"}]}}}}`, "nothing in a spec"},
		{last, `{"metadata": {"annotations": {"sandmesh.access": "public"}}}`, "only its own annotations"},
		{last, `{"metadata": {"annotations": {"sandmesh.ports": null}}}`, "only its own annotations"},
		{last, `{"metadata": {"labels": {"app": "another"}}}`, "may not change labels"},
	} {
		_, err := w.callAs(w.controllerToken, c.line, c.body)
		check(t, contains(fmt.Sprint(err), c.want))
	}
}

// takesEgress starts no worker, which would install its nftables rules on the test's own host.
func (w *world) takesEgress(t *testing.T) {
	dir := filepath.Join(w.rig.Dir, "manifests")
	check(t, os.CopyFS(dir, os.DirFS(manifests)))
	kustomization := string(must(os.ReadFile(filepath.Join(dir, "kustomization.yaml"))))
	w.write("manifests/kustomization.yaml", strings.Replace(kustomization, "# components:", "components:", 1))
	w.kubectl(t, "apply", "--validate=strict", "--warnings-as-errors", "-k", dir)

	spec := w.do(t, "GET /apis/apps/v1/namespaces/sandmesh/daemonsets/sandmesh-worker", "").Spec.Template.Spec
	w.do(t, "POST "+podsIn("sandmesh")+"?dryRun=All", `{"metadata": {"name": "admitted"}, "spec": %s}`, spec)
	for _, want := range []string{"SANDMESH_EGRESS_NETWORKS", "SANDMESH_JOIN_TOKEN_FILE", "NET_ADMIN"} {
		check(t, contains(string(spec), want))
	}
}

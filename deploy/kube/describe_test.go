package kube

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/sandmesh/sandmesh/deploy/adapter"
)

// parse reads an object of the namespace team from the rest of its metadata, and its other fields.
func parse(t *testing.T, metadata, rest string) *unstructured.Unstructured {
	t.Helper()
	u := new(unstructured.Unstructured)
	if err := u.UnmarshalJSON(fmt.Appendf(nil, `{"kind": "K", "metadata": {"namespace": "team", "name": "web", %s}, %s}`, metadata, rest)); err != nil {
		t.Fatal(err)
	}
	return u
}

const (
	annotated = `"annotations": {"sandmesh.ports": "8080"}`
	owned     = `"ownerReferences": [{"apiVersion": "agents.x-k8s.io/v1beta1", "kind": "Sandbox", "uid": "u1", "controller": true}]`
	deleting  = `"deletionTimestamp": "2026-01-01T00:00:00Z"`
	ready     = `"spec": {"nodeName": "n1.example"}, "status": {"phase": "Running", "podIP": "10.8.0.2", "conditions": [{"type": "Ready", "status": "True"}]}`
)

func noSecret(string) *object[secretState] { return nil }

func TestASandboxRunsWhereItsPodDoes(t *testing.T) {
	serving, going := readPod(parse(t, owned, ready)), readPod(parse(t, owned+","+deleting, ready))
	unready := readPod(parse(t, owned, strings.Replace(ready, "True", "False", 1)))
	ended := readPod(parse(t, owned, strings.Replace(ready, "Running", "Failed", 1)))
	for name, c := range map[string]struct {
		mode string
		pods []*object[podState]
		want adapter.State
	}{
		"ready":                 {modeRunning, []*object[podState]{serving}, adapter.Running},
		"beside its last pod":   {modeRunning, []*object[podState]{going, serving}, adapter.Running},
		"no pod yet":            {modeRunning, nil, adapter.Down},
		"not ready":             {modeRunning, []*object[podState]{unready}, adapter.Down},
		"ended":                 {modeRunning, []*object[podState]{ended}, adapter.Down},
		"two pods":              {modeRunning, []*object[podState]{serving, serving}, adapter.Down},
		"not suspended yet":     {modeSuspended, []*object[podState]{serving}, adapter.Down},
		"its pod is terminated": {modeSuspended, []*object[podState]{going}, adapter.Paused},
		"suspended":             {modeSuspended, nil, adapter.Paused},
	} {
		sandbox := readSandbox(parse(t, annotated, `"spec": {"operatingMode": "`+c.mode+`"}, "status": {"nodeName": "stale", "podIPs": ["10.8.0.9"]}`))
		o := describe(sandboxWorkload(sandbox, c.pods), tenant{}, noSecret)
		place := " "
		if c.want == adapter.Running {
			place = "n1-example 10.8.0.2"
		}
		if o.Err != nil || o.State != c.want || o.Worker+" "+o.Target != place {
			t.Errorf("%s: got %+v", name, o)
		}
	}
}

func TestWhichObjectsAskForARow(t *testing.T) {
	const template = `"spec": {"podTemplate": {"metadata": {"annotations": {"sandmesh.ports": "1", "sandmesh.access": "public"}}}}`
	if got := readSandbox(parse(t, annotated, template)).request; got.Ports[0].Port != 8080 || got.Access != "public" {
		t.Errorf("a Sandbox's own annotations should lie over its template's: %v", got)
	}
	for name, request := range map[string]*request{
		"a Sandbox in a warm pool": readSandbox(parse(t, `"labels": {"`+warmPoolLabel+`": "pool"}`, template)).request,
		"a Sandbox's pod":          readPod(parse(t, annotated+","+owned, ready)).request,
		"a pod that once did":      readPod(parse(t, `"annotations": {"sandmesh.urls": "{}", "other": "x"}`, ready)).request,
	} {
		if request != nil {
			t.Errorf("%s asks for %v", name, request)
		}
	}
}

func TestAWrongAnnotationIsNamed(t *testing.T) {
	for key, value := range map[string]string{
		"sandmesh.project": "other", "sandmesh.target": "10.8.0.9", "sandmesh.token": "hunter2", "sandmesh.token_sha256": "00",
		"sandmesh.token_secret": "hunter2", "sandmesh.idle_timeout": "5m", "sandmesh.app": "other/shop", "sandmesh.network": "A",
	} {
		pod := readPod(parse(t, fmt.Sprintf(`"annotations": {"sandmesh.ports": "8080", %q: %q}`, key, value), ready))
		o := describe(podWorkload(pod), tenant{}, noSecret)
		if o.Err == nil || !strings.Contains(o.Err.Error(), key) || strings.Contains(o.Err.Error(), "hunter2") || o.Target != "" {
			t.Errorf("%s: got %+v", key, o)
		}
	}
	onHost := readPod(parse(t, owned, strings.Replace(ready, `"nodeName"`, `"hostNetwork": true, "nodeName"`, 1)))
	w := sandboxWorkload(readSandbox(parse(t, annotated, `"spec": {}`)), []*object[podState]{onHost})
	if o := describe(w, tenant{}, noSecret); o.Err == nil || !strings.Contains(o.Err.Error(), "hostNetwork") {
		t.Errorf("on the host's network: got %+v", o)
	}
}

func TestHugeAnnotationsAreRefusedAndNotKept(t *testing.T) {
	half := strings.Repeat("x", maxAnnotations/2)
	const template = `"spec": {"podTemplate": {"metadata": {"annotations": {"sandmesh.ports": "80", "sandmesh.app": %q}}}}`
	got := readSandbox(parse(t, fmt.Sprintf(`"annotations": {"sandmesh.network": %q}`, half), fmt.Sprintf(template, half))).request
	if got.err == nil || !strings.Contains(got.err.Error(), "may have 65536") || got.App+got.Network != "" {
		t.Errorf("got %.200v", got.err)
	}
}

func TestNamesStayWithinTheirNamespace(t *testing.T) {
	w := podWorkload(readPod(parse(t, `"annotations": {"sandmesh.ports": "8080", "sandmesh.app": "web", "sandmesh.network": "lan"}`, ready)))
	acme := tenant{project: "acme", prefix: "acme-"}
	first := describe(w, acme, noSecret)
	w.name = "web-2"
	neighbour := describe(w, acme, noSecret)
	if neighbour.App != first.App || neighbour.Network != first.Network || first.App == first.ID || !strings.HasPrefix(first.App, "acme-") {
		t.Errorf("in one namespace: %+v and %+v", first, neighbour)
	}
	// Another namespace asks for the same names, and then for the very ones that the first was given.
	w.namespace, w.name = "other", "web"
	for range 2 {
		if o := describe(w, acme, noSecret); o.Err != nil || o.ID == first.ID || o.App == first.App || o.Network == first.Network {
			t.Errorf("in two namespaces: %+v and %+v", first, o)
		}
		w.name, w.request.App, w.request.Network = first.ID, first.App, first.Network
	}
}

func TestATokenIsReadAsItWasMeant(t *testing.T) {
	hash := fmt.Sprintf("%x", sha256.Sum256([]byte("secret")))
	for file, want := range map[string]string{"secret": hash, "secret\n": hash, "\ufeffsecret\r\n": hash, "\n": ""} {
		secret := readSecret(parse(t, `"uid": "u1"`, `"data": {"token": "`+base64.StdEncoding.EncodeToString([]byte(file))+`"}`))
		if got, err := tokenOf(secret, "team"); got != want || (err == nil) != (want != "") {
			t.Errorf("%q: got %q, %v", file, got, err)
		}
	}
}

package kube

import (
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/sandmesh/sandmesh/deploy/adapter"
	"github.com/sandmesh/sandmesh/internal/kubename"
)

// A tenant is where a namespace's rows go. Only the controller's own settings choose it.
type tenant struct {
	project, prefix, domain string
	err                     error // why it can have no rows
}

// A workload is a Sandbox with its pod, or a pod alone.
type workload struct {
	ref
	uid     types.UID
	request *request
	state   adapter.State
	pod     podState

	// What the rest of the cluster and the mesh say of the pod's address.
	contested  bool // another pod has it too
	ungoverned bool // its worker's egress service does not cover it
}

func podWorkload(pod *object[podState]) workload {
	w := workload{ref: ref{pods, pod.Namespace, pod.Name}, uid: pod.UID, request: pod.request, pod: pod.state}
	if pod.state.serves(w.request) {
		w.state = adapter.Running
	}
	return w
}

// sandboxWorkload takes the address from the pod, and not from the Sandbox's status. That is only a copy.
// It goes stale while agent-sandbox's controller is down, and the address may then be another namespace's.
func sandboxWorkload(sandbox *object[sandboxState], controlled []*object[podState]) workload {
	w := workload{ref: ref{sandboxes, sandbox.Namespace, sandbox.Name}, uid: sandbox.UID, request: sandbox.request}
	serving := 0
	for _, pod := range controlled {
		if pod.state.serves(w.request) {
			w.pod, serving = pod.state, serving+1
		}
	}
	w.pod.hostNetwork = w.pod.hostNetwork || sandbox.state.hostNetwork
	switch {
	case sandbox.state.deleting:
	case !sandbox.state.suspended && serving == 1:
		w.state = adapter.Running
	case sandbox.state.suspended && serving == 0:
		// Not before its pod is going. Resumed earlier, it would send the visitor to a pod that is about to be deleted.
		w.state = adapter.Paused
	}
	return w
}

// describe decides what a workload asks of the mesh. The function secret finds those of its namespace.
func describe(w workload, t tenant, secret func(name string) *object[secretState]) adapter.Object {
	o := adapter.Object{
		ID: kubename.ID(t.prefix, w.namespace, w.name), Project: t.project, Domain: t.domain,
		Name: w.String(), UID: string(w.uid), State: w.state, Err: t.err,
	}
	if o.Err == nil {
		o.Settings, o.Err = readSettings(w, t, secret)
	}
	if o.Err == nil && o.State == adapter.Running {
		o.Worker, o.Target = kubename.Worker(w.pod.node), w.pod.ip
	}
	return o
}

func readSettings(w workload, t tenant, secret func(name string) *object[secretState]) (adapter.Settings, error) {
	s, err := w.request.Settings, w.request.err
	switch {
	case err != nil:
		return s, err
	case w.pod.hostNetwork:
		return s, errors.New("it has hostNetwork, so its URL would lead to whatever listens on the node")
	case w.kind == pods && s.IdleTimeout > 0:
		return s, refuse("idle_timeout", "only a Sandbox can be suspended, and this is a plain pod")
	case s.App != "" && len(validation.IsDNS1123Label(s.App)) > 0:
		return s, refuse("app", notAName)
	case s.Network != "" && len(validation.IsDNS1123Label(s.Network)) > 0:
		return s, refuse("network", notAName)
	case w.contested:
		// One of the two is stale, as after a node's reboot, or forged. Nothing says which, and the other may be another namespace's.
		return s, fmt.Errorf("another pod on the node %s has its address, %s, so its URL might lead there", w.pod.node, w.pod.ip)
	case w.ungoverned:
		return s, refuse(w.request.egressColumn(), fmt.Sprintf("nothing enforces it, and the pod's traffic is not restricted: "+
			"add the component egress to sandmesh's kustomization, and set SANDMESH_EGRESS_NETWORKS there to a range that holds %s", w.pod.ip))
	}
	if s.App != "" {
		s.App = kubename.App(t.prefix, w.namespace, s.App)
	}
	if s.Network != "" {
		s.Network = kubename.Network(w.namespace, s.Network)
	}
	if name := w.request.tokenSecret; name != nil {
		s.TokenSHA256, err = tokenOf(secret(*name), w.namespace)
	}
	return s, err
}

const notAName = "must be 1 to 63 of a-z, 0-9 and inner hyphens"

// tokenOf does not repeat the Secret's name in an error: someone may have put the token itself there.
func tokenOf(secret *object[secretState], namespace string) (string, error) {
	switch {
	case secret == nil:
		return "", refuse("token_secret", fmt.Sprintf("must name a Secret of the type %s in the namespace %s", tokenSecretType, namespace))
	case secret.state.tokenSHA256 == "":
		return "", refuse("token_secret", "the Secret has nothing under the key "+tokenSecretKey)
	}
	return secret.state.tokenSHA256, nil
}

func refuse(column, problem string) error {
	return &adapter.LabelError{Label: adapter.Prefix + column, Problem: problem}
}

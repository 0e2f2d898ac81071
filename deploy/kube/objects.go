package kube

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"reflect"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/sandmesh/sandmesh/deploy/adapter"
)

// A kind is a kind of Kubernetes object, with the resource that serves it.
type kind struct {
	name     string
	resource schema.GroupVersionResource
}

var (
	sandboxes  = kind{"Sandbox", schema.GroupVersionResource{Group: "agents.x-k8s.io", Version: "v1beta1", Resource: "sandboxes"}}
	pods       = kind{"Pod", schema.GroupVersionResource{Version: "v1", Resource: "pods"}}
	secrets    = kind{"Secret", schema.GroupVersionResource{Version: "v1", Resource: "secrets"}}
	events     = kind{"Event", schema.GroupVersionResource{Version: "v1", Resource: "events"}}
	namespaces = kind{"Namespace", schema.GroupVersionResource{Version: "v1", Resource: "namespaces"}}
	leases     = kind{"Lease", schema.GroupVersionResource{Group: "coordination.k8s.io", Version: "v1", Resource: "leases"}}
)

func (k kind) apiVersion() string { return k.resource.GroupVersion().String() }

// A ref names a Sandbox or a pod.
type ref struct {
	kind            kind
	namespace, name string
}

func (r ref) String() string { return strings.ToLower(r.kind.name) + "/" + r.namespace + "/" + r.name }

// refOf reads the name that [ref.String] gave an object.
func refOf(o adapter.Object) ref {
	r := ref{kind: pods}
	kind, rest, _ := strings.Cut(o.Name, "/")
	if strings.EqualFold(kind, sandboxes.name) {
		r.kind = sandboxes
	}
	r.namespace, r.name, _ = strings.Cut(rest, "/")
	return r
}

const (
	tokenAnnotation = adapter.Prefix + "token_secret"

	// maxAnnotations bounds the bytes of an object's that are ours, and so what is kept of it.
	maxAnnotations = 64 << 10

	// Only a Secret of this type is read, so an annotation cannot make a token of one that was meant for something else.
	tokenSecretType = "sandmesh/token"
	tokenSecretKey  = "token"

	// warmPoolLabel is on a Sandbox until a claim takes it from its pool.
	warmPoolLabel = "agents.x-k8s.io/warm-pool-sandbox"

	// The values of a Sandbox's spec.operatingMode.
	modeRunning   = "Running"
	modeSuspended = "Suspended"
)

// An object is the little that is kept of a Kubernetes object. It is never changed.
type object[State comparable] struct {
	metav1.ObjectMeta          // whose Annotations are those that the reporter writes
	request           *request // nil if it asks for no row
	state             State
}

// newObject takes the annotations that make its request, of which the later ones win.
func newObject[State comparable](u *unstructured.Unstructured, state State, annotations ...map[string]string) *object[State] {
	o := &object[State]{state: state, request: readRequest(annotations), ObjectMeta: metav1.ObjectMeta{
		Namespace: u.GetNamespace(), Name: u.GetName(), UID: u.GetUID(), ResourceVersion: u.GetResourceVersion(), Generation: u.GetGeneration(),
	}}
	for key, value := range u.GetAnnotations() {
		if slices.Contains(reportedAnnotations, key) {
			metav1.SetMetaDataAnnotation(&o.ObjectMeta, key, value)
		}
	}
	return o
}

// sameRow reports whether two versions of an object ask for the same. Either may be nil.
func (o *object[State]) sameRow(other *object[State]) bool {
	return o != nil && other != nil && o.UID == other.UID && o.state == other.state && reflect.DeepEqual(o.request, other.request)
}

// A request is what an object's annotations ask for. They are parsed when the object
// arrives, and not in each survey, so one namespace's long ones do not slow the others.
type request struct {
	adapter.Settings
	tokenSecret *string
	err         error
}

func readRequest(layers []map[string]string) *request {
	ours := map[string]string{}
	for _, annotations := range layers {
		for key, value := range annotations {
			if !slices.Contains(reportedAnnotations, key) && adapter.Labelled(map[string]string{key: value}) {
				ours[key] = value
			}
		}
	}
	size := 0
	for key, value := range ours {
		size += len(key) + len(value)
	}
	switch {
	case size == 0:
		return nil
	case size > maxAnnotations:
		return &request{err: fmt.Errorf("its annotations that begin with %s have %d bytes, and may have %d", adapter.Prefix, size, maxAnnotations)}
	}
	r := new(request)
	r.Settings, r.err = adapter.Parse(ours, tokenAnnotation)
	if name, ok := ours[tokenAnnotation]; ok {
		r.tokenSecret = new(strings.TrimSpace(name))
	}
	return r
}

// egressColumn returns a column that only a worker's egress service can enforce, or "" if the request sets none.
func (r *request) egressColumn() string {
	switch {
	case r == nil:
		return ""
	case r.Egress != nil:
		return "egress"
	case r.Network != "":
		return "network"
	}
	return ""
}

type podState struct {
	sandbox     types.UID // that controls it, if one does
	node, ip    string
	hostNetwork bool
	live        bool // it has an address, and has neither ended nor is being deleted
	ready       bool
}

// serves reports whether the row of a request should run on this pod.
//
// Under the egress service an address without a running row reaches nothing. A pod that needs the
// network to become ready, as for an init container's git clone, would wait for ever if its row waited for it.
func (p podState) serves(r *request) bool { return p.live && (p.ready || r.egressColumn() != "") }

// address is "" unless the pod has one of its own.
func (p podState) address() string {
	if !p.live || p.hostNetwork {
		return ""
	}
	return p.node + "/" + p.ip
}

func readPod(u *unstructured.Unstructured) *object[podState] {
	state := podState{node: text(u, "spec", "nodeName"), ip: text(u, "status", "podIP"), hostNetwork: flag(u, "spec", "hostNetwork")}
	phase := text(u, "status", "phase")
	state.live = state.node != "" && state.ip != "" && phase != "Succeeded" && phase != "Failed" && u.GetDeletionTimestamp() == nil
	state.ready = phase == "Running" && isReady(u)

	owner := metav1.GetControllerOfNoCopy(u)
	if owner == nil || owner.Kind != sandboxes.name || !strings.HasPrefix(owner.APIVersion, sandboxes.resource.Group+"/") {
		return newObject(u, state, u.GetAnnotations())
	}
	state.sandbox = owner.UID
	return newObject(u, state) // its annotations are copies of its Sandbox's, which has the row
}

func isReady(u *unstructured.Unstructured) bool {
	conditions, _, _ := unstructured.NestedSlice(u.Object, "status", "conditions")
	for _, entry := range conditions {
		if condition, _ := entry.(map[string]any); condition["type"] == "Ready" {
			return condition["status"] == "True"
		}
	}
	return false
}

type sandboxState struct {
	suspended   bool
	deleting    bool
	hostNetwork bool
}

func readSandbox(u *unstructured.Unstructured) *object[sandboxState] {
	state := sandboxState{
		suspended:   text(u, "spec", "operatingMode") == modeSuspended,
		deleting:    u.GetDeletionTimestamp() != nil,
		hostNetwork: flag(u, "spec", "podTemplate", "spec", "hostNetwork"),
	}
	if _, warm := u.GetLabels()[warmPoolLabel]; warm {
		return newObject(u, state)
	}
	// A SandboxTemplate or a SandboxClaim can annotate only the pod's template.
	template, _, _ := unstructured.NestedStringMap(u.Object, "spec", "podTemplate", "metadata", "annotations")
	return newObject(u, state, template, u.GetAnnotations())
}

type secretState struct {
	tokenSHA256 string // "" if it holds no token
}

func readSecret(u *unstructured.Unstructured) *object[secretState] {
	data, _ := base64.StdEncoding.DecodeString(text(u, "data", tokenSecretKey)) // the API server has checked it
	// --from-file keeps what an editor or echo puts around a token, and no header could carry that.
	token := strings.TrimSpace(strings.TrimPrefix(string(data), "\ufeff"))
	if token == "" {
		return newObject(u, secretState{})
	}
	sum := sha256.Sum256([]byte(token))
	return newObject(u, secretState{hex.EncodeToString(sum[:])})
}

// text and flag read a field, whose type the API server has checked. One that is absent is zero.
func text(u *unstructured.Unstructured, path ...string) string {
	value, _, _ := unstructured.NestedString(u.Object, path...)
	return value
}

func flag(u *unstructured.Unstructured, path ...string) bool {
	value, _, _ := unstructured.NestedBool(u.Object, path...)
	return value
}

package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/deploy/adapter"
	"github.com/sandmesh/sandmesh/internal/kubename"
)

const (
	// DefaultProject holds the namespaces that are given no other. It has no prefix.
	DefaultProject = "default"

	// A mirror has maxEcho to show the controller's own write, and is read every echoInterval meanwhile.
	maxEcho      = 10 * time.Second
	echoInterval = 10 * time.Millisecond
)

// A cluster is the [adapter.Runtime] of Kubernetes. It reads only its mirrors.
type cluster struct {
	config    Config
	sandboxes mirror[sandboxState]
	pods      mirror[podState]
	secrets   mirror[secretState]
	workers   workers
	reporter  *reporter

	tenants  atomic.Pointer[map[string]tenant] // by project, as of the last List
	standIns map[scope][]adapter.Object        // for each scope that is not seen; only List uses it
}

func newCluster(config Config) *cluster {
	c := &cluster{
		config:    config,
		sandboxes: mirror[sandboxState]{kind: sandboxes, read: readSandbox},
		pods:      mirror[podState]{kind: pods, read: readPod},
		secrets:   mirror[secretState]{kind: secrets, read: readSecret, fields: "type=" + tokenSecretType},
	}
	c.reporter = newReporter(config, c.metadata, c.object)
	return c
}

// watch starts the mirrors, and reports whether all had settled before ctx ended.
// It calls changed whenever a row may have to change.
func (c *cluster) watch(ctx context.Context, tasks *sync.WaitGroup, changed func()) bool {
	tasks.Go(func() {
		<-ctx.Done()
		c.reporter.queue.ShutDown()
	})
	informers := slices.Concat(
		c.sandboxes.prepare(c.config, func(before, after *object[sandboxState]) {
			o := cmp.Or(after, before)
			c.reporter.queue.Add(ref{sandboxes, o.Namespace, o.Name})
			if !before.sameRow(after) {
				changed()
			}
		}),
		c.pods.prepare(c.config, func(before, after *object[podState]) {
			o, ours := cmp.Or(after, before), concernsUs(before) || concernsUs(after)
			if ours || after == nil { // the reporter forgets what is deleted
				c.reporter.queue.Add(ref{pods, o.Namespace, o.Name})
			}
			if !before.sameRow(after) && (ours || c.besideOurs(before) || c.besideOurs(after)) {
				changed()
			}
		}),
		c.secrets.prepare(c.config, func(_, _ *object[secretState]) { changed() }),
	)
	var settled []cache.InformerSynced
	for _, i := range informers {
		settled, i.access.changed = append(settled, i.settled), changed
		tasks.Go(func() { i.RunWithContext(ctx) })
		tasks.Go(func() {
			select {
			case <-i.HasSyncedChecker().Done():
				changed()
			case <-ctx.Done():
			}
		})
	}
	return cache.WaitForCacheSync(ctx.Done(), settled...)
}

// A scope is the objects of one kind in one namespace, or in [metav1.NamespaceAll]. Each has its own visibility,
// so a namespace that lacks its RoleBinding holds up no other, and a cluster that lacks Sandboxes no pod.
type scope struct {
	kind      kind
	namespace string
}

func (r ref) scope() scope { return scope{r.kind, r.namespace} }

func (c *cluster) visibility(s scope) visibility {
	v := max(c.pods.visibility(s.namespace), c.secrets.visibility(s.namespace))
	if s.kind == sandboxes {
		v = max(v, c.sandboxes.visibility(s.namespace))
	}
	return v
}

// blindSpots has the scopes that are not seen.
type blindSpots map[scope]visibility

// over returns the scope that hides an object, if one does.
func (b blindSpots) over(r ref) (scope, bool) {
	for _, s := range []scope{r.scope(), {r.kind, metav1.NamespaceAll}} {
		if b[s] != seen {
			return s, true
		}
	}
	return scope{}, false
}

var errForbidden = fmt.Errorf("the controller cannot list it, and so cannot tell whose its address is: "+
	"has its namespace a RoleBinding, and for a Sandbox, does the cluster serve %s?", sandboxes.apiVersion())

// concernsUs is false of most pods.
func concernsUs(pod *object[podState]) bool {
	return pod != nil && (pod.request != nil || pod.Annotations != nil || pod.state.sandbox != "")
}

// besideOurs reports whether a pod has the address of one that concerns us.
func (c *cluster) besideOurs(pod *object[podState]) bool {
	return pod != nil && slices.ContainsFunc(c.pods.at(pod.state.address()), concernsUs)
}

// List implements [adapter.Runtime].
func (c *cluster) List(ctx context.Context) ([]adapter.Object, error) {
	// Asked once, so that a scope which is seen meanwhile is in one of the two loops below.
	unlisted := blindSpots{}
	for _, namespace := range watchedNamespaces(c.config.Projects) {
		for _, s := range []scope{{pods, namespace}, {sandboxes, namespace}} {
			if v := c.visibility(s); v != seen {
				unlisted[s] = v
			}
		}
	}
	if unlisted[scope{pods, metav1.NamespaceAll}] != seen {
		return nil, errors.New("cannot list all namespaces: is there a ClusterRoleBinding?")
	}
	if err := cmp.Or(c.readTenants(ctx), c.readStandIns(ctx, unlisted)); err != nil {
		return nil, err
	}
	var objects []adapter.Object
	for _, r := range slices.Concat(c.sandboxes.annotated(), c.pods.annotated()) {
		_, hidden := unlisted.over(r)
		if o, ok := c.object(r); ok && !hidden {
			objects = append(objects, o)
		}
	}
	for s, v := range unlisted {
		for _, o := range c.standIns[s] {
			if v == forbidden {
				o.Err = errForbidden
			}
			objects = append(objects, o)
		}
	}
	return objects, nil
}

// readStandIns has the rows of a scope that is not seen stand in for its objects, so that none is deleted.
// Such a scope gets no new rows, so they are read once.
func (c *cluster) readStandIns(ctx context.Context, unlisted blindSpots) error {
	maps.DeleteFunc(c.standIns, func(s scope, _ []adapter.Object) bool { return unlisted[s] == seen })
	if len(c.standIns) == len(unlisted) {
		return nil
	}
	standIns := map[scope][]adapter.Object{}
	for s := range unlisted {
		standIns[s] = nil
	}
	_, err := c.config.Mesh.Each(ctx, client.Filter{Label: adapter.OwnerLabel + "=" + c.config.owner()}, func(row client.Sandbox) error {
		o := adapter.Object{ID: row.ID}
		o.Name, _ = row.Labels[adapter.ObjectLabel].(string)
		o.UID, _ = row.Labels[adapter.UIDLabel].(string)
		if s, hidden := unlisted.over(refOf(o)); hidden {
			standIns[s] = append(standIns[s], o)
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("list the rows: %w", err)
	}
	c.standIns = standIns
	return nil
}

// readTenants asks the mesh for the projects' prefixes.
func (c *cluster) readTenants(ctx context.Context) error {
	tenants := map[string]tenant{}
	for _, name := range c.config.Projects {
		if _, done := tenants[name]; done {
			continue
		}
		t := tenant{project: name, domain: cmp.Or(c.config.Domains[name], c.config.Domains[""])}
		if name != DefaultProject {
			project, err := c.config.Mesh.Project(ctx, name)
			switch {
			case client.HasCode(err, client.CodeNotFound):
				t.err = fmt.Errorf("the mesh has no project %s, which the controller's --namespace names", name)
			case err != nil:
				return fmt.Errorf("read the project %s: %w", name, err)
			case len(project.Prefix) > kubename.MaxPrefix:
				t.err = fmt.Errorf("the prefix of the project %s is longer than %d characters, which leaves no room for an id", name, kubename.MaxPrefix)
			default:
				t.prefix = project.Prefix
			}
		}
		tenants[name] = t
	}
	c.tenants.Store(&tenants)
	return nil
}

// Get implements [adapter.Runtime].
func (c *cluster) Get(_ context.Context, listed adapter.Object) (adapter.Object, error) {
	r := refOf(listed)
	switch c.visibility(r.scope()) {
	case unseen:
		return adapter.Object{}, errForbidden
	case forbidden:
		return adapter.Object{ID: listed.ID, Name: listed.Name, UID: listed.UID, Err: errForbidden}, nil
	case seen:
	}
	if o, ok := c.object(r); ok {
		return o, nil
	}
	return adapter.Object{}, adapter.ErrGone
}

func (c *cluster) object(r ref) (adapter.Object, bool) {
	var w workload
	if r.kind == sandboxes {
		if sandbox := c.sandboxes.get(r.namespace, r.name); sandbox != nil {
			w = sandboxWorkload(sandbox, c.pods.controlledBy(sandbox))
		}
	} else if pod := c.pods.get(r.namespace, r.name); pod != nil {
		w = podWorkload(pod)
	}
	if w.request == nil {
		return adapter.Object{}, false
	}
	if w.state == adapter.Running {
		w.contested, w.ungoverned = c.contested(w.pod), w.request.egressColumn() != "" && c.workers.ungoverned(w.pod)
	}
	project := cmp.Or(c.config.Projects[r.namespace], c.config.Projects[AllNamespaces])
	secret := func(name string) *object[secretState] { return c.secrets.get(r.namespace, name) }
	return describe(w, (*c.tenants.Load())[project], secret), true
}

// contested reports whether another pod has that one's address. What is left of a namespace that is not seen does not count.
func (c *cluster) contested(pod podState) bool {
	holders := slices.DeleteFunc(c.pods.at(pod.address()), func(o *object[podState]) bool { return c.pods.visibility(o.Namespace) != seen })
	return len(holders) > 1
}

// metadata returns nil if an object is gone. It also reports whether the object asks for a row.
func (c *cluster) metadata(r ref) (meta *metav1.ObjectMeta, asks bool) {
	if r.kind == sandboxes {
		if sandbox := c.sandboxes.get(r.namespace, r.name); sandbox != nil {
			return &sandbox.ObjectMeta, sandbox.request != nil
		}
	} else if pod := c.pods.get(r.namespace, r.name); pod != nil {
		return &pod.ObjectMeta, pod.request != nil
	}
	return nil, false
}

// Pause implements [adapter.Runtime]. agent-sandbox then deletes the pod, and keeps its volumes.
func (c *cluster) Pause(ctx context.Context, o adapter.Object) error {
	return c.setMode(ctx, o, modeSuspended)
}

// Resume implements [adapter.Runtime]. agent-sandbox then makes a new pod, on any node.
func (c *cluster) Resume(ctx context.Context, o adapter.Object) error {
	return c.setMode(ctx, o, modeRunning)
}

// setMode returns once the mirror shows the write, since Get must.
func (c *cluster) setMode(ctx context.Context, o adapter.Object, mode string) error {
	r := refOf(o)
	// With the UID in it, the patch fails on a later Sandbox of the same name.
	patch, _ := json.Marshal(map[string]map[string]string{"metadata": {"uid": o.UID}, "spec": {"operatingMode": mode}}) // strings always marshal
	written, err := c.config.Kubernetes.Resource(sandboxes.resource).Namespace(r.namespace).
		Patch(ctx, r.name, types.MergePatchType, patch, metav1.PatchOptions{FieldManager: component})
	if err != nil {
		return err
	}
	return wait.PollUntilContextTimeout(ctx, echoInterval, maxEcho, true, func(context.Context) (bool, error) {
		now := c.sandboxes.get(r.namespace, r.name)
		return now == nil || now.UID != written.GetUID() || now.Generation >= written.GetGeneration(), nil
	})
}

// Report implements [adapter.Runtime].
func (c *cluster) Report(_ context.Context, o adapter.Object, outcome adapter.Outcome) error {
	if !errors.Is(outcome.Err, errForbidden) { // nothing can be written there
		c.reporter.note(o, outcome)
	}
	return nil
}

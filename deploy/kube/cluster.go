package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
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
	reporter  *reporter

	tenants atomic.Pointer[map[string]tenant] // by project, as of the last List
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
		c.sandboxes.start(ctx, tasks, c.config, func(before, after *object[sandboxState]) {
			o := cmp.Or(after, before)
			c.reporter.queue.Add(ref{sandboxes, o.Namespace, o.Name})
			if !before.sameRow(after) {
				changed()
			}
		}),
		c.pods.start(ctx, tasks, c.config, func(before, after *object[podState]) {
			if !concernsUs(before) && !concernsUs(after) {
				return // as most pods do not
			}
			o := cmp.Or(after, before)
			c.reporter.queue.Add(ref{pods, o.Namespace, o.Name})
			if !before.sameRow(after) {
				changed()
			}
		}),
		c.secrets.start(ctx, tasks, c.config, func(_, _ *object[secretState]) { changed() }),
	)
	var settled []cache.InformerSynced
	for _, i := range informers {
		settled = append(settled, i.settled)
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

// unseen reports whether a namespace is served but has never been listed in full, as when it lacks its RoleBinding.
// That must hold up no other namespace. Nor does it show that its objects are gone.
func (c *cluster) unseen(namespace string) bool {
	return c.sandboxes.lacks(namespace) || c.pods.lacks(namespace) || c.secrets.lacks(namespace)
}

func concernsUs(pod *object[podState]) bool {
	return pod != nil && (pod.settings != nil || pod.Annotations != nil || pod.state.sandbox != "")
}

// List implements [adapter.Runtime].
func (c *cluster) List(ctx context.Context) ([]adapter.Object, error) {
	if err := c.readTenants(ctx); err != nil {
		return nil, err
	}
	// Asked once, so that a namespace which is seen meanwhile is in one of the two loops below.
	unseen := map[string]bool{}
	for _, namespace := range watchedNamespaces(c.config.Projects) {
		if c.unseen(namespace) {
			unseen[namespace] = true
		}
	}
	if unseen[metav1.NamespaceAll] {
		return nil, errors.New("cannot list all namespaces: is there a ClusterRoleBinding?")
	}
	var objects []adapter.Object
	for _, r := range slices.Concat(c.sandboxes.annotated(), c.pods.annotated()) {
		if o, ok := c.object(r); ok && !unseen[r.namespace] {
			objects = append(objects, o)
		}
	}
	if len(unseen) == 0 {
		return objects, nil
	}
	// The rows of an unseen namespace stand in for its objects. Get fails for those, so they are left as they are.
	_, err := c.config.Mesh.Each(ctx, client.Filter{Label: adapter.OwnerLabel + "=" + c.config.owner()}, func(row client.Sandbox) error {
		name, _ := row.Labels[adapter.ObjectLabel].(string)
		if o := (adapter.Object{ID: row.ID, Name: name}); unseen[refOf(o).namespace] {
			objects = append(objects, o)
		}
		return nil
	})
	return objects, err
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
	if c.unseen(r.namespace) {
		return adapter.Object{}, fmt.Errorf("cannot list the namespace %s: has it a RoleBinding?", r.namespace)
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
	if w.settings == nil {
		return adapter.Object{}, false
	}
	project := cmp.Or(c.config.Projects[r.namespace], c.config.Projects[AllNamespaces])
	secret := func(name string) *object[secretState] { return c.secrets.get(r.namespace, name) }
	return describe(w, (*c.tenants.Load())[project], secret), true
}

// metadata returns nil if an object is gone. It also reports whether the object asks for a row.
func (c *cluster) metadata(r ref) (meta *metav1.ObjectMeta, asks bool) {
	if r.kind == sandboxes {
		if sandbox := c.sandboxes.get(r.namespace, r.name); sandbox != nil {
			return &sandbox.ObjectMeta, sandbox.settings != nil
		}
	} else if pod := c.pods.get(r.namespace, r.name); pod != nil {
		return &pod.ObjectMeta, pod.settings != nil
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
		seen := c.sandboxes.get(r.namespace, r.name)
		return seen == nil || seen.UID != written.GetUID() || seen.Generation >= written.GetGeneration(), nil
	})
}

// Report implements [adapter.Runtime].
func (c *cluster) Report(_ context.Context, o adapter.Object, outcome adapter.Outcome) error {
	c.reporter.note(o, outcome)
	return nil
}

package kube

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

// The indexes of pods.
const (
	bySandbox = "sandbox" // that controls them
	byAddress = "address"
)

// sandboxKey has the namespace, since a pod can name any UID as its owner's.
func sandboxKey(namespace string, uid types.UID) string { return namespace + "/" + string(uid) }

// A mirror holds the objects of one kind in the namespaces that are served.
// While the API server is away it keeps what it has, so an outage deletes no row.
type mirror[State comparable] struct {
	kind   kind
	fields string // a selector, or ""
	read   func(*unstructured.Unstructured) *object[State]

	// There is one informer for each namespace, so that a RoleBinding in each is
	// enough. If all namespaces are served there is one, under [metav1.NamespaceAll].
	informers map[string]*informer
	noAPI     sync.Once // logs that the cluster lacks the kind
}

type informer struct {
	cache.SharedIndexInformer
	failed atomic.Bool // at least once
	access access
}

// settled reports whether it has been filled, or has tried and failed.
func (i *informer) settled() bool { return i.HasSynced() || i.failed.Load() }

// prepare returns the informers that fill the mirror once they run. In a call of changed, before or after may be nil.
func (m *mirror[State]) prepare(config Config, changed func(before, after *object[State])) []*informer {
	typed := func(item any) *object[State] {
		if missed, ok := item.(cache.DeletedFinalStateUnknown); ok {
			item = missed.Obj
		}
		o, _ := item.(*object[State])
		return o
	}
	m.informers = map[string]*informer{}
	for _, namespace := range watchedNamespaces(config.Projects) {
		informer := new(informer)
		informer.SharedIndexInformer = cache.NewSharedIndexInformer(m.source(config, namespace, &informer.access),
			new(unstructured.Unstructured), 0, cache.Indexers{bySandbox: indexBySandbox, byAddress: indexByAddress})
		// These three fail only once the informer has started.
		_ = informer.SetTransform(func(item any) (any, error) {
			if u, ok := item.(*unstructured.Unstructured); ok {
				return m.read(u), nil
			}
			return item, nil
		})
		_ = informer.SetWatchErrorHandlerWithContext(func(ctx context.Context, _ *cache.Reflector, err error) {
			informer.failed.Store(true)
			if ctx.Err() == nil && !apierrors.IsNotFound(err) {
				config.Log.Warn("cannot watch; trying again", "kind", m.kind.name, "namespace", cmp.Or(namespace, AllNamespaces), "err", err)
			}
		})
		_, _ = informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
			AddFunc:    func(after any) { changed(nil, typed(after)) },
			UpdateFunc: func(before, after any) { changed(typed(before), typed(after)) },
			DeleteFunc: func(before any) { changed(typed(before), nil) },
		})
		m.informers[namespace] = informer
	}
	return slices.Collect(maps.Values(m.informers))
}

func watchedNamespaces(projects map[string]string) (watched []string) {
	for namespace := range projects {
		if namespace == AllNamespaces {
			return []string{metav1.NamespaceAll}
		}
		watched = append(watched, namespace)
	}
	return watched
}

func (m *mirror[State]) source(config Config, namespace string, access *access) *cache.ListWatch {
	api := config.Kubernetes.Resource(m.kind.resource).Namespace(namespace)
	return &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			options.FieldSelector = m.fields
			// An informer's first list takes any version. From an API server that
			// lags, that would lack the newest objects, and their rows would be deleted.
			if options.ResourceVersion == "0" {
				options.ResourceVersion = ""
			}
			list, err := api.List(ctx, options)
			access.note(err)
			if apierrors.IsNotFound(err) && m.kind == sandboxes {
				// The informer goes on asking, and finds the CRD when it comes.
				m.noAPI.Do(func() {
					config.Log.Info("the cluster has no such API, so only pods are published", "api", m.kind.apiVersion())
				})
			}
			return list, err
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.FieldSelector = m.fields
			watcher, err := api.Watch(ctx, options)
			access.note(err)
			return watcher, err
		},
	}
}

func indexBySandbox(item any) ([]string, error) {
	if pod, ok := item.(*object[podState]); ok && pod.state.sandbox != "" {
		return []string{sandboxKey(pod.Namespace, pod.state.sandbox)}, nil
	}
	return nil, nil
}

func indexByAddress(item any) ([]string, error) {
	if pod, ok := item.(*object[podState]); ok && pod.state.address() != "" {
		return []string{pod.state.address()}, nil
	}
	return nil, nil
}

// informer returns nil for a namespace that is not served.
func (m *mirror[State]) informer(namespace string) *informer {
	return cmp.Or(m.informers[namespace], m.informers[metav1.NamespaceAll])
}

// visibility says how far the mirror can be trusted for a namespace. One that is not served is seen to be empty.
func (m *mirror[State]) visibility(namespace string) visibility {
	switch i := m.informer(namespace); {
	case i == nil:
		return seen
	case !i.HasSynced():
		return max(unseen, i.access.visibility())
	default:
		return i.access.visibility()
	}
}

// get returns nil if there is no such object.
func (m *mirror[State]) get(namespace, name string) *object[State] {
	item, _, _ := m.informer(namespace).GetStore().GetByKey(namespace + "/" + name) // a store in memory has no errors
	o, _ := item.(*object[State])
	return o
}

// controlledBy returns a Sandbox's objects.
func (m *mirror[State]) controlledBy(sandbox *object[sandboxState]) (objects []*object[State]) {
	items, _ := m.informer(sandbox.Namespace).GetIndexer().ByIndex(bySandbox, sandboxKey(sandbox.Namespace, sandbox.UID)) // the index exists
	for _, item := range items {
		objects = append(objects, item.(*object[State]))
	}
	return objects
}

// at returns the objects of all namespaces that have an address.
func (m *mirror[State]) at(address string) (objects []*object[State]) {
	for _, i := range m.informers {
		items, _ := i.GetIndexer().ByIndex(byAddress, address) // the index exists
		for _, item := range items {
			objects = append(objects, item.(*object[State]))
		}
	}
	return objects
}

// annotated lists the objects that ask for a row.
func (m *mirror[State]) annotated() (refs []ref) {
	for _, i := range m.informers {
		for _, item := range i.GetStore().List() {
			if o := item.(*object[State]); o.request != nil {
				refs = append(refs, ref{m.kind, o.Namespace, o.Name})
			}
		}
	}
	return refs
}

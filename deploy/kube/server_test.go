package kube

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"net"
	"os"
	"strconv"
	"sync"
	"syscall"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
)

// An apiServer stands in for Kubernetes' where minutes must pass. The real one is in sim/e2e/kubernetes.
type apiServer struct {
	mu        sync.Mutex
	objects   map[key]*unstructured.Unstructured // which are never changed
	history   []change                           // a version is a length of this
	news      chan struct{}                      // closed and replaced at every call of edit
	away      bool
	noCRD     bool
	forbidden string // a namespace
}

type key struct {
	resource        schema.GroupVersionResource
	namespace, name string
}

type change struct {
	key
	event watch.Event
}

func newAPIServer() *apiServer {
	s := &apiServer{noCRD: true, objects: map[key]*unstructured.Unstructured{}, news: make(chan struct{})}
	system := new(unstructured.Unstructured)
	system.SetUID(types.UID(rand.Text()))
	s.store(key{namespaces.resource, "", metav1.NamespaceSystem}, system)
	return s
}

func (s *apiServer) edit(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
	close(s.news)
	s.news = make(chan struct{})
}

// store deletes the object if u is nil.
func (s *apiServer) store(k key, u *unstructured.Unstructured) {
	kind := watch.Modified
	if u == nil {
		kind, u = watch.Deleted, s.objects[k]
	} else if s.objects[k] == nil {
		kind = watch.Added
	}
	u = u.DeepCopy()
	u.SetResourceVersion(strconv.Itoa(len(s.history) + 1))
	s.objects[k] = u
	if kind == watch.Deleted {
		delete(s.objects, k)
	}
	s.history = append(s.history, change{k, watch.Event{Type: kind, Object: u}})
}

func (s *apiServer) Resource(resource schema.GroupVersionResource) dynamic.NamespaceableResourceInterface {
	return collection{server: s, resource: resource}
}

// A collection is the objects of one kind in one namespace.
type collection struct {
	dynamic.ResourceInterface
	server    *apiServer
	resource  schema.GroupVersionResource
	namespace string
}

func (c collection) Namespace(namespace string) dynamic.ResourceInterface {
	c.namespace = namespace
	return c
}

func (c collection) holds(k key) bool { return k.resource == c.resource && k.namespace == c.namespace }

func (c collection) refusal() error {
	switch {
	case c.server.away:
		return &net.OpError{Op: "dial", Err: os.NewSyscallError("connect", syscall.ECONNREFUSED)}
	case c.namespace != "" && c.server.forbidden == c.namespace:
		return apierrors.NewForbidden(c.resource.GroupResource(), "", errors.New("no RoleBinding"))
	case c.server.noCRD && c.resource == sandboxes.resource:
		return apierrors.NewNotFound(c.resource.GroupResource(), "")
	}
	return nil
}

func (c collection) Get(_ context.Context, name string, _ metav1.GetOptions, _ ...string) (*unstructured.Unstructured, error) {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	return c.get(name)
}

func (c collection) get(name string) (*unstructured.Unstructured, error) {
	if err := c.refusal(); err != nil {
		return nil, err
	}
	if u := c.server.objects[key{c.resource, c.namespace, name}]; u != nil {
		return u.DeepCopy(), nil
	}
	return nil, apierrors.NewNotFound(c.resource.GroupResource(), name)
}

func (c collection) Create(ctx context.Context, u *unstructured.Unstructured, _ metav1.CreateOptions, _ ...string) (*unstructured.Unstructured, error) {
	return c.Update(ctx, u, metav1.UpdateOptions{})
}

func (c collection) Update(_ context.Context, u *unstructured.Unstructured, _ metav1.UpdateOptions, _ ...string) (_ *unstructured.Unstructured, err error) {
	c.server.edit(func() {
		if err = c.refusal(); err == nil {
			c.server.store(key{c.resource, c.namespace, u.GetName()}, u)
		}
	})
	return u, err
}

func (c collection) Patch(_ context.Context, name string, _ types.PatchType, data []byte, _ metav1.PatchOptions, _ ...string) (u *unstructured.Unstructured, err error) {
	var patch map[string]any
	if err := json.Unmarshal(data, &patch); err != nil {
		return nil, err
	}
	c.server.edit(func() {
		if u, err = c.get(name); err == nil {
			merge(u.Object, patch)
			c.server.store(key{c.resource, c.namespace, name}, u)
		}
	})
	return u, err
}

func merge(into, patch map[string]any) {
	for name, value := range patch {
		inner, nested := value.(map[string]any)
		present, both := into[name].(map[string]any)
		switch {
		case value == nil:
			delete(into, name)
		case nested && both:
			merge(present, inner)
		default:
			into[name] = value
		}
	}
}

func (c collection) List(context.Context, metav1.ListOptions) (*unstructured.UnstructuredList, error) {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	list := new(unstructured.UnstructuredList)
	list.SetResourceVersion(strconv.Itoa(len(c.server.history)))
	for k, u := range c.server.objects {
		if c.holds(k) {
			list.Items = append(list.Items, *u.DeepCopy())
		}
	}
	return list, c.refusal()
}

func (c collection) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	if _, _, err := c.since(0); err != nil {
		return nil, err
	}
	version, err := strconv.Atoi(options.ResourceVersion)
	if err != nil || options.SendInitialEvents != nil {
		return nil, apierrors.NewBadRequest("list first")
	}
	events := make(chan watch.Event)
	watcher := watch.NewProxyWatcher(events)
	go func() {
		defer close(events)
		for {
			changes, news, err := c.since(version)
			if err != nil {
				return
			}
			version += len(changes)
			for _, next := range changes {
				if !c.holds(next.key) {
					continue
				}
				select {
				case events <- next.event:
				case <-watcher.StopChan():
					return
				}
			}
			select {
			case <-news:
			case <-watcher.StopChan():
				return
			case <-ctx.Done():
				return
			}
		}
	}()
	return watcher, nil
}

func (c collection) since(version int) ([]change, <-chan struct{}, error) {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	return c.server.history[version:], c.server.news, c.refusal()
}

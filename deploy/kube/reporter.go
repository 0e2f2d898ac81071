package kube

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"

	"github.com/sandmesh/sandmesh/deploy/adapter"
)

// The annotations that the controller writes, and never takes as settings.
const (
	idAnnotation    = adapter.Prefix + "id"
	urlsAnnotation  = adapter.Prefix + "urls"   // JSON, by port
	appAnnotation   = adapter.Prefix + "app_id" // the mesh's name for its app
	errorAnnotation = adapter.Prefix + "error"
)

var reportedAnnotations = []string{idAnnotation, urlsAnnotation, appAnnotation, errorAnnotation}

const (
	reporters  = 4 // writes at once, which is all that the controller asks of the API server in bulk
	maxReport  = 30 * time.Second
	maxMessage = 1000 // bytes; Kubernetes takes 1 KiB in an Event

	// The pause before a write is tried again doubles between these.
	minReportRetry = 100 * time.Millisecond
	maxReportRetry = time.Minute
)

// A reporter writes what became of each object to its annotations, and an Event when it is refused.
//
// It compares before it writes. So a new leader writes nothing, annotations that someone
// removes come back, and those of an object that no longer asks for a row go away.
type reporter struct {
	config   Config
	metadata func(ref) (*metav1.ObjectMeta, bool)
	object   func(ref) (adapter.Object, bool)
	queue    workqueue.TypedRateLimitingInterface[ref] // holds each object at most once

	mu       sync.Mutex
	outcomes map[ref]outcome
}

type outcome struct {
	adapter.Outcome
	uid types.UID
}

func newReporter(config Config, metadata func(ref) (*metav1.ObjectMeta, bool), object func(ref) (adapter.Object, bool)) *reporter {
	retries := workqueue.NewTypedItemExponentialFailureRateLimiter[ref](minReportRetry, maxReportRetry)
	return &reporter{config: config, metadata: metadata, object: object, queue: workqueue.NewTypedRateLimitingQueue(retries), outcomes: map[ref]outcome{}}
}

func (r *reporter) note(o adapter.Object, what adapter.Outcome) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.outcomes[refOf(o)] = outcome{what, types.UID(o.UID)}
	r.queue.Add(refOf(o))
}

// run returns once ctx has ended and the queue is shut down.
func (r *reporter) run(ctx context.Context) {
	var tasks sync.WaitGroup
	for range reporters {
		tasks.Go(func() {
			for r.next(ctx) {
			}
		})
	}
	tasks.Wait()
}

func (r *reporter) next(ctx context.Context) bool {
	subject, shutDown := r.queue.Get()
	if shutDown || ctx.Err() != nil {
		return false
	}
	defer r.queue.Done(subject)
	err := r.report(ctx, subject)
	if err == nil || apierrors.IsNotFound(err) || ctx.Err() != nil {
		r.queue.Forget(subject)
		return true
	}
	if r.queue.NumRequeues(subject) == 0 {
		r.config.Log.Warn("cannot annotate; trying again", "name", subject.String(), "err", err)
	}
	r.queue.AddRateLimited(subject)
	return true
}

func (r *reporter) report(ctx context.Context, subject ref) error {
	meta, want := r.wanted(subject)
	if meta == nil || maps.Equal(meta.Annotations, want) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, maxReport)
	defer cancel()

	var errEvent error
	if refusal := want[errorAnnotation]; refusal != "" && refusal != meta.Annotations[errorAnnotation] {
		errEvent = r.warn(ctx, subject, meta.UID, refusal)
	}
	annotations := map[string]*string{} // null removes one
	for _, key := range reportedAnnotations {
		annotations[key] = nil
		if want[key] != "" {
			annotations[key] = new(want[key])
		}
	}
	// With the UID in it, the patch fails on a later object of the same name.
	type metadata struct {
		UID         types.UID          `json:"uid"`
		Annotations map[string]*string `json:"annotations"`
	}
	patch, _ := json.Marshal(map[string]metadata{"metadata": {meta.UID, annotations}}) // strings always marshal
	_, err := r.config.Kubernetes.Resource(subject.kind.resource).Namespace(subject.namespace).
		Patch(ctx, subject.name, types.MergePatchType, patch, metav1.PatchOptions{FieldManager: component})
	return errors.Join(errEvent, err)
}

// wanted returns an object, and the annotations that it should have. The object is nil if there is nothing to say yet, or any more.
func (r *reporter) wanted(subject ref) (*metav1.ObjectMeta, map[string]string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	meta, asks := r.metadata(subject)
	last := r.outcomes[subject]
	switch {
	case meta == nil:
		delete(r.outcomes, subject)
		return nil, nil
	case !asks:
		return meta, nil
	case last.uid != meta.UID:
		return nil, nil
	case last.Err != nil:
		message := last.Err.Error()
		return meta, map[string]string{errorAnnotation: strings.ToValidUTF8(message[:min(len(message), maxMessage)], "")}
	}
	o, ok := r.object(subject)
	if !ok || o.Err != nil {
		return nil, nil // it has changed since, and another outcome follows
	}
	urls, _ := json.Marshal(last.URLs) // numbers and strings always marshal
	want := map[string]string{idAnnotation: o.ID, urlsAnnotation: string(urls)}
	if o.App != "" {
		want[appAnnotation] = o.App
	}
	return meta, want
}

// warn names an Event after what it says, so that saying it again adds none.
func (r *reporter) warn(ctx context.Context, subject ref, uid types.UID, message string) error {
	sum := sha256.Sum256([]byte(string(uid) + message))
	now := time.Now().UTC().Format(time.RFC3339)
	event := &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": events.apiVersion(), "kind": events.name,
		"metadata": map[string]any{"name": fmt.Sprintf("%s.%x", component, sum[:16])},
		"involvedObject": map[string]any{
			"apiVersion": subject.kind.apiVersion(), "kind": subject.kind.name, "namespace": subject.namespace, "name": subject.name, "uid": string(uid),
		},
		"type": "Warning", "reason": "NotPublished", "message": message,
		"source": map[string]any{"component": component}, "count": int64(1), "firstTimestamp": now, "lastTimestamp": now,
	}}
	_, err := r.config.Kubernetes.Resource(events.resource).Namespace(subject.namespace).Create(ctx, event, metav1.CreateOptions{})
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("create an Event: %w", err)
	}
	return nil
}

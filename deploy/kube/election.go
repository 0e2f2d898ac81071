package kube

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
)

// These are the times of Kubernetes' own controllers.
const (
	leaseDuration = 15 * time.Second // that a Lease must stay unchanged before another replica takes it
	renewDeadline = 10 * time.Second // that a leader goes on without renewing it
	retryPeriod   = 2 * time.Second  // between two tries to take or renew it
)

// An election lets one replica work at a time, by a Lease that each writes only at the version that it read.
//
// No two clocks are compared. A leader stops renewDeadline after it began its last renewal that succeeded. The others
// see that renewal later than it began, and wait leaseDuration from then. So the leader has five seconds to stop.
type election struct {
	leases   dynamic.ResourceInterface
	identity string
	log      *slog.Logger

	seenVersion string // of the Lease; "" if there was none
	seenHolder  string // the last that there was
	seenAt      time.Time
	lastFailure string // logged already
}

// run calls lead for each term that it wins, until ctx ends. The context of lead ends with the term.
func (e *election) run(ctx context.Context, lead func(context.Context)) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		began := time.Now()
		if !e.try(ctx, began.Add(renewDeadline)) {
			return
		}
		e.log.Info("leading", "identity", e.identity)
		term, end := context.WithCancel(ctx)
		stopped := make(chan struct{})
		go func() {
			defer close(stopped)
			defer end()
			lead(term)
		}()
		e.renew(term, began)
		end()
		<-stopped
		if ctx.Err() == nil {
			e.log.Warn("no longer leading")
			return
		}
		e.release(context.WithoutCancel(ctx))
	}, retryPeriod)
}

// renew returns when the Lease may no longer be this replica's, or ctx ends.
func (e *election) renew(ctx context.Context, renewed time.Time) {
	for {
		deadline := renewed.Add(renewDeadline)
		select {
		case <-ctx.Done():
			return
		case <-time.After(min(retryPeriod, time.Until(deadline))):
		}
		began := time.Now()
		if !began.Before(deadline) {
			return
		}
		if e.try(ctx, deadline) {
			renewed = began
		} else if e.seenHolder != e.identity {
			return // someone has replaced the Lease
		}
	}
}

// try reports whether it has taken or renewed the Lease.
func (e *election) try(ctx context.Context, deadline time.Time) bool {
	attempt, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	held, err := e.acquire(attempt)
	switch {
	case err == nil:
		e.lastFailure = ""
	case ctx.Err() != nil, apierrors.IsConflict(err), apierrors.IsAlreadyExists(err): // another replica was first
	case err.Error() != e.lastFailure:
		e.lastFailure = err.Error()
		e.log.Warn("cannot hold the Lease; trying again", "err", err)
	}
	return held
}

func (e *election) acquire(ctx context.Context) (bool, error) {
	lease, err := e.leases.Get(ctx, component, metav1.GetOptions{})
	missing := apierrors.IsNotFound(err)
	switch {
	case missing: // deleting a Lease does not stop its holder
		lease = new(unstructured.Unstructured)
		lease.SetAPIVersion(leases.apiVersion())
		lease.SetKind(leases.name)
		lease.SetName(component)
	case err != nil:
		return false, err
	case holderOf(lease) != e.seenHolder:
		e.seenHolder = holderOf(lease)
		if e.heldByAnother() {
			e.log.Info("standing by", "leader", e.seenHolder)
		}
	}
	if version := lease.GetResourceVersion(); version != e.seenVersion {
		e.seenVersion, e.seenAt = version, time.Now()
	}
	if e.heldByAnother() && time.Since(e.seenAt) < leaseDuration {
		return false, nil
	}
	if missing {
		_, err = e.leases.Create(ctx, heldBy(lease, e.identity), metav1.CreateOptions{})
	} else {
		_, err = e.leases.Update(ctx, heldBy(lease, e.identity), metav1.UpdateOptions{})
	}
	if err != nil {
		return false, err
	}
	e.seenHolder = e.identity
	return true, nil
}

func (e *election) heldByAnother() bool { return e.seenHolder != "" && e.seenHolder != e.identity }

// release lets the next leader start at once.
func (e *election) release(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, renewDeadline)
	defer cancel()
	lease, err := e.leases.Get(ctx, component, metav1.GetOptions{})
	if err == nil && holderOf(lease) == e.identity {
		_, err = e.leases.Update(ctx, heldBy(lease, ""), metav1.UpdateOptions{})
	}
	if err != nil {
		e.log.Warn(fmt.Sprintf("cannot release the Lease, so the next leader waits %s", leaseDuration), "err", err)
	}
}

func holderOf(lease *unstructured.Unstructured) string { return text(lease, "spec", "holderIdentity") }

func heldBy(lease *unstructured.Unstructured, identity string) *unstructured.Unstructured {
	lease.Object["spec"] = map[string]any{
		"holderIdentity":       identity,
		"leaseDurationSeconds": int64(leaseDuration / time.Second),
		"renewTime":            time.Now().UTC().Format(metav1.RFC3339Micro),
	}
	return lease
}

package kube

import (
	"context"
	"log/slog"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"
)

// A leaseServer keeps one Lease, and knows who leads.
type leaseServer struct {
	mu      sync.Mutex
	lease   *unstructured.Unstructured
	version int
	leaders []*replica
}

// A replica is a controller, with its own path to the server.
type replica struct {
	dynamic.ResourceInterface
	server *leaseServer
	cutOff atomic.Bool
	stop   context.CancelFunc
}

func (r *replica) call(ctx context.Context, write *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	if r.cutOff.Load() {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	time.Sleep(10 * time.Millisecond) // so that replicas read before any has written
	s := r.server
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case write == nil && s.lease == nil:
		return nil, apierrors.NewNotFound(leases.resource.GroupResource(), component)
	case write == nil:
	case s.lease != nil && write.GetResourceVersion() != s.lease.GetResourceVersion():
		return nil, apierrors.NewConflict(leases.resource.GroupResource(), component, nil)
	default:
		s.lease, s.version = write.DeepCopy(), s.version+1
		s.lease.SetResourceVersion(strconv.Itoa(s.version))
	}
	return s.lease.DeepCopy(), nil
}

func (r *replica) Get(ctx context.Context, _ string, _ metav1.GetOptions, _ ...string) (*unstructured.Unstructured, error) {
	return r.call(ctx, nil)
}

func (r *replica) Create(ctx context.Context, u *unstructured.Unstructured, _ metav1.CreateOptions, _ ...string) (*unstructured.Unstructured, error) {
	return r.call(ctx, u)
}

func (r *replica) Update(ctx context.Context, u *unstructured.Unstructured, _ metav1.UpdateOptions, _ ...string) (*unstructured.Unstructured, error) {
	return r.call(ctx, u)
}

func TestOneReplicaLeadsAtATime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := new(leaseServer)
		var replicas sync.WaitGroup
		defer replicas.Wait()
		for i := range 3 {
			r := &replica{server: s}
			ctx, stop := context.WithCancel(t.Context())
			r.stop = stop
			defer stop()
			e := &election{leases: r, identity: strconv.Itoa(i), log: slog.New(slog.DiscardHandler)}
			replicas.Go(func() {
				e.run(ctx, func(term context.Context) {
					s.mu.Lock()
					s.leaders = append(s.leaders, r)
					if len(s.leaders) > 1 {
						t.Error("two replicas lead at once")
					}
					s.mu.Unlock()
					<-term.Done()
					time.Sleep(3 * time.Second) // it is slow to stop
					s.mu.Lock()
					defer s.mu.Unlock()
					s.leaders = slices.DeleteFunc(s.leaders, func(other *replica) bool { return other == r })
				})
			})
		}
		leaderAfter := func(d time.Duration) *replica {
			t.Helper()
			time.Sleep(d)
			s.mu.Lock()
			defer s.mu.Unlock()
			if len(s.leaders) != 1 {
				t.Fatalf("%d replicas lead", len(s.leaders))
			}
			return s.leaders[0]
		}

		first := leaderAfter(time.Second)
		if leaderAfter(time.Hour) != first {
			t.Error("the leader changed for no reason")
		}
		s.mu.Lock()
		s.lease = nil
		s.mu.Unlock()
		if leaderAfter(time.Minute) != first {
			t.Error("deleting the Lease changed the leader")
		}
		first.cutOff.Store(true)
		s.mu.Lock()
		s.lease = nil // which the leader cannot see
		s.mu.Unlock()
		second := leaderAfter(leaseDuration + 3*retryPeriod)
		first.cutOff.Store(false)
		if second == first || leaderAfter(time.Minute) != second {
			t.Error("a leader that was cut off should give way, for good")
		}
		second.stop()
		if leaderAfter(leaseDuration/2) == second {
			t.Error("a leader that stops should hand over at once")
		}

		s.mu.Lock()
		heldBy(s.lease, "a newcomer, which found no Lease").SetResourceVersion("another")
		s.mu.Unlock()
		time.Sleep(retryPeriod + 4*time.Second)
		s.mu.Lock()
		defer s.mu.Unlock()
		if len(s.leaders) > 0 {
			t.Error("a leader should stop once it sees another's Lease")
		}
	})
}

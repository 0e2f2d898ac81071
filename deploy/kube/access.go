package kube

import (
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// A visibility is how far the controller knows one kind of object in a namespace. The greater is the worse.
type visibility int

const (
	seen visibility = iota
	// An unseen namespace has not been listed yet, or was refused a moment ago. Its rows are left as they are.
	unseen
	// A forbidden one goes on being refused. Its rows are closed, but kept with their links.
	//
	// Leaving them to run is not safe. Whoever administers a namespace can delete its RoleBinding, and deleting the namespace
	// does. The rows would then outlive their pods for good, and lead to whichever pods got those addresses next.
	//
	// A 404 is a refusal too. It says that one version of an API is not served, as during an upgrade of
	// agent-sandbox or the start of an API server, and nothing of whether its objects still exist.
	forbidden
)

const (
	// maxForbidden outlasts the refusals of an API server that has just started, and has yet to read its RBAC rules.
	maxForbidden = 15 * time.Second
	// catchUp is for an informer that is let in again to replace what it holds. It does not say when it has.
	catchUp = 5 * time.Second
)

// An access follows whether the API server lets an informer read.
type access struct {
	changed func() // called when its visibility has

	mu        sync.Mutex
	now       visibility
	refusedAt time.Time   // when the present refusals began
	recovery  *time.Timer // runs while the last answer was no refusal, but now does not say so yet
}

func (a *access) visibility() visibility {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.now
}

// note takes the result of a list or a watch. An outage says nothing either way.
func (a *access) note(err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case apierrors.IsForbidden(err), apierrors.IsNotFound(err):
		if a.recovery != nil {
			a.recovery.Stop()
			a.recovery = nil
		}
		if a.now == seen {
			a.now, a.refusedAt = unseen, time.Now()
			a.changed()
		} else if a.now == unseen && time.Since(a.refusedAt) >= maxForbidden {
			a.now = forbidden
			a.changed()
		}
	case err == nil && a.now != seen && a.recovery == nil:
		a.recovery = time.AfterFunc(catchUp, a.restore)
	}
}

func (a *access) restore() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.recovery != nil { // or else a refusal came as the timer fired
		a.now, a.recovery = seen, nil
		a.changed()
	}
}

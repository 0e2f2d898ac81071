// Package adapter keeps the catalog in step with a container runtime. It turns the runtime's
// labelled objects into rows, and the idle and wake events into its pause and resume.
// `sandmesh docker` and sandmesh-kube are each a [Runtime] under one [Reconciler].
//
// Three rules make it safe to kill at any moment:
//
//   - It acts on what the runtime and the catalog hold now. An event only says where to look.
//   - It marks its rows with [OwnerLabel], and writes no row that lacks its mark.
//   - It deletes a row only after the runtime has said that the object is gone.
package adapter

import (
	"context"
	"errors"
	"reflect"
)

// The labels that mark a row. A project's key cannot write them.
const (
	OwnerLabel  = "sandmesh.adapter" // [Config.Owner]
	ObjectLabel = "sandmesh.object"  // [Object.Name]
	UIDLabel    = "sandmesh.uid"     // [Object.UID]
	tokenLabel  = "sandmesh.token"   // present while the row's token is the object's
)

// A State is what an object is doing.
type State int

const (
	Down    State = iota // starting, stopping or stopped: its row is paused, and a visitor cannot change that
	Paused               // [Runtime.Resume] would run it
	Running              // it has a worker and a target
)

// An Object is a container, a pod or the like, that asks for a row.
type Object struct {
	ID      string // of the row
	Project string // "" leaves it to the node
	Domain  string // "" keeps the row's, which is the mesh's first unless someone has changed it

	Name string // as the runtime's users know it
	// UID tells it from earlier objects with the same ID. Their row is deleted and made
	// anew, so that no link or token of theirs opens this one.
	UID string

	State                  State
	Worker, Target, Device string
	Settings

	// Err refuses it. It then gets no row. If it has one, that is paused and loses its target,
	// so a mistyped restriction closes the sandbox, and mending the mistake brings back its links.
	Err error
}

func (o Object) equal(other Object) bool {
	if message(o.Err) != message(other.Err) {
		return false
	}
	o.Err, other.Err = nil, nil
	return reflect.DeepEqual(o, other)
}

func message(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

// ErrGone is what [Runtime.Get] says of an object that no longer exists, or no longer asks for a row.
var ErrGone = errors.New("the object is gone")

// A Runtime is where the objects live. It is called from several goroutines,
// but never twice at once for one ID.
type Runtime interface {
	// List returns all objects or an error, never a part: rows are deleted on its word.
	List(ctx context.Context) ([]Object, error)

	// Get reads a listed object again. It must show every Pause and Resume that has returned.
	Get(ctx context.Context, o Object) (Object, error)

	// Pause is called once the edges hold the object's visitors. After an error its row runs again.
	Pause(ctx context.Context, o Object) error

	// Resume need not wait for the object to run, if [Reconciler.Changed] is called when it does.
	Resume(ctx context.Context, o Object) error

	// Report is called with an object's first outcome, and with each that differs. After an error it is called again.
	Report(ctx context.Context, o Object, outcome Outcome) error
}

// An Outcome is what became of an object's request for a row.
type Outcome struct {
	URLs map[int]string // by port
	Err  error          // why it is not served. The node's refusals wrap a *client.Error.
}

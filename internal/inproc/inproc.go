// Package inproc is what the dev mesh and the simulator, which run many nodes in
// one process, may ask of node.Run beyond its options. It travels in the
// context, so that none of it is part of package node's API.
package inproc

import (
	"context"

	"github.com/sandmesh/sandmesh/catalog"
)

// Options are for one node. All are optional.
type Options struct {
	// Pending says what else the program has yet to start, or "". Until then the node's status is not ready.
	Pending func() string

	Opened   func(*catalog.Store) // called before gossip starts
	Volatile bool                 // do not wait for the disk
	Proofs   *catalog.ProofCache  // shared by the nodes of one process
}

type key struct{}

// With returns a context under which node.Run obeys the options.
func With(ctx context.Context, options Options) context.Context {
	return context.WithValue(ctx, key{}, options)
}

// From returns the options that [With] put into ctx, or none.
func From(ctx context.Context) Options {
	options, _ := ctx.Value(key{}).(Options)
	return options
}

package catalog

import (
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// An Origin is one boot of one node: the first ten bytes of the node's key, then
// six that tell its boots apart. Each origin numbers its own writes from 1.
type Origin = vector.Origin

// originOf reports whether an origin is a boot of the node with the given key.
func originOf(o Origin, key identity.Key) bool {
	return [engine.OriginKeyBytes]byte(o[:]) == [engine.OriginKeyBytes]byte(key[:])
}

// A Stamp names one write, by its Clock, its Origin and its Number. The zero Stamp is before all others.
type Stamp = row.Stamp

// A Version orders the placements of one life.
type Version struct {
	Generation uint64
	Stamp      Stamp
}

// After reports whether v wins over w: the higher generation does, whatever the clocks say.
func (v Version) After(w Version) bool {
	if v.Generation != w.Generation {
		return v.Generation > w.Generation
	}
	return v.Stamp.After(w.Stamp)
}

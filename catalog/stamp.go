package catalog

import (
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// An Origin is one boot of one node: the first ten bytes of the node's key, then
// six that tell its boots apart. Each origin numbers its own writes from 1.
type Origin = vector.Origin

// A Stamp names one write. The zero Stamp is before all others.
type Stamp struct {
	Clock  uint64 // hybrid logical clock: Unix milliseconds << 16, plus a counter
	Origin Origin
	Number uint64 // among the origin's writes
}

// Compare orders writes by clock, then origin, then number.
func (s Stamp) Compare(t Stamp) int { return row.Stamp(s).Compare(row.Stamp(t)) }

// After reports whether s wins over t.
func (s Stamp) After(t Stamp) bool { return s.Compare(t) > 0 }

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

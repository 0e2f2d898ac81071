package engine

import (
	"maps"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// A TxnVector is the version vector and the floor, as of a transaction.
type TxnVector struct {
	engine *Engine
	head   *row.Stamp // the transaction's latest local write

	seen   vector.Vector // the origins whose entry has changed
	floor  vector.Vector
	raised bool // the floor has changed
}

// Spans returns an origin's entry.
func (tv *TxnVector) Spans(o vector.Origin) vector.Spans {
	if o == tv.head.Origin && tv.head.Number > 0 {
		return vector.Spans{{First: 1, Last: tv.head.Number}}
	}
	if spans, ok := tv.seen[o]; ok {
		return spans
	}
	return tv.engine.seen[o]
}

// Has reports whether this node has seen one write.
func (tv *TxnVector) Has(o vector.Origin, number uint64) bool { return tv.Spans(o).Has(number) }

// See adds another origin's writes. This boot's own are numbered here alone.
func (tv *TxnVector) See(o vector.Origin, spans vector.Spans) {
	if seen := tv.Spans(o); o != tv.head.Origin && seen.Lacks(spans) > 0 {
		tv.seen[o] = seen.Union(spans)
	}
}

// Forget takes other nodes' writes out of the vector and the floor.
func (tv *TxnVector) Forget(writes vector.Vector) {
	for o, spans := range writes {
		if o != tv.head.Origin {
			tv.seen[o] = tv.Spans(o).Without(spans)
		}
	}
	tv.floor = vector.Without(tv.floor, writes) // persist writes the floor of each origin in seen
}

// UnderFloor reports whether a write lies under the floor.
func (tv *TxnVector) UnderFloor(write row.Stamp) bool {
	return tv.floor.Has(write.Origin, write.Number)
}

// RaiseFloor adds writes to the floor.
func (tv *TxnVector) RaiseFloor(to vector.Vector) {
	if !tv.floor.Covers(to) {
		tv.floor, tv.raised = vector.Union(tv.floor, to), true
	}
}

// persist writes the origins that have changed.
func (tv *TxnVector) persist(v *View) {
	if *tv.head != tv.engine.state.Head {
		tv.seen[tv.head.Origin] = tv.Spans(tv.head.Origin)
	}
	changed := tv.seen
	if tv.raised {
		changed = maps.Clone(tv.seen)
		for o, spans := range tv.floor {
			if !slices.Equal(spans, tv.engine.floor[o]) {
				changed[o] = tv.Spans(o)
			}
		}
	}
	for o, spans := range changed {
		v.Exec(`REPLACE INTO _origins VALUES (?, ?, ?)`, o[:], spans.Append(nil), tv.floor[o].Append(nil))
	}
}

// Package row is the replicated form of a catalog row, and the rules that merge two of them.
//
// It knows nothing of columns. A row is one life of a key, made of parts that
// each carry the stamp of their last write. A write travels as the whole row
// that it left behind, so writes may arrive in any order, and merging needs no
// history. Tables, parts and fields of later versions pass through untouched.
package row

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// A Stamp names one write. The zero Stamp is before all others.
type Stamp struct {
	Clock  uint64 // hybrid logical clock: Unix milliseconds << 16, plus a counter
	Origin vector.Origin
	Number uint64 // among the origin's writes
}

// Compare orders writes by clock, then origin, then number.
func (s Stamp) Compare(t Stamp) int {
	return cmp.Or(
		cmp.Compare(s.Clock, t.Clock),
		bytes.Compare(s.Origin[:], t.Origin[:]),
		cmp.Compare(s.Number, t.Number),
	)
}

// After reports whether s wins over t.
func (s Stamp) After(t Stamp) bool { return s.Compare(t) > 0 }

// A Table says what kind of row a [Row] is. Its values are stored.
type Table uint8

// A Row is one life of a key, or the tombstone that ended it. Rows are never changed in place.
type Row struct {
	Table Table
	Key   string
	Life  Stamp // the insert
	Ended Stamp // the delete; zero while the row lives
	Parts []Part

	// Only signed tables have these. Each write to them is a life of its own.
	Cert      string
	Signature string
}

// A Part is the columns that merge as a whole.
type Part struct {
	Rank  uint64 // decides before the stamp does: a placement's generation
	Stamp Stamp
	Value string // encoded Fields
}

func (p Part) after(q Part) bool {
	return cmp.Or(cmp.Compare(p.Rank, q.Rank), p.Stamp.Compare(q.Stamp)) > 0
}

// Live reports whether r is a row and no tombstone. It may be nil.
func (r *Row) Live() bool { return r != nil && r.Ended == Stamp{} }

// Stamps lists the distinct writes that r still shows. R may be nil.
func (r *Row) Stamps() []Stamp {
	switch {
	case r == nil:
		return nil
	case !r.Live():
		return []Stamp{r.Ended}
	}
	stamps := make([]Stamp, 0, len(r.Parts))
	for _, p := range r.Parts {
		if !slices.Contains(stamps, p.Stamp) {
			stamps = append(stamps, p.Stamp)
		}
	}
	return stamps
}

// Newest is the latest write that r shows. R may be nil.
func (r *Row) Newest() (newest Stamp) {
	if r == nil {
		return newest
	}
	newest = r.Ended
	for _, p := range r.Parts {
		if p.Stamp.After(newest) {
			newest = p.Stamp
		}
	}
	return newest
}

// Merge returns what a node holds after it has seen both rows; held may be nil.
// When got brings nothing new, the result is held itself.
func Merge(held, got *Row) *Row {
	switch {
	case held == nil || got.Life.After(held.Life):
		return got
	case held.Life.After(got.Life):
		return held
	case got.Ended.After(held.Ended): // a delete beats every update of its life
		return got
	case !held.Live():
		return held
	}
	merged := held
	for i, p := range got.Parts {
		if i < len(held.Parts) && !p.after(held.Parts[i]) {
			continue
		}
		if merged == held {
			merged = &Row{Table: held.Table, Key: held.Key, Life: held.Life, Parts: slices.Clone(held.Parts)}
		}
		if i < len(merged.Parts) {
			merged.Parts[i] = p
		} else {
			merged.Parts = append(merged.Parts, p)
		}
	}
	return merged
}

// Package vector holds version vectors: which of each origin's numbered writes a node has seen.
//
// An origin's numbers are kept as spans, so those held beyond a gap are part
// of the vector. Two nodes that have synced both ways have equal vectors even
// if a dead origin's gap is never filled.
package vector

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"maps"
	"slices"
)

// An Origin is one boot of one node: the first ten bytes of the node's key, then
// six that tell its boots apart. Each origin numbers its own writes from 1.
type Origin [16]byte

// A Vector is a set of writes. It has no empty entries.
type Vector map[Origin]Spans

// ErrMalformed means that bytes are no vector.
var ErrMalformed = errors.New("malformed version vector")

// Has reports whether v holds one write.
func (v Vector) Has(o Origin, number uint64) bool { return v[o].Has(number) }

// Covers reports whether v holds all that w does.
func (v Vector) Covers(w Vector) bool {
	for o, spans := range w {
		if v[o].Lacks(spans) > 0 {
			return false
		}
	}
	return true
}

// Lacks counts the writes of w that v does not hold.
func (v Vector) Lacks(w Vector) (n uint64) {
	for o, spans := range w {
		n += v[o].Lacks(spans)
	}
	return n
}

// Union returns the writes that either holds.
func Union(v, w Vector) Vector {
	u := make(Vector, max(len(v), len(w)))
	maps.Copy(u, v)
	for o, spans := range w {
		u[o] = u[o].Union(spans)
	}
	return u
}

// Intersect returns the writes that both hold.
func Intersect(v, w Vector) Vector {
	both := make(Vector, min(len(v), len(w)))
	for o, spans := range w {
		if common := v[o].Intersect(spans); len(common) > 0 {
			both[o] = common
		}
	}
	return both
}

// Without returns the writes that v holds and w does not.
func Without(v, w Vector) Vector {
	rest := Vector{}
	for o, spans := range v {
		if left := spans.Without(w[o]); len(left) > 0 {
			rest[o] = left
		}
	}
	return rest
}

// Append encodes v. Equal vectors give equal bytes.
func (v Vector) Append(b []byte) []byte {
	for _, o := range slices.SortedFunc(maps.Keys(v), func(a, b Origin) int { return bytes.Compare(a[:], b[:]) }) {
		b = v[o].Append(append(b, o[:]...))
	}
	return b
}

// Parse reverses [Vector.Append].
func Parse(b []byte) (Vector, error) {
	v := make(Vector, len(b)/(len(Origin{})+3))
	for len(b) > 0 {
		if len(b) < len(Origin{}) {
			return nil, ErrMalformed
		}
		o := Origin(b)
		spans, rest, err := ParseSpans(b[len(o):])
		if err != nil || len(spans) == 0 || v[o] != nil {
			return nil, ErrMalformed
		}
		v[o], b = spans, rest
	}
	return v, nil
}

// A Digest is a hash of a vector that can be kept up one origin at a time.
type Digest [16]byte

// Digest hashes the whole vector.
func (v Vector) Digest() (d Digest) {
	for o, spans := range v {
		d.Toggle(o, spans)
	}
	return d
}

// Toggle adds an origin's spans to the digest, or takes them out again.
func (d *Digest) Toggle(o Origin, spans Spans) {
	if len(spans) == 0 {
		return
	}
	var buf [64]byte
	sum := sha256.Sum256(spans.Append(append(buf[:0], o[:]...)))
	for i := range d {
		d[i] ^= sum[i]
	}
}

// MaxNumber bounds a write's number, far below overflow.
const MaxNumber = 1 << 48

// A Span is the numbers from First to Last, both included.
type Span struct{ First, Last uint64 }

// Spans is a set of numbers, in rising spans that do not touch. It is never changed in place.
type Spans []Span

// One returns the set of one number.
func One(number uint64) Spans { return Spans{{number, number}} }

// Find returns the span that holds a number.
func (s Spans) Find(number uint64) (Span, bool) {
	i, _ := slices.BinarySearchFunc(s, number, func(span Span, n uint64) int {
		if span.Last < n {
			return -1
		}
		return 1
	})
	if i == len(s) || s[i].First > number {
		return Span{}, false
	}
	return s[i], true
}

// Has reports whether s holds a number.
func (s Spans) Has(number uint64) bool {
	_, ok := s.Find(number)
	return ok
}

// Head is the highest n such that s holds 1 to n.
func (s Spans) Head() uint64 {
	if len(s) == 0 || s[0].First != 1 {
		return 0
	}
	return s[0].Last
}

// Lacks counts the numbers of t that s does not hold.
func (s Spans) Lacks(t Spans) (n uint64) {
	for _, span := range t {
		n += span.Last - span.First + 1
	}
	s.overlaps(t, func(span Span) { n -= span.Last - span.First + 1 })
	return n
}

// Intersect returns the numbers that both hold.
func (s Spans) Intersect(t Spans) (both Spans) {
	s.overlaps(t, func(span Span) { both = append(both, span) })
	return both
}

// Without returns the numbers that s holds and t does not.
func (s Spans) Without(t Spans) Spans {
	gaps, next := make(Spans, 0, len(t)+1), uint64(1)
	for _, span := range t {
		if span.First > next {
			gaps = append(gaps, Span{next, span.First - 1})
		}
		next = span.Last + 1
	}
	return s.Intersect(append(gaps, Span{next, MaxNumber + 1}))
}

func (s Spans) overlaps(t Spans, visit func(Span)) {
	for len(s) > 0 && len(t) > 0 {
		if first, last := max(s[0].First, t[0].First), min(s[0].Last, t[0].Last); first <= last {
			visit(Span{first, last})
		}
		if s[0].Last < t[0].Last {
			s = s[1:]
		} else {
			t = t[1:]
		}
	}
}

// Union returns the numbers that either holds.
func (s Spans) Union(t Spans) Spans {
	u := make(Spans, 0, max(len(s), len(t)))
	for len(s) > 0 || len(t) > 0 {
		if len(s) == 0 || len(t) > 0 && t[0].First < s[0].First {
			s, t = t, s
		}
		if last := len(u) - 1; last >= 0 && s[0].First <= u[last].Last+1 {
			u[last].Last = max(u[last].Last, s[0].Last)
		} else {
			u = append(u, s[0])
		}
		s = s[1:]
	}
	return u
}

// Append encodes s as a count, then each span's distance from the one before and its width.
func (s Spans) Append(b []byte) []byte {
	b = binary.AppendUvarint(b, uint64(len(s)))
	next := uint64(1)
	for _, span := range s {
		b = binary.AppendUvarint(b, span.First-next)
		b = binary.AppendUvarint(b, span.Last-span.First)
		next = span.Last + 2
	}
	return b
}

// ParseSpans reverses [Spans.Append], and returns the bytes that follow.
func ParseSpans(b []byte) (s Spans, rest []byte, err error) {
	read := func() uint64 {
		v, n := binary.Uvarint(b)
		if n <= 0 || v > MaxNumber {
			err = ErrMalformed
			return 0
		}
		b = b[n:]
		return v
	}
	next := uint64(1)
	for count := read(); count > 0; count-- {
		first := next + read()
		last := first + read()
		if err != nil || last > MaxNumber {
			return nil, nil, ErrMalformed
		}
		s, next = append(s, Span{first, last}), last+2
	}
	return s, b, err
}

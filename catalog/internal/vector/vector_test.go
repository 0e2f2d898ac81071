package vector

import (
	"bytes"
	"math/bits"
	"math/rand/v2"
	"reflect"
	"testing"
)

// fromBits makes the set whose number n is bit n-1.
func fromBits(set uint64) (s Spans) {
	for _, bit := range rand.New(rand.NewPCG(set, 0)).Perm(64) {
		if set>>bit&1 == 1 {
			s = s.Union(One(uint64(bit + 1)))
		}
	}
	return s
}

func TestSpansBehaveAsSets(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 500 {
		a, b := random.Uint64()|random.Uint64(), random.Uint64()&random.Uint64()
		s, u := fromBits(a), fromBits(b)
		if got := s.Union(u); !reflect.DeepEqual(got, fromBits(a|b)) {
			t.Fatalf("%v ∪ %v = %v", s, u, got)
		}
		if got := s.Intersect(u); !reflect.DeepEqual(got, fromBits(a&b)) {
			t.Fatalf("%v ∩ %v = %v", s, u, got)
		}
		if got := s.Lacks(u); got != uint64(bits.OnesCount64(b&^a)) {
			t.Fatalf("%v lacks %d of %v", s, got, u)
		}
		if got := s.Head(); got != uint64(bits.TrailingZeros64(^a)) {
			t.Fatalf("the head of %v is %d", s, got)
		}
		for n := range uint64(66) {
			if want := n > 0 && a>>(n-1)&1 == 1; s.Has(n) != want {
				t.Fatalf("%v has %d: %v", s, n, !want)
			}
		}
	}
}

func TestADigestFollowsTheContentAlone(t *testing.T) {
	var stepwise, direct Digest
	stepwise.Toggle(Origin{2}, One(7))
	stepwise.Toggle(Origin{1}, One(1))
	stepwise.Toggle(Origin{1}, One(1))
	stepwise.Toggle(Origin{1}, Spans{{1, 2}})
	direct.Toggle(Origin{1}, Spans{{1, 2}})
	if stepwise == direct {
		t.Error("a write beyond a gap does not show in the digest")
	}
	direct.Toggle(Origin{2}, One(7))
	if stepwise != direct {
		t.Error("equal vectors have different digests")
	}
}

func FuzzParse(f *testing.F) {
	f.Add(Vector{{1}: {{1, 5}, {9, 9}}, {2}: {{4, MaxNumber}}}.Append(nil))
	f.Add(bytes.Repeat([]byte{0xff}, 40))
	f.Fuzz(func(t *testing.T, data []byte) {
		v, err := Parse(data)
		if err != nil {
			return
		}
		again, err := Parse(v.Append(nil))
		if err != nil || !reflect.DeepEqual(v, again) || !reflect.DeepEqual(v, Union(v, v)) || !Intersect(v, v).Covers(v) {
			t.Fatalf("%v does not survive: %v, %v", v, again, err)
		}
	})
}

package tombstone

import (
	"testing"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

func TestAReadOnlyMemberLowersTheFloorButCannotClaimWritesToWaitFor(t *testing.T) {
	upTo := func(last uint64) vector.Vector { return vector.Vector{{1}: {{First: 1, Last: last}}} }
	r := &round{all: upTo(5), writers: upTo(5), answered: map[roster.ID]bool{}}
	r.add(roster.ID{1}, false, upTo(7))
	r.add(roster.ID{2}, true, upTo(3))
	r.add(roster.ID{3}, true, upTo(99))
	if all, writers := r.all[vector.Origin{1}].Head(), r.writers[vector.Origin{1}].Head(); all != 3 || writers != 7 {
		t.Errorf("all hold %d writes and the writers %d, want 3 and 7", all, writers)
	}
}

func TestAFloorIsLeftOutOnlyOfVectorsThatHoldIt(t *testing.T) {
	upTo := func(last uint64) vector.Vector { return vector.Vector{{1}: {{First: 1, Last: last}}} }
	var known floors
	for _, last := range []uint64{3, 5, 5, 7} {
		known.note(func() vector.Vector { return upTo(last) })
	}
	for _, tc := range []struct {
		callers, seen uint64
		above         bool
	}{{7, 9, true}, {5, 9, true}, {3, 9, false}, {8, 9, false}, {7, 6, false}} {
		hash := upTo(tc.callers).Digest()
		got, err := wire.Unmarshal[wire.Vectors](vectors{seen: upTo(tc.seen), floor: upTo(7)}.encode(known.find(hash[:])))
		if err != nil || got.Above != tc.above {
			t.Errorf("%+v: got %+v, %v", tc, got, err)
		}
	}
}

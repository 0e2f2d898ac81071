package tombstone

import (
	"testing"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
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

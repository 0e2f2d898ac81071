package tombstone

import (
	"bytes"
	"errors"
	"sync"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// A vector gains an origin with each boot that writes, and never loses one, so nearly all of an old
// mesh's vector lies under the floor. A caller therefore names its own floor by a hash, and a callee
// that knows that floor leaves it out of the answer. One that does not know it answers in full.

// keptFloors is how many of its latest floors a node knows. Whoever fetches the newest holds an earlier one.
const keptFloors = 2

// A floor is one that this node has had. It is never changed in place.
type floor struct {
	vector vector.Vector
	hash   vector.Digest
	height uint64
}

// floors is a node's latest floors. The zero value is ready, and safe for concurrent use.
type floors struct {
	mu   sync.Mutex
	kept [keptFloors]floor // newest first
}

func (f *floors) newest() floor {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.kept[0]
}

// note takes the floor that read returns, if it has risen. It is read under the lock, so that none replaces a later one.
func (f *floors) note(read func() vector.Vector) {
	f.mu.Lock()
	defer f.mu.Unlock()
	now := read()
	if height := (vector.Vector{}).Lacks(now); height != f.kept[0].height {
		copy(f.kept[1:], f.kept[:])
		f.kept[0] = floor{now, now.Digest(), height}
	}
}

// find returns the floor with a hash, or nil.
func (f *floors) find(hash []byte) vector.Vector {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, kept := range f.kept {
		if bytes.Equal(kept.hash[:], hash) {
			return kept.vector
		}
	}
	return nil
}

// vectors is a [wire.Vectors] whose vectors are whole.
type vectors struct {
	same, ready bool
	seen, floor vector.Vector // floor only from the call of that name
}

// encode leaves out base, the caller's floor, where the caller can put it back.
func (v vectors) encode(base vector.Vector) []byte {
	above := len(base) > 0 && v.seen.Covers(base) && (len(v.floor) == 0 || v.floor.Covers(base))
	if above {
		v.seen, v.floor = vector.Without(v.seen, base), vector.Without(v.floor, base)
	}
	return wire.Marshal(wire.Vectors{Same: v.same, Vector: v.seen.Append(nil), Floor: v.floor.Append(nil), Ready: v.ready, Above: above})
}

// ask makes one of the two calls. With a digest, a vector that has it is left out.
func (f *floors) ask(conn *peer.Conn, call string, digest []byte) (vectors, error) {
	base := f.newest()
	reply, err := peer.Ask[wire.Vectors](conn, call, wire.Marshal(wire.Held{Digest: digest, Floor: base.hash[:]}))
	if err != nil {
		return vectors{}, err
	}
	seen, errSeen := vector.Parse(reply.Vector)
	theirFloor, errFloor := vector.Parse(reply.Floor)
	if reply.Above {
		seen, theirFloor = vector.Union(base.vector, seen), vector.Union(base.vector, theirFloor)
	}
	return vectors{same: reply.Same, ready: reply.Ready, seen: seen, floor: theirFloor}, errors.Join(errSeen, errFloor)
}

// parseHeld reads the request of either call. The first release sends a bare digest or nothing, which no [wire.Held] is as short as.
func parseHeld(request []byte) (wire.Held, error) {
	if len(request) <= len(vector.Digest{}) {
		return wire.Held{Digest: request}, nil
	}
	return wire.Unmarshal[wire.Held](request)
}

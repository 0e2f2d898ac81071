package catalog

import (
	"bytes"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// A vector gains an origin with each boot that writes, and never loses one. Nearly all of an old
// mesh's vector therefore lies under the floor, which its nodes have in common but for the seconds
// after a collection. A short request names the floor by its hash, and lists only the rest:
//
//	request = version flags hash[16] vector
//
// A peer with another floor cannot read it, and asks for the whole request.

// ShortRequest is like [Replica.Request], but leaves out the writes under the floor where the mesh's level allows.
// The peer passes it through [Replica.WholeRequest].
func (r *Replica) ShortRequest() []byte {
	level, _ := read(r.engine.Readers, func(v *engine.View) (Level, error) { return readLevel(v), nil }) // in doubt it is sent whole
	floor, seen := r.Floor(), r.Vector()
	if level < Level2 || !r.Ready() || len(floor) == 0 || !seen.Covers(floor) {
		return r.Request()
	}
	hash := floor.Digest()
	return vector.Without(seen, floor).Append(append([]byte{syncVersion, flagsLevel | flagShort}, hash[:]...))
}

// WholeRequest returns the request that a peer's [Replica.ShortRequest] stands for, unless its floor is not this node's.
// Any other request is returned as it is, for [Replica.Send] to judge.
func (r *Replica) WholeRequest(request []byte) (whole []byte, ok bool) {
	if len(request) < 2 || request[0] != syncVersion || request[1]&flagShort == 0 {
		return request, true
	}
	floor := r.Floor()
	hash := floor.Digest()
	rest, same := bytes.CutPrefix(request[2:], hash[:])
	if !same {
		return nil, false
	}
	above, err := vector.Parse(rest)
	if err != nil {
		return nil, false
	}
	return vector.Union(floor, above).Append([]byte{syncVersion, request[1] &^ flagShort}), true
}

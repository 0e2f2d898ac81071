package session

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
)

// shunTime is how long a writer that did not answer goes to the back of the line.
const shunTime = 15 * time.Second

// A candidate is a writer that could carry a worker's session.
type candidate struct {
	roster.Peer
	live   bool
	failed time.Time // when it last did not answer; zero once shunTime has passed
	edge   bool
	near   bool   // in the worker's region
	draw   uint64 // the same for a pair whenever it is drawn
}

func draw(worker, carrier roster.ID) uint64 {
	sum := sha256.Sum256(append(worker[:], carrier[:]...))
	return binary.BigEndian.Uint64(sum[:])
}

// rank sorts candidates, the best first.
//
// Edges come before other writers. They are few, so the vouches are, and they are sent every
// write at once. Among equals the draw decides, which is rendezvous hashing: the workers spread
// evenly, only those of a lost carrier move, and they come back to it when it does.
func rank(candidates []candidate) {
	first := func(a, b bool) int {
		switch {
		case a == b:
			return 0
		case a:
			return -1
		}
		return 1
	}
	slices.SortFunc(candidates, func(a, b candidate) int {
		return cmp.Or(a.failed.Compare(b.failed), first(a.live, b.live), first(a.edge, b.edge), first(a.near, b.near), cmp.Compare(a.draw, b.draw))
	})
}

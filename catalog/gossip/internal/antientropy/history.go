package antientropy

import (
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// historySize is how many of its own past digests a node remembers.
	historySize = 128
	// quietAfter is how long after the last push a node takes itself to be at rest.
	quietAfter = 2 * time.Second
)

// A History is what a node has held lately. The zero value is ready, and safe for concurrent use.
type History struct {
	grown wait.Broadcast

	mu       sync.Mutex
	digests  [][16]byte // oldest first
	pushedAt time.Time
}

// Record is called with the catalog's digest after anything was added to it.
func (h *History) Record(digest [16]byte) {
	h.grown.Raise()
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.digests) == historySize {
		h.digests = slices.Delete(h.digests, 0, 1)
	}
	h.digests = append(h.digests, digest)
}

// clear is for a node that has given up writes, and so does not hold what its past digests stand for.
func (h *History) clear() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.digests = nil
}

// Grown returns a channel that the next Record closes.
func (h *History) Grown() <-chan struct{} { return h.grown.Next() }

// NotePush records that another node's push has arrived.
func (h *History) NotePush() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.pushedAt = time.Now()
}

// Has reports whether the node has had a digest. It only ever gains writes, so
// it then holds all that the digest stands for.
func (h *History) Has(digest [16]byte) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Contains(h.digests, digest)
}

func (h *History) quiet() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return time.Since(h.pushedAt) >= quietAfter
}

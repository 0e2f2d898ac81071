//go:build !race

package edge_test

import (
	"math"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/logring"
)

// The race detector allocates by itself, and has a sync.Pool drop some of what it is given.
func TestASmallRequestMakesAtMostFourAllocations(t *testing.T) {
	const clients = 1 // crypto/tls makes one for each read, on either side
	const limit = 4
	for version, request := range smallRequests(t, logring.New(time.Now)) {
		// The first runs share the process with the handshakes of spare tunnels.
		least := math.Inf(1)
		for try := 0; try < 10 && least > limit; try++ {
			least = min(least, testing.AllocsPerRun(200, request)-clients)
		}
		if least > limit {
			t.Errorf("%s: %v allocations", version, least)
		}
	}
}

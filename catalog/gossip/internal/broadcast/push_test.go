package broadcast

import (
	"log/slog"
	"runtime"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
)

func TestSmallBatchesAreKeptInNoMoreMemoryThanTheBound(t *testing.T) {
	ca, err := identity.NewAuthority()
	if err != nil {
		t.Fatal(err)
	}
	self, err := ca.Enrol(identity.Grant{Name: "a", Roles: identity.Worker})
	if err != nil {
		t.Fatal(err)
	}
	r := new(recent)
	for number := range uint64(maxKept / 256) {
		r.keep(sign(self, []catalog.Write{{Stamp: catalog.Stamp{Number: number + 2}, Data: make([]byte, 100)}}))
	}
	live := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // empties the pools too
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	with := live()
	r.kept = nil
	if held := with - live(); held < maxKept/2 || held > maxKept*5/4 {
		t.Errorf("the batches hold %d bytes, want about %d", held, maxKept)
	}
	runtime.KeepAlive(r)
}

func TestQueueForTheDiskIsBounded(t *testing.T) {
	r := &Receiver{cfg: Config{Metrics: metrics.New(slog.Default())}, queued: map[wire.Run]bool{}}
	data := make([]byte, 1<<20)
	for range 2 * maxQueued / len(data) {
		r.enqueue(encodedBatch{data: data})
	}
	if size := r.Queued(); size != maxQueued {
		t.Errorf("%d bytes are queued", size)
	}
}

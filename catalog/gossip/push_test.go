package gossip

import (
	"runtime"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
)

func TestSmallBatchesAreKeptInNoMoreMemoryThanTheBound(t *testing.T) {
	self := must(must(identity.NewAuthority()).Enrol(identity.Grant{Name: "a", Roles: identity.Worker}))
	m := &Mesh{cfg: Config{Self: self}}
	for number := range uint64(maxKept / 256) {
		m.keep(m.sign([]catalog.Write{{Stamp: catalog.Stamp{Number: number + 2}, Data: make([]byte, 100)}}))
	}
	live := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // empties the pools too
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	with := live()
	m.pushing.kept = nil
	if held := with - live(); held < maxKept/2 || held > maxKept*5/4 {
		t.Errorf("the batches hold %d bytes, want about %d", held, maxKept)
	}
	runtime.KeepAlive(m)
}

package catalog

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/sandmesh/sandmesh/internal/identity"
)

// fleetRow is the i-th sandbox of a fleet of 1,000 workers, with an id that sorts at random.
func fleetRow(i int) SandboxRow {
	sum := sha256.Sum256(fmt.Append(nil, i))
	hash := hex.EncodeToString(sum[:])
	return SandboxRow{
		ID: hash[:20], Worker: fmt.Sprint("worker-", i%1000), Ports: "[3000]", TokenSHA256: hash,
		Target: netip.AddrFrom4([4]byte{10, byte(i >> 16), byte(i >> 8), byte(i)}).String(),
	}
}

func (n *testNode) durable() *testNode {
	n.cfg.Volatile = false
	n.restart()
	return n
}

func (n *testNode) fill(rows int) {
	for from := 0; from < rows; from += 10_000 {
		n.update(func(tx *Tx) error {
			for i := from; i < min(rows, from+10_000); i++ {
				must(tx.PutSandbox(fleetRow(i)))
			}
			return nil
		})
	}
}

func BenchmarkPutFrom64Clients(b *testing.B) {
	ams := newMesh(b).writer("ams").durable()
	ams.ok(ams.RaiseLevel(b.Context()))
	var next atomic.Int64
	b.SetParallelism(32)
	b.ReportAllocs()
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		for pb.Next() {
			if err := ams.tryPut(fleetRow(int(next.Add(1)))); err != nil {
				b.Error(err)
			}
		}
	})
}

func BenchmarkInsertBySQLPerRow(b *testing.B) {
	ams := newMesh(b).writer("ams").durable()
	ams.ok(ams.RaiseLevel(b.Context()))
	b.ReportAllocs()
	b.ResetTimer()
	for from := 0; from < b.N; from += maxSQLWrites {
		ams.sql(`WITH RECURSIVE n(i) AS (SELECT ? UNION ALL SELECT i + 1 FROM n WHERE i < ?)
			INSERT INTO sandboxes (id, worker, target, ports)
			SELECT 's' || i, 'worker-' || (i % 1000), '10.' || (i >> 16 & 255) || '.' || (i >> 8 & 255) || '.' || (i & 255), '[3000]' FROM n`,
			from, min(b.N, from+maxSQLWrites)-1)
	}
}

func BenchmarkFirstSyncPerRow(b *testing.B) {
	m := newMesh(b)
	ams := m.writer("ams").durable()
	ams.ok(ams.RaiseLevel(b.Context()))
	ams.fill(b.N)
	sjc := m.unsynced(identity.Grant{Name: "sjc", Roles: identity.Edge}).durable()
	frames := make(chan []byte)
	b.ReportAllocs()
	b.ResetTimer()
	go func() {
		_ = ams.Replica().Send(b.Context(), sjc.Replica().Request(), func(f []byte) error { frames <- slices.Clone(f); return nil })
		close(frames) // a sync that failed then fails to be received
	}()
	must(sjc.Replica().Receive(b.Context(), ams.cfg.Self.Member, func() ([]byte, error) { return <-frames, nil }))
	<-frames
}

func BenchmarkSandboxLookup(b *testing.B) {
	const rows = 10_000
	ams := newMesh(b).writer("ams").durable()
	ams.fill(rows)
	edge := OpenReader(ams.cfg.Path)
	defer edge.Close()
	ids := must(edge.SandboxIDs())
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		must(edge.Sandbox(ids[i*7919%rows]))
	}
}

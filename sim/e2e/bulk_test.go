package e2e

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

var bulkRows = flag.Int("bulk-rows", 100_000, "rows in the transaction of TestBulkTransactionReplicatesWhileTheEdgeAnswers")

func TestBulkTransactionReplicatesWhileTheEdgeAnswers(t *testing.T) {
	sqlite3 := testenv.Program(t, "sqlite3")
	m := onLoopback(t)
	edge := m.add(rig.NodeSpec{Name: "edge", Region: "ams", Roles: "edge"})
	worker := m.add(rig.NodeSpec{Name: "worker", Region: "sjc", Roles: "worker"})
	url, visitor := m.publish(worker, "web", says("still here")), m.client(edge)
	eventually(t, func() error { return answers(visitor, url, http.StatusOK, "still here") })
	sql := func(on *member, statement string) string {
		out, err := on.Run(t.Context(), sqlite3, "-cmd", ".timeout 90000", filepath.Join(on.Dir, "catalog.db"), statement)
		check(t, err)
		return strings.TrimSpace(out)
	}

	var (
		visiting sync.WaitGroup
		requests int
		slowest  time.Duration
	)
	ctx, stop := context.WithCancel(t.Context())
	defer visiting.Wait()
	defer stop()
	visiting.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			start := time.Now()
			// A name that the edge has not cached makes it read the catalog.
			unknown := rig.URL("nobody-"+strconv.Itoa(requests), 80)
			for _, err := range []error{answers(visitor, url, http.StatusOK, "still here"), answers(visitor, unknown, http.StatusNotFound, "unknown_sandbox")} {
				if err != nil {
					t.Error(err)
					return
				}
			}
			requests, slowest = requests+2, max(slowest, time.Since(start))
		}
	})

	start := time.Now()
	sql(worker, fmt.Sprintf(`WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n WHERE i < %d)
		INSERT INTO sandboxes (id, worker, target, state, ports, access, labels)
		SELECT 'bulk-' || i, 'worker', printf('10.%%d.%%d.%%d', i >> 16, i >> 8 & 255, i & 255), 'paused', '[80]', 'public', json_object('i', i) FROM n`, *bulkRows))
	committed := time.Since(start)

	// The wait is on progress, since the whole may outlast our patience on a loaded machine.
	for have := 0; have < *bulkRows; {
		eventually(t, func() error {
			time.Sleep(250 * time.Millisecond) // counting is not free
			now, err := strconv.Atoi(sql(edge, "SELECT count(*) - 1 FROM sandboxes"))
			if err != nil || now == have {
				return fmt.Errorf("the edge is stuck at %d rows (%w)", have, err)
			}
			have = now
			return nil
		})
	}
	for _, i := range []int{1, *bulkRows / 2, *bulkRows} {
		eventually(t, func() error {
			return answers(visitor, rig.URL("bulk-"+strconv.Itoa(i), 80), http.StatusServiceUnavailable, "paused")
		})
	}
	replicated := time.Since(start)
	stop()
	visiting.Wait()

	const everything = "SELECT hex(sha3_query('SELECT id, worker, target, state, generation, ports, access, domain, labels FROM sandboxes ORDER BY id'))"
	if there, here := sql(edge, everything), sql(worker, everything); there != here {
		t.Errorf("the edge's rows hash to %s, and the worker's to %s", there, here)
	}
	t.Logf("%d rows: committed in %v, on the edge in %v; %d requests meanwhile, the slowest pair in %v", *bulkRows, committed, replicated, requests, slowest)
}

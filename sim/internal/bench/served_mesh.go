package bench

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// apiClients is how many write at once.
const apiClients = 64

// A writtenMesh is an edge, and a worker whose API is written to, on loopback.
// Each service is a process, as in production.
type writtenMesh struct {
	*rig.Rig
	edge, worker *rig.Node
	api          *client.Client
	rows         atomic.Uint32 // made by newRow
}

// withWrittenMesh starts a mesh whose nodes have some settings, and ends it when measure returns.
func withWrittenMesh(ctx context.Context, set map[string]string, measure func(*writtenMesh) error) (err error) {
	dir, err := os.MkdirTemp("", "sandmesh-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	binary, err := rig.FindBinary(ctx, dir)
	if err != nil {
		return err
	}
	m := new(writtenMesh)
	if m.Rig, err = rig.New(rig.Config{Binary: binary}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	if m.edge, err = m.start(ctx, "edge", set); err != nil {
		return err
	}
	if m.worker, err = m.start(ctx, "worker", set); err != nil {
		return err
	}
	m.api = client.Local(m.worker.Dir)
	defer m.api.Close()
	return measure(m)
}

func (m *writtenMesh) start(ctx context.Context, role string, set map[string]string) (*rig.Node, error) {
	n, err := m.AddNode(ctx, rig.NodeSpec{Name: role, Region: role, Roles: role, Set: set})
	if err != nil {
		return nil, err
	}
	for _, service := range n.Services() {
		if _, err := n.Serve(service); err != nil {
			return nil, err
		}
	}
	return n, n.WaitReady(ctx)
}

// newRow makes a private sandbox with a random id and an address of its own.
func (m *writtenMesh) newRow() client.Sandbox {
	n := m.rows.Add(1)
	return client.Sandbox{
		ID: strings.ToLower(rand.Text()), Worker: m.worker.Name,
		Target: netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)}).String(),
		Ports:  []client.Port{{Port: 3000}}, TokenSHA256: strings.Repeat("0123456789abcdef", 4),
	}
}

// settle returns once the edge's node holds as many sandboxes as the worker's.
func (m *writtenMesh) settle(ctx context.Context) error {
	const patience = time.Minute
	last := m.newRow()
	last.State = client.Paused // no worker could serve its target
	if _, err := m.api.Put(ctx, last, client.Wait(patience)); err != nil {
		return err
	}
	edge := client.Local(m.edge.Dir)
	defer edge.Close()
	want, err := countSandboxes(ctx, m.api)
	for start := time.Now(); err == nil; time.Sleep(10 * time.Millisecond) {
		var got string
		if got, err = countSandboxes(ctx, edge); got == want {
			break
		}
		if time.Since(start) > patience {
			return fmt.Errorf("the edge has %s of the worker's %s sandboxes after %v", got, want, patience)
		}
	}
	return err
}

func countSandboxes(ctx context.Context, api *client.Client) (string, error) {
	result, err := api.SQL(ctx, []client.Statement{{SQL: "SELECT count(*) FROM sandboxes"}})
	if err != nil {
		return "", err
	}
	return fmt.Sprint(result.Results[0].Rows[0][0]), nil
}

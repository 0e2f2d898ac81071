// Package chain sets up the two-hop paths that the benchmarks compare: an HTTPS
// proxy that checks a token, TLS to a second hop, and plain TCP to one app.
// Each hop is a process of its own; the app and the clients are in this one.
package chain

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

const (
	token        = "0123456789abcdefghijklmnopqrstuv"
	startTimeout = time.Minute
	// publishBatch is how many rows one statement writes.
	publishBatch = 5000
)

// A Bench is a running mesh with the app published as sandboxes 0 and 1, and room for peers beside it.
type Bench struct {
	Mesh *Chain

	scratch      string // holds the program, if it had to be built
	rig          *rig.Rig
	edge, worker *rig.Node
	between      netip.Addr // the worker's address on the link between the hops
	app          net.Listener
	published    int
	peers        map[string]*Chain // by name
}

// A Chain is two running hops.
type Chain struct {
	First, Second *rig.Process

	from  *rig.Host
	addr  string
	plain bool
}

// New starts a mesh, with each service in a process of its own. With wireGuard it has
// two hosts joined by tun devices, and needs root; without, one node in direct mode on loopback.
func New(ctx context.Context, wireGuard bool) (_ *Bench, err error) {
	scratch, err := os.MkdirTemp("", "sandmesh-bench-")
	if err != nil {
		return nil, err
	}
	b := &Bench{scratch: scratch, peers: make(map[string]*Chain)}
	defer func() {
		if err != nil {
			err = errors.Join(err, b.Close())
		}
	}()
	binary, err := rig.FindBinary(ctx, scratch)
	if err != nil {
		return nil, err
	}
	if b.rig, err = rig.New(rig.Config{Binary: binary, Namespaces: wireGuard}); err != nil {
		return nil, err
	}
	if err := b.startMesh(ctx, wireGuard); err != nil {
		return nil, err
	}
	// Each sandbox has a loopback address of its own, so the app listens on all and checks.
	if b.app, err = b.worker.Listen(ctx, "tcp", ":0"); err != nil {
		return nil, err
	}
	go serveApp(b.app, func(conn net.Conn) bool { return wireGuard || conn.LocalAddr().(*net.TCPAddr).IP.IsLoopback() })
	if err := b.Publish(ctx, 2); err != nil {
		return nil, err
	}
	return b, b.Mesh.await(ctx)
}

func (b *Bench) startMesh(ctx context.Context, wireGuard bool) (err error) {
	b.Mesh = new(Chain)
	start := func(name, roles string) (*rig.Node, error) {
		set := map[string]string{"forwarder.networks": "127.0.0.0/8"}
		node, err := b.rig.AddNode(ctx, rig.NodeSpec{Name: name, Region: "bench", Roles: roles, Set: set})
		if err != nil {
			return nil, err
		}
		for _, service := range node.Services() {
			switch process, err := node.Serve(service); {
			case err != nil:
				return nil, err
			case service == "edge":
				b.Mesh.First = process
			case service == "forwarder":
				b.Mesh.Second = process
			}
		}
		return node, node.WaitReady(ctx)
	}
	if !wireGuard {
		b.edge, err = start("worker", "edge,worker")
		b.worker, b.between = b.edge, netip.MustParseAddr("127.0.0.1")
	} else if b.edge, err = start("edge", "edge"); err == nil {
		b.worker, err = start("worker", "worker")
	}
	if err != nil {
		return err
	}
	b.Mesh.from, b.Mesh.addr = b.edge.Host, b.edge.ListenAddr("edge.https")
	if wireGuard {
		self, err := identity.Load(b.worker.Dir)
		if err != nil {
			return err
		}
		b.between = self.Mesh.ID.Overlay(self.Key)
	}
	return nil
}

// Close ends the app and every process.
func (b *Bench) Close() (err error) {
	if b.app != nil {
		err = b.app.Close()
	}
	if b.rig != nil {
		err = errors.Join(err, b.rig.Close())
	}
	return errors.Join(err, os.RemoveAll(b.scratch))
}

func (b *Bench) appPort() uint16 { return b.app.Addr().(*net.TCPAddr).AddrPort().Port() }

// Publish fills the catalog up to so many private sandboxes, numbered from 0, that all lead to the app.
func (b *Bench) Publish(ctx context.Context, sandboxes int) error {
	for b.published < sandboxes {
		end := min(sandboxes, b.published+publishBatch)
		_, err := b.worker.Sandmesh(ctx, "sql", fmt.Sprintf(`WITH RECURSIVE n(i) AS (SELECT %d UNION ALL SELECT i + 1 FROM n WHERE i + 1 < %d)
			INSERT INTO sandboxes (id, worker, target, ports, token_sha256, max_connections)
			SELECT 's' || i, 'worker', printf('127.%%d.%%d.%%d', 1 + i / 65536, i / 256 %% 256, i %% 256), '[{"port": 80, "target_port": %d}]', '%x', 65536 FROM n`,
			b.published, end, b.appPort(), sha256.Sum256([]byte(token))))
		if err != nil {
			return err
		}
		b.published = end
	}
	return nil
}

// Bare is the app itself, without TLS, across the link between the hops.
func (b *Bench) Bare() *Chain {
	return &Chain{from: b.edge.Host, addr: netip.AddrPortFrom(b.between, b.appPort()).String(), plain: true}
}

// await returns once a request gets through.
func (c *Chain) await(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for {
		client, err := c.Connect(ctx, false)
		if err == nil {
			err = errors.Join(Get(client, 0, smallSize), client.Close())
		}
		if err == nil {
			return nil
		}
		select {
		case <-time.After(50 * time.Millisecond):
		case <-ctx.Done():
			return fmt.Errorf("it does not serve: %w\n%s\n%s", err, c.First.Log(), c.Second.Log())
		}
	}
}

// CPU is what each hop has used so far, with the processes that it started. It is zero where there is no /proc to ask.
func (c *Chain) CPU() (first, second time.Duration) {
	if c.First == nil {
		return 0, 0
	}
	const group = 2 // a field of stat, counted from the one after the name
	byGroup := make(map[string]time.Duration)
	paths, _ := filepath.Glob("/proc/[0-9]*/stat") // the pattern is valid
	for _, path := range paths {
		text, _ := os.ReadFile(path) // a process may have ended
		if fields := strings.Fields(string(text[bytes.LastIndexByte(text, ')')+1:])); len(fields) > group {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			byGroup[fields[group]] += cpuOf(pid)
		}
	}
	return byGroup[strconv.Itoa(c.First.PID)], byGroup[strconv.Itoa(c.Second.PID)]
}

// cpuOf reads the clock that clock_getcpuclockid names on Linux. It counts nanoseconds, where /proc has hundredths of a second.
func cpuOf(pid int) time.Duration {
	const scheduled = 2
	var used unix.Timespec
	_ = unix.ClockGettime(int32(^pid<<3|scheduled), &used) // a process that has ended counts nothing
	return time.Duration(used.Nano())
}

package virtual

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/vnet"
	"github.com/sandmesh/sandmesh/node"
	"github.com/sandmesh/sandmesh/sim/internal/play"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

// A boot is one run of a machine, from its start until it is killed.
type boot struct {
	host      *vnet.Host
	processes map[string]*vnet.Process      // by service, on a machine that runs them apart
	store     atomic.Pointer[catalog.Store] // the node service opens another when it sets its file aside
	reader    *catalog.Reader               // of its own, on a machine where that happens
	cancel    context.CancelFunc
	running   sync.WaitGroup
}

// Start implements [play.World].
func (w *World) Start(ctx context.Context, i int) (*play.Boot, error) {
	m := w.machines[i]
	host := w.net.Host(m.addr())
	stopped, opened := make(chan error, len(m.Services())), make(chan struct{})
	started := &play.Boot{Stopped: stopped, API: client.New(client.Config{Socket: m.dir.Path(datadir.APISocket), Dial: host.DialContext})}
	if m.Edge {
		started.DialEdge = func(ctx context.Context) (net.Conn, error) { return host.DialContext(ctx, "tcp", "127.0.0.1:443") }
	} else {
		host.AddLocalNet(scenario.Targets)
		var err error
		if started.Apps, err = host.Listen(ctx, "tcp", fmt.Sprint(":", play.AppPort)); err != nil {
			return nil, err
		}
	}
	if m.Governs {
		host.AddLocal(play.InternetAddr)
		started.Outbound = &play.Outbound{Dial: func(_ context.Context, from netip.Addr, to netip.AddrPort) (net.Conn, error) {
			return host.DialRedirected(from, to, egressPort)
		}}
		if err := started.Outbound.ListenAsInternet(ctx, host); err != nil {
			return nil, err
		}
	}
	alive, cancel := context.WithCancel(context.Background())
	b := &boot{host: host, processes: map[string]*vnet.Process{}, cancel: cancel}
	m.boot = b
	options := node.Options{
		Dir: string(m.dir), Environ: m.environ(), Network: host, Now: m.now, Log: w.log.With("node", m.Name),
		Locate: w.locate, Volatile: true, Proofs: w.proofs, Opened: func(store *catalog.Store) {
			if b.store.Swap(store) == nil {
				close(opened)
			}
		},
	}
	run := func(options node.Options) { m.running.Go(func() { stopped <- node.Run(alive, options) }) }
	if m.Freezes {
		for _, service := range m.Services() {
			m.processes[service] = host.Process()
			options.Services, options.Network = []string{service}, m.processes[service]
			run(options)
		}
	} else {
		run(options)
	}
	select {
	case <-opened:
	case err := <-stopped:
		return nil, err
	}
	started.Reader, started.Signal = b.store.Load().Reader(), b.store.Load().Wait
	if m.Overwritten {
		b.reader = catalog.OpenReader(m.dir.Path(datadir.CatalogFile))
		started.Reader, started.Signal = b.reader, b.awaitChange
	}
	return started, nil
}

// awaitChange is a [catalog.Signal] that outlives a store. It pauses, since one that is closed may never wait.
func (b *boot) awaitChange(ctx context.Context, cursor int64) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	b.store.Load().Wait(ctx, cursor)
	time.Sleep(time.Millisecond)
}

func (m *machine) environ() []string {
	return []string{"SANDMESH_ADVERTISE=" + m.addr().String(), "SANDMESH_BACKHAUL_MODE=direct"}
}

// locate stands in for WireGuard, by which an edge learns where an outbound-only worker is.
func (w *World) locate(worker string) netip.Addr { return w.machines[w.scenario.Index(worker)].addr() }

// Freeze implements [play.World].
func (w *World) Freeze(i int, service string) (thaw func(), _ error) {
	process := w.machines[i].processes[service]
	process.Freeze()
	return process.Thaw, nil
}

// Kill implements [play.World].
func (w *World) Kill(_ context.Context, i int) error {
	w.machines[i].kill()
	return nil
}

func (m *machine) kill() {
	if m.boot == nil {
		return
	}
	m.host.Kill()
	m.cancel()
	for _, process := range m.processes {
		process.Thaw()
	}
}

// Ended implements [play.World].
func (w *World) Ended(i int) {
	m := w.machines[i]
	if m.boot == nil {
		return
	}
	m.running.Wait()
	if m.reader != nil {
		m.reader.Close()
		m.reader = nil
	}
}

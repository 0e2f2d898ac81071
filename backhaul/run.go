package backhaul

import (
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/backhaul/internal/wg"
	"github.com/sandmesh/sandmesh/catalog"
)

const (
	// checkEvery is how often the device is compared with the catalog when nothing
	// has changed, which undoes outside edits, finds a deleted device, and follows a path that has narrowed.
	checkEvery = 30 * time.Second
	// retryEvery is how often an unreadable catalog is tried again.
	retryEvery = time.Second

	notRunning = "the backhaul service is not running"
)

// Run brings up the device and keeps its peers in step with the catalog, until ctx
// ends. A kernel or TUN device stays behind with its address, so that open streams
// outlive a restart.
func (b *Backhaul) Run(ctx context.Context) error {
	if b.config.Mode == Direct {
		<-ctx.Done()
		return nil
	}
	mode, device, err := b.open()
	if err != nil {
		return err
	}
	if b.stack == nil {
		defer device.Close()
	}
	b.update(func() { b.mode, b.device, b.notReady = mode, device, "waiting for the catalog" })
	defer b.update(func() { b.device, b.notReady = nil, notRunning })
	if b.config.Metrics != nil {
		if err := b.config.Metrics.Register(collector{b}); err != nil {
			return fmt.Errorf("register the backhaul's metrics: %w", err)
		}
		defer b.config.Metrics.Unregister(collector{b})
	}
	b.config.Log.Info("backhaul is up", "mode", mode, "device", device.Name(), "address", b.overlay, "port", b.config.Port, "mtu", b.config.MTU)

	changed := make(chan struct{}, 1)
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() error { return b.keepPeers(groupCtx, device, changed) })
	group.Go(func() error {
		return b.config.Reader.Follow(groupCtx, b.config.Signal, func(changes []catalog.Change) {
			if slices.ContainsFunc(changes, touchesNodes) {
				select {
				case changed <- struct{}{}:
				default:
				}
			}
		})
	})
	if err := group.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

func touchesNodes(c catalog.Change) bool {
	return c.Table == catalog.Nodes || c.Table == catalog.Everything
}

func (b *Backhaul) update(change func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	change()
}

func (b *Backhaul) open() (mode Mode, device wg.Device, err error) {
	mode = b.config.Mode
	if mode == Auto {
		if mode, err = Detect(); err != nil {
			return "", nil, err
		}
	}
	switch mode {
	case Kernel:
		device, err = wg.OpenKernel(b.deviceConfig())
	case Tun:
		device, err = wg.OpenTun(b.deviceConfig())
	default:
		device = b.stack
	}
	if err != nil {
		return "", nil, fmt.Errorf("start the backhaul in %s mode: %w", mode, err)
	}
	return mode, device, nil
}

func (b *Backhaul) keepPeers(ctx context.Context, device wg.Device, changed <-chan struct{}) error {
	var again <-chan time.Time // the second pass, for peers that had the first turn to shake hands
	check := time.NewTimer(retryEvery)
	defer check.Stop()
	var (
		edges   edgeMonitor
		monitor <-chan time.Time
	)
	if b.config.OutboundOnly {
		monitor = time.Tick(monitorEvery)
	}
	for {
		secondPass := false
		select {
		case <-ctx.Done():
			return nil
		case <-device.Done():
			return fmt.Errorf("the device %s was removed", device.Name())
		case <-changed:
		case <-check.C:
		case <-again:
			again, secondPass = nil, true
		case now := <-monitor:
			if err := b.keepOpen(device, &edges, now); err != nil {
				return fmt.Errorf("keep %s open to the edges: %w", device.Name(), err)
			}
			continue
		}
		want, complete, err := b.wantedPeers()
		if err != nil {
			b.update(func() { b.notReady = "cannot read the catalog: " + err.Error() })
			check.Reset(retryEvery)
			continue
		}
		b.fitMTU(device, want) // first, so that a new peer's first connection has it
		waiting, err := b.setPeers(device, want, complete, secondPass)
		if err != nil {
			return fmt.Errorf("set the peers of %s: %w", device.Name(), err)
		}
		if waiting && again == nil {
			again = time.After(secondTurn)
		}
		check.Reset(checkEvery)
	}
}

func (b *Backhaul) keepOpen(device wg.Device, edges *edgeMonitor, now time.Time) error {
	have, err := device.Peers()
	if err != nil {
		return err
	}
	if changes := edges.plan(b.peers, have, now); len(changes) > 0 {
		return device.SetPeers(changes)
	}
	return nil
}

// fitMTU only warns of a failure, because packets that do not fit are still sent, in fragments.
func (b *Backhaul) fitMTU(device wg.Device, peers peerSet) {
	mtu := b.pathMTU(peers)
	if err := device.SetPathMTU(mtu); err != nil {
		b.config.Log.Warn("cannot fit the backhaul's packets to the path", "err", err)
		return
	}
	if mtu != b.mtu { // only this goroutine writes it
		b.config.Log.Info("backhaul follows the path's MTU", "mtu", mtu)
		b.update(func() { b.mtu = mtu })
	}
}

// wantedPeers also reports whether the catalog has synced. One that has not may lack members.
func (b *Backhaul) wantedPeers() (want peerSet, complete bool, err error) {
	if complete, err = b.config.Reader.Ready(); err != nil {
		return nil, false, err
	}
	nodes, err := b.config.Reader.Nodes()
	return peersOf(b.config.Self, b.config.OutboundOnly, nodes), complete, err
}

func (b *Backhaul) setPeers(device wg.Device, want peerSet, complete, secondPass bool) (waiting bool, err error) {
	have, err := device.Peers()
	if err != nil {
		return false, err
	}
	changes, waiting := plan(want, b.peers, have, complete, secondPass) // only this goroutine writes b.peers
	if len(changes) > 0 {
		if err := device.SetPeers(changes); err != nil {
			return false, err
		}
		b.config.Log.Debug("backhaul peers changed", "changed", len(changes), "peers", len(want))
	}
	b.update(func() {
		b.peers, b.notReady = want, ""
		if !complete {
			b.notReady = "waiting for the catalog's first sync"
		}
	})
	return waiting, nil
}

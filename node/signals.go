package node

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/sandmesh/sandmesh/node/internal/handover"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// maxWarmUp is how long a successor waits to be ready before it admits that it is not.
const maxWarmUp = 15 * time.Second

// RunProcess runs the services as the whole of this process, and takes its signals.
//
// SIGTERM or SIGINT stops accepting, and gives open streams stop.drain_timeout; a
// second one cuts them. SIGHUP starts the binary anew and passes it the
// listeners; this process then serves its open streams, for stop.handover_timeout
// at most. If the new process fails to start, this one carries on.
func RunProcess(options Options) error {
	stops, hangups := make(chan os.Signal, 2), make(chan os.Signal, 1)
	signal.Notify(stops, syscall.SIGTERM, os.Interrupt)
	signal.Notify(hangups, syscall.SIGHUP)
	defer signal.Stop(stops)
	defer signal.Stop(hangups)

	h, err := handover.Inherit()
	if err != nil {
		return err
	}
	p, err := newProcess(options, h)
	if err != nil {
		return err
	}
	defer p.close()
	p.ownProcess = true
	if err := p.takeOver(); err != nil {
		return err
	}

	var watchdog <-chan time.Time
	if limit, _ := daemon.SdWatchdogEnabled(false); limit > 0 { // a malformed limit is none
		watchdog = time.Tick(limit / 3)
	}
	for {
		select {
		case <-watchdog:
			p.ready() // a service that is stuck never answers, and so starves the watchdog
			p.notify(daemon.SdNotifyWatchdog)
		case <-hangups:
			if p.handOver() {
				p.drain(p.config.Stop.HandoverTimeout, stops, false)
				return nil
			}
		case <-stops:
			p.notify(daemon.SdNotifyStopping)
			p.drain(p.config.Stop.DrainTimeout, stops, true)
			return nil
		case <-p.damaged:
			p.restartNode(context.Background())
		case <-p.failed.Done():
			return context.Cause(p.failed)
		}
	}
}

// takeOver starts the services, and tells whoever started the process.
func (p *process) takeOver() error {
	if err := p.start(context.Background()); err != nil {
		return err
	}
	if !p.handover.HasPredecessor() {
		// Not to wait for the first sync: a unit must start while its peers are away.
		p.notify(daemon.SdNotifyReady)
		p.Log.Info("started", "node", p.self.Name, "services", p.Services, "pid", os.Getpid())
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), maxWarmUp)
	defer cancel()
	ready := p.awaitReady(ctx)
	if err := context.Cause(p.failed); err != nil {
		return err
	}
	p.claimLocks()
	p.handover.Started(ready)
	p.Log.Info("took over", "node", p.self.Name, "services", p.Services, "pid", os.Getpid())
	return nil
}

// handOver reports whether a successor has taken this process's place.
func (p *process) handOver() bool {
	if p.config.Backhaul.Mode == "netstack" && len(p.Services) > 1 {
		p.Log.Error("cannot hand over, as backhaul.mode netstack keeps the streams inside this process: restart it instead")
		return false
	}
	p.Log.Info("handing over to a new process")
	p.notify(daemon.SdNotifyReloading + "\n" + daemon.SdNotifyMonotonicUsec())
	pid, err := p.handover.Pass(context.Background(), p.ready(), func() {
		// Streams stall while a tun backhaul is down, so it is the last to stop and the first to start.
		p.stop(only(ipc.Node))
		p.stop(only(ipc.Backhaul))
	})
	if err != nil {
		p.Log.Error("the handover failed, so this process keeps serving; the lines above say why", "err", err)
		if err := p.start(context.Background()); err != nil {
			p.fail(fmt.Errorf("resume after a failed handover: %w", err))
			return false
		}
		p.claimLocks()
		p.notify(daemon.SdNotifyReady + "\nSTATUS=the last reload failed: see the log")
		return false
	}
	p.notify(fmt.Sprintf("MAINPID=%d\nSTATUS=\n%s", pid, daemon.SdNotifyReady))
	for _, s := range p.running {
		s.release()
	}
	p.Log.Info("handed over", "to", pid)
	return true
}

// drain lets open streams end, within the limit. A stop signal cuts them if the
// process is already leaving, and otherwise brings the limit down to that of a stop.
func (p *process) drain(limit time.Duration, stops <-chan os.Signal, leaving bool) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	done := make(chan struct{})
	go func() {
		defer close(done)
		p.drainServices(ctx, leaving)
	}()
	for stopped := leaving; ; stopped = true {
		select {
		case <-done:
			return
		case <-stops:
			if stopped {
				cancel()
			} else {
				defer time.AfterFunc(p.config.Stop.DrainTimeout, cancel).Stop()
			}
		}
	}
}

func (p *process) drainServices(ctx context.Context, leaving bool) {
	var draining sync.WaitGroup
	for _, s := range p.running {
		if s.drain == nil {
			continue
		}
		draining.Go(func() {
			if leaving && s.withdraw != nil {
				s.withdraw(ctx)
			}
			s.ipc.Retire()
			s.log.Info("draining")
			if err := s.drain(ctx); err != nil {
				s.log.Warn("cutting the streams that are still open", "err", err)
			}
		})
	}
	draining.Wait()
}

// notify tells systemd, if it is listening.
func (p *process) notify(state string) {
	if _, err := daemon.SdNotify(false, state); err != nil {
		p.Log.Warn("cannot notify systemd", "err", err)
	}
}

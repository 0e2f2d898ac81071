package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/sandmesh/sandmesh/node/internal/handover"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
	"github.com/sandmesh/sandmesh/node/internal/probe"
)

const (
	// maxWarmUp is how long a successor waits to be ready before it admits that it is not.
	maxWarmUp = 15 * time.Second
	// maxReload leaves time to restart the yielded services after a successor has used up its own.
	maxReload = handover.MaxStart + 30*time.Second
	// restartPause comes before another try at a service or a successor, as RestartSec does in the units.
	restartPause = time.Second
)

// takeOver starts the services, and tells whoever started the process.
func (l *lifecycle) takeOver() error {
	if err := l.p.start(context.Background()); err != nil {
		return err
	}
	if !l.p.handover.HasPredecessor() {
		// Not to wait for the first sync: a unit must start while its peers are away.
		l.notify(daemon.SdNotifyReady)
		l.p.Log.Info("started", "node", l.p.self.Name, "services", l.p.Services, "pid", os.Getpid())
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), maxWarmUp)
	defer cancel()
	ready := l.p.awaitReady(ctx)
	if err := context.Cause(l.p.failed); err != nil {
		return err
	}
	l.p.claimLocks()
	l.p.handover.Started(ready)
	l.p.Log.Info("took over", "node", l.p.self.Name, "services", l.p.Services, "pid", os.Getpid())
	return nil
}

// handOver has a successor take this process's place.
func (l *lifecycle) handOver() (handover.Successor, error) {
	if l.p.config.Backhaul.Mode == "netstack" && len(l.p.Services) > 1 {
		return handover.Successor{}, errors.New("cannot hand over, as backhaul.mode netstack keeps the streams inside this process: restart it instead")
	}
	if os.Getenv(envNoHandover) != "" {
		return handover.Successor{}, errors.New("cannot hand over, as a container ends with its first process, and so would the successor: restart it instead")
	}
	l.p.Log.Info("handing over to a new process")
	l.notify(daemon.SdNotifyReloading + "\n" + daemon.SdNotifyMonotonicUsec())
	successor, err := l.p.handover.Pass(context.Background(), l.p.ready(), func() {
		// Streams stall while a tun backhaul is down, so it is the last to stop and the first to start.
		l.p.stop(only(ipc.Node))
		l.p.stop(only(ipc.Backhaul))
	})
	if err != nil {
		return successor, err
	}
	l.notify(fmt.Sprintf("MAINPID=%d\nSTATUS=\n%s", successor.PID, daemon.SdNotifyReady))
	for _, s := range l.p.running {
		s.release()
	}
	l.p.Log.Info("handed over", "to", successor.PID)
	return successor, nil
}

// feedWatchdog stands in for the main loop during a reload, so that a successor
// that hangs does not get this process aborted. If this one hangs, it gives up.
func (l *lifecycle) feedWatchdog() (stop func()) {
	ctx, cancel := context.WithTimeout(context.Background(), maxReload)
	var feeding sync.WaitGroup
	feeding.Go(func() {
		for {
			select {
			case <-l.watchdog:
				l.notify(daemon.SdNotifyWatchdog)
			case <-ctx.Done():
				return
			}
		}
	})
	return func() {
		cancel()
		feeding.Wait()
	}
}

// carryOn follows a failed handover, and returns what [lifecycle.resume] does.
func (l *lifecycle) carryOn(failure error) <-chan time.Time {
	l.p.Log.Error("the reload failed, so this process keeps serving", "err", failure)
	reason := strings.ReplaceAll(failure.Error(), "\n", "; ")
	l.p.reloadFailure.Store(&reason)
	again := l.resume()
	l.notify(daemon.SdNotifyReady + "\nSTATUS=the last reload failed: " + reason)
	return again
}

// resume restarts the services that were yielded to a successor in vain. If that fails it
// says when to try again: the edge and the forwarder, which never stopped, serve meanwhile.
func (l *lifecycle) resume() (again <-chan time.Time) {
	if err := l.p.start(context.Background()); err != nil {
		l.p.Log.Error("cannot restart a service after the failed reload; trying again", "err", err)
		l.p.stop(func(service string) bool { return l.p.running[service].stop == nil })
		again = time.After(restartPause)
	}
	l.p.claimLocks()
	return again
}

// retire serves the streams that are still open after a handover, for up to
// stop.handover_timeout. One stop signal leaves them stop.drain_timeout, and a second cuts them.
//
// Under systemd it also sees to a successor that dies. systemd learns of a death
// only as the parent, so while the successor is this process's child, this process
// starts another, and keeps its streams. If a later one dies whose parent has left,
// systemd does notice, and restarts the unit once its stop signal has ended every
// process. Nobody accepts clients until then, so that signal cuts the streams at once.
func (l *lifecycle) retire(successor handover.Successor) {
	ctx, cut := context.WithTimeout(context.Background(), l.p.config.Stop.HandoverTimeout)
	defer cut()
	drained := l.drain(ctx, false)
	var replace <-chan time.Time
	for stopping := false; ; {
		select {
		case <-drained:
			return
		case <-successor.Ended:
			successor.Ended, replace = nil, time.After(restartPause)
		case <-replace:
			if !stopping && l.unitIsDown() {
				successor, replace = l.replaceSuccessor()
			}
		case <-l.stops:
			if stopping || l.unitIsDown() {
				cut()
			}
			stopping = true
			defer time.AfterFunc(l.p.config.Stop.DrainTimeout, cut).Stop()
		}
	}
}

// unitIsDown reports, in a retired process under systemd, that no other runs its services.
// The sockets that it tries pass from each process to the next without a gap.
func (l *lifecycle) unitIsDown() bool {
	for name := range l.p.running {
		if l.p.dir.Running(probe.Socket(name)) {
			return false
		}
	}
	return underSystemd()
}

// replaceSuccessor starts a new main process, or says when to try again.
func (l *lifecycle) replaceSuccessor() (_ handover.Successor, again <-chan time.Time) {
	successor, err := l.p.handover.Replace()
	if err != nil {
		l.p.Log.Error("the new process has ended, and another cannot be started", "err", err)
		return successor, time.After(restartPause)
	}
	l.p.Log.Error("the new process has ended, so another was started", "pid", successor.PID)
	l.notify(fmt.Sprintf("MAINPID=%d", successor.PID))
	return successor, nil
}

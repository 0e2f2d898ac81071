package node

import (
	"context"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/sandmesh/sandmesh/node/internal/handover"
)

// RunProcess runs the services as the whole of this process, and takes its signals.
//
// SIGTERM or SIGINT stops accepting, and gives open streams stop.drain_timeout; a
// second one cuts them. SIGHUP starts the binary anew and passes it the
// listeners; this process then serves its open streams, for stop.handover_timeout
// at most. If the new process fails to start, this one carries on.
func RunProcess(options Options) (err error) {
	stops, hangups := make(chan os.Signal, 2), make(chan os.Signal, 1)
	signal.Notify(stops, syscall.SIGTERM, os.Interrupt)
	signal.Notify(hangups, syscall.SIGHUP)
	defer signal.Stop(stops)
	defer signal.Stop(hangups)

	h, err := handover.Inherit()
	if err != nil {
		return err
	}
	defer func() { h.Fail(err) }() // says nothing once the process has taken over
	p, err := newProcess(options, h)
	if err != nil {
		return err
	}
	defer p.close()
	p.ownProcess = true
	if err := p.takeOver(); err != nil {
		return err
	}

	var resume <-chan time.Time
	for watchdog := watchdogTicks(); ; {
		select {
		case <-watchdog:
			p.ready() // a service that is stuck never answers, and so starves the watchdog
			p.notify(daemon.SdNotifyWatchdog)
		case <-hangups:
			stopFeeding := p.feedWatchdog(watchdog)
			successor, err := p.handOver()
			if err != nil {
				resume = p.carryOn(err)
			}
			stopFeeding()
			if err == nil {
				p.retire(successor, stops)
				return nil
			}
		case <-resume:
			resume = p.resume()
		case <-stops:
			p.notify(daemon.SdNotifyStopping)
			p.leave(stops)
			return nil
		case <-p.damaged:
			p.restartNode(context.Background())
		case <-p.failed.Done():
			return context.Cause(p.failed)
		}
	}
}

// leave lets open streams end, until stop.drain_timeout or a second signal.
func (p *process) leave(stops <-chan os.Signal) {
	ctx, cut := context.WithTimeout(context.Background(), p.config.Stop.DrainTimeout)
	defer cut()
	drained := p.drain(ctx, true)
	select {
	case <-drained:
	case <-stops:
		cut()
		<-drained
	}
}

// drain stops accepting, and closes the channel when the open streams have ended or ctx has.
// With withdraw, an edge first stops attracting clients.
func (p *process) drain(ctx context.Context, withdraw bool) <-chan struct{} {
	var draining sync.WaitGroup
	for _, s := range p.running {
		if s.drain == nil {
			continue
		}
		draining.Go(func() {
			if withdraw && s.withdraw != nil {
				s.withdraw(ctx)
			}
			s.ipc.Retire()
			s.log.Info("draining")
			if err := s.drain(ctx); err != nil {
				s.log.Warn("cutting the streams that are still open", "err", err)
			}
		})
	}
	drained := make(chan struct{})
	go func() {
		defer close(drained)
		draining.Wait()
	}()
	return drained
}

// underSystemd reports whether a service manager listens for this process's notices.
func underSystemd() bool { return os.Getenv("NOTIFY_SOCKET") != "" }

// notify tells systemd, if it is listening.
func (p *process) notify(state string) {
	if _, err := daemon.SdNotify(false, state); err != nil {
		p.Log.Warn("cannot notify systemd", "err", err)
	}
}

// watchdogTicks says when to feed systemd's watchdog. Without one it is nil.
func watchdogTicks() <-chan time.Time {
	limit, _ := daemon.SdWatchdogEnabled(false) // a malformed limit is none
	return time.Tick(limit / 3)
}

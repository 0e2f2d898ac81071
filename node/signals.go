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
	l := lifecycle{p: p, stops: stops, hangups: hangups, watchdog: watchdogTicks()}
	return l.run()
}

// A lifecycle takes a [process] from its start through reloads to its end, by signals, and keeps systemd informed.
type lifecycle struct {
	p              *process
	stops, hangups <-chan os.Signal
	watchdog       <-chan time.Time
}

func (l *lifecycle) run() error {
	if err := l.takeOver(); err != nil {
		return err
	}

	var resume <-chan time.Time
	for {
		select {
		case <-l.watchdog:
			l.p.ready() // a service that is stuck never answers, and so starves the watchdog
			l.notify(daemon.SdNotifyWatchdog)
		case <-l.hangups:
			stopFeeding := l.feedWatchdog()
			successor, err := l.handOver()
			if err != nil {
				resume = l.carryOn(err)
			}
			stopFeeding()
			if err == nil {
				l.retire(successor)
				return nil
			}
		case <-resume:
			resume = l.resume()
		case <-l.stops:
			l.notify(daemon.SdNotifyStopping)
			l.leave()
			return nil
		case <-l.p.damaged:
			l.p.restartNode(context.Background())
		case <-l.p.failed.Done():
			return context.Cause(l.p.failed)
		}
	}
}

// leave lets open streams end, until stop.drain_timeout or a second signal.
func (l *lifecycle) leave() {
	ctx, cut := context.WithTimeout(context.Background(), l.p.config.Stop.DrainTimeout)
	defer cut()
	drained := l.drain(ctx, true)
	select {
	case <-drained:
	case <-l.stops:
		cut()
		<-drained
	}
}

// drain stops accepting, and closes the channel when the open streams have ended or ctx has.
// With withdraw, an edge first stops attracting clients.
func (l *lifecycle) drain(ctx context.Context, withdraw bool) <-chan struct{} {
	var draining sync.WaitGroup
	for _, s := range l.p.running {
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
func (l *lifecycle) notify(state string) {
	if _, err := daemon.SdNotify(false, state); err != nil {
		l.p.Log.Warn("cannot notify systemd", "err", err)
	}
}

// watchdogTicks says when to feed systemd's watchdog. Without one it is nil.
func watchdogTicks() <-chan time.Time {
	limit, _ := daemon.SdWatchdogEnabled(false) // a malformed limit is none
	return time.Tick(limit / 3)
}

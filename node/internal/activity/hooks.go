package activity

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	defaultHookTimeout = time.Minute
	firstRetry         = time.Second
	longestRetry       = time.Minute
	maxHooksAtOnce     = 32      // of each event, so that a wave of idles never delays a wake
	maxHookOutput      = 2 << 10 // kept for the log when a run fails
)

// hooks runs the hook for whatever a sandbox is waiting for. It keeps no queue
// of events: it asks the catalog before each run. So a retry never pauses a
// sandbox that has become busy, and a restart loses nothing.
type hooks struct {
	Config
	runs    *prometheus.CounterVec
	slots   map[string]chan struct{}
	runners sync.WaitGroup

	mu     sync.Mutex             // guards active
	active map[string]wait.Signal // one runner a sandbox keeps its hooks in order; the signal says "look again"
}

func newHooks(config Config) *hooks {
	h := &hooks{
		Config: config,
		active: map[string]wait.Signal{},
		slots: map[string]chan struct{}{
			catalog.IdleEvent: make(chan struct{}, maxHooksAtOnce),
			catalog.WakeEvent: make(chan struct{}, maxHooksAtOnce),
		},
		runs: promauto.With(config.Metrics).NewCounterVec(prometheus.CounterOpts{
			Name: "sandmesh_node_hook_runs_total", Help: "Runs of worker.hook, by event and result.",
		}, []string{"event", "result"}),
	}
	if h.HookFunc == nil && h.Hook != "" {
		h.HookFunc = h.runProgram
	}
	return h
}

func (h *hooks) wait() { h.runners.Wait() }

// check makes sure that the sandbox's hook runs, if one is due.
func (h *hooks) check(ctx context.Context, id string) {
	if h.HookFunc == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	again, running := h.active[id]
	if !running {
		again = wait.NewSignal()
		h.active[id] = again
		h.runners.Go(func() { h.serve(ctx, id, again) })
		return
	}
	again.Raise()
}

func (h *hooks) serve(ctx context.Context, id string, again wait.Signal) {
	pause := firstRetry
	for ctx.Err() == nil {
		err := h.runDue(ctx, id)
		if err == nil && h.retire(id, again) {
			return
		}
		if err == nil || ctx.Err() != nil {
			pause = firstRetry
			continue
		}
		h.Log.Warn("worker.hook failed", "sandbox", id, "retry_in", pause, "err", err)
		select {
		case <-time.After(pause):
			pause = min(2*pause, longestRetry)
		case <-again:
			pause = firstRetry
		case <-ctx.Done():
		}
	}
}

// retire ends a sandbox's runner, unless there is news for it.
func (h *hooks) retire(id string, again wait.Signal) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	select {
	case <-again:
		return false
	default:
		delete(h.active, id)
		return true
	}
}

func (h *hooks) runDue(ctx context.Context, id string) error {
	due, err := h.Store.Unhandled(id)
	if err != nil {
		return unlessGone(err)
	}
	select {
	case h.slots[due.Event] <- struct{}{}:
		defer func() { <-h.slots[due.Event] }()
	case <-ctx.Done():
		return ctx.Err()
	}
	// The wait for a slot may have been long. Whatever replaced the event calls check itself.
	if still, err := h.Store.Unhandled(id); err != nil || still != due {
		return unlessGone(err)
	}
	row, err := h.Row(id)
	if err != nil {
		return unlessGone(err)
	}
	limited, cancel := context.WithTimeout(ctx, cmp.Or(h.HookTimeout, defaultHookTimeout))
	defer cancel()
	if err := h.HookFunc(limited, due.Event, id, row); err != nil {
		h.runs.WithLabelValues(due.Event, "failed").Inc()
		return fmt.Errorf("%s: %w", due.Event, errors.Join(err, limited.Err()))
	}
	h.runs.WithLabelValues(due.Event, "ok").Inc()
	return h.Store.SetHandled(ctx, due)
}

func unlessGone(err error) error {
	if errors.Is(err, catalog.ErrNotFound) {
		return nil
	}
	return err
}

// runProgram runs `HOOK EVENT ID`. At the time limit it kills the hook's whole process group.
func (h *hooks) runProgram(ctx context.Context, event, id string, row []byte) error {
	// A file and not a pipe, since the hook may leave a sandbox running with its output open.
	output, err := os.CreateTemp("", "sandmesh-hook-")
	if err != nil {
		return err
	}
	defer output.Close()
	if err := os.Remove(output.Name()); err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, h.Hook, event, id)
	cmd.Env = append(os.Environ(), "SANDMESH_DIR="+h.Dir)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(row), output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = time.Second // for a child that holds stdin and never reads it
	if err := cmd.Run(); err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		head := make([]byte, maxHookOutput)
		n, _ := output.ReadAt(head, 0) // short at the end of the output
		return fmt.Errorf("%w; it printed %q", err, bytes.TrimSpace(head[:n]))
	}
	return nil
}

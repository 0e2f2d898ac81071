package activity

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A worker is a real catalog and watch, with a forwarder and a hook that the test plays.
type worker struct {
	t       *testing.T
	store   *catalog.Store
	watch   *Watch
	stop    func()
	start   time.Time
	counter uint64
	bytes   uint64
	skew    atomic.Int64 // of its wall clock

	mu      sync.Mutex // guards the rest
	runs    []string   // such as "idle@10s"
	failing bool
	takes   time.Duration // each run
}

func onWorker(t *testing.T, story func(w *worker)) {
	synctest.Test(t, func(t *testing.T) {
		ca, err := identity.NewAuthority()
		check(t, err)
		self, err := ca.Enrol(identity.Grant{Name: "w", Roles: identity.Worker})
		check(t, err)
		store, err := catalog.Open(catalog.Config{Path: filepath.Join(t.TempDir(), "catalog.db"), Self: self, Founder: true, Volatile: true})
		check(t, err)
		defer store.Close()
		w := &worker{t: t, store: store, start: time.Now(), counter: 2, stop: func() {}}
		w.restart()
		defer func() { w.stop() }()
		w.sql(`INSERT INTO sandboxes (id, worker, target, idle_timeout, wake) VALUES ('web', 'w', '10.8.0.2', 10, 1)`)
		story(w)
	})
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (w *worker) now() time.Time { return time.Now().Add(time.Duration(w.skew.Load())) }

func (w *worker) restart() {
	w.stop()
	watch := New(Config{
		Store: w.store, Worker: "w", HookFunc: w.hook, Now: w.now, Log: slog.New(slog.DiscardHandler),
		Row: func(string) ([]byte, error) { return nil, nil },
	})
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- watch.Run(ctx) }()
	w.watch, w.stop = watch, func() { cancel(); check(w.t, <-done) }
	synctest.Wait()
}

func (w *worker) hook(ctx context.Context, event, _ string, _ []byte) error {
	w.mu.Lock()
	w.runs = append(w.runs, fmt.Sprintf("%s@%v", event, time.Since(w.start)))
	failing, takes := w.failing, w.takes
	w.mu.Unlock()
	if failing {
		return errors.New("failed")
	}
	select {
	case <-time.After(takes):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (w *worker) setTakes(d time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.takes = d
}

func (w *worker) pauseAndRequestWake() {
	w.sql(`UPDATE sandboxes SET state = 'paused'`)
	check(w.t, w.store.RequestWake(w.t.Context(), catalog.WakeRequest{Sandbox: "web", Life: w.web().Life, Placement: w.web().Placement.Version}))
}

func (w *worker) wantCounted(event, result string, want float64) {
	w.t.Helper()
	alone := prometheus.NewRegistry()
	check(w.t, alone.Register(w.watch.hooks.runs.WithLabelValues(event, result)))
	families, err := alone.Gather()
	check(w.t, err)
	if got := families[0].GetMetric()[0].GetCounter().GetValue(); got != want {
		w.t.Errorf("%v runs of %s are counted as %s, want %v", got, event, result, want)
	}
}

func (w *worker) setFailing(failing bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.failing = failing
}

func (w *worker) sql(statement string) {
	_, err := w.store.Exec(w.t.Context(), catalog.Statement{SQL: statement})
	check(w.t, err)
	synctest.Wait()
}

func (w *worker) web() *catalog.Sandbox {
	web, err := w.store.Reader().Sandbox("web")
	check(w.t, err)
	return web
}

// pass lets seconds go by, with a report after each.
func (w *worker) pass(seconds int, busy bool) {
	for range seconds {
		time.Sleep(time.Second)
		synctest.Wait()
		report := catalog.UsageReport{Counter: w.counter, AsOf: w.now()}
		if busy {
			w.bytes++
			report.Usage = []catalog.Usage{{Sandbox: "web", Life: w.web().Life, BytesOut: w.bytes, LastActive: w.now()}}
		}
		check(w.t, w.watch.Report(w.t.Context(), report))
		synctest.Wait()
	}
}

func (w *worker) wantRuns(want string) {
	w.t.Helper()
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	if got := strings.Join(w.runs, " "); got != want {
		w.t.Errorf("hook runs: %q, want %q", got, want)
	}
}

const busy, silent = true, false

func TestIdleComesOnceAndArmsAgain(t *testing.T) {
	onWorker(t, func(w *worker) {
		w.pass(15, busy)
		w.pass(25, silent)
		w.wantRuns("idle@25s")
		w.pass(1, busy)
		w.pass(11, silent)
		w.wantRuns("idle@25s idle@51s")
		check(t, w.store.Touch(w.t.Context(), "web"))
		w.pass(20, silent)
		w.wantRuns("idle@25s idle@51s idle@1m2s")
	})
}

func TestIdleCountsFromTheResume(t *testing.T) {
	onWorker(t, func(w *worker) {
		w.sql(`UPDATE sandboxes SET state = 'paused'`)
		w.pass(30, silent)
		w.sql(`UPDATE sandboxes SET state = 'running'`)
		w.pass(5, silent)
		w.sql(`UPDATE sandboxes SET labels = '{"a":1}'`)
		w.pass(20, silent)
		w.wantRuns("idle@40s")
	})
}

func TestNothingIsIdleWhileTheForwarderIsUnheard(t *testing.T) {
	onWorker(t, func(w *worker) {
		w.pass(1, busy)
		time.Sleep(39 * time.Second)
		w.wantRuns("")
		w.counter += 2
		w.pass(15, silent)
		w.wantRuns("idle@51s")
	})
}

func TestSettingTheClockForwardIsNoSilence(t *testing.T) {
	onWorker(t, func(w *worker) {
		w.pass(15, busy)
		w.skew.Store(int64(time.Hour))
		w.pass(15, silent)
		w.wantRuns("idle@27s")
	})
}

func TestRestartRepeatsNoIdleButRunsAHookThatWasCutShort(t *testing.T) {
	onWorker(t, func(w *worker) {
		w.pass(11, silent)
		w.restart()
		w.pass(19, silent)
		w.wantRuns("idle@11s")

		w.stop()
		w.stop = func() {}
		w.pauseAndRequestWake()
		w.restart()
		w.wantRuns("idle@11s wake@30s")
	})
}

func TestFailedHookBacksOffUntilTheSandboxIsBusy(t *testing.T) {
	onWorker(t, func(w *worker) {
		w.setFailing(true)
		w.pass(20, silent)
		w.pass(30, busy)
		w.wantRuns("idle@11s idle@12s idle@14s idle@18s")
		w.wantCounted("idle", "failed", 4)
	})
}

func TestWakeHookWaitsForTheIdleHookUpToItsLimit(t *testing.T) {
	onWorker(t, func(w *worker) {
		w.setTakes(time.Hour)
		w.pass(12, silent)
		w.setTakes(0)
		w.pauseAndRequestWake()
		time.Sleep(2 * time.Minute)
		w.wantRuns("idle@11s wake@1m11s")
		w.wantCounted("idle", "failed", 1)
		w.wantCounted("wake", "ok", 1)
	})
}

func TestHookProgramGetsTheRowAndIsKilledAtItsLimit(t *testing.T) {
	dir := t.TempDir()
	h := newHooks(Config{Dir: dir, Hook: filepath.Join(dir, "hook")})
	script := "#!/bin/sh\n[ $1 = wake ] && exec sleep 600\necho \"$1 $2 $SANDMESH_DIR $(cat)\"\nexit 3\n"
	check(t, os.WriteFile(h.Hook, []byte(script), 0o700))

	err := h.HookFunc(t.Context(), "idle", "web", []byte("{}"))
	if want := "idle web " + dir + " {}"; err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want a failure that shows %q", err, want)
	}
	limited, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if h.HookFunc(limited, "wake", "web", nil) == nil {
		t.Error("a hook that hung succeeded")
	}
}

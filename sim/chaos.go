package sim

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/sim/internal/chaos"
	"github.com/sandmesh/sandmesh/sim/internal/report"
)

// chaosTimeout bounds one run in real time. It takes about a second.
const chaosTimeout = 3 * time.Minute

// Chaos is a series of random scenarios.
type Chaos struct {
	Seed, Runs int    // plays the seeds from Seed to Seed+Runs-1
	Program    string // sandmesh-sim
	SaveIn     string // the directory for the scenarios that fail
}

// A ChaosRun is the outcome of one seed.
type ChaosRun struct {
	Seed     int      `json:"seed"`
	Failures []string `json:"failures"`       // empty if all held
	File     string   `json:"file,omitempty"` // where a failed scenario was saved
}

// ChaosScenario returns the scenario file of a seed.
func ChaosScenario(seed int) []byte { return chaos.Scenario(seed) }

// Run plays the seeds, one on each core, and calls done after each, never twice at once.
// Each runs as a process of its own, so that even a crash leaves a scenario to play again.
func (c Chaos) Run(ctx context.Context, done func(ChaosRun)) error {
	scratch, err := os.MkdirTemp("", "sandmesh-chaos-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	var mu sync.Mutex // keeps the calls of done apart
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for n := 0; n < c.Runs && running.Err() == nil; n++ {
		group.Go(func() error {
			run, err := c.play(running, scratch, c.Seed+n)
			if err != nil {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			done(run)
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return ctx.Err()
}

func (c Chaos) play(ctx context.Context, scratch string, seed int) (ChaosRun, error) {
	name, text := fmt.Sprintf("chaos-%d.toml", seed), chaos.Scenario(seed)
	if err := os.WriteFile(filepath.Join(scratch, name), text, 0o600); err != nil {
		return ChaosRun{}, err
	}
	limited, cancel := context.WithTimeout(ctx, chaosTimeout)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(limited, c.Program, "run", "--json", "--quiet", name)
	cmd.Dir, cmd.Stderr, cmd.Env = scratch, &stderr, append(os.Environ(), "TMPDIR="+scratch, "GOMAXPROCS=1")
	stdout, errRun := cmd.Output()
	run := ChaosRun{Seed: seed, Failures: []string{}}
	var summary report.Summary
	switch {
	case ctx.Err() != nil:
		return run, ctx.Err()
	case errRun == nil:
		return run, nil
	case cmd.ProcessState == nil:
		return run, errRun
	case json.Unmarshal(stdout, &summary) == nil && !summary.OK:
		run.Failures = summary.Failures
	default:
		run.Failures = []string{fmt.Sprintf("%v: %.4000s", errRun, bytes.TrimSpace(stderr.Bytes()))}
	}
	// What it found goes at the end, where it moves none of the lines that it names.
	found := "\nThis failed:\n" + strings.Join(run.Failures, "\n")
	text = fmt.Appendf(text, "%s\n", strings.ToValidUTF8(strings.ReplaceAll(found, "\n", "\n# "), "?"))
	run.File = filepath.Join(c.SaveIn, name)
	if err := os.MkdirAll(c.SaveIn, 0o755); err != nil {
		return run, err
	}
	return run, os.WriteFile(run.File, text, 0o644)
}

// Package sim plays scenarios on whole sandmesh nodes, to show what faults do to
// their URLs and to check the catalog's promises. [Scenario.Run] simulates only
// the network and the clock; [Scenario.RunInLab] not even those.
// docs/reference/simulator.md is the manual.
package sim

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/bench"
	"github.com/sandmesh/sandmesh/sim/internal/bubble"
	"github.com/sandmesh/sandmesh/sim/internal/lab"
	"github.com/sandmesh/sandmesh/sim/internal/play"
	"github.com/sandmesh/sandmesh/sim/internal/report"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
	"github.com/sandmesh/sandmesh/sim/internal/virtual"
)

// A Scenario is a mesh and what happens to it.
type Scenario struct{ file *scenario.Scenario }

// A ScenarioError means that a scenario was refused before anything ran.
// It has one line of text for each fault, which starts with its file and line.
type ScenarioError struct{ error }

// Open reads the scenario file at a path, or else the built-in scenario of that name.
func Open(name string) (*Scenario, error) {
	file, err := scenario.Open(name)
	if err != nil {
		return nil, ScenarioError{err}
	}
	return &Scenario{file}, nil
}

// A Builtin is a scenario that ships with the program.
type Builtin struct {
	Name        string `json:"name"`
	Description string `json:"description"`
	Nodes       int    `json:"nodes"`
}

// Builtins lists the built-in scenarios.
func Builtins() ([]Builtin, error) {
	var all []Builtin
	for _, name := range scenario.Builtins() {
		text, err := Source(name)
		if err != nil {
			return nil, err
		}
		s, err := scenario.Parse(name, text)
		if err != nil {
			return nil, err
		}
		all = append(all, Builtin{name, s.Description, len(s.Nodes)})
	}
	return all, nil
}

// Source returns the file of a built-in scenario.
func Source(name string) ([]byte, error) {
	text, err := scenario.Builtin(name)
	if err != nil {
		return nil, ScenarioError{err}
	}
	return text, nil
}

// Options are for one run. All are optional.
type Options struct {
	Progress func(text string) // called about once a second
	Logs     io.Writer         // gets the nodes' logs
}

// Run plays the scenario in this process, on a virtual network and virtual time.
// It takes over the testing package, so a test cannot call it.
func (s *Scenario) Run(ctx context.Context, options Options) (*Result, error) {
	if err := virtual.Check(s.file); err != nil {
		return nil, ScenarioError{err}
	}
	dir, err := os.MkdirTemp("", "sandmesh-sim-")
	if err != nil {
		return nil, err
	}
	defer removeBusy(dir)
	log := slog.New(slog.DiscardHandler)
	if options.Logs != nil {
		log = slog.New(slog.NewTextHandler(options.Logs, &slog.HandlerOptions{Level: slog.LevelDebug}))
	}
	progress := new(play.Progress)
	defer options.tell(progress)()
	result, err := bubble.Run(ctx, progress, func(ctx context.Context) (*play.Result, error) {
		world := virtual.New(s.file, dir, log)
		defer world.Close()
		return play.Run(ctx, s.file, world, progress)
	})
	if err != nil {
		return nil, err
	}
	return &Result{result}, nil
}

// removeBusy removes a directory in which abandoned nodes may still be making files.
func removeBusy(dir string) {
	gone := dir + ".gone" // where their paths no longer lead
	if os.Rename(dir, gone) == nil {
		dir = gone
	}
	os.RemoveAll(dir)
}

// tell reports progress until the function that it returns is called.
func (o Options) tell(progress fmt.Stringer) (stop func()) {
	if o.Progress == nil {
		return func() {}
	}
	quit := make(chan struct{})
	go func() {
		for tick := time.Tick(time.Second); ; {
			select {
			case <-tick:
				o.Progress(progress.String())
			case <-quit:
				return
			}
		}
	}()
	return func() { quit <- struct{}{} }
}

// LabIgnores lists what of the scenario the lab cannot honour, each with the reason.
func (s *Scenario) LabIgnores() []string { return lab.Ignored(s.file) }

// RunInLab plays the scenario in real time, on sandmesh processes in network
// namespaces. It needs root on Linux, and removes all that it made. An empty
// binary is looked for beside this program, in the source tree, and on PATH.
func (s *Scenario) RunInLab(ctx context.Context, binary string, options Options) (_ *Result, err error) {
	if err := lab.Check(s.file); err != nil {
		return nil, ScenarioError{err}
	}
	if err := lab.Usable(); err != nil {
		return nil, err
	}
	progress := new(play.Progress)
	defer options.tell(progress)()
	if binary == "" {
		dir, err := os.MkdirTemp("", "sandmesh-lab-")
		if err != nil {
			return nil, err
		}
		defer os.RemoveAll(dir)
		if binary, err = rig.FindBinary(ctx, dir); err != nil {
			return nil, err
		}
	}
	world, err := lab.New(s.file, binary)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, world.Close()) }()
	result, err := play.Run(ctx, s.file, world, progress)
	if options.Logs != nil {
		fmt.Fprint(options.Logs, world.Logs())
	}
	if err != nil {
		return nil, err
	}
	result.Lab, result.Ignored = true, s.LabIgnores()
	return &Result{result}, nil
}

// A Result is what a run found.
type Result struct{ played *play.Result }

// OK reports whether every expectation and every check held.
func (r *Result) OK() bool { return r.played.OK() }

// WriteText writes the timeline and the figures, for a terminal.
func (r *Result) WriteText(w io.Writer) error { return report.Text(w, r.played) }

// WriteJSON writes them as one JSON object.
func (r *Result) WriteJSON(w io.Writer) error { return report.JSON(w, r.played) }

// WriteHTML writes them as one self-contained page.
func (r *Result) WriteHTML(w io.Writer) error { return report.HTML(w, r.played) }

// A Benchmark measures real processes in real time.
type Benchmark = bench.Benchmark

// BenchOptions are for one run of a [Benchmark].
type BenchOptions = bench.Options

// Benchmarks lists the benchmarks.
func Benchmarks() []Benchmark { return bench.All() }

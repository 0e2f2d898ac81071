package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim"
)

// binDir holds the two commands, built as a user would: the simulator takes over
// the testing package, so it cannot run inside a test's own process.
var binDir string

func TestMain(m *testing.M) {
	var err error
	if binDir, err = os.MkdirTemp("", "sandmesh-sim-test-"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(binDir)
	if out, err := exec.Command("go", "build", "-o", binDir, ".", "../sandmesh").CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v\n%s", err, out))
	}
	m.Run()
}

func command(t *testing.T, args ...string) *exec.Cmd {
	return exec.CommandContext(t.Context(), filepath.Join(binDir, "sandmesh-sim"), args...)
}

// wantPass runs the command, which must succeed, and returns its output.
func wantPass(t *testing.T, args ...string) string {
	t.Helper()
	out, err := command(t, args...).CombinedOutput()
	if err != nil || !strings.Contains(string(out), "PASS") {
		t.Fatalf("%v: %v\n%s", args, err, out)
	}
	return string(out)
}

func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			env.Setenv("PATH", binDir+string(os.PathListSeparator)+env.Getenv("PATH"))
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			// exits CODE ARGS… runs the command, which must end with that status.
			"exits": func(ts *testscript.TestScript, _ bool, args []string) {
				if err := ts.Exec("sandmesh-sim", args[1:]...); fmt.Sprint(err) != "exit status "+args[0] {
					ts.Fatalf("got %v, want exit status %s", err, args[0])
				}
			},
		},
	})
}

func TestSmallBuiltinScenarios(t *testing.T) {
	const small = 12
	all, err := sim.Builtins()
	if err != nil {
		t.Fatal(err)
	}
	for _, b := range all {
		if b.Nodes <= small && b.Name != "anycast" {
			t.Run(b.Name, func(t *testing.T) { wantPass(t, "run", b.Name) })
		}
	}
}

// wantStepsPass plays steps that are too many to write out, on two regions.
func wantStepsPass(t *testing.T, steps string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "generated.toml")
	file := `probe = "0s"
		network = { delay = "50ms" }
		orchestrator = { resume = "100ms" }
		regions = [{ name = "ams", edges = 1, workers = 1 }, { name = "sjc", edges = 1, workers = 1 }]
		steps = [` + steps + "]"
	if err := os.WriteFile(path, []byte(file), 0o600); err != nil {
		t.Fatal(err)
	}
	wantPass(t, "run", path)
}

func TestARequestThatRacesWithIdleIsServedOrWoken(t *testing.T) {
	// Each sandbox is asked again a little later than the last, from before its deadline until after its pause.
	steps := `{ at = "20s", expect = { failed_requests = 0 } }, { at = "20s", expect = { wakes = 1, sandbox = "box-59" } },`
	for i := range 60 {
		steps += fmt.Sprintf(`{ at = "0s", publish = { id = "box-%d", worker = "sjc-worker-1", idle_timeout = "2s", wake = true } },`, i)
		for _, at := range []int{1000, 3000 + 40*i} {
			steps += fmt.Sprintf(`{ at = "%dms", traffic = { edge = "ams", sandbox = "box-%d", requests_per_second = 1, for = "1s", method = "POST" } },`, at, i)
		}
	}
	wantStepsPass(t, steps)
}

func TestChaos(t *testing.T) {
	wantPass(t, "chaos", "--seed", "8", "--runs", "3", "--save", t.TempDir())
}

func TestAFailedChaosRunIsSavedAsAScenario(t *testing.T) {
	dir := t.TempDir()
	crash := filepath.Join(dir, "crash")
	if err := os.WriteFile(crash, []byte("#!/bin/sh\necho 'panic: on purpose' >&2\nexit 2\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	var run sim.ChaosRun
	if err := (sim.Chaos{Seed: 7, Runs: 1, Program: crash, SaveIn: dir}).Run(t.Context(), func(r sim.ChaosRun) { run = r }); err != nil {
		t.Fatal(err)
	}
	saved, _ := os.ReadFile(run.File)
	if _, err := sim.Open(run.File); err != nil || !strings.HasPrefix(string(saved), string(sim.ChaosScenario(7))) || !strings.Contains(string(saved), "# exit status 2: panic: on purpose") {
		t.Errorf("%+v: %v\n%s", run, err, saved)
	}
}

func TestJSONHasTheFigures(t *testing.T) {
	out, err := command(t, "run", "--json", "large-row").Output()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	type percentiles struct{ P50, P99, Max float64 }
	var got struct {
		OK        bool
		Nodes     int
		All       percentiles      `json:"propagation_ms"`
		Edges     percentiles      `json:"edge_propagation_ms"`
		BytesSent map[string]int64 `json:"bytes_sent"`
	}
	if err := json.Unmarshal(out, &got); err != nil {
		t.Fatal(err)
	}
	// The scenario has one row of 12,000 bytes, and 40 ms between its regions.
	if !got.OK || got.Nodes != 4 || got.All.Max < 40 || got.Edges.P50 >= 40 || got.Edges.P99 < 40 || got.BytesSent["ams-worker-1"] < 12_000 {
		t.Errorf("got %+v", got)
	}
}

func needLab(t *testing.T) {
	testenv.Root(t)
	testenv.Program(t, "nft")
	testenv.Program(t, "ip")
	t.Parallel() // a lab mostly waits
}

func TestPartitionInTheLab(t *testing.T) {
	needLab(t)
	if out := wantPass(t, "lab", "partition"); !strings.Contains(out, "the lab cannot honour network.delay") {
		t.Errorf("no word of the delay:\n%s", out)
	}
}

func TestAnycastAndNodeFaultsInTheLab(t *testing.T) {
	needLab(t)
	testenv.Program(t, "bird")
	wantPass(t, "lab", "testdata/lab.toml")
}

func TestInterruptLeavesNothing(t *testing.T) {
	for _, name := range []string{"run", "lab"} {
		t.Run(name, func(t *testing.T) {
			if name == "lab" {
				needLab(t)
			}
			scratch := t.TempDir()
			cmd := command(t, name, "testdata/week.toml")
			cmd.Env = append(os.Environ(), "TMPDIR="+scratch)
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			for deadline := time.Now().Add(2 * time.Minute); len(glob(scratch, "*/ams-worker-1/sandmesh.toml")) == 0; time.Sleep(10 * time.Millisecond) {
				if time.Now().After(deadline) {
					t.Fatal("the mesh did not begin to form")
				}
			}
			if err := cmd.Process.Signal(syscall.SIGINT); err != nil {
				t.Fatal(err)
			}
			if err := cmd.Wait(); cmd.ProcessState.ExitCode() != exitFailure {
				t.Errorf("ended with %v", err)
			}
			if left := glob(scratch, "*"); len(left) > 0 {
				t.Errorf("left %v", left)
			}
		})
	}
}

func glob(dir, pattern string) []string {
	paths, _ := filepath.Glob(filepath.Join(dir, pattern)) // the patterns are valid
	return paths
}

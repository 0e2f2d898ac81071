package main

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/sandmesh/sandmesh/internal/testenv"
)

// patience bounds every wait. It is long because a slow machine is no failure.
const patience = 2 * time.Minute

// onLoopback is the --set flags of a node that needs no root and takes only free ports.
var onLoopback = strings.Fields(`--region=ams --advertise=127.0.0.1 --set=bind=127.0.0.1 --set=gossip.port=0 --set=gossip.peer_port=0
	--set=backhaul.mode=direct --set=forwarder.port=0 --set=forwarder.ktls=off --set=forwarder.networks=127.0.0.0/8
	--set=edge.https=127.0.0.1:0 --set=edge.http= --set=admin.listen=127.0.0.1:0`)

func TestMain(m *testing.M) {
	os.Setenv("GORACE", "atexit_sleep_ms=0") // or every command would take a second
	testscript.Main(m, map[string]func(){"sandmesh": main})
}

// TestScripts runs testdata/*.txtar. Beside testscript's own commands, they have:
//
//	exits STATUS ARG...   run sandmesh, which must exit with that status; LOOPBACK stands for onLoopback
//	start NAME ARG...     run sandmesh in the background, with its output in NAME.log
//	halt NAME             interrupt it; it must exit with 0 and leave no process behind
//	await FILE REGEXP     wait until the file (or stdout) matches, and put the first group in $MATCH
//	needs PROGRAM         skip the script if the program is missing, or fail it in CI
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir:                 "testdata",
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Setenv("HOME", env.WorkDir)
			env.Setenv("GORACE", os.Getenv("GORACE"))
			env.Values[testKey{}], env.Values[processesKey{}] = env.T(), map[string]*process{}
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"exits": exitsCommand, "start": startCommand, "halt": haltCommand, "await": awaitCommand, "needs": needsCommand,
		},
	})
}

type testKey struct{}

func needsCommand(ts *testscript.TestScript, _ bool, args []string) {
	testenv.Program(ts.Value(testKey{}).(testing.TB), args[0])
}

func expand(args []string) (expanded []string) {
	for _, arg := range args {
		if arg == "LOOPBACK" {
			expanded = append(expanded, onLoopback...)
		} else {
			expanded = append(expanded, arg)
		}
	}
	return expanded
}

func exitsCommand(ts *testscript.TestScript, _ bool, args []string) {
	got := "exit status 0"
	if err := ts.Exec("sandmesh", expand(args[1:])...); err != nil {
		got = err.Error()
	}
	if got != "exit status "+args[0] {
		ts.Fatalf("got %s", got)
	}
}

func startCommand(ts *testscript.TestScript, _ bool, args []string) {
	cmd := exec.Command("sandmesh", expand(args[1:])...)
	cmd.Dir = ts.MkAbs(".")
	for _, name := range []string{"HOME", "PATH", "GORACE", "SANDMESH_DIR"} {
		cmd.Env = append(cmd.Env, name+"="+ts.Getenv(name))
	}
	p, err := spawn(cmd, ts.MkAbs(args[0]+".log"))
	ts.Check(err)
	ts.Defer(p.kill)
	ts.Value(processesKey{}).(map[string]*process)[args[0]] = p
}

type processesKey struct{}

func haltCommand(ts *testscript.TestScript, _ bool, args []string) {
	p := ts.Value(processesKey{}).(map[string]*process)[args[0]]
	ts.Check(p.Process.Signal(os.Interrupt))
	if err := p.wait(); err != nil {
		ts.Fatalf("%v\n%s", err, p.log())
	}
	if syscall.Kill(-p.Process.Pid, 0) == nil {
		ts.Fatalf("it left a process behind")
	}
}

func awaitCommand(ts *testscript.TestScript, _ bool, args []string) {
	pattern := regexp.MustCompile("(?m)" + args[1])
	for deadline := time.Now().Add(patience); ; time.Sleep(20 * time.Millisecond) {
		text := ts.ReadFile(args[0])
		if match := pattern.FindStringSubmatch(text); match != nil {
			ts.Setenv("MATCH", match[min(1, len(match)-1)])
			return
		}
		if args[0] == "stdout" || time.Now().After(deadline) {
			ts.Fatalf("no match in:\n%s", text)
		}
	}
}

// A process is a command in the background, in a process group that also holds its successors.
type process struct {
	*exec.Cmd
	logPath string
	done    chan struct{}
	err     error // valid once done is closed
}

func spawn(cmd *exec.Cmd, logPath string) (*process, error) {
	log, err := os.Create(logPath)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = new(syscall.SysProcAttr)
	}
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr.Setpgid = log, log, true
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &process{Cmd: cmd, logPath: logPath, done: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		close(p.done)
	}()
	return p, nil
}

func (p *process) ended() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

func (p *process) wait() error {
	select {
	case <-p.done:
		return p.err
	case <-time.After(patience):
		return os.ErrDeadlineExceeded
	}
}

// kill ends the group, unless its id has passed to a stranger.
func (p *process) kill() {
	if !p.ended() || syscall.Kill(p.Process.Pid, 0) != nil {
		_ = syscall.Kill(-p.Process.Pid, syscall.SIGKILL) // it may be empty by now
	}
	<-p.done
}

func (p *process) log() string {
	text, _ := os.ReadFile(p.logPath) // only for matching and for messages
	return string(text)
}

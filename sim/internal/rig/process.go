package rig

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"syscall"
)

// A Process is a program running in the background, in a process group of its own.
// The group also holds the successors that a handover starts.
type Process struct {
	Name string
	PID  int

	logPath string
	done    chan struct{}
	err     error // valid once done is closed
}

// Start runs a program on the host in the background. Its output goes to [Process.Log].
func (h *Host) Start(program string, args ...string) (*Process, error) {
	return h.StartCommand(exec.Command(program, args...))
}

// StartCommand is [Host.Start] for a command with its own environment.
func (h *Host) StartCommand(cmd *exec.Cmd) (*Process, error) {
	log, err := os.CreateTemp(h.rig.Dir, h.Name+"-*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	if err := h.ns.start(cmd); err != nil {
		return nil, fmt.Errorf("start %s on %s: %w", cmd.Path, h.Name, err)
	}
	p := &Process{
		Name: fmt.Sprintf("%s: %v", h.Name, cmd.Args), PID: cmd.Process.Pid,
		logPath: log.Name(), done: make(chan struct{}),
	}
	go func() {
		p.err = cmd.Wait()
		close(p.done)
	}()
	h.rig.mu.Lock()
	defer h.rig.mu.Unlock()
	h.rig.processes = append(h.rig.processes, p)
	return p, nil
}

// Signal signals the process and all that it started.
func (p *Process) Signal(sig syscall.Signal) error {
	if !p.groupExists() {
		return os.ErrProcessDone
	}
	return syscall.Kill(-p.PID, sig)
}

// Kill is kill -9. It returns once the process has ended.
func (p *Process) Kill() {
	_ = p.Signal(syscall.SIGKILL) // it may have ended by itself
	<-p.done
}

// groupExists reports whether the group is still ours. The kernel gives the id
// of an ended leader to no new process while any of its group lives, so a
// process that has the id after the leader ended is a stranger.
func (p *Process) groupExists() bool {
	select {
	case <-p.done:
		return syscall.Kill(p.PID, 0) != nil
	default:
		return true
	}
}

// Wait returns how the process ended.
func (p *Process) Wait(ctx context.Context) error {
	select {
	case <-p.done:
		return p.err
	case <-ctx.Done():
		return fmt.Errorf("%s is still running: %w", p.Name, ctx.Err())
	}
}

// Log returns all that the process has written so far.
func (p *Process) Log() string {
	text, err := os.ReadFile(p.logPath)
	if err != nil {
		return err.Error()
	}
	return string(text)
}

package main

import (
	"fmt"
	"io"
	"log"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
)

// enter runs in the new namespace. It waits for its end of the cable and then for its release, and becomes the command.
const enter = `read -r addr host && ip addr add "$addr" dev eth0 && ip link set eth0 up && ip link set lo up &&
	ip route add default via "$host" && read -r _ && exec "$@"`

// A box is a process group in a network namespace. That is no defence against
// the command: real sandboxes are virtual machines or containers.
type box struct {
	addr   netip.Addr
	pid    int
	frozen bool
	stdin  io.WriteCloser
}

// startBox readies a command at the second address of network, with the host at
// the first. The namespace and its cable vanish with the last process in it.
func startBox(network netip.Prefix, command []string, ended func(error)) (*box, error) {
	cmd := exec.Command("sh", append([]string{"-c", enter, "sh"}, command...)...)
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Setpgid: true, Pdeathsig: syscall.SIGKILL}
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("start the command in a network namespace, which needs root: %w", err)
	}
	go func() {
		_ = cmd.Wait() // the state says it all
		ended(fmt.Errorf("%s ended: %v", command[0], cmd.ProcessState))
	}()

	host := network.Addr().Next()
	b := &box{addr: host.Next(), pid: cmd.Process.Pid, stdin: stdin}
	cable := "box" + strconv.Itoa(b.pid)
	ip := exec.Command("ip", "-batch", "-")
	ip.Stdin = strings.NewReader(fmt.Sprintf(
		"link add %[1]s type veth peer name eth0 netns %[2]d\naddr add %[3]s/30 dev %[1]s\nlink set %[1]s up\n", cable, b.pid, host))
	if out, err := ip.CombinedOutput(); err != nil {
		b.kill()
		return nil, fmt.Errorf("connect the namespace with iproute2: %w: %s", err, out)
	}
	fmt.Fprintf(stdin, "%s/30 %s\n", b.addr, host)
	log.Printf("started process %d at %s", b.pid, b.addr)
	return b, nil
}

// release lets the command run.
func (b *box) release() {
	fmt.Fprintln(b.stdin) // if that fails, the process has ended, which startBox reports
	b.stdin.Close()
}

func (b *box) freeze() error { return b.become(true, syscall.SIGSTOP, "frozen") }
func (b *box) thaw() error   { return b.become(false, syscall.SIGCONT, "thawed") }

func (b *box) become(frozen bool, signal syscall.Signal, word string) error {
	if b.frozen == frozen {
		return nil
	}
	if err := syscall.Kill(-b.pid, signal); err != nil {
		return fmt.Errorf("signal the command: %w", err)
	}
	b.frozen = frozen
	log.Print(word)
	return nil
}

func (b *box) kill() { _ = syscall.Kill(-b.pid, syscall.SIGKILL) } // it may have ended

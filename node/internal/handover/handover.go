// Package handover lets a process pass its sockets and locks to a successor,
// which it starts from the binary that is now on disk.
//
// The successor finds the files' names in its environment, and a socket to its
// predecessor as descriptor 3, over which they say one byte at a time:
//
//	successor    predecessor
//	loaded   →                 config and shared sockets are in order
//	         ←   yielded       what cannot run twice has stopped
//	ready    →                 or unready: running, but not yet fit to serve
//
// In place of either word, a successor may say failed, and then why until it closes.
// A predecessor that hears that, or anything else, kills the successor and carries on.
// Unlike tableflip, a successor can hand over in its turn while its own
// predecessors still serve their last streams, which may take a day.
package handover

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	envFiles = "SANDMESH_HANDOVER_V1" // a JSON array of the names of descriptors 4 and up
	firstFD  = 3

	loaded  = 'l'
	yielded = 'y'
	ready   = 'r'
	unready = 'u'
	failed  = 'f'

	// maxReason bounds what a successor says of its failure.
	maxReason = 4 << 10

	// MaxStart is how long a successor has from its start until it is ready.
	MaxStart = time.Minute
)

// A Process is one link in a chain of handovers. The zero value has no predecessor.
// One goroutine uses it.
type Process struct {
	binary      string
	predecessor net.Conn
	inherited   map[string]*os.File
	kept        map[string]syscall.Conn
}

// Inherit takes what a predecessor left, if there is one. Call it once.
func Inherit() (*Process, error) {
	p := &Process{binary: ownPath(), inherited: map[string]*os.File{}}
	list, ok := os.LookupEnv(envFiles)
	if !ok {
		return p, nil
	}
	var names []string
	if err := errors.Join(os.Unsetenv(envFiles), json.Unmarshal([]byte(list), &names)); err != nil {
		return nil, fmt.Errorf("read %s: %w", envFiles, err)
	}
	for i, name := range names {
		syscall.CloseOnExec(firstFD + 1 + i) // or a hook would hold it open
		p.inherited[name] = os.NewFile(uintptr(firstFD+1+i), name)
	}
	var err error
	p.predecessor, err = fileConn(firstFD)
	return p, err
}

// ownPath is the name that the binary was started by, so that an upgrade may
// replace either the file or a link to it.
func ownPath() string {
	running, _ := os.Executable() // without one, a handover fails and says so
	named, errFind := exec.LookPath(os.Args[0])
	named, errAbs := filepath.Abs(named)
	a, errNamed := os.Stat(named)
	b, errRunning := os.Stat(running)
	if errors.Join(errFind, errAbs, errNamed, errRunning) != nil || !os.SameFile(a, b) {
		return running
	}
	return named
}

func fileConn(fd int) (net.Conn, error) {
	file := os.NewFile(uintptr(fd), "handover")
	defer file.Close()
	return net.FileConn(file)
}

// HasPredecessor reports whether an older process is waiting for this one.
func (p *Process) HasPredecessor() bool { return p.predecessor != nil }

// Take returns the inherited file of that name, for the caller to close, or nil.
func (p *Process) Take(name string) *os.File {
	file := p.inherited[name]
	delete(p.inherited, name)
	return file
}

// Keep notes a socket or file for a successor. One that has no descriptor is left out.
func (p *Process) Keep(name string, socket io.Closer) {
	if conn, ok := socket.(syscall.Conn); ok {
		if p.kept == nil {
			p.kept = map[string]syscall.Conn{}
		}
		p.kept[name] = conn
	}
}

// AwaitTurn returns once the predecessor has stopped what cannot run twice.
func (p *Process) AwaitTurn() error {
	if p.predecessor == nil {
		return nil
	}
	if _, err := p.predecessor.Write([]byte{loaded}); err != nil {
		return fmt.Errorf("tell the old process: %w", err)
	}
	if word, err := hear(p.predecessor); word != yielded {
		return fmt.Errorf("the old process did not yield: %w", err)
	}
	return nil
}

// Started ends the handover on the successor's side, and closes what it had no use for.
func (p *Process) Started(isReady bool) {
	for name := range p.inherited {
		p.Take(name).Close()
	}
	if p.predecessor == nil {
		return
	}
	word := byte(unready)
	if isReady {
		word = ready
	}
	_, _ = p.predecessor.Write([]byte{word}) // if it died meanwhile, this process serves all the same
	p.predecessor.Close()
	p.predecessor = nil
}

// Fail ends the handover on the side of a successor that cannot start, and has given up its locks.
func (p *Process) Fail(reason error) {
	if p.predecessor != nil {
		_, _ = fmt.Fprintf(p.predecessor, "%c%v", failed, reason) // the predecessor also notices silence
		p.predecessor.Close()
	}
}

// A Successor is a child process that runs the services in this one's place.
type Successor struct {
	PID   int
	Ended <-chan struct{}
}

// reap waits for a successor, in case it ends before this process does.
func reap(cmd *exec.Cmd) Successor {
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_ = cmd.Wait() // it has logged why
	}()
	return Successor{PID: cmd.Process.Pid, Ended: ended}
}

// Replace starts a process that inherits nothing, in place of a successor that has ended.
func (p *Process) Replace() (Successor, error) {
	cmd := p.command()
	if err := cmd.Start(); err != nil {
		return Successor{}, err
	}
	return reap(cmd), nil
}

// Pass starts a successor and returns once it has taken over.
// It calls yield when the successor has come far enough to need it. After an
// error the successor is gone, and the caller restarts what it yielded.
func (p *Process) Pass(ctx context.Context, mustBeReady bool, yield func()) (Successor, error) {
	ctx, cancel := context.WithTimeout(ctx, MaxStart)
	defer cancel()
	successor, conn, err := p.spawn()
	if err != nil {
		return Successor{}, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	if err := lead(conn, mustBeReady, yield); err != nil {
		_ = successor.Process.Kill() // it has most likely ended by itself
		_ = successor.Wait()
		switch {
		case errors.As(err, new(failure)):
			return Successor{}, err
		case ctx.Err() != nil:
			return Successor{}, fmt.Errorf("the new process %w within %s", err, MaxStart)
		}
		return Successor{}, fmt.Errorf("the new process %w (%s)", err, successor.ProcessState)
	}
	return reap(successor), nil
}

func lead(conn net.Conn, mustBeReady bool, yield func()) error {
	switch word, err := hear(conn); {
	case word == failed:
		return err
	case word != loaded:
		return errors.New("did not load")
	}
	yield()
	_, _ = conn.Write([]byte{yielded}) // a failure shows in the next read
	switch word, err := hear(conn); {
	case word == failed:
		return err
	case word == ready, word == unready && !mustBeReady:
		return nil
	case word == unready:
		return errors.New("did not become ready")
	}
	return errors.New("did not start")
}

// A failure is a successor's own account of why it cannot start.
type failure struct{ error }

// hear reads one word. With failed comes a [failure].
func hear(conn net.Conn) (byte, error) {
	var word [1]byte
	_, err := io.ReadFull(conn, word[:])
	if word[0] == failed {
		reason, _ := io.ReadAll(io.LimitReader(conn, maxReason)) // a part of it will do
		err = failure{errors.New(string(reason))}
	}
	return word[0], err
}

// command runs the binary that is now on disk, as this process was run.
func (p *Process) command() *exec.Cmd {
	cmd := exec.Command(p.binary, os.Args[1:]...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	// systemd addressed its watchdog to this process; without the id it holds for the successor too.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "WATCHDOG_PID=") })
	return cmd
}

func (p *Process) spawn() (*exec.Cmd, net.Conn, error) {
	syscall.ForkLock.RLock()
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(pair[0])
		syscall.CloseOnExec(pair[1])
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return nil, nil, err
	}
	cmd := p.command()
	cmd.ExtraFiles = []*os.File{os.NewFile(uintptr(pair[1]), "handover")}
	defer func() {
		for _, file := range cmd.ExtraFiles {
			file.Close()
		}
	}()
	conn, err := fileConn(pair[0])
	if err != nil {
		return nil, nil, err
	}
	if err = p.passFiles(cmd); err == nil {
		err = cmd.Start()
	}
	if err != nil {
		conn.Close()
		return nil, nil, fmt.Errorf("start the new process: %w", err)
	}
	return cmd, conn, nil
}

func (p *Process) passFiles(cmd *exec.Cmd) error {
	names := []string{}
	for name, socket := range p.kept {
		file, err := duplicate(name, socket)
		if err != nil {
			return fmt.Errorf("pass on %s: %w", name, err)
		}
		names, cmd.ExtraFiles = append(names, name), append(cmd.ExtraFiles, file)
	}
	list, err := json.Marshal(names)
	cmd.Env = append(cmd.Env, envFiles+"="+string(list))
	return err
}

// duplicate avoids the sockets' File methods. Passing their result to a child
// would make the shared socket blocking, and Close would then wait for an Accept.
func duplicate(name string, socket syscall.Conn) (*os.File, error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	var copied int
	var errDup error
	err = raw.Control(func(fd uintptr) { copied, errDup = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err := errors.Join(err, errDup); err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(copied), name), nil
}

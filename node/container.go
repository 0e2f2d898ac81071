package node

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

// envNoHandover says that the container ends with this process, and would take a successor with it.
// The image sets it, and so does [Supervise].
const envNoHandover = "SANDMESH_NO_HANDOVER"

// Supervise is for the first process of a container. It runs the same command line again as a
// child, passes signals on to it, and returns its exit status as a shell would give it.
//
// The first process inherits every orphan, such as what a hook or a `docker exec` leaves behind, and
// must wait for it or the zombies pile up. The process that runs the services cannot: a wait for any
// child would now and then take a hook's exit status from the code that is waiting for just that.
func Supervise() (status int, err error) {
	self, err := os.Executable()
	if err != nil {
		return 0, fmt.Errorf("find this program: %w", err)
	}
	signals := make(chan os.Signal, 8) // so that two stops in a row both arrive
	signal.Notify(signals, syscall.SIGTERM, os.Interrupt, syscall.SIGQUIT)
	defer signal.Stop(signals)
	signal.Ignore(syscall.SIGHUP) // the child inherits that, and so survives one that comes before it is ready
	child, err := os.StartProcess(self, os.Args, &os.ProcAttr{
		Env:   append(os.Environ(), envNoHandover+"=1"),
		Files: []*os.File{os.Stdin, os.Stdout, os.Stderr},
		// In a terminal's group it would get a Ctrl-C twice, and take that for the order to cut its streams.
		Sys: &syscall.SysProcAttr{Setpgid: true},
	})
	if err != nil {
		return 0, err
	}
	signal.Notify(signals, syscall.SIGHUP)

	ended := make(chan error, 1)
	go func() {
		var err error
		status, err = reapUntil(child.Pid)
		ended <- err
	}()
	for {
		select {
		case s := <-signals:
			_ = child.Signal(s) // it may have just ended
		case err := <-ended:
			return status, err
		}
	}
}

// reapUntil waits for every child that ends, until the one with that id does.
func reapUntil(pid int) (status int, err error) {
	const signalled = 128 // plus the signal's number
	for {
		var how syscall.WaitStatus
		ended, err := syscall.Wait4(-1, &how, 0, nil)
		switch {
		case err != nil && !errors.Is(err, syscall.EINTR):
			return 0, fmt.Errorf("wait for the services: %w", err)
		case ended == pid && how.Signaled():
			return signalled + int(how.Signal()), nil
		case ended == pid:
			return how.ExitStatus(), nil
		}
	}
}

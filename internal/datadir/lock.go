package datadir

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"syscall"
)

// ErrLocked means that another process holds a lock.
var ErrLocked = errors.New("already running")

// Lock takes the lock of a service or a command, until the file is closed in
// every process that it was passed to. A process that dies leaves no lock behind.
func (d Dir) Lock(name string) (*os.File, error) {
	file, err := os.OpenFile(d.Path(name+".lock"), os.O_RDWR|os.O_CREATE, 0o640)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		file.Close()
		if !errors.Is(err, syscall.EWOULDBLOCK) {
			return nil, fmt.Errorf("lock %s: %w", file.Name(), err)
		}
		holder, _ := os.ReadFile(file.Name()) // only a hint
		return nil, fmt.Errorf("%s is %w in %s, as process %s: stop that first", name, ErrLocked, d, bytes.TrimSpace(holder))
	}
	Claim(file)
	return file, nil
}

// Claim writes this process's id into a lock that it holds, for those who want
// to signal it. A full disk must not keep a service from starting, so it cannot fail.
func Claim(lock *os.File) {
	pid := strconv.Itoa(os.Getpid()) + "\n"
	_, _ = lock.WriteAt([]byte(pid), 0)
	_ = lock.Truncate(int64(len(pid)))
}

package datadir

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"syscall"

	"github.com/sandmesh/sandmesh/internal/network"
)

// Listen opens the named socket, in place of any that was left behind. The
// caller holds the lock of the socket's service. Closing the listener leaves
// the file, which by then may be a successor's.
func (d Dir) Listen(ctx context.Context, nw network.Network, name string) (net.Listener, error) {
	if err := os.Remove(d.Path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	ln, err := viaShortPath(d, name, func(path string) (net.Listener, error) { return nw.Listen(ctx, "unix", path) })
	if err != nil {
		return nil, err
	}
	if unix, ok := ln.(*net.UnixListener); ok {
		unix.SetUnlinkOnClose(false)
		if err := os.Chmod(d.Path(name), 0o660); err != nil {
			return nil, errors.Join(err, ln.Close())
		}
	}
	return ln, nil
}

// Dial connects to the named socket.
func (d Dir) Dial(ctx context.Context, nw network.Network, name string) (net.Conn, error) {
	conn, err := viaShortPath(d, name, func(path string) (net.Conn, error) { return nw.DialContext(ctx, "unix", path) })
	switch {
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("%s: %w: run this as root or as the directory's owner", d.Path(name), fs.ErrPermission)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return nil, fmt.Errorf("the node in %s is %w: start it with `%s`", d, ErrNotRunning, d.StartCommand(""))
	}
	return conn, err
}

// ErrNotRunning means that nothing listens on a socket.
var ErrNotRunning = errors.New("not running")

// Running reports whether a process of this host listens on the named socket.
func (d Dir) Running(name string) bool {
	conn, err := d.Dial(context.Background(), new(network.System), name)
	if err != nil {
		return false
	}
	conn.Close()
	return true
}

// viaShortPath gets around the limit of about 100 bytes on a socket's path,
// by reaching a directory that lies too deep through a short-lived link.
func viaShortPath[T any](d Dir, name string, open func(path string) (T, error)) (T, error) {
	socket, err := open(d.Path(name))
	if !errors.Is(err, syscall.EINVAL) {
		return socket, err
	}
	short, err := os.MkdirTemp("/tmp", "sandmesh-") // $TMPDIR may be too deep itself
	if err != nil {
		return socket, fmt.Errorf("%s is too long for a socket, and no link to it can be made: %w", d.Path(name), err)
	}
	defer os.RemoveAll(short)
	if err := os.Symlink(string(d), filepath.Join(short, "d")); err != nil {
		return socket, err
	}
	return open(filepath.Join(short, "d", name))
}

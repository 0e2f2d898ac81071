//go:build !linux

package ktls

import (
	"fmt"
	"net"

	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/internal/socket"
)

var errNotLinux = fmt.Errorf("%w: it needs Linux", ErrUnavailable)

// A Conn exists only on Linux.
type Conn struct{ record.Conn }

// Probe reports that there is no kernel TLS here.
func Probe() error { return errNotLinux }

// Attach needs Linux.
func Attach(net.Conn) error { return errNotLinux }

// New needs Linux.
func New(net.Conn, record.Keys, func(int)) (*Conn, error) { return nil, errNotLinux }

// Splice needs Linux.
func Splice(_, _ *socket.Conn, _, _ func(int)) error { return errNotLinux }

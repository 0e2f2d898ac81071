//go:build !linux

package docker

import (
	"context"
	"errors"
	"io"
	"net/netip"
)

var errNotLinux = errors.New("outside Linux, containers run in a virtual machine that this worker cannot reach")

func listVeths() (map[int]veth, error) { return nil, errNotLinux }

func findVeth(int, netip.Addr) (veth, error) { return veth{}, errNotLinux }

func lockOwner(context.Context, string) (io.Closer, error) { return nil, errNotLinux }

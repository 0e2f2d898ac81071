//go:build !linux

package rig

import (
	"net/netip"
	"os/exec"
	"syscall"
)

// Outside Linux there is only loopback.
type namespace struct{}

func newNamespace(isolated bool) (*namespace, error) {
	if isolated {
		return nil, errNoNamespaces
	}
	return &namespace{}, nil
}

func (*namespace) close() {}

func (*namespace) start(cmd *exec.Cmd) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return cmd.Start()
}

func within[T any](_ *namespace, open func() (T, error)) (T, error) { return open() }

func (*namespace) addSwitch() error { return errNoNamespaces }

func (*namespace) plug(*namespace, string, ...netip.Prefix) error { return errNoNamespaces }

func (*namespace) link(_ *namespace, _, _ string, _, _ []netip.Prefix) error { return errNoNamespaces }

//go:build !linux

package main

import (
	"errors"
	"net/netip"
)

var errNotLinux = errors.New("this example needs Linux, for network namespaces")

type box struct{ addr netip.Addr }

func startBox(netip.Prefix, []string, func(error)) (*box, error) { return nil, errNotLinux }

func (*box) freeze() error { return errNotLinux }
func (*box) thaw() error   { return errNotLinux }
func (*box) release()      {}
func (*box) kill()         {}

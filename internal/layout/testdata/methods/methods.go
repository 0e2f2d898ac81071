// Package methods has a type whose methods stand in three places.
package methods

import (
	"net"

	"github.com/sandmesh/sandmesh/methods/part"
)

type whole struct {
	net.Conn
	near
	*part.Far
	named near
}

func (*whole) own(net.Addr) {}

type near struct{}

func (near) promoted() {}

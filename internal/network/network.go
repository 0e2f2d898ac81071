// Package network is the seam between the services and the network they run on.
// Production passes [System]; the simulator passes a virtual host.
package network

import (
	"context"
	"net"
)

// A Network opens sockets. Kinds and addresses are those of package net:
// "tcp" and "unix" for streams, "udp" for packets.
type Network interface {
	Listen(ctx context.Context, kind, addr string) (net.Listener, error)
	ListenPacket(ctx context.Context, kind, addr string) (net.PacketConn, error)
	DialContext(ctx context.Context, kind, addr string) (net.Conn, error)
}

// A DialFunc opens one stream, as [net.Dialer.DialContext] does.
type DialFunc func(ctx context.Context, kind, addr string) (net.Conn, error)

// System is the host's own network.
type System struct {
	net.ListenConfig
	net.Dialer
}

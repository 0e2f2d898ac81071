package node

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"

	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/node/internal/probe"
	"github.com/sandmesh/sandmesh/node/internal/serve"
)

// inherit returns the predecessor's socket of that name, or else opens one.
// The name holds the address, so a changed address gets a new socket.
func inherit[T io.Closer](p *process, s *service, name string, adopt func(*os.File) (T, error), open func() (T, error)) (socket T, err error) {
	if file := p.handover.Take(name); file != nil {
		defer file.Close()
		socket, err = adopt(file)
	} else {
		socket, err = open()
	}
	if err != nil {
		return socket, err
	}
	if overlaps(s.name) {
		p.handover.Keep(name, socket)
	}
	s.closers = append(s.closers, socket)
	return socket, nil
}

// listen opens the TCP listener of a config key, or returns nil if it is off.
func (p *process) listen(ctx context.Context, s *service, key, addr string) (net.Listener, error) {
	if addr == "" {
		return nil, nil
	}
	ln, err := inherit(p, s, key+" tcp "+addr, net.FileListener, func() (net.Listener, error) { return p.Network.Listen(ctx, "tcp", addr) })
	if err != nil {
		return nil, explainListen(key, addr, err)
	}
	s.bound[key] = ln.Addr().String()
	return ln, nil
}

// listenPacket is [process.listen] for UDP.
func (p *process) listenPacket(ctx context.Context, s *service, key, addr string) (net.PacketConn, error) {
	conn, err := inherit(p, s, key+" udp "+addr, net.FilePacketConn, func() (net.PacketConn, error) { return p.Network.ListenPacket(ctx, "udp", addr) })
	return conn, explainListen(key, addr, err)
}

func explainListen(key, addr string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, syscall.EADDRINUSE):
		return fmt.Errorf("cannot listen on %s: %w; stop what holds that port, or change %s", addr, syscall.EADDRINUSE, key)
	case errors.Is(err, syscall.EACCES):
		return fmt.Errorf("cannot listen on %s: %w; grant CAP_NET_BIND_SERVICE, or change %s to a port above 1023", addr, syscall.EACCES, key)
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return fmt.Errorf("cannot listen on %s: this host has no such address; change %s, leaving out the address if it is behind NAT", addr, key)
	}
	return fmt.Errorf("%s: %w", key, err)
}

// lock takes the service's lock. In a handover it passes with the listeners.
func (p *process) lock(s *service) (err error) {
	name := s.name + " lock"
	s.lock = p.handover.Take(name)
	if s.lock == nil {
		if s.lock, err = p.dir.Lock(s.name); err != nil {
			return err
		}
	}
	if overlaps(s.name) {
		p.handover.Keep(name, s.lock)
	}
	return nil
}

// claimLocks writes this process's id into the locks, once it is the one to be signalled.
func (p *process) claimLocks() {
	for _, s := range p.running {
		datadir.Claim(s.lock)
	}
}

// listenUnix opens the service's own socket in the data directory.
func (p *process) listenUnix(ctx context.Context, s *service) (net.Listener, error) {
	name := probe.Socket(s.name)
	return inherit(p, s, name, net.FileListener, func() (net.Listener, error) { return p.dir.Listen(ctx, p.Network, name) })
}

func (p *process) serveProbe(ctx context.Context, s *service) {
	probe.Route(&s.routes, s.status, s.metrics)
	if err := serve.HTTP(ctx, s.probe, &s.routes, s.log); err != nil {
		s.log.Warn("status and metrics are no longer served", "err", err)
	}
}

package vnet

import (
	"context"
	"net"
	"sync"
)

// A Process is one program on a host, and a network.Network. It can be frozen, as by SIGSTOP: the
// host's kernel then still accepts connections and buffers what arrives, but the program takes
// nothing and sends nothing. Its timers go on, which a real one would find expired when it wakes.
type Process struct {
	host *Host

	mu      sync.Mutex
	thawed  chan struct{}  // nil while it runs
	closing []func() error // the closes that wait for the thaw
}

// Process starts a program on h.
func (h *Host) Process() *Process { return &Process{host: h} }

// Freeze stops the process until [Process.Thaw].
func (p *Process) Freeze() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.thawed == nil {
		p.thawed = make(chan struct{})
	}
}

// Thaw lets the process go on. A frozen process must be thawed before it can end.
func (p *Process) Thaw() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, closeSocket := range p.closing {
		_ = closeSocket() // its caller has long returned
	}
	if p.thawed != nil {
		close(p.thawed)
	}
	p.thawed, p.closing = nil, nil
}

func (p *Process) frozen() (thawed <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.thawed
}

// awaitThaw returns once the process runs.
func (p *Process) awaitThaw() {
	if thawed := p.frozen(); thawed != nil {
		<-thawed
	}
}

// close closes a socket, or has the thaw do it. It does not wait, since callers often hold a lock.
func (p *Process) close(closeSocket func() error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.thawed == nil {
		return closeSocket()
	}
	p.closing = append(p.closing, closeSocket)
	return nil
}

// DialContext is [Host.DialContext] for this process.
func (p *Process) DialContext(ctx context.Context, kind, addr string) (net.Conn, error) {
	p.awaitThaw()
	return p.adopt(p.host.DialContext(ctx, kind, addr))
}

// Listen is [Host.Listen] for this process.
func (p *Process) Listen(ctx context.Context, kind, addr string) (net.Listener, error) {
	l, err := p.host.Listen(ctx, kind, addr)
	if err != nil {
		return nil, err
	}
	return processListener{l, p}, nil
}

// ListenPacket is [Host.ListenPacket] for this process.
func (p *Process) ListenPacket(ctx context.Context, kind, addr string) (net.PacketConn, error) {
	s, err := p.host.ListenPacket(ctx, kind, addr)
	if err != nil {
		return nil, err
	}
	return processPacketConn{s, p}, nil
}

func (p *Process) adopt(c net.Conn, err error) (net.Conn, error) {
	p.awaitThaw()
	if err != nil {
		return nil, err
	}
	return processConn{c.(*conn), p}, nil
}

type processListener struct {
	net.Listener
	process *Process
}

func (l processListener) Accept() (net.Conn, error) { return l.process.adopt(l.Listener.Accept()) }

type processConn struct {
	*conn
	process *Process
}

func (c processConn) Read(p []byte) (int, error) {
	defer c.process.awaitThaw()
	return c.conn.Read(p)
}

func (c processConn) Write(p []byte) (int, error) {
	c.process.awaitThaw()
	return c.conn.Write(p)
}

func (c processConn) Close() error      { return c.process.close(c.conn.Close) }
func (c processConn) CloseWrite() error { return c.process.close(c.conn.CloseWrite) }

type processPacketConn struct {
	net.PacketConn
	process *Process
}

func (s processPacketConn) ReadFrom(p []byte) (int, net.Addr, error) {
	defer s.process.awaitThaw()
	return s.PacketConn.ReadFrom(p)
}

// WriteTo drops what a frozen process's timers send.
func (s processPacketConn) WriteTo(p []byte, addr net.Addr) (int, error) {
	if s.process.frozen() != nil {
		return len(p), nil
	}
	return s.PacketConn.WriteTo(p, addr)
}

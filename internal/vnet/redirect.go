package vnet

import (
	"net"
	"net/netip"
	"syscall"
)

// DialRedirected opens a stream that a sandbox on h has sent from one address to another, and that h has
// redirected to a port of its own. As under TPROXY, the listener's end has the original destination for its local address.
func (h *Host) DialRedirected(from netip.Addr, to netip.AddrPort, port uint16) (net.Conn, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	var c *conn
	var err error = syscall.ECONNREFUSED
	if l := h.listeners[binding{port: port}]; l != nil {
		c, err = l.connect(endpoint{h, netip.AddrPortFrom(from, h.nextPort())}, endpoint{h, to})
	}
	if err != nil {
		return nil, opError("dial", "tcp", net.TCPAddrFromAddrPort(to), err)
	}
	return c, nil
}

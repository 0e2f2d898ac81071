package vnet

import (
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"
)

// The ports handed out for port 0 and to dialers, as on Linux.
const (
	firstEphemeral = 32768
	lastEphemeral  = 60999
)

// A Host is one boot of one machine, and a network.Network. Its loopback
// addresses and "unix" sockets are its own; the latter make no file.
type Host struct {
	net     *Net
	addr    netip.Addr
	traffic *Traffic

	dead      bool
	local     []netip.Prefix
	lastPort  uint16
	listeners map[binding]*listener
	sockets   map[binding]*packetConn
	conns     map[*conn]bool
}

// A binding is where a socket listens: a path, or a port on one address or, with
// the zero address, on all.
type binding struct {
	path string
	ip   netip.Addr
	port uint16
}

// Host returns the running host at addr, and boots one if there is none.
func (n *Net) Host(addr netip.Addr) *Host {
	n.mu.Lock()
	defer n.mu.Unlock()
	old := n.hosts[addr]
	if old != nil && !old.dead {
		return old
	}
	if old == nil {
		n.traffic[addr] = &Traffic{}
	}
	h := &Host{
		net:       n,
		addr:      addr,
		traffic:   n.traffic[addr],
		lastPort:  lastEphemeral,
		listeners: map[binding]*listener{},
		sockets:   map[binding]*packetConn{},
		conns:     map[*conn]bool{},
	}
	n.hosts[addr] = h
	if old != nil {
		for c := range old.conns {
			c.peer.reviewPath()
		}
	}
	return h
}

// Addr returns the address at which other hosts reach h.
func (h *Host) Addr() netip.Addr { return h.addr }

// AddLocal gives h an address that only h can reach, like a sandbox's on a bridge.
func (h *Host) AddLocal(addr netip.Addr) { h.AddLocalNet(netip.PrefixFrom(addr, addr.BitLen())) }

// AddLocalNet is [Host.AddLocal] for every address of a network.
func (h *Host) AddLocalNet(prefix netip.Prefix) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.local = append(h.local, prefix)
}

// Kill cuts the power. Every socket of h fails and h can open no more, so code
// that still runs on it cannot say goodbye. Peers hear only silence, until
// [Net.Host] boots the address again and their next segment earns a reset.
func (h *Host) Kill() {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.dead = true
	for _, l := range h.listeners {
		l.close()
	}
	for _, s := range h.sockets {
		s.close()
	}
	for c := range h.conns {
		c.fail(syscall.ECONNABORTED)
		c.peer.reviewPath()
	}
}

// owns reports whether ip is one of h's addresses.
func (h *Host) owns(ip netip.Addr) bool {
	return ip == h.addr || ip.IsLoopback() || slices.ContainsFunc(h.local, func(p netip.Prefix) bool { return p.Contains(ip) })
}

// route returns both ends of a conversation from h's port to addr.
func (h *Host) route(port uint16, addr netip.AddrPort) (from, to endpoint) {
	from = endpoint{h, netip.AddrPortFrom(h.addr, port)}
	switch ip := addr.Addr(); {
	case ip.IsLoopback():
		return endpoint{h, netip.AddrPortFrom(ip, port)}, endpoint{h, addr}
	case h.owns(ip):
		return from, endpoint{h, addr}
	default:
		return from, endpoint{h.net.hosts[ip], addr}
	}
}

func (h *Host) nextPort() uint16 {
	h.lastPort++
	if h.lastPort > lastEphemeral {
		h.lastPort = firstEphemeral
	}
	return h.lastPort
}

// bind finds the free place in table that addr asks for.
func bind[S any](h *Host, table map[binding]*S, addr string) (binding, error) {
	b, err := parseAddr(addr)
	if err != nil {
		return b, err
	}
	if b.ip.IsValid() && !h.owns(b.ip) {
		return b, syscall.EADDRNOTAVAIL
	}
	taken := func() bool {
		for other := range table {
			if other.port == b.port && (other.ip == b.ip || !other.ip.IsValid() || !b.ip.IsValid()) {
				return true
			}
		}
		return false
	}
	if b.port == 0 {
		for range lastEphemeral - firstEphemeral {
			b.port = h.nextPort()
			if !taken() {
				break
			}
		}
	}
	if taken() {
		return b, syscall.EADDRINUSE
	}
	return b, nil
}

// bound returns the socket in table that receives what is sent to addr, or nil.
func bound[S any](table map[binding]*S, addr netip.AddrPort) *S {
	if s := table[binding{ip: addr.Addr(), port: addr.Port()}]; s != nil {
		return s
	}
	return table[binding{port: addr.Port()}]
}

// parseAddr reads host:port. The only name that it resolves is localhost.
func parseAddr(addr string) (binding, error) {
	host, service, err := net.SplitHostPort(addr)
	if err != nil {
		return binding{}, err
	}
	port, err := strconv.ParseUint(service, 10, 16)
	if err != nil {
		return binding{}, &net.AddrError{Err: "invalid port", Addr: service}
	}
	b := binding{port: uint16(port)}
	switch host {
	case "":
		return b, nil
	case "localhost":
		host = "127.0.0.1"
	}
	ip, err := netip.ParseAddr(host)
	if err != nil {
		return b, &net.DNSError{Err: "no such host", Name: host, IsNotFound: true}
	}
	if !ip.IsUnspecified() {
		b.ip = ip.Unmap()
	}
	return b, nil
}

// addrPort is the address that a socket bound at b reports.
func (b binding) addrPort() netip.AddrPort {
	if !b.ip.IsValid() {
		return netip.AddrPortFrom(netip.IPv4Unspecified(), b.port)
	}
	return netip.AddrPortFrom(b.ip, b.port)
}

// opError dresses err as package net does.
func opError(op, kind string, addr net.Addr, err error) error {
	return &net.OpError{Op: op, Net: kind, Addr: addr, Err: err}
}

package rig

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/miekg/dns"
)

// What a worker with [Guest]s has for egress.networks and egress.resolvers.
const (
	GuestNetworks = "10.88.0.0/15,fd88::/15"
	Resolver      = "203.0.113.53"
)

// Outside stands in for the internet that sandboxes reach. It is one host on the underlay, with a DNS server at [Resolver]. Its other
// addresses are all of 198.51.100.0/24, 2001:db8::1 to 2001:db8::4 and, for what lies on a worker's LAN, 10.99.0.0/24.
type Outside struct {
	*Host
	servers []*dns.Server

	mu      sync.Mutex // guards the rest
	zone    map[string][]netip.Addr
	queries []string
}

// AddOutside needs namespaces. Close it before the rig.
func (r *Rig) AddOutside(ctx context.Context) (_ *Outside, err error) {
	o := &Outside{zone: map[string][]netip.Addr{}}
	if o.Host, err = r.AddHost("internet"); err != nil {
		return nil, err
	}
	err = o.Shell(ctx, `for a in 198.51.100.1/24 10.99.0.1/24 %s 2001:db8::1 2001:db8::2 2001:db8::3 2001:db8::4; do ip address add $a dev lo nodad; done`, Resolver)
	if err != nil {
		return nil, err
	}
	packets, errUDP := o.ListenPacket(ctx, "udp", Resolver+":53")
	streams, errTCP := o.Listen(ctx, "tcp", Resolver+":53")
	if err := errors.Join(errUDP, errTCP); err != nil {
		return nil, err
	}
	o.servers = []*dns.Server{{PacketConn: packets, Handler: o}, {Listener: streams, Handler: o}}
	for _, server := range o.servers {
		started := make(chan struct{})
		server.NotifyStartedFunc = func() { close(started) }
		go func() { _ = server.ActivateAndServe() }() // ends at Close
		<-started
	}
	return o, nil
}

// Close stops the DNS server.
func (o *Outside) Close() (err error) {
	for _, server := range o.servers {
		err = errors.Join(err, server.Shutdown())
	}
	return err
}

// Name gives a name its addresses. It also has a TXT record.
func (o *Outside) Name(name string, addrs ...string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	name = dns.CanonicalName(name)
	o.zone[name] = nil
	for _, addr := range addrs {
		o.zone[name] = append(o.zone[name], netip.MustParseAddr(addr))
	}
}

// Queries lists all that the DNS server has been asked, such as "A example.test.".
func (o *Outside) Queries() []string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Clone(o.queries)
}

// ServeDNS implements [dns.Handler].
func (o *Outside) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	q, reply := query.Question[0], new(dns.Msg).SetReply(query) // the library has refused any other number of questions
	o.mu.Lock()
	o.queries = append(o.queries, dns.TypeToString[q.Qtype]+" "+q.Name)
	addrs, known := o.zone[dns.CanonicalName(q.Name)]
	o.mu.Unlock()
	header := dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: dns.ClassINET, Ttl: 60}
	for _, addr := range addrs {
		switch {
		case q.Qtype == dns.TypeA && addr.Is4():
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: addr.AsSlice()})
		case q.Qtype == dns.TypeAAAA && addr.Is6():
			reply.Answer = append(reply.Answer, &dns.AAAA{Hdr: header, AAAA: addr.AsSlice()})
		case q.Qtype == dns.TypeTXT:
			reply.Answer = []dns.RR{&dns.TXT{Hdr: header, Txt: []string{"some text"}}}
		}
	}
	if !known {
		reply.Rcode = dns.RcodeNameError
	}
	_ = w.WriteMsg(reply) // the client asks again
}

// Connect gives a host its default routes, and has it forward and masquerade for its guests as a container runtime would.
func (o *Outside) Connect(ctx context.Context, h *Host) error {
	return h.Shell(ctx, `ip route add default via %s; ip route add default via %s
		echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
		echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
		nft 'add table inet runtime; add chain inet runtime out { type nat hook postrouting priority srcnat; }
			add rule inet runtime out oifname eth0 ip saddr 10.88.0.0/15 masquerade
			add rule inet runtime out oifname eth0 ip6 saddr fd88::/15 masquerade'`, o.Addr, o.Addr6)
}

// Shell runs commands on the host, and stops at the first that fails.
func (h *Host) Shell(ctx context.Context, format string, args ...any) error {
	_, err := h.Run(ctx, "sh", "-ec", "PATH=$PATH:/usr/sbin; "+fmt.Sprintf(format, args...))
	return err
}

// A Guest is a sandbox whose default routes lead through its worker. Its resolv.conf names a server that does not exist.
type Guest struct {
	*Host
	Device string // the worker's end of its veth
	NIC    string // its own end
}

// AddGuest adds one on a veth of its own, with addresses in 10.88.0.0/16 and fd88::/16.
func (h *Host) AddGuest(ctx context.Context, name string) (*Guest, error) {
	return h.addGuest(ctx, name, func(g *Guest) (gateway4, gateway6 string, err error) {
		net4, net6 := fmt.Sprintf("10.88.%d.", g.index), fmt.Sprintf("fd88:%d::", g.index)
		g.Addr, g.Addr6 = netip.MustParseAddr(net4+"2"), netip.MustParseAddr(net6+"2")
		return net4 + "1", net6 + "1", h.Shell(ctx, `ip address add %s1/24 dev %s; ip address add %s1/64 dev %[2]s nodad`, net4, g.Device, net6)
	})
}

// AddBridgedGuest adds one on the worker's bridge br0, with addresses in 10.89.0.0/24 and fd89::/64.
func (h *Host) AddBridgedGuest(ctx context.Context, name string) (*Guest, error) {
	return h.addGuest(ctx, name, func(g *Guest) (gateway4, gateway6 string, err error) {
		g.Addr, g.Addr6 = netip.MustParseAddr(fmt.Sprint("10.89.0.", g.index)), netip.MustParseAddr(fmt.Sprint("fd89::", g.index))
		return "10.89.0.1", "fd89::1", h.Shell(ctx, `if ! ip link show br0; then
				ip link add br0 address 02:00:00:00:00:01 up type bridge
				ip address add 10.89.0.1/24 dev br0; ip address add fd89::1/64 dev br0 nodad
			fi; ip link set %s master br0`, g.Device)
	})
}

func (h *Host) addGuest(ctx context.Context, name string, attach func(*Guest) (gateway4, gateway6 string, err error)) (*Guest, error) {
	box, err := h.rig.AddIsland(name)
	if err == nil {
		err = h.Link(box, nil, nil)
	}
	if err != nil {
		return nil, err
	}
	g := &Guest{Host: box, Device: h.LinkName(box), NIC: box.LinkName(h)}
	gateway4, gateway6, err := attach(g)
	if err != nil {
		return nil, err
	}
	resolvConf := filepath.Join(h.rig.Dir, "resolv.conf")
	if err := os.WriteFile(resolvConf, []byte("nameserver 192.0.2.53\nnameserver 2001:db8:53::53\n"), 0o644); err != nil {
		return nil, err
	}
	return g, g.Shell(ctx, strings.Join([]string{
		"ip address add %[2]s/24 dev %[1]s", "ip address add %[3]s/64 dev %[1]s nodad",
		"ip route add default via %[4]s", "ip route add default via %[5]s",
		"mount --bind %[6]s /etc/resolv.conf", // each host has mounts of its own
	}, "; "), g.NIC, g.Addr, g.Addr6, gateway4, gateway6, resolvConf)
}

// DialFrom is [Host.DialContext] for TCP from one of the guest's addresses.
func (g *Guest) DialFrom(ctx context.Context, source netip.Addr, to netip.AddrPort) (net.Conn, error) {
	dialer := net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(source, 0)), KeepAlive: -1}
	return within(g.ns, func() (net.Conn, error) { return dialer.DialContext(ctx, "tcp", to.String()) })
}

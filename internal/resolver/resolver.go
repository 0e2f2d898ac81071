// Package resolver asks recursive DNS servers on behalf of sandboxes.
//
// It differs from the standard library's resolver in what a sandbox must not get: no
// name is completed from the host's search list or found in its hosts file. And each query is
// written anew from a name and a type, so nothing else that a sandbox chose leaves in it.
package resolver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/miekg/dns"

	"github.com/sandmesh/sandmesh/internal/network"
)

const (
	// A query is sent maxSends times, to the servers in turn, and an answer to any of them counts.
	maxSends    = 4
	resendAfter = time.Second
	// maxDatagram is the size of answer that is asked for, which no path fragments.
	maxDatagram = 1232

	maxCached = 16 << 10 // answers
	maxAddrs  = 64       // in one answer
	maxTTL    = time.Hour
	// negativeTTL is how long the lack of a name or an address is cached.
	negativeTTL = 5 * time.Second

	hostFile    = "/etc/resolv.conf"
	hostFileTTL = 5 * time.Second
)

// ErrNoSuchName means that a name does not exist or, from [Resolver.Lookup], has no address.
var ErrNoSuchName = errors.New("no such name")

// A Resolver is safe for concurrent use.
type Resolver struct {
	servers []netip.AddrPort
	network network.Network
	cache   *lru.Cache[question, cached]
	hosts   atomic.Pointer[hostServers]
}

type question struct {
	name  string // in lower case, with its final dot
	qtype uint16
}

type cached struct {
	addrs   []netip.Addr
	err     error
	expires time.Time
}

type hostServers struct {
	servers []netip.AddrPort
	read    time.Time
}

// New returns a resolver that asks the given servers, or with none those of /etc/resolv.conf.
func New(servers []netip.AddrPort, nw network.Network) *Resolver {
	cache, _ := lru.New[question, cached](maxCached) // fails only for a size below 1
	return &Resolver{servers: servers, network: nw, cache: cache}
}

// Lookup returns a name's IPv4 addresses, and then its IPv6 ones.
func (r *Resolver) Lookup(ctx context.Context, name string) ([]netip.Addr, error) {
	var (
		v6     []netip.Addr
		err6   error
		asking sync.WaitGroup
	)
	asking.Go(func() { v6, _, err6 = r.Addresses(ctx, name, dns.TypeAAAA) })
	v4, _, err4 := r.Addresses(ctx, name, dns.TypeA)
	asking.Wait()
	switch {
	case len(v4)+len(v6) > 0:
		return slices.Concat(v4, v6), nil
	case err4 != nil:
		return nil, err4
	case err6 != nil:
		return nil, err6
	}
	return nil, ErrNoSuchName
}

// Addresses returns a name's A or AAAA records, which may be none, and how long they stay true. The caller must not change the list.
func (r *Resolver) Addresses(ctx context.Context, name string, qtype uint16) ([]netip.Addr, time.Duration, error) {
	q := question{dns.CanonicalName(name), qtype}
	if c, ok := r.cache.Get(q); ok && time.Now().Before(c.expires) {
		return c.addrs, time.Until(c.expires), c.err
	}
	reply, err := r.Exchange(ctx, q.name, qtype)
	if err != nil {
		return nil, 0, err
	}
	addrs, ttl := addressesIn(reply, qtype)
	if reply.Rcode == dns.RcodeNameError {
		addrs, ttl, err = nil, negativeTTL, ErrNoSuchName
	}
	r.cache.Add(q, cached{addrs, err, time.Now().Add(ttl)})
	return addrs, ttl, err
}

// addressesIn takes the addresses at the end of a chain of aliases, which is as fresh as its least fresh link.
func addressesIn(reply *dns.Msg, qtype uint16) (addrs []netip.Addr, ttl time.Duration) {
	ttl = maxTTL
	for _, record := range reply.Answer {
		ttl = min(ttl, time.Duration(record.Header().Ttl)*time.Second)
		if addr, ok := AddressOf(record); ok && record.Header().Rrtype == qtype && len(addrs) < maxAddrs {
			addrs = append(addrs, addr)
		}
	}
	if len(addrs) == 0 {
		return nil, negativeTTL
	}
	return addrs, ttl
}

// AddressOf returns the address in an A or AAAA record.
func AddressOf(record dns.RR) (netip.Addr, bool) {
	switch record := record.(type) {
	case *dns.A:
		return netip.AddrFromSlice(record.A.To4())
	case *dns.AAAA:
		return netip.AddrFromSlice(record.AAAA)
	}
	return netip.Addr{}, false
}

// Exchange asks for the records of one type, past the cache. The reply's code is NOERROR or NXDOMAIN.
func (r *Resolver) Exchange(ctx context.Context, name string, qtype uint16) (*dns.Msg, error) {
	servers, err := r.upstream()
	if err != nil {
		return nil, err
	}
	query := new(dns.Msg).SetQuestion(dns.CanonicalName(name), qtype).SetEdns0(maxDatagram, false)
	reply, from, err := r.overUDP(ctx, query, servers)
	if err == nil && reply.Truncated {
		reply, err = r.overTCP(ctx, query, from)
	}
	if err != nil {
		return nil, fmt.Errorf("look up %s: %w", name, err)
	}
	return reply, nil
}

// overUDP opens a socket for each query, so that a forger has to guess its port.
func (r *Resolver) overUDP(ctx context.Context, query *dns.Msg, servers []netip.AddrPort) (reply *dns.Msg, from netip.AddrPort, err error) {
	packed, err := query.Pack()
	if err != nil {
		return nil, from, err
	}
	conn, err := r.network.ListenPacket(ctx, "udp", ":0")
	if err != nil {
		return nil, from, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	for i := range maxSends {
		if _, err = conn.WriteTo(packed, net.UDPAddrFromAddrPort(servers[i%len(servers)])); err != nil {
			continue
		}
		if reply, from, err = awaitReply(conn, query, servers); err == nil {
			break
		}
	}
	return reply, from, err
}

func awaitReply(conn net.PacketConn, query *dns.Msg, servers []netip.AddrPort) (*dns.Msg, netip.AddrPort, error) {
	_ = conn.SetReadDeadline(time.Now().Add(resendAfter)) // fails only once closed, and so does the read
	for buffer := make([]byte, maxDatagram); ; {
		n, addr, err := conn.ReadFrom(buffer)
		if err != nil {
			return nil, netip.AddrPort{}, err
		}
		from := addr.(*net.UDPAddr).AddrPort()
		from = netip.AddrPortFrom(from.Addr().Unmap(), from.Port())
		reply := new(dns.Msg)
		// A truncated reply may end in the middle of a record.
		if err := reply.Unpack(buffer[:n]); (err == nil || reply.Truncated) && slices.Contains(servers, from) && answers(reply, query) {
			return reply, from, failureIn(reply)
		}
	}
}

func (r *Resolver) overTCP(ctx context.Context, query *dns.Msg, server netip.AddrPort) (*dns.Msg, error) {
	ctx, cancel := context.WithTimeout(ctx, maxSends*resendAfter)
	defer cancel()
	stream, err := r.network.DialContext(ctx, "tcp", server.String())
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { stream.Close() })()
	conn := &dns.Conn{Conn: stream}
	if err := conn.WriteMsg(query); err != nil {
		return nil, err
	}
	reply, err := conn.ReadMsg()
	if err != nil {
		return nil, err
	}
	if !answers(reply, query) {
		return nil, fmt.Errorf("%s answered another question", server)
	}
	return reply, failureIn(reply)
}

func answers(reply, query *dns.Msg) bool {
	return reply.Response && reply.Id == query.Id && len(reply.Question) == 1 &&
		reply.Question[0].Qtype == query.Question[0].Qtype && strings.EqualFold(reply.Question[0].Name, query.Question[0].Name)
}

func failureIn(reply *dns.Msg) error {
	if reply.Rcode == dns.RcodeSuccess || reply.Rcode == dns.RcodeNameError {
		return nil
	}
	return fmt.Errorf("the resolver answered %s", dns.RcodeToString[reply.Rcode])
}

// upstream returns at least one server.
func (r *Resolver) upstream() ([]netip.AddrPort, error) {
	if len(r.servers) > 0 {
		return r.servers, nil
	}
	if known := r.hosts.Load(); known != nil && time.Since(known.read) < hostFileTTL {
		return known.servers, nil
	}
	file, err := dns.ClientConfigFromFile(hostFile)
	if err != nil {
		return nil, fmt.Errorf("find the host's resolvers, as egress.resolvers names none: %w", err)
	}
	var servers []netip.AddrPort
	for _, server := range file.Servers {
		if addr, err := netip.ParseAddr(server); err == nil {
			servers = append(servers, netip.AddrPortFrom(addr.Unmap(), 53))
		}
	}
	if len(servers) == 0 {
		return nil, fmt.Errorf("%s names no resolver: set egress.resolvers", hostFile)
	}
	r.hosts.Store(&hostServers{servers, time.Now()})
	return servers, nil
}

package dnsserver

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"
)

const (
	// AddressTTL is how many seconds a resolver may go on using an edge that has failed.
	AddressTTL = 5
	// negativeTTL also serves challenges, so that a CA never sees a stale set for long.
	negativeTTL = 1
	// serverTTL is for SOA and NS records, which change only with the membership.
	serverTTL = 300

	// maxAddresses and maxServers keep an answer within one unfragmented datagram.
	maxAddresses = 8
	maxServers   = 6

	// challengeLabel names a zone of its own below each domain, so that it can be delegated alone.
	challengeLabel = "_acme-challenge."
	// serverLabel holds a name for each edge in each zone: <edge>.ns.<zone>.
	serverLabel = "ns."
)

// An Edge is a member with the edge role, as the answering edge sees it.
type Edge struct {
	Name, Region string
	IPs          []netip.Addr
	Healthy      bool
	Draining     bool
	NoDNS        bool // it has no edge.dns
	Self         bool // the one that answers
}

// A View is everything that answers are made from. It is never changed.
type View struct {
	Domains    []string            // without the trailing dot
	Edges      []Edge              // ordered by name
	Challenges map[string][]string // TXT values by domain
}

// answer fills in the reply to one question. The turn rotates the addresses.
func (v *View) answer(reply *dns.Msg, q dns.Question, turn int) {
	name := strings.ToLower(q.Name)
	domain, ok := v.domainOf(name)
	if !ok || q.Qclass != dns.ClassINET || q.Qtype == dns.TypeAXFR || q.Qtype == dns.TypeIXFR {
		reply.Rcode = dns.RcodeRefused
		return
	}
	reply.Authoritative = true
	zone := domain + "."
	// A zone's DS record is its parent's to deny.
	if child := challengeLabel + zone; dns.IsSubDomain(child, name) && (name != child || q.Qtype != dns.TypeDS) {
		zone = child
	}
	if q.Qtype == dns.TypeANY { // one record set will do (RFC 8482)
		q.Qtype = dns.TypeA
		if name == zone {
			q.Qtype = dns.TypeSOA
		}
	}

	server, isServer := v.server(name, zone)
	switch {
	case name == zone && q.Qtype == dns.TypeSOA:
		reply.Answer = []dns.RR{v.soa(q.Name, zone, serverTTL)}
	case name == zone && q.Qtype == dns.TypeNS:
		reply.Answer, reply.Extra = v.servers(q.Name, zone)
	case isServer:
		reply.Answer = addressRecords(q.Name, serverTTL, family(server.IPs, q.Qtype))
	case zone == domain+".":
		reply.Answer = addressRecords(q.Name, AddressTTL, v.addresses(q.Qtype, turn))
	case name == zone && q.Qtype == dns.TypeTXT:
		for _, value := range v.Challenges[domain] {
			reply.Answer = append(reply.Answer, &dns.TXT{Hdr: header(q.Name, dns.TypeTXT, negativeTTL), Txt: []string{value}})
		}
	case name != zone && name != serverLabel+zone:
		reply.Rcode = dns.RcodeNameError
	}
	if len(reply.Answer) == 0 {
		reply.Ns = []dns.RR{v.soa(zone, zone, negativeTTL)}
	}
}

// domainOf returns the longest domain that holds a name.
func (v *View) domainOf(name string) (longest string, ok bool) {
	for _, domain := range v.Domains {
		if len(domain) > len(longest) && dns.IsSubDomain(domain+".", name) {
			longest = domain
		}
	}
	return longest, longest != ""
}

// addresses picks the edges to send a client to: the healthy ones or, when none is
// known, all that are not draining. Resolvers reorder an answer, so this edge's
// region is preferred by leaving the others out.
func (v *View) addresses(qtype uint16, turn int) []netip.Addr {
	anyHealthy := slices.ContainsFunc(v.Edges, func(e Edge) bool { return e.Healthy && len(e.IPs) > 0 })
	self := slices.IndexFunc(v.Edges, func(e Edge) bool { return e.Self })
	var near, all []netip.Addr
	for _, e := range v.Edges {
		if e.Draining || (anyHealthy && !e.Healthy) {
			continue
		}
		all = append(all, family(e.IPs, qtype)...)
		if anyHealthy && self >= 0 && e.Region == v.Edges[self].Region {
			near = append(near, family(e.IPs, qtype)...)
		}
	}
	if len(near) > 0 {
		all = near
	}
	if len(all) == 0 {
		return nil
	}
	slices.SortFunc(all, netip.Addr.Compare)
	all = slices.Compact(all) // edges behind one address
	first := turn % len(all)
	return slices.Concat(all[first:], all[:first])[:min(len(all), maxAddresses)]
}

// server returns the edge that a name of the form <edge>.ns.<zone> stands for.
func (v *View) server(name, zone string) (Edge, bool) {
	if label, ok := strings.CutSuffix(name, "."+serverLabel+zone); ok {
		for _, e := range v.Edges {
			if e.Name == label {
				return e, true
			}
		}
	}
	return Edge{}, false
}

// servers lists the edges that serve DNS, and their addresses: one from each
// region first, so that the bound on their number costs no region. Health plays
// no part, as resolvers keep these for long and try another by themselves.
func (v *View) servers(owner, zone string) (servers, glue []dns.RR) {
	var firsts, others []Edge
	for _, e := range v.Edges {
		switch {
		case len(e.IPs) == 0 || e.NoDNS:
		case slices.ContainsFunc(firsts, func(f Edge) bool { return f.Region == e.Region }):
			others = append(others, e)
		default:
			firsts = append(firsts, e)
		}
	}
	edges := append(firsts, others...)
	for _, e := range edges[:min(len(edges), maxServers)] {
		name := e.Name + "." + serverLabel + zone
		servers = append(servers, &dns.NS{Hdr: header(owner, dns.TypeNS, serverTTL), Ns: name})
		glue = append(glue, addressRecords(name, serverTTL, e.IPs)...)
	}
	return servers, glue
}

// soa has a fixed serial and idle timers: no secondary can copy the zone.
func (v *View) soa(owner, zone string, ttl uint32) dns.RR {
	primary := serverLabel + zone
	if i := slices.IndexFunc(v.Edges, func(e Edge) bool { return !e.NoDNS }); i >= 0 {
		primary = v.Edges[i].Name + "." + primary
	}
	return &dns.SOA{
		Hdr: header(owner, dns.TypeSOA, ttl), Ns: primary, Mbox: "hostmaster." + strings.TrimPrefix(zone, challengeLabel),
		Serial: 1, Refresh: 7200, Retry: 3600, Expire: 1209600, Minttl: negativeTTL,
	}
}

// family keeps the addresses that answer a type of question.
func family(addrs []netip.Addr, qtype uint16) (kept []netip.Addr) {
	for _, addr := range addrs {
		if (qtype == dns.TypeA && addr.Is4()) || (qtype == dns.TypeAAAA && addr.Is6()) {
			kept = append(kept, addr)
		}
	}
	return kept
}

func addressRecords(owner string, ttl uint32, addrs []netip.Addr) (records []dns.RR) {
	for _, addr := range addrs {
		if addr.Is4() {
			records = append(records, &dns.A{Hdr: header(owner, dns.TypeA, ttl), A: addr.AsSlice()})
		} else {
			records = append(records, &dns.AAAA{Hdr: header(owner, dns.TypeAAAA, ttl), AAAA: addr.AsSlice()})
		}
	}
	return records
}

func header(owner string, rrtype uint16, ttl uint32) dns.RR_Header {
	return dns.RR_Header{Name: owner, Rrtype: rrtype, Class: dns.ClassINET, Ttl: ttl}
}

package egress

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/miekg/dns"

	"github.com/sandmesh/sandmesh/forwarder/egress/viaedge"
	"github.com/sandmesh/sandmesh/internal/policy"
	"github.com/sandmesh/sandmesh/internal/privateaddr"
	"github.com/sandmesh/sandmesh/internal/resolver"
)

// privateTTL is how long a private name's address may be cached. It stays good, but the name may go.
const privateTTL = time.Minute

// A name that no rule allows resolves to a dummy address, which no network uses (RFC 7600 and RFC 6666).
// The client then connects, and is told which rule to add. A failed look-up could tell it nothing.
var dummies = []netip.Addr{netip.MustParseAddr("192.0.0.8"), netip.MustParseAddr("100::1")}

func isDummy(addr netip.Addr) bool { return slices.Contains(dummies, addr) }

// answer judges a query, and only then asks upstream.
func (s *Service) answer(ctx context.Context, box *sandbox, query *dns.Msg) *dns.Msg {
	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable, reply.Compress = true, true
	if query.IsEdns0() != nil {
		reply.SetEdns0(maxReply, false)
	}
	var outcome string
	switch g := box.grant.Load(); {
	case g == nil:
		reply.Rcode, outcome = dns.RcodeRefused, codeNoRow
	case query.Opcode != dns.OpcodeQuery || len(query.Question) != 1 || query.Question[0].Qclass != dns.ClassINET:
		reply.Rcode, outcome = dns.RcodeNotImplemented, outcomeMalformed
	case g.isPrivate(query.Question[0].Name):
		outcome = s.answerPrivate(box, g, reply)
	default:
		outcome = s.answerPublic(ctx, box, g, reply)
	}
	s.metrics.queries.WithLabelValues(outcome).Inc()
	return reply
}

func (g *grant) isPrivate(name string) bool {
	return g.row.Egress.Network != "" && viaedge.IsPrivateName(name)
}

// givenTo reads a sandbox's answers, with those that the other process of a handover has added.
func (s *Service) givenTo(box *sandbox) viaedge.Given {
	box.answers.Refresh()
	return func(addr netip.Addr) string {
		for _, answered := range box.answers.Names(addr, s.config.Now()) {
			if name, ok := policy.PrivateName(answered); ok {
				return name
			}
		}
		return ""
	}
}

func (s *Service) answerPrivate(box *sandbox, g *grant, reply *dns.Msg) (outcome string) {
	name, v4, err := s.names.Lookup(g.row, reply.Question[0].Name, s.givenTo(box))
	switch {
	case err == nil:
		s.remember(box, name+".internal", []netip.Addr{v4})
		addUsable(reply, g, []netip.Addr{v4, privateaddr.To6(v4)}, privateTTL)
	case unlessNotFound(err) == nil:
		reply.Rcode = dns.RcodeNameError
	default:
		reply.Rcode = dns.RcodeServerFailure
		return codeUnreachable
	}
	return outcomeAllowed
}

func (s *Service) answerPublic(ctx context.Context, box *sandbox, g *grant, reply *dns.Msg) (outcome string) {
	q := reply.Question[0]
	name, _ := policy.Name(q.Name)
	verdict := g.judge.Query(q.Name)
	isAddress := q.Qtype == dns.TypeA || q.Qtype == dns.TypeAAAA
	note := func(v policy.Verdict) {
		if !isAddress || q.Qtype == addressType(g.address()) { // most clients ask for both families at once
			s.entries.query(box, name, v)
		}
	}
	var (
		dropped bool
		err     error
	)
	switch {
	case !verdict.Allowed:
		note(verdict)
		if verdict.Rule == policy.DefaultRule && !g.extendsAllowed(name) {
			addUsable(reply, g, dummies, 0)
		} else {
			reply.Rcode = dns.RcodeNameError
		}
		return codeRefused
	case isAddress:
		dropped, err = s.addAddresses(ctx, box, g, name, reply)
	case g.judge.AllTypes():
		err = s.addRecords(ctx, g, name, reply)
	}
	switch {
	case errors.Is(err, resolver.ErrNoSuchName):
		reply.Rcode = dns.RcodeNameError
	case err != nil:
		s.config.Log.Debug("a sandbox's DNS query failed", "sandbox", box.id, "err", err)
		reply.Rcode = dns.RcodeServerFailure
		return codeUnreachable
	case dropped:
		note(policy.Verdict{By: policy.ByInternal, Rule: policy.InternalRule})
		return codeRefused
	}
	if verdict.Reported {
		note(verdict)
		return outcomeReported
	}
	return outcomeAllowed
}

// extendsAllowed reports whether a name is an allowed one with more labels after it, as a search list makes.
// That must not exist, or the client would take the dummy address and never try the name by itself.
func (g *grant) extendsAllowed(name string) bool {
	for i := range len(name) {
		if name[i] == '.' && (g.isPrivate(name[:i]) || g.judge.Query(name[:i]).Allowed) {
			return true
		}
	}
	return false
}

// addAddresses answers under the name that was asked, whatever aliases led there. It reports whether all the addresses were internal.
func (s *Service) addAddresses(ctx context.Context, box *sandbox, g *grant, name string, reply *dns.Msg) (dropped bool, err error) {
	all, ttl, err := s.config.Resolver.Addresses(ctx, name, reply.Question[0].Qtype)
	kept := slices.DeleteFunc(slices.Clone(all), func(addr netip.Addr) bool { return !g.judge.Answer(addr) })
	s.remember(box, name, kept)
	for _, addr := range kept {
		addAddress(reply, addr, ttl)
	}
	return len(kept) == 0 && len(all) > 0, err
}

func (s *Service) addRecords(ctx context.Context, g *grant, name string, reply *dns.Msg) error {
	upstream, err := s.config.Resolver.Exchange(ctx, name, reply.Question[0].Qtype)
	if err != nil {
		return err
	}
	reply.Rcode = upstream.Rcode
	reply.Answer = slices.DeleteFunc(upstream.Answer, func(record dns.RR) bool {
		addr, isAddress := resolver.AddressOf(record)
		return isAddress && !g.judge.Answer(addr)
	})
	return nil
}

// addUsable adds that one of an IPv4 and an IPv6 address which was asked for, if the sandbox can send to it.
func addUsable(reply *dns.Msg, g *grant, addrs []netip.Addr, ttl time.Duration) {
	for _, addr := range addrs {
		if addressType(addr) == reply.Question[0].Qtype && addr.Is4() == g.address().Is4() {
			addAddress(reply, addr, ttl)
		}
	}
}

func addAddress(reply *dns.Msg, addr netip.Addr, ttl time.Duration) {
	q := reply.Question[0]
	header := dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: dns.ClassINET, Ttl: uint32(ttl / time.Second)}
	if q.Qtype == dns.TypeA {
		reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: addr.AsSlice()})
	} else {
		reply.Answer = append(reply.Answer, &dns.AAAA{Hdr: header, AAAA: addr.AsSlice()})
	}
}

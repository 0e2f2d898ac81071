package resolver

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/miekg/dns"

	"github.com/sandmesh/sandmesh/internal/vnet"
)

var (
	silent = netip.MustParseAddrPort("192.0.2.1:53")
	server = netip.MustParseAddrPort("192.0.2.2:53")
)

// zone answers for www.test by way of an alias, and for long.test only over TCP.
func zone(query *dns.Msg, overTCP bool) *dns.Msg {
	reply, q := new(dns.Msg).SetReply(query), query.Question[0]
	add := func(text string) {
		record, _ := dns.NewRR(text)
		reply.Answer = append(reply.Answer, record)
	}
	switch {
	case q.Name == "www.test." && q.Qtype == dns.TypeA:
		add("www.test. 30 CNAME cdn.test.")
		add("cdn.test. 300 A 198.51.100.1")
	case q.Name == "www.test.":
		add("www.test. 30 AAAA 2001:db8::1")
	case q.Name == "long.test." && overTCP:
		add("long.test. 30 A 198.51.100.2")
	case q.Name == "long.test.":
		reply.Truncated = true
	case q.Name == "broken.test.":
		reply.Rcode = dns.RcodeServerFailure
	default:
		reply.Rcode = dns.RcodeNameError
	}
	return reply
}

// start returns a resolver whose first server is silent, and the count of the datagrams that the second gets.
func start(t *testing.T) (*Resolver, *atomic.Int32) {
	world := vnet.New(1)
	world.Host(silent.Addr())
	host := world.Host(server.Addr())
	packets, errUDP := host.ListenPacket(t.Context(), "udp", ":53")
	streams, errTCP := host.Listen(t.Context(), "tcp", ":53")
	if err := errors.Join(errUDP, errTCP); err != nil {
		t.Fatal(err)
	}
	var serving sync.WaitGroup
	t.Cleanup(func() { packets.Close(); streams.Close(); serving.Wait() })
	asked := new(atomic.Int32)
	serving.Go(func() {
		for buffer, query := make([]byte, 512), new(dns.Msg); ; {
			n, from, err := packets.ReadFrom(buffer)
			if err != nil || query.Unpack(buffer[:n]) != nil {
				return
			}
			asked.Add(1)
			forged := zone(new(dns.Msg).SetQuestion("www.test.", dns.TypeA), false)
			forged.Id = query.Id + 1
			for _, reply := range []*dns.Msg{forged, zone(query, false)} {
				packed, _ := reply.Pack()
				_, _ = packets.WriteTo(packed, from)
			}
		}
	})
	serving.Go(func() {
		for {
			stream, err := streams.Accept()
			if err != nil {
				return
			}
			conn := &dns.Conn{Conn: struct{ net.Conn }{stream}}
			if query, err := conn.ReadMsg(); err == nil {
				_ = conn.WriteMsg(zone(query, true))
			}
			conn.Close()
		}
	})
	return New([]netip.AddrPort{silent, server}, world.Host(netip.MustParseAddr("192.0.2.3"))), asked
}

func TestLookupOutlastsASilentServerAndCachesForTheShortestTTL(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, asked := start(t)
		want := []netip.Addr{netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("2001:db8::1")}
		for _, step := range []struct {
			after   time.Duration
			queries int32
		}{{0, 2}, {20 * time.Second, 2}, {20 * time.Second, 4}} {
			time.Sleep(step.after)
			got, err := r.Lookup(t.Context(), "WWW.test")
			if err != nil || !slices.Equal(got, want) || asked.Load() != step.queries {
				t.Fatalf("%s later: %v, %v after %d queries; want %v after %d", step.after, got, err, asked.Load(), want, step.queries)
			}
		}
	})
}

func TestAnswersThatAreLongMissingOrFailed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, _ := start(t)
		if got, _, err := r.Addresses(t.Context(), "long.test", dns.TypeA); len(got) != 1 {
			t.Errorf("a truncated answer gave %v, %v", got, err)
		}
		if _, err := r.Lookup(t.Context(), "missing.test"); !errors.Is(err, ErrNoSuchName) {
			t.Errorf("a missing name gave %v", err)
		}
		if _, err := r.Lookup(t.Context(), "broken.test"); err == nil || errors.Is(err, ErrNoSuchName) {
			t.Errorf("a failing server gave %v", err)
		}
	})
}

package dnsserver

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
)

func edge(name string, healthy bool, ips ...string) Edge {
	e := Edge{Name: name, Region: name[:3], Healthy: healthy, Self: name == "ams-1"}
	for _, ip := range ips {
		e.IPs = append(e.IPs, netip.MustParseAddr(ip))
	}
	return e
}

func fleet() *View {
	return &View{
		Domains: []string{"example.com", "eu.example.com"},
		Edges: []Edge{
			edge("ams-1", true, "192.0.2.1"),
			edge("ams-2", true, "192.0.2.2"),
			edge("sjc-1", true, "192.0.2.3", "2001:db8::3"),
		},
		Challenges: map[string][]string{"example.com": {"one", "two"}},
	}
}

// summary is a reply's code, its sorted answers, and the owner of its SOA.
func summary(reply *dns.Msg) string {
	var answers []string
	for _, rr := range reply.Answer {
		answers = append(answers, strings.Fields(rr.String())[4])
	}
	slices.Sort(answers)
	for _, rr := range reply.Ns {
		answers = append(answers, "soa:"+rr.Header().Name)
	}
	return strings.Join(append([]string{dns.RcodeToString[reply.Rcode]}, answers...), " ")
}

func question(name string, qtype uint16) *dns.Msg { return new(dns.Msg).SetQuestion(name, qtype) }

func TestAnswers(t *testing.T) {
	for _, c := range []struct {
		name  string
		qtype uint16
		want  string
	}{
		{"3000-web.example.com.", dns.TypeA, "NOERROR 192.0.2.1 192.0.2.2"},
		{"3000-WeB.ExAmPle.com.", dns.TypeA, "NOERROR 192.0.2.1 192.0.2.2"},
		{"example.com.", dns.TypeA, "NOERROR 192.0.2.1 192.0.2.2"},
		{"a.b.example.com.", dns.TypeANY, "NOERROR 192.0.2.1 192.0.2.2"},
		{"web.example.com.", dns.TypeAAAA, "NOERROR 2001:db8::3"},
		{"example.com.", dns.TypeSOA, "NOERROR ams-1.ns.example.com."},
		{"example.com.", dns.TypeNS, "NOERROR ams-1.ns.example.com. ams-2.ns.example.com. sjc-1.ns.example.com."},
		{"sjc-1.ns.example.com.", dns.TypeA, "NOERROR 192.0.2.3"},
		{"ams-1.ns.example.com.", dns.TypeAAAA, "NOERROR soa:example.com."},
		{"web.example.com.", dns.TypeMX, "NOERROR soa:example.com."},
		{"web.example.com.", dns.TypeSOA, "NOERROR soa:example.com."},
		{"web.example.com.", dns.TypeNS, "NOERROR soa:example.com."},
		{"example.com.", dns.TypeCAA, "NOERROR soa:example.com."},
		{"web.eu.example.com.", dns.TypeHTTPS, "NOERROR soa:eu.example.com."},

		{"_acme-challenge.example.com.", dns.TypeTXT, `NOERROR "one" "two"`},
		{"_acme-challenge.eu.example.com.", dns.TypeTXT, "NOERROR soa:_acme-challenge.eu.example.com."},
		{"_acme-challenge.example.com.", dns.TypeSOA, "NOERROR ams-1.ns._acme-challenge.example.com."},
		{"_acme-challenge.example.com.", dns.TypeA, "NOERROR soa:_acme-challenge.example.com."},
		{"_acme-challenge.example.com.", dns.TypeDS, "NOERROR soa:example.com."},
		{"ams-1.ns._acme-challenge.example.com.", dns.TypeA, "NOERROR 192.0.2.1"},
		{"ns._acme-challenge.example.com.", dns.TypeA, "NOERROR soa:_acme-challenge.example.com."},
		{"x._acme-challenge.example.com.", dns.TypeTXT, "NXDOMAIN soa:_acme-challenge.example.com."},

		{"example.org.", dns.TypeA, "REFUSED"},
		{"badexample.com.", dns.TypeA, "REFUSED"},
		{`bad\.example.com.`, dns.TypeA, "REFUSED"},
		{".", dns.TypeNS, "REFUSED"},
		{"example.com.", dns.TypeAXFR, "REFUSED"},
	} {
		reply := respond(fleet(), question(c.name, c.qtype), false)
		if got := summary(reply); got != c.want {
			t.Errorf("%s %s = %s, want %s", c.name, dns.TypeToString[c.qtype], got, c.want)
		}
		if reply.RecursionAvailable || reply.Authoritative != (c.want != "REFUSED") {
			t.Errorf("%s: ra=%v aa=%v", c.name, reply.RecursionAvailable, reply.Authoritative)
		}
		for _, rr := range reply.Answer {
			if rr.Header().Name != c.name {
				t.Errorf("%s is answered as %s", c.name, rr.Header().Name)
			}
		}
	}
}

func TestOnlyEdgesThatServeDNSAreNameServers(t *testing.T) {
	view := fleet()
	view.Edges[0].NoDNS = true
	for qtype, want := range map[uint16]string{
		dns.TypeNS: "NOERROR ams-2.ns.example.com. sjc-1.ns.example.com.", dns.TypeSOA: "NOERROR ams-2.ns.example.com.", dns.TypeA: "NOERROR 192.0.2.1 192.0.2.2",
	} {
		if got := summary(respond(view, question("example.com.", qtype), false)); got != want {
			t.Errorf("%s = %s, want %s", dns.TypeToString[qtype], got, want)
		}
	}
}

func TestWhichEdgesAreGivenOut(t *testing.T) {
	for name, c := range map[string]struct {
		change func(edges []Edge)
		want   string
	}{
		"one of the region fails": {func(e []Edge) { e[0].Healthy = false }, "NOERROR 192.0.2.2"},
		"the whole region fails":  {func(e []Edge) { e[0].Healthy, e[1].Healthy = false, false }, "NOERROR 192.0.2.3"},
		"none is healthy": {func(e []Edge) {
			e[0].Healthy, e[1].Healthy, e[2].Healthy, e[1].Draining = false, false, false, true
		}, "NOERROR 192.0.2.1 192.0.2.3"},
		"all are drained": {func(e []Edge) {
			for i := range e {
				e[i].Healthy, e[i].Draining = false, true
			}
		}, "NOERROR soa:example.com."},
		"two share an address": {func(e []Edge) { e[1].IPs = e[0].IPs }, "NOERROR 192.0.2.1"},
	} {
		view := fleet()
		c.change(view.Edges)
		if got := summary(respond(view, question("web.example.com.", dns.TypeA), false)); got != c.want {
			t.Errorf("%s: %s, want %s", name, got, c.want)
		}
	}
}

func TestALargeFleetFitsADatagramAndAllGetTraffic(t *testing.T) {
	view := &View{Domains: []string{"example.com"}}
	for i := range 40 {
		view.Edges = append(view.Edges, edge(fmt.Sprintf("ams-%d", i), true, fmt.Sprintf("2001:db8::%d", i+1)))
	}
	seen := map[netip.Addr]bool{}
	for turn := range 40 {
		for _, addr := range view.addresses(dns.TypeAAAA, turn) {
			seen[addr] = true
		}
	}
	reply := respond(view, question("web.example.com.", dns.TypeAAAA), false)
	if len(seen) != 40 || reply.Truncated || len(reply.Answer) != maxAddresses {
		t.Errorf("%d edges given out; an answer has %d, truncated=%v", len(seen), len(reply.Answer), reply.Truncated)
	}
}

func TestOddQueries(t *testing.T) {
	future := question("example.com.", dns.TypeA).SetEdns0(4096, false)
	future.IsEdns0().SetVersion(1)
	chaos := question("example.com.", dns.TypeTXT)
	chaos.Question[0].Qclass = dns.ClassCHAOS
	for want, reply := range map[int]*dns.Msg{
		dns.RcodeBadVers:        respond(fleet(), future, false),
		dns.RcodeRefused:        respond(fleet(), chaos, false),
		dns.RcodeNotImplemented: respond(fleet(), new(dns.Msg).SetNotify("example.com."), false),
		dns.RcodeFormatError:    respond(fleet(), new(dns.Msg), false),
		dns.RcodeServerFailure:  respond(nil, question("example.com.", dns.TypeA), false),
	} {
		if reply.Rcode != want || len(reply.Answer) > 0 {
			t.Errorf("want code %d and no answer, got\n%s", want, reply)
		}
	}
}

func TestALongAnswerIsTruncatedOverUDPAndWholeOverTCP(t *testing.T) {
	view := fleet()
	view.Challenges["example.com"] = slices.Repeat([]string{strings.Repeat("x", 43)}, 30)
	packets, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	streams, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() {
		ended <- New(Config{Listener: streams, Packets: packets, View: func() *View { return view }}).Run(ctx)
	}()
	defer func() {
		stop()
		if <-ended != nil {
			t.Error("Run failed")
		}
	}()

	for _, addr := range []net.Addr{packets.LocalAddr(), streams.Addr()} {
		client := dns.Client{Net: addr.Network(), Timeout: time.Minute}
		reply, _, err := client.Exchange(question("_acme-challenge.example.com.", dns.TypeTXT), addr.String())
		if err != nil {
			t.Fatal(err)
		}
		if overTCP := addr.Network() == "tcp"; reply.Truncated == overTCP || (len(reply.Answer) == 30) != overTCP {
			t.Errorf("%s: %d answers, truncated=%v", addr.Network(), len(reply.Answer), reply.Truncated)
		}
	}
}

func FuzzRespond(f *testing.F) {
	for _, name := range []string{"example.com.", "_acme-challenge.example.com.", "ams-1.ns.example.com."} {
		packet, _ := question(name, dns.TypeNS).SetEdns0(100, true).Pack()
		f.Add(packet)
	}
	f.Fuzz(func(t *testing.T, packet []byte) {
		query := new(dns.Msg)
		if query.Unpack(packet) != nil {
			return
		}
		if reply, err := respond(fleet(), query, false).Pack(); err != nil || len(reply) > maxDatagram {
			t.Fatalf("a reply of %d bytes, %v", len(reply), err)
		}
	})
}

package play

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"strings"

	"github.com/miekg/dns"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/resolver"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

// InternetAddr is the stand-in for the whole internet that each worker has, with its resolver. It is an address for documentation.
var InternetAddr = netip.MustParseAddr("198.51.100.1")

// EgressSettings are those of a worker that governs its sandboxes.
func EgressSettings() map[string]string {
	return map[string]string{"egress.networks": scenario.Targets.String(), "egress.resolvers": InternetAddr.String()}
}

// An Outbound is what a worker that governs its sandboxes has beside it.
type Outbound struct {
	// Dial connects as the sandbox that has an address.
	Dial func(ctx context.Context, from netip.Addr, to netip.AddrPort) (net.Conn, error)
	// Web and DNS take what is sent to ports 80 and 53 of [InternetAddr].
	Web net.Listener
	DNS net.PacketConn
}

// ListenAsInternet opens the stand-in's sockets on a network that has [InternetAddr].
func (o *Outbound) ListenAsInternet(ctx context.Context, on network.Network) (err error) {
	if o.Web, err = on.Listen(ctx, "tcp", netip.AddrPortFrom(InternetAddr, 80).String()); err != nil {
		return err
	}
	if o.DNS, err = on.ListenPacket(ctx, "udp", netip.AddrPortFrom(InternetAddr, 53).String()); err != nil {
		o.Web.Close()
	}
	return err
}

// serveInternet answers for every host, with the name that it was asked for, until the worker is killed.
func serveInternet(m *member) {
	server := &http.Server{
		ErrorLog: log.New(io.Discard, "", 0),
		Handler:  http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.Host) }),
	}
	context.AfterFunc(m.ctx, func() { server.Close() })
	_ = server.Serve(m.Outbound.Web) // it ends only with the node
}

// serveNames gives every name the stand-in's address, until the worker is killed.
func serveNames(m *member) {
	conn := m.Outbound.DNS
	context.AfterFunc(m.ctx, func() { conn.Close() })
	packet := make([]byte, dns.MaxMsgSize)
	for {
		n, from, err := conn.ReadFrom(packet)
		if err != nil {
			return
		}
		var query, reply dns.Msg
		if query.Unpack(packet[:n]) != nil || len(query.Question) != 1 {
			continue
		}
		reply.SetReply(&query)
		if q := query.Question[0]; q.Qtype == dns.TypeA {
			reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: q.Qclass, Ttl: 60}, A: InternetAddr.AsSlice()}}
		}
		if packed, err := reply.Pack(); err == nil {
			_, _ = conn.WriteTo(packed, from) // the worker asks again
		}
	}
}

// tryOutbound has a sandbox look a name up and send it a request, as an app would.
func (p *player) tryOutbound(ctx context.Context, e *scenario.Expect) (string, verdict) {
	host, want := e.Reaches, fmt.Sprintf("%s reaches %s", e.Sandbox, e.Reaches)
	if e.CannotReach != "" {
		host, want = e.CannotReach, fmt.Sprintf("%s cannot reach %s", e.Sandbox, e.CannotReach)
	}
	if e.Worker != "" {
		want += " on " + e.Worker
	}
	worker, addr := p.locate(e.Sandbox)
	if worker == nil {
		return want, verdict{saw: "no running worker that has the sandbox"}
	}
	start := p.now()
	p.apps.count(e.Sandbox, 0, 0)
	answeredOn, err := call(ctx, host, func(ctx context.Context, to netip.AddrPort) (net.Conn, error) {
		return worker.Outbound.Dial(ctx, addr, to)
	})
	took := p.now() - start
	saw := fmt.Sprintf("%s in %v", strings.TrimSuffix("an answer from "+answeredOn, " from "), Round(took))
	if err != nil {
		saw = fmt.Sprintf("%v after %v", err, Round(took))
	}
	if e.FasterThan.Duration > 0 {
		want += fmt.Sprintf(" in under %v", e.FasterThan.Duration)
	}
	return want, verdict{saw: saw, held: (err == nil) == (e.Reaches != "") && (e.Worker == "" || answeredOn == e.Worker) &&
		(e.FasterThan.Duration == 0 || took < e.FasterThan.Duration)}
}

// locate returns the running worker whose own catalog places a sandbox on it, and the sandbox's address. Of two, the newer placement counts.
func (p *player) locate(id string) (worker *member, addr netip.Addr) {
	var newest catalog.Version
	for _, m := range p.members() {
		if m.Outbound == nil {
			continue
		}
		if row, err := m.Reader.Sandbox(id); err == nil && row.Placement.Worker == m.name && (worker == nil || row.Placement.Version.After(newest)) {
			worker, addr, newest = m, row.Placement.Target, row.Placement.Version
		}
	}
	return worker, addr
}

type dialFunc func(ctx context.Context, to netip.AddrPort) (net.Conn, error)

// call fails unless the host itself has answered. For a private name it returns the worker on which it did.
func call(ctx context.Context, host string, dial dialFunc) (worker string, _ error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	addr, err := lookUp(ctx, host, dial)
	if err != nil {
		return "", fmt.Errorf("no address: %w", err)
	}
	page, private := strings.CutSuffix(host, ".internal")
	to := netip.AddrPortFrom(addr, 80)
	if private {
		to = netip.AddrPortFrom(addr, AppPort)
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+host+"/", nil)
	if err != nil {
		return "", err
	}
	req.Header.Set(wantHeader, page)
	via := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx, to) }}
	resp, err := via.RoundTrip(req)
	if err != nil {
		return "", errors.New("a failed connection")
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(io.LimitReader(resp.Body, maxAnswer))
	if err != nil || resp.StatusCode != http.StatusOK || string(text) != page {
		return "", errors.New(answer{status: resp.StatusCode, code: resp.Header.Get("X-Sandmesh-Error"), err: err}.outcome())
	}
	return resp.Header.Get(workerHeader), nil
}

// lookUp asks over TCP. The worker captures the query, whichever server it is meant for.
func lookUp(ctx context.Context, host string, dial dialFunc) (netip.Addr, error) {
	conn, err := dial(ctx, netip.AddrPortFrom(InternetAddr, 53))
	if err != nil {
		return netip.Addr{}, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	stream := &dns.Conn{Conn: conn}
	if err := stream.WriteMsg(new(dns.Msg).SetQuestion(dns.Fqdn(host), dns.TypeA)); err != nil {
		return netip.Addr{}, err
	}
	reply, err := stream.ReadMsg()
	if err != nil {
		return netip.Addr{}, err
	}
	for _, record := range reply.Answer {
		if addr, ok := resolver.AddressOf(record); ok {
			return addr, nil
		}
	}
	return netip.Addr{}, errors.New(dns.RcodeToString[reply.Rcode])
}

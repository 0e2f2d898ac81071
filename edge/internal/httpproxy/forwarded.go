package httpproxy

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/sandmesh/sandmesh/edge/internal/accesslog"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// maxRequestID bounds an id that a trusted proxy has chosen.
const maxRequestID = 128

// A forwarded is a request as its first sender made it, before any trusted proxy.
type forwarded struct {
	scheme, host string
	client       netip.Addr
	clientText   string
	forwardedFor string // every hop, the edge's own peer last
	requestID    string
}

// origin is the start of the URL that the visitor asked for.
func (f *forwarded) origin() string { return f.scheme + "://" + f.host }

func (p *Proxy) forwardedOf(r *httpmsg.Request) forwarded {
	peer := r.Client
	f := forwarded{scheme: "http", host: r.Host, client: peer.Addr, clientText: peer.Text, forwardedFor: peer.Text}
	if peer.Secure {
		f.scheme = "https"
	}
	if peer.Trusted {
		p.trust(&f, r.Header)
		r.Hold.SetClient(f.client)
	}
	if f.requestID == "" {
		f.requestID = accesslog.NewRequestID()
	}
	return f
}

// trust takes a trusted proxy's word.
func (p *Proxy) trust(f *forwarded, h httpmsg.Header) {
	first := func(name string) string {
		value, _, _ := strings.Cut(h.Get(name), ",")
		return httpmsg.TrimSpace(value)
	}
	switch strings.ToLower(first("X-Forwarded-Proto")) {
	case "http", "ws":
		f.scheme = "http"
	case "https", "wss":
		f.scheme = "https"
	}
	if host := first("X-Forwarded-Host"); httpguts.ValidHostHeader(host) {
		f.host = cmp.Or(host, f.host)
	}
	if id := h.Get(headerRequestID); len(id) <= maxRequestID {
		f.requestID = id
	}
	chain := strings.Join(slices.Collect(h.Values("X-Forwarded-For")), ", ")
	if chain == "" {
		return
	}
	f.forwardedFor = chain + ", " + f.forwardedFor
	// The client is the nearest hop that is not trusted; it may have made up those before it.
	for _, hop := range slices.Backward(strings.Split(chain, ",")) {
		addr, ok := parseHop(httpmsg.TrimSpace(hop))
		if !ok || !p.trusts(f.client) {
			break
		}
		f.client = addr.Unmap()
	}
	f.clientText = f.client.String()
}

// parseHop reads an entry of X-Forwarded-For, to which some balancers add the port.
func parseHop(hop string) (netip.Addr, bool) {
	if addr, err := netip.ParseAddr(hop); err == nil {
		return addr, true
	}
	withPort, err := netip.ParseAddrPort(hop)
	return withPort.Addr(), err == nil
}

func (p *Proxy) trusts(addr netip.Addr) bool {
	return slices.ContainsFunc(p.cfg.TrustedProxies, func(trusted netip.Prefix) bool { return trusted.Contains(addr) })
}

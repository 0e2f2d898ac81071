package secretproxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/edge/internal/upstream"
	"github.com/sandmesh/sandmesh/internal/logring"
	"github.com/sandmesh/sandmesh/internal/policy"
)

const (
	// handshakeTimeout bounds a TLS handshake, with the sandbox or with the host.
	handshakeTimeout = 10 * time.Second
	// handshakeCost is what one may take, with a hello of the largest size.
	handshakeCost = 128 << 10
	// connectTimeout bounds the look-up of a host and the dials of all its addresses.
	connectTimeout = 15 * time.Second
	// dialTimeout is how long one address may take while others are left.
	dialTimeout = 3 * time.Second
	// maxDialled bounds the addresses that one Conn remembers having reached.
	maxDialled = 64
)

var (
	errWrongName = errors.New("the server name is not the host that the worker named")
	errInternal  = gate.EgressRefused.At(gate.Edge, "the host's address is internal or the edge's own, and an edge dials neither")
)

// A Conn is one connection of a sandbox to a host, and the handler of its requests.
type Conn struct {
	proxy  *Proxy
	caller string
	host   string // empty if the name is malformed, which no policy allows
	port   uint16
	hold   *budget.Holder
	remote *upstream.Remote

	grant   atomic.Pointer[grant] // the latest that allowed it
	refused atomic.Pointer[grant] // for the log

	mu      sync.Mutex
	dialled []netip.Addr // the latest last
}

// NewConn returns a Conn, which must be closed. It serves nothing until Judge has allowed it.
func (p *Proxy) NewConn(caller, host string, port uint16, hold *budget.Holder) *Conn {
	c := &Conn{proxy: p, caller: caller, port: port, hold: hold}
	c.host, _ = policy.Name(host)
	c.remote = upstream.NewRemote(c.dial, hold)
	return c
}

// Close closes the connections to the host. No request may be under way.
func (c *Conn) Close() { c.remote.Close() }

// Judge says whether a version of the caller's row allows the connection, and has later requests go by it if so.
// It is called again after each change, from any goroutine. Whoever gets a refusal must cut the connection.
func (c *Conn) Judge(caller *catalog.Sandbox) *gate.Error {
	g, refusal := c.proxy.grantFor(caller, c.host, c.port)
	if refusal != nil {
		c.refused.Store(g)
		return refusal
	}
	// A dial judges and notes its address under the lock. So either it goes by this grant, or its address is seen here.
	c.grant.Store(g)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, addr := range c.dialled {
		if refusal := c.checkAddr(g, addr); refusal != nil {
			return refusal
		}
	}
	return nil
}

func (c *Conn) checkAddr(g *grant, addr netip.Addr) *gate.Error {
	v := g.judge.Connect(policy.Conn{To: netip.AddrPortFrom(addr, c.port), Names: []string{c.host}})
	switch {
	case v.Allowed:
		return nil
	case v.Rule == policy.InternalRule:
		return errInternal
	}
	return gate.EgressRefused.At(gate.Edge, "the host's address is %s", v)
}

// Handshake ends the sandbox's TLS in the host's name, and reports whether it has chosen HTTP/2.
func (c *Conn) Handshake(ctx context.Context, stream *pipe.Stream) (http2 bool, err error) {
	c.hold.Grow(handshakeCost)
	defer c.hold.Shrink(handshakeCost)
	protocols := []string{"h2", "http/1.1"}
	if c.proxy.cfg.DisableHTTP2 {
		protocols = protocols[1:]
	}
	conn := stream.StartTLS(tls.Server, &tls.Config{
		MinVersion: tls.VersionTLS12, NextProtos: protocols, SessionTicketsDisabled: true,
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			if name, _ := policy.Name(hello.ServerName); name != c.host {
				return nil, errWrongName
			}
			return c.proxy.cfg.Leaf(c.host)
		},
	})
	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	if err := conn.HandshakeContext(ctx); err != nil {
		c.LogRefusal(began, gate.BadRequest.At(gate.Edge, "TLS with the sandbox failed; it must trust the CA that `sandmesh cert egress-ca` prints: %.200s", err))
		return false, err
	}
	return conn.ConnectionState().NegotiatedProtocol == "h2", nil
}

// dial is an [upstream.DialFunc]. The edge looks the host up itself, so the sandbox has no say in where its secret goes.
func (c *Conn) dial(ctx context.Context, protocols []string) (*pipe.Stream, string, error) {
	stream, err := c.connect(ctx)
	if err != nil {
		return nil, "", err
	}
	cfg := &c.proxy.cfg
	conn := stream.StartTLS(tls.Client, &tls.Config{MinVersion: tls.VersionTLS12, ServerName: c.host, RootCAs: cfg.Roots, Time: cfg.Now, NextProtos: protocols})
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	if err := conn.HandshakeContext(ctx); err != nil {
		stream.Abort()
		if invalid, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
			return nil, "", gate.HostFailed.At(gate.Edge, "%s has a certificate that the edge does not trust, and was sent nothing: %.200s", c.host, invalid.Err)
		}
		return nil, "", gate.HostFailed.At(gate.Edge, "the TLS handshake with %s failed", c.host)
	}
	return stream, conn.ConnectionState().NegotiatedProtocol, nil
}

// connect tries the host's allowed addresses in turn, those of IPv4 first, since many an edge has no route to the others.
func (c *Conn) connect(ctx context.Context) (*pipe.Stream, error) {
	cfg := &c.proxy.cfg
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	addrs, err := cfg.Lookup(ctx, c.host)
	if err != nil || len(addrs) == 0 {
		return nil, gate.HostFailed.At(gate.Edge, "the edge finds no address for %s", c.host)
	}
	own, err := cfg.OwnAddrs()
	if err != nil {
		return nil, gate.HostFailed.At(gate.Edge, "the edge cannot list its own addresses")
	}
	addrs = slices.SortedStableFunc(slices.Values(addrs), func(a, b netip.Addr) int { return cmp.Compare(a.BitLen(), b.BitLen()) })
	var refusal, failure *gate.Error
	for i, addr := range addrs {
		if refusal = c.permit(addr, own); refusal != nil {
			continue
		}
		timeout := dialTimeout
		if i == len(addrs)-1 {
			timeout = connectTimeout
		}
		one, cancel := context.WithTimeout(ctx, timeout)
		raw, err := cfg.Dial(one, "tcp", netip.AddrPortFrom(addr, c.port).String())
		cancel()
		if err == nil {
			return pipe.Wrap(raw), nil
		}
		failure = gate.HostFailed.At(gate.Edge, "the edge cannot connect to %s", c.host)
	}
	return nil, cmp.Or(failure, refusal)
}

// permit judges an address that is about to be dialled. If it is allowed, Judge checks it too from now on.
func (c *Conn) permit(addr netip.Addr, own []netip.Addr) *gate.Error {
	isOwn := func(a netip.Addr) bool {
		return slices.ContainsFunc(policy.Forms(netip.PrefixFrom(a, a.BitLen())), func(form netip.Prefix) bool { return form.Contains(addr) })
	}
	if slices.ContainsFunc(own, isOwn) {
		return errInternal
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	refusal := c.checkAddr(c.grant.Load(), addr)
	if refusal == nil && !slices.Contains(c.dialled, addr) {
		c.dialled = append(c.dialled[max(0, len(c.dialled)-maxDialled+1):], addr)
	}
	return refusal
}

// entry begins a line of the log.
func (c *Conn) entry(g *grant) logring.Entry {
	e := logring.Entry{Kind: logring.Egress, Sandbox: c.caller, Host: c.host, Port: c.port, Protocol: "tcp", Verdict: logring.Allowed}
	if g != nil {
		e.Project, e.App, e.Worker, e.Rule = g.caller.Project, g.caller.Access.App, g.caller.Placement.Worker, g.verdict.Rule
	}
	if g != nil && g.verdict.Reported {
		e.Verdict = logring.Reported
	}
	return e
}

// LogRefusal logs a connection that came to no request.
func (c *Conn) LogRefusal(began time.Time, why *gate.Error) {
	e := c.entry(cmp.Or(c.grant.Load(), c.refused.Load()))
	c.log(&e, began, why)
}

func (c *Conn) log(e *logring.Entry, began time.Time, failure *gate.Error) {
	e.DurationMillis = logring.Millis(time.Since(began))
	if failure != nil {
		e.Error, e.Hop, e.Message = string(failure.Code), string(failure.Hop), failure.Message
		if failure.Code == gate.EgressRefused {
			e.Verdict = logring.Refused
		}
		c.proxy.cfg.Log.CountError(failure.Code)
	}
	c.proxy.cfg.Log.Add(e)
}

package edge

import (
	"crypto/tls"
	"net/netip"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/secrets"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/acme"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/egressgw"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpproxy"
	"github.com/sandmesh/sandmesh/edge/internal/listener"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
	"github.com/sandmesh/sandmesh/edge/internal/secretproxy"
	"github.com/sandmesh/sandmesh/edge/internal/sshgw"
	"github.com/sandmesh/sandmesh/edge/internal/tcpproxy"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
	"github.com/sandmesh/sandmesh/edge/internal/upstream"
	"github.com/sandmesh/sandmesh/internal/network"
)

func (e *Edge) wireCertificates() (err error) {
	cfg := &e.cfg
	if cfg.Self.Vault == nil {
		return vault.ErrNoVault
	}
	e.keyring = vault.NewKeyring(cfg.Self, cfg.Reader)
	e.certs, err = certs.New(certs.Config{
		Keyring: e.keyring, Catalog: cfg.Reader, IPs: slices.Concat(cfg.PublicIPs, cfg.AnycastIPs), Now: cfg.Now, Log: cfg.Log, Metrics: cfg.Metrics,
	})
	if a := cfg.ACME; err == nil && a.Directory != "" {
		e.acme, err = acme.New(acme.Config{
			Directory: a.Directory, Email: a.Email, RootsPEM: a.RootsPEM, EAB: acme.EAB{KeyID: a.EABKeyID, MACKey: a.EABKey}, Dial: a.Dial, HTTP01: cfg.HTTP != nil,
			Self: cfg.Self, Keyring: e.keyring, Catalog: cfg.Reader, Records: cfg.Node, Healthy: func() []string { return e.discovery.health.State().Healthy() },
			Now: cfg.Now, Log: cfg.Log, Metrics: cfg.Metrics,
		})
	}
	return err
}

func (e *Edge) wireGate() {
	cfg := &e.cfg
	e.routes = routes.New(cfg.Reader, e.metrics.cacheMisses.Inc)
	e.tunnels = tunnel.NewDialer(tunnel.Config{
		Self: cfg.Self, Dial: cfg.Dial, Node: e.routes.Node, Live: cfg.Node.Live, Opened: e.metrics.opened,
		Outdated: func() { e.upstream.CloseOutdated() },
	})
	e.upstream = upstream.NewClient(e.tunnels)
	e.gate = gate.New(gate.Config{
		Self: cfg.Self.Name, Routes: e.routes, Tunnels: e.tunnels, Node: cfg.Node, PortPolicy: dialect.PortPolicy,
		WakeTimeout: cfg.WakeTimeout, MaxSandboxConnections: cfg.MaxSandboxConnections, Now: cfg.Now, Log: cfg.Log, Metrics: cfg.Metrics,
	})
}

func (e *Edge) wireAdapters() {
	cfg := &e.cfg
	web := httpproxy.New(httpproxy.Config{
		Self: cfg.Self.Name, Gate: e.gate, Upstream: e.upstream, Log: e.accessLog, Catalog: cfg.Reader,
		ServeHTTP: cfg.ServeHTTP, HTTPSPort: network.PortOf(cfg.HTTPS), TrustedProxies: cfg.TrustedProxies, Now: cfg.Now,
		SharedKey: func() [32]byte { return e.certs.SharedKey("link passes/1") },
	})
	raw := tcpproxy.New(e.gate, e.accessLog)
	e.listener = listener.New(listener.Config{
		Handler: web, Certificate: e.certificate, IsRaw: raw.Serves, ServeRaw: raw.Serve,
		SharedKey: e.certs.SharedKey, Now: cfg.Now,
		Budget: e.budget, TrustedProxies: cfg.TrustedProxies, DisableHTTP2: cfg.DisableHTTP2, Dropped: e.metrics.dropped, Log: cfg.Log,
	})
	e.wireEgress(web)
	if cfg.SSH != nil {
		e.ssh = sshgw.New(sshgw.Config{
			Listener: cfg.SSH, TrustedProxies: cfg.TrustedProxies, Budget: e.budget,
			Keyring: e.keyring, Catalog: cfg.Reader, Gate: e.gate, AccessLog: e.accessLog, Now: cfg.Now, Log: cfg.Log, Metrics: cfg.Metrics,
		})
	}
}

func (e *Edge) wireEgress(web *httpproxy.Proxy) {
	cfg := &e.cfg
	e.secrets = secretproxy.New(secretproxy.Config{
		Self: cfg.Self.Name, Catalog: cfg.Reader, Routes: e.routes, Web: web, Log: e.accessLog, DisableHTTP2: cfg.DisableHTTP2,
		Lookup: cfg.Egress.Lookup, Dial: cfg.Egress.Dial, Roots: cfg.Egress.Roots, Now: cfg.Now,
		Leaf: certs.NewEgressIssuer(cfg.Reader, e.keyring, cfg.Now).Leaf,
		Open: func(project, name string) (secrets.Secret, error) {
			return secrets.Open(cfg.Reader, e.keyring, project, name)
		},
		OwnAddrs: func() ([]netip.Addr, error) {
			host, err := cfg.Egress.HostAddrs()
			return slices.Concat(host, cfg.PublicIPs, cfg.AnycastIPs), err
		},
	})
	e.egress = egressgw.New(egressgw.Config{
		Self: cfg.Self, Routes: e.routes, Gate: e.gate, Listener: e.listener, Web: web, Secrets: e.secrets, Log: e.accessLog,
		MaxTunnels: cfg.MaxSandboxConnections, Dropped: e.metrics.dropped, Metrics: cfg.Metrics,
	})
}

// certificate is the HTTPS listener's [tls.Config.GetCertificate].
func (e *Edge) certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	if acme.IsTLSALPN01(hello) {
		return acme.TLSALPN01(e.cfg.Reader, hello.ServerName)
	}
	return e.certs.Get(hello)
}

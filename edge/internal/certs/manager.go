// Package certs chooses the certificate for each TLS handshake at the edge: a
// public one from the catalog if there is one for the name, else a leaf that this
// edge issues itself from the mesh's CA.
package certs

import (
	"cmp"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// maxCached bounds each of the caches: server names, parsed public certificates, and leaves.
const maxCached = 4096

// Catalog is the part of [catalog.Reader] that certificates depend on.
type Catalog interface {
	sealed.Reader
	Domains() ([]catalog.Domain, error)
	Host(name string) (catalog.Host, error)
}

// Config is what a Manager needs. Log, Now and Metrics may be nil.
type Config struct {
	Self    *identity.Self
	Catalog Catalog
	IPs     []netip.Addr // named in the default certificate, beside loopback
	Now     func() time.Time
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// A Manager is safe for concurrent use. It has no goroutine: a leaf is issued
// or renewed by the handshake that needs it, at the cost of one signature.
type Manager struct {
	cfg         Config
	leafKey     crypto.Signer // for every leaf of this process
	placeholder func() (*tls.Certificate, error)
	failures    *prometheus.CounterVec

	authority atomic.Pointer[authority]
	epoch     atomic.Uint64 // rises with each change that may alter a choice
	expiry    atomic.Pointer[expiry]
	choices   *lru.Cache[string, choice]           // by server name
	public    *lru.Cache[string, opened]           // by record key
	leaves    *lru.Cache[string, *tls.Certificate] // by their names, joined
}

// A choice is the certificate for one server name, until a time or a change.
type choice struct {
	cert  *tls.Certificate
	epoch uint64
	until time.Time // zero is for ever
}

type expiry struct {
	seconds float64
	epoch   uint64
}

type opened struct {
	cert  *tls.Certificate
	stamp catalog.Stamp
}

// New returns a Manager. The catalog may still be empty.
func New(cfg Config) (*Manager, error) {
	if cfg.Self.Vault == nil {
		return nil, sealed.ErrNoVault
	}
	if cfg.Now == nil {
		cfg.Now = time.Now
	}
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	key, err := NewKey()
	if err != nil {
		return nil, fmt.Errorf("make the edge's TLS key: %w", err)
	}
	m := &Manager{cfg: cfg, leafKey: key}
	m.placeholder = sync.OnceValues(func() (*tls.Certificate, error) {
		self := &authority{cert: &x509.Certificate{Subject: pkix.Name{CommonName: "sandmesh edge, not ready"}}, key: key}
		return self.issue(key, []string{"not-ready.invalid"}, nil, cfg.Now())
	})
	m.failures = promauto.With(cfg.Metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "sandmesh_edge_certificate_failures_total",
		Help: "Certificates that could not be served, by reason.",
	}, []string{"reason"})
	promauto.With(cfg.Metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "sandmesh_edge_certificate_expiry_timestamp_seconds",
		Help: "When the first of the stored public certificates expires; +Inf with none.",
	}, m.firstExpiry)
	// lru.New fails only for a size below 1.
	m.choices, _ = lru.New[string, choice](maxCached)
	m.public, _ = lru.New[string, opened](maxCached)
	m.leaves, _ = lru.New[string, *tls.Certificate](maxCached)
	return m, nil
}

// Apply takes note of changes to the catalog.
func (m *Manager) Apply(changes []catalog.Change) {
	for _, c := range changes {
		switch {
		case c.Table == catalog.Everything, c.Table == catalog.Records && c.Key == string(catalog.SecretRecord)+"/"+authorityRecord:
			m.authority.Store(nil)
			m.leaves.Purge()
			m.epoch.Add(1)
		case c.Table == catalog.Domains, c.Table == catalog.Hosts,
			c.Table == catalog.Records && strings.HasPrefix(c.Key, string(catalog.CertRecord)+"/"+PublicPrefix):
			m.epoch.Add(1)
		}
	}
}

// Ready returns why the edge cannot finish a handshake yet, or nil.
func (m *Manager) Ready() error {
	_, err := m.For("")
	return err
}

// Get is a [tls.Config.GetCertificate]. Before the CA has arrived it returns a
// certificate that nobody trusts, so that a probe which does not verify can be told not_ready.
func (m *Manager) Get(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	cert, err := m.For(hello.ServerName)
	if err != nil {
		m.failures.WithLabelValues("unavailable").Inc()
		m.cfg.Log.Debug("no certificate to serve", "err", err)
		return m.placeholder()
	}
	return cert, nil
}

// For returns the certificate for a server name. One that is unknown or empty gets the default.
func (m *Manager) For(name string) (*tls.Certificate, error) {
	name = strings.TrimSuffix(strings.ToLower(name), ".")
	now, epoch := m.cfg.Now(), m.epoch.Load()
	if c, ok := m.choices.Get(name); ok && c.epoch == epoch && (c.until.IsZero() || now.Before(c.until)) && !now.Before(c.cert.Leaf.NotBefore) {
		return c.cert, nil
	}
	c, err := m.choose(name, now)
	if err != nil {
		return nil, err
	}
	c.epoch = epoch
	m.choices.Add(name, c)
	return c.cert, nil
}

func (m *Manager) choose(name string, now time.Time) (choice, error) {
	_, parent, _ := strings.Cut(name, ".")
	if c, err := m.choosePublic(now, name, "*."+parent); c.cert != nil || err != nil {
		return c, err
	}
	domains, err := m.cfg.Catalog.Domains()
	if err != nil {
		return choice{}, fmt.Errorf("read the domains: %w", err)
	}
	for _, base := range []string{name, parent} {
		if slices.ContainsFunc(domains, func(d catalog.Domain) bool { return d.Name == base }) {
			return m.chooseLeaf(now, nil, "*."+base, base)
		}
	}
	switch _, err := m.cfg.Catalog.Host(name); {
	case err == nil:
		return m.chooseLeaf(now, nil, name)
	case !errors.Is(err, catalog.ErrNotFound):
		return choice{}, fmt.Errorf("read host %s: %w", name, err)
	}
	return m.chooseDefault(now, domains)
}

// chooseDefault takes the certificate of the mesh's first domain. A leaf also
// names this edge's addresses, for clients that route by header.
func (m *Manager) chooseDefault(now time.Time, domains []catalog.Domain) (choice, error) {
	names := []string{"localhost"}
	if len(domains) > 0 {
		first := domains[0].Name
		if c, err := m.choosePublic(now, "*."+first); c.cert != nil || err != nil {
			return c, err
		}
		names = []string{"*." + first, first, "localhost"}
	}
	loopback := []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
	return m.chooseLeaf(now, append(loopback, m.cfg.IPs...), names...)
}

// choosePublic takes the first of the names that has a current public certificate,
// else one that has expired: that tells a visitor more than an unknown issuer would.
func (m *Manager) choosePublic(now time.Time, names ...string) (choice, error) {
	var expired choice
	for _, name := range names {
		record, err := m.cfg.Catalog.Record(catalog.CertRecord, PublicPrefix+name)
		if errors.Is(err, catalog.ErrNotFound) {
			continue
		}
		if err != nil {
			return choice{}, fmt.Errorf("read the certificate of %s: %w", name, err)
		}
		switch cert := m.open(record); {
		case cert == nil:
		case now.Before(cert.Leaf.NotAfter):
			return choice{cert: cert, until: cert.Leaf.NotAfter}, nil
		default:
			expired.cert = cert
		}
	}
	return expired, nil
}

// open returns nil for a record that this build cannot use, so that the name keeps being served.
func (m *Manager) open(record catalog.Record) *tls.Certificate {
	if o, ok := m.public.Get(record.Key); ok && o.stamp == record.Stamp {
		return o.cert
	}
	cert, err := openPublic(m.cfg.Self.Vault, record)
	if err != nil {
		m.failures.WithLabelValues("unreadable").Inc()
		m.cfg.Log.Error("ignoring a certificate", "record", record.Key, "err", err)
	}
	m.public.Add(record.Key, opened{cert: cert, stamp: record.Stamp})
	return cert
}

func (m *Manager) chooseLeaf(now time.Time, ips []netip.Addr, names ...string) (choice, error) {
	key := strings.Join(names, " ")
	cert, ok := m.leaves.Get(key)
	if !ok || now.Before(cert.Leaf.NotBefore) || !now.Before(RenewAt(cert.Leaf)) {
		ca, err := m.ca()
		if err != nil {
			return choice{}, err
		}
		if cert, err = ca.issue(m.leafKey, names, ips, now); err != nil {
			return choice{}, err
		}
		m.leaves.Add(key, cert)
	}
	return choice{cert: cert, until: RenewAt(cert.Leaf)}, nil
}

// firstExpiry reads every public certificate, so it does so only after a change.
func (m *Manager) firstExpiry() float64 {
	first := expiry{seconds: math.Inf(1), epoch: m.epoch.Load()}
	if known := m.expiry.Load(); known != nil && known.epoch == first.epoch {
		return known.seconds
	}
	records, err := m.cfg.Catalog.Records(catalog.CertRecord, PublicPrefix)
	if err != nil {
		return math.NaN()
	}
	for _, record := range records {
		public, _ := sealed.Public[Public](record) // an unreadable one has no leaf, and is not served
		if leaf, err := public.Leaf(); err == nil {
			first.seconds = min(first.seconds, float64(leaf.NotAfter.Unix()))
		}
	}
	m.expiry.Store(&first)
	return first.seconds
}

func (m *Manager) ca() (*authority, error) {
	if ca := m.authority.Load(); ca != nil {
		return ca, nil
	}
	ca, err := openAuthority(m.cfg.Catalog, m.cfg.Self.Vault)
	m.authority.Store(ca)
	return ca, err
}

// Package certs chooses the certificate for each TLS handshake at the edge: a
// public one from the catalog if there is one for the name, else a leaf that this
// edge issues itself from the mesh's CA.
package certs

import (
	"bytes"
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
	"github.com/sandmesh/sandmesh/catalog/vault"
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
	Keyring *vault.Keyring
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

	epoch     atomic.Uint64 // rises with each change that may alter a choice
	authority atomic.Pointer[openedAuthority]
	domains   atomic.Pointer[knownDomains]
	shared    atomic.Pointer[sharedKey]
	expiry    atomic.Pointer[expiry]
	choices   *lru.Cache[string, choice]           // by server name
	public    *lru.Cache[string, opened]           // by record key
	leaves    *lru.Cache[string, *tls.Certificate] // by their names, joined
}

// A choice is the certificate for one server name, until a time or a change.
type choice struct {
	cert  *tls.Certificate
	rsa   *tls.Certificate // for the clients that cannot use cert; may be nil
	epoch uint64
	until time.Time // zero is for ever
}

// An expiry is the first times among the public certificates, in Unix seconds.
type expiry struct {
	expires, overdue float64
	epoch            uint64
}

type openedAuthority struct {
	*authority
	epoch uint64
}

type knownDomains struct {
	rows  []catalog.Domain
	epoch uint64
}

type sharedKey struct {
	*identity.Vault
	epoch uint64
}

type opened struct {
	cert  *tls.Certificate
	stamp catalog.Stamp
}

// New returns a Manager. The catalog may still be empty.
func New(cfg Config) (*Manager, error) {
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
	}, func() float64 { return m.firstExpiry().expires })
	promauto.With(cfg.Metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "sandmesh_edge_certificate_overdue_timestamp_seconds",
		Help: "When the first of the stored public certificates should long have been replaced; +Inf with none.",
	}, func() float64 { return m.firstExpiry().overdue })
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
		case c.Table == catalog.Everything, c.Table == catalog.Domains, c.Table == catalog.Hosts,
			isRecord(c, catalog.VaultRecord, ""), isRecord(c, catalog.SecretRecord, string(Authority)),
			isRecord(c, catalog.CertRecord, PublicPrefix), isRecord(c, catalog.CertRecord, RSAPrefix):
			m.epoch.Add(1)
		}
	}
}

func isRecord(c catalog.Change, kind catalog.RecordKind, prefix string) bool {
	return c.Table == catalog.Records && strings.HasPrefix(c.Key, string(kind)+"/"+prefix)
}

// SharedKey returns a key that all edges have for a purpose, such as session tickets. A rotation of the vault replaces it.
func (m *Manager) SharedKey(purpose string) [32]byte {
	epoch, known := m.epoch.Load(), m.shared.Load()
	if known == nil || known.epoch != epoch {
		key, err := m.cfg.Keyring.Current()
		if err != nil {
			key = identity.NewVault() // this edge's alone, until the vault's key arrives
		}
		known = &sharedKey{key, epoch}
		m.shared.Store(known)
	}
	return known.Derive(purpose)
}

// Ready returns why the edge cannot finish a handshake yet, or nil.
func (m *Manager) Ready() error {
	_, err := m.For("")
	return err
}

// Get is a [tls.Config.GetCertificate]. Before the CA has arrived it returns a
// certificate that nobody trusts, so that a probe which does not verify can be told not_ready.
func (m *Manager) Get(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	c, err := m.chosen(hello.ServerName)
	if err != nil {
		m.failures.WithLabelValues("unavailable").Inc()
		m.cfg.Log.Debug("no certificate to serve", "err", err)
		return m.placeholder()
	}
	if c.rsa != nil {
		anyName := *hello // the default certificate is served for names that it does not have
		anyName.ServerName = ""
		if anyName.SupportsCertificate(c.cert) != nil {
			return c.rsa, nil
		}
	}
	return c.cert, nil
}

// For returns the certificate for a server name. One that is unknown or empty gets the default.
func (m *Manager) For(name string) (*tls.Certificate, error) {
	c, err := m.chosen(name)
	return c.cert, err
}

func (m *Manager) chosen(name string) (choice, error) {
	name = strings.TrimSuffix(strings.ToLower(name), ".")
	now, epoch := m.cfg.Now(), m.epoch.Load()
	if c, ok := m.choices.Get(name); ok && c.epoch == epoch && (c.until.IsZero() || now.Before(c.until)) && !now.Before(c.cert.Leaf.NotBefore) {
		return c, nil
	}
	c, err := m.choose(name, now)
	if err == nil {
		c.epoch = epoch
		m.choices.Add(name, c)
	}
	return c, err
}

func (m *Manager) choose(name string, now time.Time) (choice, error) {
	_, parent, _ := strings.Cut(name, ".")
	if c, err := m.choosePublic(now, name, "*."+parent); c.cert != nil || err != nil {
		return c, err
	}
	domains, err := m.readDomains()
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

// readDomains keeps the domains for an epoch, since any visitor can show a server name that is new.
func (m *Manager) readDomains() ([]catalog.Domain, error) {
	epoch, known := m.epoch.Load(), m.domains.Load()
	if known != nil && known.epoch == epoch {
		return known.rows, nil
	}
	rows, err := m.cfg.Catalog.Domains()
	if err == nil {
		m.domains.Store(&knownDomains{rows, epoch})
	}
	return rows, err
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
		var c choice
		for _, key := range []string{PublicPrefix + name, RSAPrefix + name} {
			record, err := m.cfg.Catalog.Record(catalog.CertRecord, key)
			if errors.Is(err, catalog.ErrNotFound) {
				continue
			} else if err != nil {
				return choice{}, fmt.Errorf("read the certificate of %s: %w", name, err)
			}
			switch cert := m.open(record); {
			case cert == nil:
			case !now.Before(cert.Leaf.NotAfter):
				expired.cert = cert
			case c.cert == nil:
				c = choice{cert: cert, until: cert.Leaf.NotAfter}
			default:
				c.rsa = cert
			}
		}
		if c.cert != nil {
			return c, nil
		}
	}
	return expired, nil
}

// open returns nil for a record that this build cannot use, so that the name keeps being served.
// A record may arrive before the vault key that it is sealed with. The one before it then serves on.
func (m *Manager) open(record catalog.Record) *tls.Certificate {
	known, ok := m.public.Get(record.Key)
	if ok && known.stamp == record.Stamp {
		return known.cert
	}
	cert, err := openPublic(m.cfg.Keyring, record)
	if err != nil {
		m.failures.WithLabelValues("unreadable").Inc()
		if errors.Is(err, vault.ErrNoKey) {
			return known.cert
		}
		m.cfg.Log.Error("ignoring a certificate", "record", record.Key, "err", err)
	}
	m.public.Add(record.Key, opened{cert: cert, stamp: record.Stamp})
	return cert
}

func (m *Manager) chooseLeaf(now time.Time, ips []netip.Addr, names ...string) (choice, error) {
	ca, err := m.ca(now)
	if err != nil {
		return choice{}, err
	}
	key := strings.Join(names, " ")
	cert, ok := m.leaves.Get(key)
	if !ok || now.Before(cert.Leaf.NotBefore) || !now.Before(RenewAt(cert.Leaf)) || !bytes.Equal(cert.Leaf.RawIssuer, ca.cert.RawSubject) {
		if cert, err = ca.issue(m.leafKey, names, ips, now); err != nil {
			return choice{}, err
		}
		m.leaves.Add(key, cert)
	}
	c := choice{cert: cert, until: RenewAt(cert.Leaf)}
	if !ca.until.IsZero() && ca.until.Before(c.until) {
		c.until = ca.until
	}
	return c, nil
}

// firstExpiry reads every public certificate, so it does so only after a change.
func (m *Manager) firstExpiry() expiry {
	first := expiry{expires: math.Inf(1), overdue: math.Inf(1), epoch: m.epoch.Load()}
	if known := m.expiry.Load(); known != nil && known.epoch == first.epoch {
		return *known
	}
	records, err := Stored(m.cfg.Catalog)
	if err != nil {
		return expiry{expires: math.NaN(), overdue: math.NaN()}
	}
	for _, record := range records {
		public, _ := sealed.Public[Public](record) // an unreadable one has no leaf, and is not served
		if leaf, err := public.Leaf(); err == nil {
			first.expires = min(first.expires, float64(leaf.NotAfter.Unix()))
			first.overdue = min(first.overdue, float64(OverdueAt(leaf).Unix()))
		}
	}
	m.expiry.Store(&first)
	return first
}

// ca returns the CA to sign with. While a new one's vault key is on its way, the last one serves on.
func (m *Manager) ca(now time.Time) (*authority, error) {
	epoch, known := m.epoch.Load(), m.authority.Load()
	if known != nil && known.epoch == epoch && (known.until.IsZero() || now.Before(known.until)) {
		return known.authority, nil
	}
	ca, err := openAuthority(m.cfg.Catalog, m.cfg.Keyring, now)
	switch {
	case err == nil:
		m.authority.Store(&openedAuthority{ca, epoch})
	case known != nil && errors.Is(err, vault.ErrNoKey):
		return known.authority, nil
	}
	return ca, err
}

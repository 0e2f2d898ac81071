package certs

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"math"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/internal/identity"
)

type fixture struct {
	*Manager
	t         *testing.T
	authority *identity.Authority
	self      *identity.Self
	store     *catalog.Store
	roots     *x509.CertPool
	now       time.Time
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{t: t, authority: must(identity.NewAuthority()), roots: x509.NewCertPool(), now: time.Now()}
	f.self = must(f.authority.Enrol(identity.Grant{Name: "edge", Roles: identity.Edge}))
	f.store = must(catalog.Open(catalog.Config{Path: filepath.Join(t.TempDir(), "catalog.db"), Self: f.self, Founder: true, Volatile: true}))
	t.Cleanup(func() { f.store.Close() })
	f.Manager = must(New(Config{
		Keyring: vault.NewKeyring(f.self, f.store.Reader()), Catalog: f.store.Reader(), IPs: []netip.Addr{netip.MustParseAddr("192.0.2.1")}, Now: func() time.Time { return f.now },
	}))
	if cert, err := f.Get(new(tls.ClientHelloInfo)); cert == nil || f.Ready() == nil {
		t.Errorf("without a CA: ready, or no certificate to say not_ready with: %v", err)
	}
	record, caPEM, err := Found(f.self, f.now)
	f.put(must(record, err))
	f.roots.AppendCertsFromPEM(caPEM)
	for _, sql := range []string{
		"INSERT INTO domains (name) VALUES ('first.test')",
		"INSERT INTO domains (name) VALUES ('another.test')",
		"INSERT INTO hosts (name, app, port) VALUES ('www.example.org', 'shop', 80)",
	} {
		must(f.store.Exec(t.Context(), catalog.Statement{SQL: sql}))
	}
	return f
}

func (f *fixture) put(record catalog.Record) {
	if err := f.store.PutRecord(f.t.Context(), record); err != nil {
		f.t.Fatal(err)
	}
	f.Apply([]catalog.Change{{Table: catalog.Records, Key: string(record.Kind) + "/" + record.Key}})
}

// trusted reports whether what is served for a server name passes for a host, under the mesh's CA.
func (f *fixture) trusted(serverName, host string) bool {
	_, err := must(f.For(serverName)).Leaf.Verify(x509.VerifyOptions{DNSName: host, Roots: f.roots, CurrentTime: f.now})
	return err == nil
}

func TestLeavesCoverTheRowsAndNothingElse(t *testing.T) {
	f := newFixture(t)
	for _, c := range []struct {
		serverName, host string
		want             bool
	}{
		{"80-web.first.test", "80-web.first.test", true},
		{"80-WEB.Another.test.", "80-web.another.test", true},
		{"another.test", "another.test", true},
		{"www.example.org", "www.example.org", true},
		{"", "80-web.first.test", true},
		{"", "127.0.0.1", true},
		{"", "192.0.2.1", true},
		{"localhost", "localhost", true},
		{"bank.example.org", "80-web.first.test", true},
		{"bank.example.org", "bank.example.org", false},
		{"a.b.first.test", "a.b.first.test", false},
	} {
		if got := f.trusted(c.serverName, c.host); got != c.want {
			t.Errorf("the certificate for %q passes for %s: %v, want %v", c.serverName, c.host, got, c.want)
		}
	}
}

// countedDomains counts the reads of all domains.
type countedDomains struct {
	Catalog
	reads int
}

func (c *countedDomains) Domains() ([]catalog.Domain, error) {
	c.reads++
	return c.Catalog.Domains()
}

func TestNewServerNamesReadTheDomainsOnlyAfterAChange(t *testing.T) {
	f := newFixture(t)
	counted := &countedDomains{Catalog: f.cfg.Catalog}
	f.cfg.Catalog = counted
	must(f.store.Exec(t.Context(), catalog.Statement{SQL: "INSERT INTO domains (name) VALUES ('late.test')"}))
	f.Apply([]catalog.Change{{Table: catalog.Domains, Key: "late.test"}})
	for _, name := range []string{"80-a.late.test", "80-b.late.test", "80-c.first.test"} {
		if !f.trusted(name, name) || counted.reads != 1 {
			t.Errorf("%s: not trusted, or the domains were read %d times", name, counted.reads)
		}
	}
}

func TestLeavesAreRenewedEarlyAndFollowTheClock(t *testing.T) {
	f := newFixture(t)
	const name = "80-web.first.test"
	first := must(f.For(name))
	f.now = f.now.Add(leafLife / 2)
	if must(f.For(name)) != first || must(f.For("81-web.first.test")) != first {
		t.Error("a young leaf was issued again")
	}
	for _, jump := range []time.Duration{leafLife / 4, 10 * leafLife, -5 * leafLife} {
		f.now = f.now.Add(jump)
		if left := must(f.For(name)).Leaf.NotAfter.Sub(f.now); left < leafLife/3 || !f.trusted(name, name) {
			t.Errorf("after a jump of %v the leaf has %v left", jump, left)
		}
	}
}

func TestPublicCertificatesComeFirst(t *testing.T) {
	f := newFixture(t)
	store := func(common, name string) {
		c := sign(nil, must(NewKey()), common, name)
		f.put(must(NewPublic(Imported, []*x509.Certificate{c.cert}).Record(f.cfg.Keyring, name, c.key)))
	}
	serves := func(name, want string) {
		t.Helper()
		if got := must(f.For(name)).Leaf.Subject.CommonName; got != want {
			t.Errorf("%q gets %q, want %q", name, got, want)
		}
	}
	const meshLeaf = ""
	serves("a.first.test", meshLeaf)
	none := f.firstExpiry().expires
	store("wild", "*.first.test")
	if got, want := f.firstExpiry().expires, must(f.For("")).Leaf.NotAfter.Unix(); !math.IsInf(none, 1) || got != float64(want) {
		t.Errorf("the expiry gauge went from %v to %v, want +Inf and %d", none, got, want)
	}
	store("exact", "b.first.test")
	serves("a.first.test", "wild")
	serves("b.first.test", "exact")
	serves("", "wild")
	serves("a.another.test", meshLeaf)
	store("renewed", "*.first.test")
	serves("a.first.test", "renewed")

	early := must(json.Marshal(map[string]any{"format": 1, "public": Public{}, "key": []byte("\x02under a vault key that is yet to come")}))
	f.put(catalog.Record{Kind: catalog.CertRecord, Key: PublicPrefix + "b.first.test", Value: early})
	serves("b.first.test", "exact")
	f.put(catalog.Record{Kind: catalog.CertRecord, Key: PublicPrefix + "b.first.test", Value: []byte(`{"format":2}`)})
	serves("b.first.test", "renewed")
	if _, _, err := ReadPublic(f.store.Reader(), "b.first.test"); err == nil || !strings.Contains(err.Error(), "upgrade sandmesh") {
		t.Errorf("a newer format gives %v", err)
	}
}

func TestOnlyEdgesOfThisMeshOpenKeys(t *testing.T) {
	f := newFixture(t)
	record := must(f.store.Reader().Record(catalog.SecretRecord, string(Authority)))
	later := must(f.authority.Enrol(identity.Grant{Name: "later", Roles: identity.Edge}))
	_, key, err := sealed.Open[[]byte](vault.Founding(later), record)
	if err != nil {
		t.Fatal(err)
	}
	if bytes.Contains(record.Value, must(json.Marshal(must(x509.MarshalPKCS8PrivateKey(key))))) {
		t.Error("the record holds the key in the clear")
	}
	worker := must(f.authority.Enrol(identity.Grant{Name: "worker", Roles: identity.Worker}))
	if _, _, err := sealed.Open[[]byte](vault.Founding(worker), record); !errors.Is(err, vault.ErrNoVault) {
		t.Errorf("a worker gets %v", err)
	}
	stranger := must(must(identity.NewAuthority()).Enrol(identity.Grant{Name: "edge", Roles: identity.Edge}))
	if _, _, err := sealed.Open[[]byte](vault.Founding(stranger), record); err == nil {
		t.Error("another mesh's edge opened the key")
	}
}

package certadmin

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	host = "shop.example.org"
	day  = 24 * time.Hour
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newCertificates(t *testing.T) Certificates {
	self := must(must(identity.NewAuthority()).Enrol(identity.Grant{Name: "edge", Roles: identity.Edge}))
	store := must(catalog.Open(catalog.Config{Path: filepath.Join(t.TempDir(), "catalog.db"), Self: self, Founder: true, Volatile: true}))
	t.Cleanup(func() { store.Close() })
	return Certificates{Self: self, Reader: store.Reader(), Node: store}
}

type issued struct {
	cert *x509.Certificate
	key  crypto.Signer
}

// issue makes a root if it has no parent.
func issue(parent *issued, name string, life time.Duration, key crypto.Signer, change func(*x509.Certificate)) *issued {
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, NotBefore: time.Now().Add(-day), NotAfter: time.Now().Add(life), BasicConstraintsValid: true}
	change(template)
	if parent == nil {
		parent = &issued{template, key}
	}
	return &issued{must(x509.ParseCertificate(must(x509.CreateCertificate(rand.Reader, template, parent.cert, key.Public(), parent.key)))), key}
}

func newCA(parent *issued, name string, life time.Duration) *issued {
	return issue(parent, name, life, must(certs.NewKey()), func(c *x509.Certificate) { c.IsCA = true })
}

func (ca *issued) leaf(name string, key crypto.Signer, issuerURL ...string) *issued {
	return issue(ca, name, 90*day, key, func(c *x509.Certificate) { c.DNSNames, c.IssuingCertificateURL = []string{host}, issuerURL })
}

// imports returns what `cert ls` then shows, or the refusal.
func imports(t *testing.T, c Certificates, leaf *issued, others ...*issued) string {
	files := []File{{Content: pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(leaf.key))})}}
	for _, i := range append(others, leaf) {
		files = append(files, File{Content: certs.PEM(i.cert.Raw)})
	}
	before := fmt.Sprintf("%+v", must(c.List()))
	_, err := c.Import(t.Context(), files...)
	after := fmt.Sprintf("%+v", must(c.List()))
	if err == nil {
		return after
	} else if after != before {
		t.Errorf("a refused import changed %s to %s", before, after)
	}
	return "refused: " + err.Error()
}

func TestImportAndListJudgeTheWholeChain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := newCA(nil, "root", 999*day)
		issuer, unrelated, expired := newCA(root, "issuer", 30*day), newCA(root, "unrelated", 999*day), newCA(root, "expired", -time.Hour)
		elsewhere := newCA(nil, "elsewhere", 999*day)
		leafOf := func(ca *issued, url ...string) *issued { return ca.leaf("leaf", must(certs.NewKey()), url...) }
		c := newCertificates(t)
		for _, step := range []struct {
			story  string
			leaf   *issued
			others []*issued
			want   string
		}{
			{"a public CA's leaf alone", leafOf(issuer, "http://ca.test/issuer"), nil, `refused: the chain lacks the certificate of its issuer "CN=issuer"`},
			{"the wrong intermediate", leafOf(issuer), []*issued{unrelated}, `refused: the chain ends at "CN=issuer"`},
			{"an expired intermediate", leafOf(expired), []*issued{expired, root}, `refused: the chain's certificate "CN=expired" expired`},
			{"a private CA's first, without its root", leafOf(issuer), []*issued{issuer}, "UnknownRoot:true"},
			{"its renewal", leafOf(issuer), []*issued{issuer}, "UnknownRoot:true"},
			{"no intermediate, over a chain that works", leafOf(issuer), nil, `refused: the chain ends at "CN=issuer"`},
			{"another CA, without its root", leafOf(elsewhere), nil, "for a private CA its root too"},
			{"another CA, with its root", leafOf(elsewhere, "http://ca.test/root"), []*issued{elsewhere}, "ChainError: UnknownRoot:false"},
			{"the whole chain", leafOf(issuer), []*issued{root, unrelated, issuer}, "ChainError: UnknownRoot:false"},
		} {
			if got := imports(t, c, step.leaf, step.others...); !strings.Contains(got, step.want) {
				t.Errorf("%s: %s, want %s", step.story, got, step.want)
			}
		}
		time.Sleep(31 * day)
		if got := must(c.List())[0]; !strings.Contains(got.ChainError, `"CN=issuer" expired`) || got.UnknownRoot {
			t.Errorf("once the intermediate has expired: %+v", got)
		}
	})
}

func TestRSAAndECDSAAreServedSideBySide(t *testing.T) {
	root, rsaKey := newCA(nil, "root", 999*day), must(rsa.GenerateKey(rand.Reader, 2048))
	c := newCertificates(t)
	// served returns what a usual client gets, and what one gets that knows only RSA.
	served := func() (names []string) {
		manager := must(certs.New(certs.Config{Keyring: c.keyring(), Catalog: c.Reader}))
		for _, config := range []*tls.Config{{}, {MaxVersion: tls.VersionTLS12, CipherSuites: []uint16{tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256}}} {
			near, far := net.Pipe()
			go func() { _ = tls.Server(far, &tls.Config{GetCertificate: manager.Get}).Handshake() }() // the client sees a failure
			config.ServerName, config.RootCAs = host, x509.NewCertPool()
			config.RootCAs.AddCert(root.cert)
			name, client := "none", tls.Client(near, config)
			if client.Handshake() == nil {
				name = client.ConnectionState().PeerCertificates[0].Subject.CommonName
			}
			near.Close()
			names = append(names, name)
		}
		return names
	}
	for _, step := range [][2]string{{"rsa-1", "[rsa-1 rsa-1]"}, {"ec-1", "[ec-1 rsa-1]"}, {"rsa-2", "[ec-1 rsa-2]"}, {"ec-2", "[ec-2 rsa-2]"}} {
		var key crypto.Signer = rsaKey
		if strings.HasPrefix(step[0], "ec") {
			key = must(certs.NewKey())
		}
		if list := imports(t, c, root.leaf(step[0], key), root); fmt.Sprint(served()) != step[1] {
			t.Errorf("after %s, clients get %v, want %s: %s", step[0], served(), step[1], list)
		}
	}
	if list := must(c.List()); len(list) != 2 || list[0].Key != "ECDSA" || list[1].Key != "RSA" {
		t.Errorf("the list is %+v", list)
	}
	if err := c.Remove(t.Context(), host, true); err != nil || fmt.Sprint(served()) != "[ec-2 none]" {
		t.Errorf("without the RSA one, clients get %v: %v", served(), err)
	}
	imports(t, c, root.leaf("rsa-3", rsaKey), root)
	if err := c.Remove(t.Context(), host, false); err != nil || len(must(c.List())) != 0 {
		t.Errorf("removing both leaves %+v: %v", must(c.List()), err)
	}
}

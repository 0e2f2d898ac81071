package certs

import (
	"crypto"
	"crypto/x509"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
)

func TestEgressLeavesFollowTheRotationAndNoBrowserTrustsThem(t *testing.T) {
	f := newFixture(t)
	reader := f.store.Reader()
	ring := vault.NewKeyring(f.self, reader)
	draw := func() ([]byte, crypto.Signer, error) { return NewEgressAuthority(f.self.Mesh.ID, f.now) }
	first, key, err := draw()
	f.put(must(EgressAuthority.Found(ring, must(first, err), key)))
	second, _, err := EgressAuthority.Rotate(t.Context(), sealed.Rotation{Ring: ring, Reader: reader, Writer: f.store, Now: f.now, From: f.now.Add(time.Hour)}, draw)
	must(second, err)

	issuer := NewEgressIssuer(reader, ring, func() time.Time { return f.now })
	for _, step := range []struct {
		wait time.Duration
		ca   []byte
	}{{0, first}, {time.Hour, second}, {leafLife + time.Hour, second}} {
		f.now = f.now.Add(step.wait)
		leaf, roots := must(issuer.Leaf("api.example")), x509.NewCertPool()
		roots.AddCert(must(x509.ParseCertificate(step.ca)))
		if _, err := leaf.Leaf.Verify(x509.VerifyOptions{DNSName: "api.example", Roots: roots, CurrentTime: f.now}); err != nil {
			t.Errorf("after %v: %v", step.wait, err)
		}
		if _, err := leaf.Leaf.Verify(x509.VerifyOptions{Roots: f.roots, CurrentTime: f.now}); err == nil {
			t.Error("the CA for browsers vouches for it")
		}
		if must(issuer.Leaf("api.example")) != leaf {
			t.Error("the leaf was not kept")
		}
	}
}

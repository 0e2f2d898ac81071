package apicert

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/certadmin"
	"github.com/sandmesh/sandmesh/internal/fixture"
	"github.com/sandmesh/sandmesh/internal/identity"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// signer returns the source of a control node that has founded a mesh.
func signer(t *testing.T) *Source {
	self := must(must(identity.NewAuthority()).Enrol(identity.Grant{Name: "control", Roles: identity.Control}))
	store := must(catalog.Open(catalog.Config{Path: filepath.Join(t.TempDir(), "catalog.db"), Self: self, Founder: true, Volatile: true}))
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = store.Run(ctx) }) // a fault shows in the writes
	t.Cleanup(func() { stop(); running.Wait(); store.Close() })
	records, _, err := certadmin.FoundingSecrets(self, time.Now())
	for _, record := range must(records, err) {
		if err := store.PutRecord(ctx, record); err != nil {
			t.Fatal(err)
		}
	}
	return &Source{Config: Config{Self: self, Reader: store.Reader(), Now: time.Now}}
}

func TestARecordedRequestGetsACertificateLikeTheRecordedOne(t *testing.T) {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	request := fixture.Bytes(t, "testdata/"+topic+"/request.hex", must(x509.MarshalPKIXPublicKey(key.Public())))
	now := must(signer(t).sign(identity.Grant{Name: "Worker-1", Roles: identity.Worker}, request))
	then := fixture.Bytes(t, "testdata/"+topic+"/answer.hex", now)

	got, want := must(x509.ParseCertificate(now)), must(x509.ParseCertificate(then))
	if !bytes.Equal(got.RawSubjectPublicKeyInfo, want.RawSubjectPublicKeyInfo) || !slices.Equal(got.DNSNames, want.DNSNames) || !slices.Equal(got.ExtKeyUsage, want.ExtKeyUsage) {
		t.Errorf("the certificate has the key %x, for %v and %v; want %x, %v and %v",
			got.RawSubjectPublicKeyInfo, got.DNSNames, got.ExtKeyUsage, want.RawSubjectPublicKeyInfo, want.DNSNames, want.ExtKeyUsage)
	}
}

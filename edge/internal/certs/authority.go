package certs

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// Authority is the mesh's CA for browsers. Its public half is its certificate, in DER.
const Authority sealed.Rotating[[]byte] = "ca"

const (
	authorityLife = 30 * 365 * 24 * time.Hour
	leafLife      = 30 * 24 * time.Hour
	// backdate lets a client whose clock is behind accept a new certificate.
	backdate = 24 * time.Hour
)

// An authority is one of the mesh's CAs, with its key.
type authority struct {
	cert  *x509.Certificate
	key   crypto.Signer
	until time.Time // when its successor takes over; zero without one
}

// NewKey draws a key of the kind that every certificate made here has.
func NewKey() (*ecdsa.PrivateKey, error) { return ecdsa.GenerateKey(elliptic.P256(), rand.Reader) }

// Found makes the CA of a new mesh, and returns its record and its certificate in PEM.
func Found(self *identity.Self, now time.Time) (catalog.Record, []byte, error) {
	der, key, err := NewAuthority(self.Mesh.ID, now)
	if err != nil {
		return catalog.Record{}, nil, err
	}
	record, err := Authority.Found(vault.Founding(self), der, key)
	return record, PEM(der), err
}

// NewAuthority makes a CA for browsers.
func NewAuthority(mesh identity.MeshID, now time.Time) (der []byte, _ crypto.Signer, _ error) {
	return newAuthority("sandmesh CA", mesh, now)
}

// newAuthority gives each CA a name of its own, as some clients try only one root of a name.
func newAuthority(title string, mesh identity.MeshID, now time.Time) (der []byte, _ crypto.Signer, _ error) {
	key, err := NewKey()
	if err != nil {
		return nil, nil, fmt.Errorf("make the CA's key: %w", err)
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{Organization: []string{"sandmesh"}, CommonName: fmt.Sprintf("%s %.12s %.6s", title, mesh, rand.Text())},
		NotBefore:             now.Add(-backdate),
		NotAfter:              now.Add(authorityLife),
		KeyUsage:              x509.KeyUsageCertSign,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
		IsCA:                  true,
		MaxPathLenZero:        true,
	}
	if der, err = x509.CreateCertificate(rand.Reader, template, template, key.Public(), key); err != nil {
		return nil, nil, fmt.Errorf("make the CA's certificate: %w", err)
	}
	return der, key, nil
}

// PEM encodes a certificate.
func PEM(der []byte) []byte { return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}) }

// openAuthority returns the CA that is in use.
func openAuthority(records sealed.Reader, ring *vault.Keyring, now time.Time) (*authority, error) {
	good, until, err := Authority.Good(records, now)
	if err != nil {
		return nil, err
	}
	return openVersion(good[0], ring, until)
}

func openVersion(version sealed.Version[[]byte], ring *vault.Keyring, until time.Time) (*authority, error) {
	key, err := version.Key(ring)
	if err != nil {
		return nil, err
	}
	cert, err := x509.ParseCertificate(version.Public)
	if err != nil {
		return nil, fmt.Errorf("read the mesh's CA: %w", err)
	}
	return &authority{cert: cert, key: key, until: until}, nil
}

// issue signs a leaf for a key.
func (a *authority) issue(key crypto.Signer, names []string, ips []netip.Addr, now time.Time) (*tls.Certificate, error) {
	template := &x509.Certificate{
		Subject:     pkix.Name{Organization: []string{"sandmesh"}},
		DNSNames:    names,
		NotBefore:   now.Add(-backdate),
		NotAfter:    now.Add(leafLife),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	for _, ip := range ips {
		template.IPAddresses = append(template.IPAddresses, ip.AsSlice())
	}
	der, err := x509.CreateCertificate(rand.Reader, template, a.cert, key.Public(), a.key)
	if err != nil {
		return nil, fmt.Errorf("issue a certificate for %s: %w", names[0], err)
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, fmt.Errorf("issue a certificate for %s: %w", names[0], err)
	}
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, nil
}

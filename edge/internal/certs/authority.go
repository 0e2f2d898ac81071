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
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	authorityRecord = "ca"
	authorityLife   = 30 * 365 * 24 * time.Hour
	leafLife        = 30 * 24 * time.Hour
	// backdate lets a client whose clock is behind accept a new certificate.
	backdate = 24 * time.Hour
)

// An authority is the mesh's CA for browsers, with its key.
type authority struct {
	cert *x509.Certificate
	key  crypto.Signer
}

// NewKey draws a key of the kind that every certificate made here has.
func NewKey() (*ecdsa.PrivateKey, error) { return ecdsa.GenerateKey(elliptic.P256(), rand.Reader) }

// Found makes the CA of a new mesh, and returns its record and its certificate in PEM.
func Found(self *identity.Self, now time.Time) (catalog.Record, []byte, error) {
	key, err := NewKey()
	if err != nil {
		return catalog.Record{}, nil, fmt.Errorf("make the CA's key: %w", err)
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{Organization: []string{"sandmesh"}, CommonName: fmt.Sprintf("sandmesh CA %.12s", self.Mesh.ID)},
		NotBefore:             now.Add(-backdate),
		NotAfter:              now.Add(authorityLife),
		KeyUsage:              x509.KeyUsageCertSign,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
		IsCA:                  true,
		MaxPathLenZero:        true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return catalog.Record{}, nil, fmt.Errorf("make the CA's certificate: %w", err)
	}
	record, err := sealed.Seal(self.Vault, catalog.SecretRecord, authorityRecord, der, key)
	return record, certificatePEM(der), err
}

// AuthorityPEM returns the CA's certificate. Any member can read it.
func AuthorityPEM(records sealed.Reader) ([]byte, error) {
	record, err := records.Record(catalog.SecretRecord, authorityRecord)
	if err != nil {
		return nil, fmt.Errorf("read the mesh's CA: %w", err)
	}
	der, err := sealed.Public[[]byte](record)
	if err != nil {
		return nil, err
	}
	return certificatePEM(der), nil
}

func certificatePEM(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

func openAuthority(records sealed.Reader, vault *identity.Vault) (*authority, error) {
	record, err := records.Record(catalog.SecretRecord, authorityRecord)
	if err != nil {
		return nil, fmt.Errorf("read the mesh's CA: %w", err)
	}
	der, key, err := sealed.Open[[]byte](vault, record)
	if err != nil {
		return nil, err
	}
	cert, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, fmt.Errorf("read the mesh's CA: %w", err)
	}
	return &authority{cert: cert, key: key}, nil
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

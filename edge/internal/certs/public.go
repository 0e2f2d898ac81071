package certs

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// PublicPrefix starts the key of a public certificate's record. One name follows:
// a host, or a wildcard such as "*.example.com". A certificate with several
// names has a record for each, so that a handshake finds it by key.
const PublicPrefix = "public/"

// A Source is where a certificate came from.
type Source string

// The sources. Their values are stored.
const (
	Imported Source = "import"
	ACME     Source = "acme"
	MeshCA   Source = "mesh"
)

// A Public is the readable half of a certificate from outside the mesh.
type Public struct {
	Source Source   `json:"source"`
	Chain  [][]byte `json:"chain"` // DER, leaf first
}

// NewPublic describes a chain, leaf first.
func NewPublic(source Source, chain []*x509.Certificate) Public {
	p := Public{Source: source}
	for _, cert := range chain {
		p.Chain = append(p.Chain, cert.Raw)
	}
	return p
}

// Leaf parses the first certificate of the chain.
func (p Public) Leaf() (*x509.Certificate, error) {
	if len(p.Chain) == 0 {
		return nil, fmt.Errorf("a certificate record from %s has no chain", p.Source)
	}
	return x509.ParseCertificate(p.Chain[0])
}

// Record seals the certificate and its key for one of its names.
func (p Public) Record(vault *identity.Vault, name string, key crypto.PrivateKey) (catalog.Record, error) {
	return sealed.Seal(vault, catalog.CertRecord, PublicPrefix+name, p, key)
}

// ReadPublic returns the certificate that is stored for a name, or [catalog.ErrNotFound].
func ReadPublic(records sealed.Reader, name string) (Public, *x509.Certificate, error) {
	record, err := records.Record(catalog.CertRecord, PublicPrefix+name)
	if err != nil {
		return Public{}, nil, err
	}
	public, err := sealed.Public[Public](record)
	if err != nil {
		return Public{}, nil, err
	}
	leaf, err := public.Leaf()
	return public, leaf, err
}

func openPublic(vault *identity.Vault, record catalog.Record) (*tls.Certificate, error) {
	public, key, err := sealed.Open[Public](vault, record)
	if err != nil {
		return nil, err
	}
	leaf, err := public.Leaf()
	if err != nil {
		return nil, err
	}
	return &tls.Certificate{Certificate: public.Chain, PrivateKey: key, Leaf: leaf}, nil
}

// RenewAt is when two thirds of a certificate's life have passed.
func RenewAt(leaf *x509.Certificate) time.Time {
	return leaf.NotAfter.Add(-leaf.NotAfter.Sub(leaf.NotBefore) / 3)
}
